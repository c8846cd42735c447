"""Training a detector: its crops, its scale, resuming and several processes."""

import os
import subprocess
import sys

import numpy as np
import pytest
import shapely
import torch
from PIL import Image
from safetensors.torch import load_file

import capsnet
from capsnet import CapsnetError
from capsnet.data.targets import boxes, outlines
from capsnet.models.detection.base import DetectorOptions
from capsnet.tasks.detection.labels import outline_points
from capsnet.tasks.detection.loss import filled
from capsnet.tasks.detection.sampler import CropAugmentation, CropSampler
from capsnet.tasks.detection.scale import WorkingImages, choose_scale
from capsnet.training.callbacks import Stopped
from tests import scenes, tiny
from tests.data.helpers import assert_close
from tests.training.test_survival import signal_at

PLAIN = {"light": 0, "hidden": 0, "clutter": 0, "crowded": 0, "pastes": 0}


def sampler(pixels, rows, changes, shapes=None, **options):
    image = Image.fromarray(pixels)
    images = WorkingImages(lambda _: image, np.array([image.size]), len(image.mode), DetectorOptions(**options), 2**30)
    return CropSampler(images, [np.array(rows, float)], CropAugmentation(**PLAIN | changes), shapes)


@pytest.mark.parametrize(("levels", "detail"), [(1, 1), (2, 2)])
def test_labels_follow_their_pixels_through_rotations_mirrors_and_pastes(levels, detail, monkeypatch):
    """The object's front left corner is red, and its front right green."""
    monkeypatch.setattr("capsnet.tasks.detection.sampler._Crop._background", lambda *_: None)  # it may cover a corner
    pixels, scale = np.zeros((400, 400, 3), np.uint8), 2 ** (levels - 1)
    row = np.array([200, 200, 0, 48 * scale, 24 * scale, 0, 1, *(200 + scale * np.array([12, -6, 12, 6]))], float)
    for channel, (x, y) in enumerate(row[7:].reshape(2, 2).astype(int)):
        pixels[y - 5 * scale : y + 5 * scale, x - 5 * scale : x + 5 * scale, channel] = 255
    changes = {"pastes": 1, "swaps": (1, 0), "zoom": 1.3}
    batch = sampler(pixels, [row], changes, levels=levels, detail=detail, keypoints=2)(0, 60)
    checked = 0
    for x, rows, points in zip(batch.x.numpy(), batch.target.numpy(), batch.annotations["keypoints"], strict=True):
        if rows[:, 6].sum() == 1 and np.abs(rows[0, :2] - 40).max() < 20:
            (left, right), (along, across) = points[0].numpy(), boxes.directions(rows[:1])[0]
            assert (left - rows[0, :2]) @ across < 0 < (right - rows[0, :2]) @ across
            assert_close((left + right) / 2, rows[0, :2] + along * rows[0, 3] / 4, 0.01)
            assert min(x[:2, int(point[1]), int(point[0])].max() for point in (left, right)) > 0.9
            checked += 1
    assert checked > 8


def test_outlines_follow_their_pixels_and_are_filled_as_shapely_fills_them():
    hook = shapely.Polygon([(80, 80), (130, 80), (130, 95), (95, 95), (95, 120), (80, 120)])
    points = outline_points(np.array([hook]))
    mask = filled(torch.view_as_real(torch.from_numpy(points)), 200)[0].numpy()
    assert np.abs(mask - outlines.filled(hook, (200, 200))).sum() < 0.02 * hook.area
    pixels = np.uint8(255) * outlines.filled(hook, (600, 600))
    batch = sampler(pixels, [[100, 95, 0, 50, 40, 0, 1]], {}, [points], symmetry=2, outlines="touching")(0, 12)
    masks, bright = filled(batch.annotations["outlines"], 80).amax(1) > 0.5, batch.x[:, 0] > 0.6
    assert (masks & bright).sum() > 0.85 * (masks | bright).sum()


def test_an_ignored_place_is_neither_an_object_nor_background():
    batch = sampler(np.zeros((400, 400), np.uint8), [[200, 200, 0, 48, 24, 0, 1], [200, 200, 0, 500, 500, 0, -1]], {})(
        0, 8
    )
    assert batch.target[..., 3].max() < 70
    assert batch.annotations["trust"][:, 0, 40, 40].max() == 0


def test_what_lies_at_the_edge_without_a_label_is_background():
    pixels = np.pad(np.full((180, 180), 200, np.uint8), 10)
    batch = sampler(pixels, [[100, 100, 0, 48, 24, 0, 1]], {})(0, 12)
    assert (batch.x < 0.1).any()
    assert batch.annotations["trust"].min() == 1


