"""Labels that miss objects: how they are read, and what is learnt from them."""

import numpy as np
import pytest
import torch
from PIL import Image

import capsnet
from capsnet import CapsnetError
from capsnet.data import DataOptions, load_data
from capsnet.data.targets.boxes import IGNORED, SCORE
from capsnet.models.detection.voting import Voting, VotingOptions
from capsnet.tasks.detection import metrics, partial
from capsnet.tasks.detection.likeness import colour_match
from capsnet.tasks.detection.scale import rescaled
from capsnet.tasks.detection.search import ImageObjects
from capsnet.tasks.registry import get_task
from capsnet.training.callbacks import Stopped
from tests import scenes, tiny
from tests.training.test_survival import signal_at

HEADER = "file,label,x,y,angle,length,width,score,complete\n"


def table_of(folder, *lines, header=HEADER, images=3):
    scenes.write_scenes(folder, range(images))
    (folder / "labels.csv").write_text(header + "\n".join(lines))
    return folder / "labels.csv"


def with_marks(folder, marks, complete="", objects=5, images=1):
    """A table with the first few keys of the first image, and all of that image's keys."""
    rows = scenes.write_scenes(folder, range(images), objects=objects)[folder / "0.png"]
    lines = [f"0.png,key,{','.join(map(str, row[:5]))},1,{complete}\n" for row in rows[:marks]]
    (folder / "labels.csv").write_text(HEADER + "".join(lines))
    return folder / "labels.csv", rows


def revised(table, answers, monkeypatch, **options):
    """The sampler, after a search by a model that gives these answers."""
    data, task = load_data(table, DataOptions(**options)), get_task("detection")
    model = Voting(data.train.shape, 1, VotingOptions(**task.model_options(Voting, data.train)))
    sampler = task.sampler(model, data.train, task.augmentation(data, 1, 0), 2**28)
    size, rows = sampler.images.sizes[0], np.array(answers, float)
    monkeypatch.setattr(partial, "find_objects", lambda _, image, __: ImageObjects(rescaled(rows, size, image.size)))
    sampler.revise(sampler.revision(model, 300, 650))
    return sampler


def test_a_table_says_which_images_are_complete_and_what_is_no_object(tmp_path):
    lines = ["0.png,key,30,30,10,32,12,1,0", "0.png,key,80,60,,20,10,0,0", "1.png,,,,,,,,TRUE"]
    truth = load_data(table_of(tmp_path, *lines)).train.ground_truth
    assert (truth.classes, truth.counts().tolist(), truth.symmetry) == (("key",), [1], 1)
    assert [own.complete for own in truth.coverage] == [False, True]
    assert truth.coverage[0].rejected.tolist() == [[80, 60, 0, 20, 10]]
    assert truth.unlabelled == (tmp_path / "2.png",)


def test_a_manifest_keeps_what_the_labels_cover(tmp_path):
    table = table_of(tmp_path, "0.png,key,30,30,10,32,12,1,0", "0.png,key,80,60,,20,10,0,0", "1.png,,,,,,,,1")
    titles, cells = load_data(table).train.ground_truth.cells()
    lines = [",".join(map(str, [f"{n}.png", *row])) for n, rows in enumerate(cells) for row in rows]
    again = load_data(table_of(tmp_path, *lines, header=f"file,{','.join(titles)}\n")).train.ground_truth
    assert [(own.complete, own.rejected.tolist()) for own in again.coverage] == [
        (False, [[80, 60, 0, 20, 10]]),
        (True, []),
    ]


def test_a_rejected_point_gets_the_size_of_the_objects(tmp_path):
    table = table_of(tmp_path, "0.png,seed,30,30", "0.png,_background_,80,60", header="file,label,x,y\n")
    truth = load_data(table, DataOptions(partial=True, object_size=9, unlabelled="skip")).train.ground_truth
    assert (truth.classes, truth.unlabelled) == (("seed",), ())
    assert truth.coverage[0].rejected.tolist() == [[80, 60, 0, 9, 9]]


def test_equal_squares_from_the_labelling_page_are_points(tmp_path):
    table = table_of(tmp_path, "0.png,seed,30.13,30,,14,14,1,0", "0.png,seed,60,31.7,,14,14,1,0")
    assert load_data(table).train.ground_truth.object_size == 14


