"""What `predict` and `evaluate` return, for every task."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import capsnet
from capsnet import CapsnetError
from capsnet.cli.app import run

STORED = Path(__file__).parents[1] / "fixtures/format-2"
TASKS = {  # a model, the type of its result, and an output
    "classification": ("sabour", capsnet.Prediction, "answers.csv"),
    "pose": ("voting-pose", capsnet.Prediction, "answers.csv"),
    "detection": ("voting", capsnet.Detections, "answers.csv"),
    "segmentation": ("caps-unet", capsnet.Segmentations, "answers"),
}


@pytest.fixture(params=TASKS)
def job(request, tmp_path):
    name, kind, out = TASKS[request.param]
    (folder := tmp_path / "in").mkdir()
    for name_of_file, x in zip("abc", np.load(STORED / "data.npz")["x_test"], strict=False):
        if kind is capsnet.Detections:
            shutil.copy(STORED / "keys.png", folder / f"{name_of_file}.png")
        else:
            Image.fromarray(x).save(folder / f"{name_of_file}.png")
    return STORED / f"{name}.safetensors", kind, folder, tmp_path / out


def written(path):
    return {file.name: file.read_bytes() for file in path.iterdir()} if path.is_dir() else path.read_bytes()


def test_a_result_has_a_length_an_index_a_table_and_a_plot(job):
    model, kind, folder, _ = job
    result = capsnet.load(model, device="auto")(folder)
    assert (type(result), len(result), len(list(result))) == (kind, 3, 3)
    assert (type(result[1:]), list(result[1:].names)) == (kind, [str(folder / "b.png"), str(folder / "c.png")])
    np.testing.assert_equal(result[-1], result[1:][1])
    assert result[1:] == result[1:] != result
    with pytest.raises(IndexError):
        result[3]
    assert repr(result).startswith(f"{kind.__name__} for 3 inputs")
    assert len(repr(result).splitlines()) < 16
    assert set(result.to_pandas()["input"]) == set(result.names)
    assert result.plot().width > result[:1].plot().width > 0


def test_save_writes_what_the_command_writes_and_replaces_nothing_unasked(job):
    model, _, folder, out = job
    assert run(["predict", str(model), str(folder), "--out", str(out)]) == 0
    expected, result = written(out), capsnet.load(model, device="auto")(folder)
    with pytest.raises(CapsnetError, match="overwrite"):
        result.save(out)
    result.save(other := out.with_stem("other"))
    assert written(other) == expected
    with pytest.raises(CapsnetError, match=r"reads|holds"):
        result.save(folder if out.is_dir() else folder / "a.png", next(iter(result.formats)), overwrite=True)


def test_one_bad_file_loses_no_other_answer(job, capsys):
    model, _, folder, out = job
    (folder / "b.png").write_text("not an image")
    with pytest.raises(CapsnetError, match=r"b\.png") as error:
        capsnet.load(model, device="auto")(folder)
    assert [Path(name).name for name in error.value.result.names] == ["a.png", "c.png"]
    assert len(capsnet.load(model)(folder, skip_unreadable=True)) == 2
    assert run(["predict", str(model), str(folder), "--out", str(out), "--json"]) == 2
    assert len(capsys.readouterr().out.splitlines()) == 2
    assert len(list(out.iterdir()) if out.is_dir() else set(pd.read_csv(out).iloc[:, 0])) == 2


def test_an_earlier_output_is_kept_if_nothing_can_be_answered(job):
    model, _, folder, out = job
    assert run(["predict", str(model), str(folder), "--out", str(out)]) == 0
    earlier = written(out)
    (folder / "b.png").write_text("not an image")
    assert run(["predict", str(model), str(folder / "b.png"), "--out", str(out), "--overwrite"]) == 2
    assert written(out) == earlier


def test_masks_written_among_the_inputs_are_not_segmented_again(tmp_path, capsys):
    Image.fromarray(np.load(STORED / "data.npz")["x_test"][0]).save(tmp_path / "a.png")
    command = ["predict", str(STORED / "caps-unet.safetensors"), str(tmp_path), "--out", str(tmp_path / "pred")]
    assert (run(command), run([*command, "--overwrite", "--json"])) == (0, 0)
    assert [json.loads(line)["input"] for line in capsys.readouterr().out.splitlines()] == [str(tmp_path / "a.png")]


def test_a_method_of_another_task_is_refused(finished_run):
    with pytest.raises(CapsnetError, match="gives no masks"):
        capsnet.load(finished_run).segment(np.zeros((12, 12)))
    with pytest.raises(CapsnetError, match="gives no classes"):
        capsnet.load(STORED / "voting.safetensors").classify(STORED / "keys.png")


def test_scores_print_tabulate_plot_and_save_themselves(finished_run, bars_file, tmp_path):
    predictor = capsnet.load(finished_run)
    scores = predictor.evaluate(bars_file)
    assert scores["accuracy"] == predictor.results["test"]["accuracy"] == scores.to_pandas().value["accuracy"]
    assert f"{scores['accuracy']:.1%}"[:-1] in repr(scores)
    assert len(scores.plot().axes) == len(scores.overall())
    scores.save(tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["accuracy"] == scores["accuracy"]


@pytest.mark.parametrize("model", ["voting", "caps-unet"])
@pytest.mark.parametrize("source", ["list.csv", "links"])
def test_inputs_that_a_table_or_a_link_leads_to_are_not_replaced(tmp_path, capsys, model, source):
    (folder := tmp_path / "images").mkdir()
    Image.open(STORED / "keys.png").save(folder / "a.jpg")
    (tmp_path / "list.csv").write_text("file\nimages/a.jpg\n")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a.jpg").symlink_to(folder / "a.jpg")
    before = written(folder)
    command = ["predict", str(STORED / f"{model}.safetensors"), str(tmp_path / source), "--overwrite", "--out"]
    assert run([*command, str(folder)]) == 2
    assert "which holds" in capsys.readouterr().err
    assert written(folder) == before
    assert [run([*command, str(tmp_path / "answers")]) for _ in range(2)] == [0, 0]


def test_a_table_is_not_saved_under_another_formats_name(tmp_path):
    result = capsnet.load(STORED / "sabour.safetensors")(np.load(STORED / "data.npz")["x_test"])
    with pytest.raises(CapsnetError, match="written as CSV"):
        result.save(tmp_path / "answers.json")


def test_an_rgba_array_is_one_image_and_a_tensor_may_be_bgr():
    detector, image = capsnet.load(STORED / "voting.safetensors"), Image.open(STORED / "keys.png").convert("RGBA")
    rgba, expected = np.array(image), detector.detect(image.convert("RGB"), min_score=0.2)
    assert expected[0]["objects"]
    assert detector.detect(rgba, min_score=0.2) == expected
    assert detector.detect(rgba[..., [2, 1, 0, 3]], min_score=0.2, bgr=True) == expected
    assert (
        detector.detect(torch.tensor(rgba[..., [2, 1, 0]]).permute(2, 0, 1) / 255, min_score=0.2, bgr=True) == expected
    )