@pytest.mark.parametrize(("sizes", "zoom", "levels"), [([96] * 19 + [5], 0.5, 1), ([24, 24, 192, 192], 1.41, 3)])
def test_the_scale_follows_the_objects(sizes, zoom, levels):
    assert choose_scale(np.array(sizes)) == (pytest.approx(zoom, abs=0.01), levels)


@pytest.mark.parametrize("model", ["voting", "centernet"])
def test_a_stopped_run_ends_bit_for_bit_the_same(labels, tmp_path, model):
    scenes.train(labels, tmp_path / "whole", model=model)
    with pytest.raises(Stopped):
        scenes.train(labels, tmp_path / "parts", model=model, callbacks=signal_at(1))
    capsnet.train(labels, tmp_path / "parts", resume=True, device="cpu", verbose=False)
    assert tiny.same_tensors(tmp_path / "whole/checkpoint.safetensors", tmp_path / "parts/checkpoint.safetensors")


@pytest.mark.slow
def test_two_processes_train_validate_and_report(tmp_path):
    table = scenes.write_table(tmp_path, scenes.write_scenes(tmp_path, range(6)))
    flags = ["--steps", "3", "--model-options.width", "4", "--val-fraction", "0.3", "--devices", "2", "--device", "cpu"]
    command = [sys.executable, "-m", "capsnet", "train", table, "--out", tmp_path / "run", *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert (done.returncode, "2 processes" in done.stderr, "mAP at IoU 0.5" in done.stdout) == (0, True, True), (
        done.stderr
    )
    assert all(values.isfinite().all() for values in load_file(tmp_path / "run/model.safetensors").values())


@pytest.mark.parametrize("model", ["voting", "centernet"])
def test_upright_boxes_give_no_angle_and_several_classes_keep_their_names(tmp_path, model):
    path = scenes.write_coco(tmp_path, scenes.write_scenes(tmp_path), keypoints=False)
    path.write_text(
        path.read_text()
        .replace('"category_id": 7', '"category_id": 8', 2)
        .replace('"categories": [', '"categories": [{"id": 8, "name": "=odd"}, ')
    )
    predictor = scenes.train(path, model=model, model_options={"width": 4, "levels": 2})
    found = predictor.detect(tmp_path / "0.png", min_score=0)[0]["objects"]
    assert predictor.classes == ("=odd", "key")
    assert {(one["angle"], one["label"] in predictor.classes, "keypoints" in one) for one in found} == {
        (None, True, False)
    }


def test_a_detector_goes_on_from_another_run(labels, tmp_path):
    scenes.train(labels, tmp_path)
    assert scenes.train(labels, start_from=str(tmp_path), model_options=None).model.options.width == 4
    with pytest.raises(CapsnetError, match="Set --symmetry to match"):
        scenes.train(labels, start_from=str(tmp_path), model_options=None, symmetry=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "small"}, "not made for the task detection"),
        ({"size": 32}, "picks its scale"),
        ({"shift": 0.1}, "Leave --shift out"),
    ],
)
def test_options_that_do_not_apply(labels, options, message):
    with pytest.raises(CapsnetError, match=message):
        scenes.train(labels, **options | {"model_options": None})


def test_saving_spares_the_images_behind_a_table_and_no_object_still_gives_columns(tmp_path):
    table = scenes.write_table(tmp_path, scenes.write_scenes(tmp_path))
    predictor = scenes.train(table, tmp_path / "run")
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/a.csv").write_text(table.read_text().replace("\n", "\n../"))
    found = predictor.detect(tmp_path / "lists/a.csv", min_score=0)
    with pytest.raises(capsnet.CapsnetError, match=r"which holds .*0\.png"):
        found.save(tmp_path, "images", overwrite=True)
    nothing = predictor.detect(tmp_path / "0.png", min_score=1).to_pandas()
    assert (len(nothing), list(nothing)) == (0, list(found.to_pandas()))


def test_a_part_of_a_batch_is_drawn_alone_and_is_the_same():
    pixels = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    draw = sampler(pixels, [[100, 100, 0, 48, 24, 0, 1]], {"light": 1, "pastes": 2, "any_hue": True})
    whole, part = draw(3, 6), draw(3, 6, slice(2, 5))
    torch.testing.assert_close((part.x, part.target), (whole.x[2:5], whole.target[2:5]))