def test_a_score_of_zero_from_another_tool_is_still_an_object(tmp_path):
    table = table_of(tmp_path, "0.png,key,30,30,10,32,12,0", header=HEADER.replace(",complete", ""))
    assert load_data(table).train.ground_truth.counts().tolist() == [1]


def test_mistakes_name_their_cause(tmp_path):
    with pytest.raises(CapsnetError, match=r"Line 2 of .* has 'half' under complete"):
        load_data(table_of(tmp_path, "0.png,key,30,30,10,32,12,1,half"))
    with pytest.raises(CapsnetError, match="--partial is for labels of objects"):
        load_data((np.zeros((40, 1, 8, 8)), np.arange(40) % 2), DataOptions(partial=True))


def test_images_with_partial_labels_are_never_scored(tmp_path):
    lines = [f"{n}.png,key,30,30,10,32,12,1,{int(n == 3)},{'val' if n > 1 else 'train'}" for n in range(4)]
    table = table_of(tmp_path, *lines, header=HEADER.replace("\n", ",split\n"), images=4)
    assert load_data(table).val.names == ["3.png"]
    table, _ = with_marks(tmp_path / "marks", 2, complete=0)
    with pytest.raises(CapsnetError, match="is marked complete, so none can be scored"):
        scenes.train(table).evaluate(table)


def test_sure_answers_become_labels_and_doubtful_ones_are_ignored(tmp_path, monkeypatch):
    table = table_of(tmp_path, "0.png,key,30,30,0,32,12,1,0", "0.png,key,100,80,0,32,12,0,0", images=1)
    Image.new("RGB", Image.open(tmp_path / "0.png").size, "grey").save(tmp_path / "0.png")  # only scores differ
    scores = {(31, 30): 0.9, (100, 79): 0.9, (80, 20): 0.88, (82, 21): 0.8, (30, 70): 0.48, (70, 55): 0.16}
    sampler = revised(table, [[*place, 0, 32, 12, 0, score] for place, score in scores.items()], monkeypatch)
    found = {(x, y): score > 0 for x, y, score in sampler.found[0][:, [0, 1, SCORE]].tolist()}
    assert found == {(80, 20): True, (30, 70): False}
    assert sampler.summary() == ["Found 1 unlabelled object in 1 searched image, and learnt from them too."]
    trust = torch.cat([sampler(seed, 6).annotations["trust"] for seed in range(4)])
    assert (trust.min(), trust.max()) == (0, 1)
    assert 0 < trust.median() < 1


@pytest.mark.parametrize(("complete", "count"), [("", 1), (1, 0)])
def test_without_the_flag_only_a_plain_object_is_spared(tmp_path, monkeypatch, complete, count):
    pixels, answers = np.full((96, 256), 200, np.uint8), []
    for number, tone in enumerate([40, 50, 70, 45]):
        pixels[24:36, 14 + 50 * number : 46 + 50 * number] = tone
        answers.append([30 + 50 * number, 30, 0, 32, 12, 0, 0.9])
    pixels[70:] = 40  # a dark wall, which the model takes for an object too
    table = table_of(tmp_path, *(f"0.png,fish,{x},30,0,32,12,1,{complete}" for x in (30, 80, 130)), images=1)
    Image.fromarray(pixels).save(tmp_path / "0.png")
    sampler = revised(table, [*answers, [100, 76, 0, 32, 12, 0, 0.95]], monkeypatch)
    assert [row[[0, SCORE]].tolist() for rows in sampler.found.values() for row in rows] == [[180, IGNORED]] * count
    assert [line[:25] for line in sampler.summary()] == ["Found 1 unlabelled object"] * count


def test_a_large_image_is_searched_a_tile_at_a_time(tmp_path, monkeypatch):
    table = table_of(tmp_path, "0.png,key,1500,1400,0,32,12,1,0", images=1)
    Image.new("L", (2000, 2000), 90).save(tmp_path / "0.png")
    (tmp_path / "damaged.png").write_bytes(b"no image")
    sampler = revised(table, [[50, 50, 0, 32, 12, 0, 0.9]], monkeypatch)
    (marked,) = [tile for tile in sampler.tiles if len(tile.rows)]
    assert (marked.rows[0, :2] + marked.box[:2]).tolist() == [1500, 1400]
    assert 0 < len(sampler.found) < len(sampler.tiles) == 9
    searched = set(sampler.found)
    sampler.revise(sampler.revision(Voting((1, 64, 64), 1, VotingOptions()), 350, 650))
    assert set(sampler.found) > searched


