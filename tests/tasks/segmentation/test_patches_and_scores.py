"""What is chosen from the data, the patches, the scores, and the papers' models."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import capsnet
from capsnet.data.preprocess.augmentation import Augmentation
from capsnet.models import Batch
from capsnet.models.segmentation.unet import UNet
from capsnet.tasks import get_task
from capsnet.tasks.segmentation import scores
from capsnet.tasks.segmentation.patches import PatchSampler
from capsnet.training.callbacks import Stopped
from tests import blobs
from tests.data.helpers import assert_close, load, write_image
from tests.training.test_survival import signal_at


def planned(train):
    return get_task("segmentation").model_options(UNet, train)


def sampler(data, augmentation, budget=10**9, **options):
    options = planned(data.train) | options
    model = capsnet.create_model("unet", input_shape=data.train.shape, num_classes=len(data.classes), **options)
    return PatchSampler(model, data.train, augmentation, budget)


@pytest.mark.parametrize("write", [blobs.write_pairs, blobs.write_scans])
def test_masks_stay_on_their_pixels_in_memory_and_on_disk(tmp_path, write):
    data, changes = load(write(tmp_path)), Augmentation(rotate=40, zoom=0.3, mirror=True)
    batch, from_disk = (sampler(data, changes, budget)(0, 12) for budget in (10**9, 0))
    x, target = batch.x[:, 0], batch.target
    assert set(target.unique().tolist()) == {-1, 0, 1, 2}
    assert min((x[target == 1] > 0.7).float().mean(), (x[target == 2] < -0.7).float().mean()) > 0.97
    assert (x[target == 0].abs() < 1.2).float().mean() > 0.98
    assert (torch.equal(batch.x, from_disk.x), torch.equal(target, from_disk.target)) == (True, True)


def test_a_rare_class_is_in_a_third_of_the_patches(tmp_path):
    mask = np.zeros((300, 300), np.uint8)
    mask[40:43, 200:203] = 1
    write_image(tmp_path / "images/a.png", 90 * mask + 20)
    write_image(tmp_path / "masks/a.png", mask)
    target = sampler(load(tmp_path), Augmentation(), patch=(16, 16))(0, 150).target
    assert 0.25 < (target == 1).flatten(1).any(1).float().mean() < 0.45


def test_thick_slices_are_halved_last_and_ct_keeps_its_units(tmp_path):
    values, classes = blobs.case(0, (96, 96, 16))
    for folder, content in (("images", values * np.float32(8) - 1100), ("labels", classes)):
        blobs.write_scan(tmp_path / folder / "a.nii", content, np.diag([1, 1, 5, 1]))
    options = planned(load(tmp_path).train)
    assert (options["spacing"], options["intensity"]) == ((5, 1, 1), "fixed")
    assert options["strides"] == ((1, 2, 2), (1, 2, 2), (2, 2, 2))
    assert planned(load(tmp_path, spacing="2").train)["spacing"] == (2, 2, 2)


def test_large_shapes_are_learnt_at_a_coarser_spacing(tmp_path):
    for folder, content in zip(("images", "masks"), blobs.case(0, (600, 800)), strict=True):
        write_image(tmp_path / folder / "a.png", content)
    assert_close(planned(load(tmp_path).train)["spacing"], [np.pi * 150 / 2 / 32] * 2, 0.3)


def test_the_scores_of_two_boxes_and_of_what_is_absent_or_ignored():
    truth, found = np.zeros((2, 30, 30), np.uint8)
    truth[5:15, 5:15], found[8:18, 5:15], truth[20:, 20:], found[25, 25], found[0, 0] = 1, 1, 255, 1, 2
    cases = scores.by_case(torch.from_numpy(scores.compare(found, truth, 3, (2.0, 1.0)))[None])
    assert_close([cases[name][0, 1:] for name in cases], [[0.7, np.nan], [7 / 13, np.nan], [6, np.nan]])


@pytest.mark.parametrize("size", [(40, 50), (18, 24, 30)])
def test_the_scores_are_monais(size):
    metrics, spacing = pytest.importorskip("monai.metrics"), (2.0, 0.7, 1.3)[: len(size)]
    found, truth = (blobs.case(seed, size)[1] for seed in (0, 2))
    pair = [torch.nn.functional.one_hot(torch.from_numpy(one).long()).movedim(-1, 0)[None] for one in (found, truth)]
    distances = metrics.compute_hausdorff_distance(*pair, include_background=True, percentile=95, spacing=spacing)
    cases = scores.by_case(torch.from_numpy(scores.compare(found, truth, 3, spacing))[None])
    assert_close(list(cases.values()), [metrics.compute_dice(*pair), metrics.compute_iou(*pair), distances], 1e-4)


@pytest.mark.parametrize(("name", "rank"), [("segcaps", 2), ("ucaps", 3), ("caps-unet", 3)])
def test_every_weight_of_a_capsule_model_gets_a_gradient(name, rank):
    model = capsnet.create_model(name, input_shape=(1, *[8] * rank), num_classes=3, backend="reference")
    x, target = torch.randn(2, 1, *[7, 10, 8][:rank]), torch.randint(-1, 3, (2, *[7, 10, 8][:rank]))
    model.training_loss(Batch(x=x, target=target, clean=x), 1e-3).backward()
    assert all(0 < weight.grad.norm() < 1e3 for weight in model.parameters())
    assert_close(model(x).sum(1).detach(), np.ones(target.shape))


def test_segcaps_has_the_papers_size_and_unet_that_of_the_default_model():
    def size(name):
        return sum(w.numel() for w in capsnet.create_model(name, input_shape=(1, 8, 8), num_classes=2).parameters())

    assert (round(size("segcaps"), -5), size("unet")) == (1_400_000, pytest.approx(size("caps-unet"), rel=0.01))


def test_a_stopped_run_ends_bit_for_bit_as_a_whole_one(tmp_path):
    data = blobs.write_pairs(tmp_path / "data")
    blobs.train(data, tmp_path / "whole", model="unet", steps=6)
    with pytest.raises(Stopped):
        blobs.train(data, tmp_path / "parts", model="unet", steps=6, callbacks=signal_at(3))
    capsnet.train(data, tmp_path / "parts", resume=True, device="cpu", verbose=False)
    whole, parts = (capsnet.load(tmp_path / name).model.state_dict() for name in ("whole", "parts"))
    torch.testing.assert_close(whole, parts, atol=0, rtol=0)


@pytest.mark.slow
def test_two_processes_train_validate_and_test(tmp_path):
    flags = ["--model", "unet", "--steps", "4", "--val-fraction", "0.3", "--test-fraction", "0.3", "--devices", "2"]
    data, local = blobs.write_pairs(tmp_path / "data", range(10)), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "capsnet", "train", data, "--out", tmp_path / "run", "--device", "cpu", *flags]
    subprocess.run(command, check=True, env=local)
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert [len(results[split]["cases"]) for split in ("val", "test")] == [3, 3]


def test_a_part_of_a_batch_is_drawn_alone_and_is_the_same(tmp_path):
    blobs.write_pairs(tmp_path)
    draw = sampler(load(tmp_path), Augmentation(rotate=15, zoom=0.2, contrast=0.3), patch=(16, 16))
    whole, part = draw(3, 6), draw(3, 6, slice(2, 5))
    assert torch.equal(part.x, whole.x[2:5])
    assert torch.equal(part.target, whole.target[2:5])