def test_a_stopped_run_ends_bit_for_bit_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(partial, "_FEWEST_STEPS", 1)
    monkeypatch.setattr(partial, "_ROUNDS", (0.25, 0.5))
    table, _ = with_marks(tmp_path / "set", 2, images=2)
    # An untrained model finds nothing, so these answers follow its weights.
    monkeypatch.setattr(
        partial,
        "find_objects",
        lambda model, *_: ImageObjects(np.array([[64 + 99 * model.voter.gains[0].item() % 9, 9, 0, 32, 12, 0, 0.9]])),
    )
    monkeypatch.setattr(partial, "_ZOOM", 1)
    scenes.train(table, tmp_path / "whole", partial=True, steps=8)
    for stop in (2, 3):  # just before a search, and between two
        with pytest.raises(Stopped):
            scenes.train(table, tmp_path / str(stop), partial=True, steps=8, callbacks=signal_at(stop))
        capsnet.train(table, tmp_path / str(stop), resume=True, device="cpu", verbose=False)
        assert tiny.same_tensors(*(tmp_path / name / "checkpoint.safetensors" for name in ("whole", str(stop))))
    with pytest.raises(Stopped):
        scenes.train(table, tmp_path / "other", partial=True, steps=8, callbacks=signal_at(3))
    (tmp_path / "set/1.png").rename(tmp_path / "set/2.png")
    with pytest.raises(CapsnetError, match="not as when this run began"):
        capsnet.train(table, tmp_path / "other", resume=True, device="cpu", verbose=False)


@pytest.mark.slow
def test_two_marks_find_the_other_keys(tmp_path, capsys):
    table, rows = with_marks(tmp_path, 2, objects=6)
    model = scenes.train(table, partial=True, steps=300, batch_size=4, model_options={"width": 8}, verbose=True)
    found = model.detect(tmp_path / "0.png").objects[0]
    assert metrics.match([found], [rows], 1).hits[:, 0].sum() == len(found) == len(rows)
    assert "and learnt from them too" in capsys.readouterr().err


def test_colours_match_within_the_marks_own_range_at_any_brightness():
    def patches(*colours):
        return torch.tensor(colours).double()[:, None, None].expand(-1, 12, 12, 3)

    answers = patches((90, 130, 80), (200, 200, 200))
    among_greens = colour_match(answers, patches((60, 85, 55), (50, 75, 45), (70, 95, 60)))
    among_many = colour_match(answers, patches((200, 40, 40), (40, 200, 40), (40, 40, 200)))
    assert among_greens[0] == 1
    assert among_greens[1] < 0.5
    assert among_many.min() > 0.9


@pytest.mark.parametrize(("second", "any_hue"), [((120, 25, 25), False), ((40, 200, 40), True)])
def test_marks_of_several_hues_are_learnt_in_any_hue(tmp_path, monkeypatch, second, any_hue):
    image = Image.new("RGB", (128, 96), (90, 90, 90))
    image.paste((200, 40, 40), (14, 14, 46, 46))
    image.paste(second, (74, 44, 106, 76))
    image.save(tmp_path / "0.png")
    (tmp_path / "labels.csv").write_text(HEADER + "0.png,key,30,30,0,32,30,1,0\n0.png,key,90,60,0,32,30,1,0")
    sampler = revised(tmp_path / "labels.csv", np.empty((0, 7)), monkeypatch)
    crops = torch.cat([sampler(seed, 6).x for seed in range(4)])
    blue = (crops[:, 2] > crops[:, :2].amax(1) + 0.3).float().mean()
    assert (blue > 0.01) == any_hue


def test_an_answer_whose_head_and_tail_are_swapped_is_not_learnt(tmp_path, monkeypatch):
    table, rows = with_marks(tmp_path, 2, complete=0, objects=4)
    answers = [[*row[:5], 0, 0.9] for row in rows]
    answers[3][2] += 180
    found = revised(table, answers, monkeypatch).found[0]
    assert found[:, :2] == pytest.approx(rows[2:, :2], abs=0.5)
    assert (found[:, SCORE] > 0).tolist() == [True, False]
