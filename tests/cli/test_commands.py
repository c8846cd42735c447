import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import capsnet
from capsnet.cli.app import app
from tests import tiny


def save_pictures(folder, count=3):
    folder.mkdir()
    for number, picture in enumerate(tiny.bars(count, seed=6)[0]):
        Image.fromarray(picture).save(folder / f"{number}.png")
    return folder


def test_train_says_what_it_chose_and_names_a_command_that_works(capsnet_command, bars_file):
    status, output, remarks = capsnet_command("train", bars_file, *tiny.FLAGS, "--epochs", 2, "--iterations", 2)
    assert status == 0
    assert "dynamic routing in 2 iterations" in remarks
    assert "Epoch 2 of 2" in remarks
    assert "Test, 30 samples" in output
    advice = next(line for line in output.splitlines() if "capsnet evaluate" in line)
    status, again, _ = capsnet_command(*shlex.split(advice)[1:])
    assert status == 0
    assert again.splitlines()[1] in output


def test_json_is_all_that_goes_to_standard_output(capsnet_command, bars_file):
    trained = json.loads(capsnet_command("train", bars_file, "--out", "r", *tiny.FLAGS, "--steps", 2, "--json")[1])
    scores = json.loads(capsnet_command("evaluate", "r", bars_file, "--json")[1])
    assert (scores["samples"], scores["accuracy"]) == (30, trained["test"]["accuracy"])
    found = json.loads(capsnet_command("inspect", bars_file, "--json")[1])
    assert (found["samples"], found["shape"], found["classes"]) == (150, [1, 12, 12], list(tiny.NAMES))
    assert list(json.loads(capsnet_command("models", "--json")[1])["models"]) == capsnet.list_models()


def test_predict_as_text_json_and_csv(capsnet_command, finished_run, tmp_path):
    folder = save_pictures(tmp_path / "new")
    assert [line.split()[1] for line in capsnet_command("predict", finished_run, folder)[1].splitlines()] == list(
        tiny.NAMES
    )
    lines = capsnet_command("predict", finished_run, folder / "1.png", folder / "0.png", "--json")[1].splitlines()
    first = json.loads(lines[0])
    assert (len(lines), first["input"], first["label"]) == (2, str(folder / "1.png"), "down")
    assert max(first["scores"], key=first["scores"].get) == "down"
    assert capsnet_command("predict", finished_run, folder, "--out", "labels.csv")[:2] == (0, "")
    assert [row["label"] for row in csv.DictReader(Path("labels.csv").read_text().splitlines())] == list(tiny.NAMES)
    status, _, remarks = capsnet_command("predict", finished_run, folder, "--out", "labels.csv")
    assert (status, "--overwrite" in remarks) == (2, True)


def test_an_unreadable_input_fails_predict_unless_it_is_skipped_aloud(capsnet_command, finished_run, tmp_path):
    folder = save_pictures(tmp_path / "new")
    (folder / "1.png").write_bytes((folder / "1.png").read_bytes()[:60])
    status, output, remarks = capsnet_command("predict", finished_run, folder)
    assert (status, len(output.splitlines()), "1.png" in remarks) == (2, 2, True)
    status, output, remarks = capsnet_command("predict", finished_run, folder, "--skip-unreadable")
    assert (status, len(output.splitlines())) == (0, 2)
    assert "1.png" in remarks


def test_several_runs_are_an_ensemble(capsnet_command, finished_run, bars_file, tmp_path):
    tiny.train(bars_file, "other", seed=1)
    ensemble, folder = capsnet.load_ensemble([finished_run, "other"], device="auto"), save_pictures(tmp_path / "new", 1)
    line = json.loads(capsnet_command("predict", finished_run, "other", folder, "--json")[1])
    assert list(line["scores"].values()) == pytest.approx(ensemble.predict(folder).scores[0].tolist())
    scores = json.loads(capsnet_command("evaluate", finished_run, "other", bars_file, "--json")[1])
    assert scores == capsnet.evaluate(ensemble, bars_file)


def test_export_writes_a_checked_file(capsnet_command, finished_run):
    assert (
        json.loads(capsnet_command("export", finished_run, "--out", "m.onnx", "--json")[1])["largest_difference"] < 1e-4
    )
    assert b"slanted" in Path("m.onnx").read_bytes()


@pytest.mark.slow
def test_the_demo_falls_back_to_digits_and_spares_an_earlier_demo(capsnet_command, monkeypatch):
    monkeypatch.delenv("CAPSNET_DATA", raising=False)
    Path("runs/demo").mkdir(parents=True)
    status, output, remarks = capsnet_command("demo", "--epochs", 1)
    assert status == 0
    assert "uses the built-in `digits`" in remarks
    assert "capsnet evaluate runs/demo-2 digits" in output
    assert re.search(r"In 4 new scenes it found \d+% of the 32 keys", output)
    assert "drawn by capsnet" in remarks
    assert len(list(Path("runs/demo-2/keys/found").iterdir())) == 4
    assert Path("runs/demo-2/explain.html").read_text("utf-8").count('"sliders"') == 10
    assert (Path(__file__).parents[2] / output.split()[-1]).is_file()


def test_a_name_cannot_drive_the_terminal(capsnet_command):
    x, y = tiny.bars()
    np.savez("odd.npz", x_train=x, y_train=np.array(["[bold]a", "b\x1b[2J", ":cat:"])[y])
    _, output, remarks = capsnet_command("train", "odd.npz", *tiny.FLAGS, "--steps", 1)
    assert "\x1b" not in output + remarks
    assert all(name in remarks for name in ("[bold]a", "b\\x1b[2J", ":cat:"))


@pytest.fixture
def _faulty_files(run_copy, tmp_path):
    (tmp_path / "idx").mkdir()
    (tmp_path / "idx/train-images-idx3-ubyte").write_bytes(bytes([0, 0, 8, 3, 0, 0, 0, 9, 0, 0, 0, 4, 0, 0, 0, 4, 1]))
    (tmp_path / "idx/train-labels-idx1-ubyte").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 9, *[0, 1, 2] * 3]))
    (tmp_path / "cut.safetensors").write_bytes((run_copy / "model.safetensors").read_bytes()[:-9])
    np.save(tmp_path / "volumes.npy", np.zeros((2, 7, 8, 9, 5), np.uint8))


@pytest.mark.usefixtures("_faulty_files")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train nowhere", "nowhere"),
        ("train idx", "train-images-idx3-ubyte"),
        ("train digits --model smal", "Did you mean 'small'"),
        ("train digits --routing fast", "no routing rule"),
        ("train digits --epoch 2", "--epoch"),
        ("train digits --epochs two", "two"),
        ("train digits --iterations 0", "iterations cannot be 0"),
        ("train digits --size 0", "--size"),
        ("train digits --size 16 --model sabour", "at least 17×17"),
        ("train digits --config nowhere.toml", "nowhere.toml"),
        ("train affine:digits --folds 2", "several folds"),
        ("train digits --devices 0", "--devices"),
        ("train digits --out run", "already holds a run"),
        ("train digits --out volumes.npy", "not a folder"),
        ("train digits --out volumes.npy/run", "Cannot write"),
        ("evaluate nowhere digits", "no run or model file"),
        ("evaluate idx digits", "holds no model.safetensors"),
        ("evaluate cut.safetensors digits", "damaged"),
        ("evaluate run digits", "class"),
        ("evaluate run", "DATA"),
        ("predict run volumes.npy", "volumes.npy"),
        ("predict run nowhere.png", "nowhere.png"),
        ("export run --out nowhere/m.onnx", "no folder nowhere"),
        ("export run --out run/model.safetensors --overwrite", "which this command reads"),
        ("predict run ~nobody-at-all/x.png", "x.png"),
        ("predict run digits --size 9", "--size"),
        pytest.param(f"train digits --out {'x' * 300}", "too long", id="long path"),
        ("train digits --learning-rate 1e40", "learning_rate cannot be"),
        ("trian digits", "train"),
    ],
)
def test_the_users_mistake_gives_a_short_message_and_status_2(capsnet_command, words, message):
    status, output, remarks = capsnet_command(*words.split())
    error = remarks[remarks.index("Error: ") :]
    assert (status, output) == (2, "")
    assert message in error
    assert len(error) < 400


@pytest.mark.parametrize("command", [name for name in app if not name.startswith("-")])
def test_every_command_has_help(capsnet_command, command):
    status, output, _ = capsnet_command(command, "--help")
    assert (status, f"capsnet {command}" in output) == (0, True)


@pytest.mark.parametrize(
    ("typed", "meant"), [("--freeze", "--fine-tune"), ("--lr=0.1", "--learning-rate"), ("--no-flip", "--mirror")]
)
def test_another_librarys_flag_points_to_the_one_that_does_its_job(typed, meant, capsnet_command):
    status, _, remarks = capsnet_command("train", "digits", typed)
    assert (status, meant in remarks) == (2, True)
    with pytest.raises(capsnet.CapsnetError, match="done by 'patience'"):
        capsnet.train("digits", early_stopping=3)


def test_plain_ascii_is_not_said_to_be_in_another_encoding(capsnet_command):
    Path("a.csv").write_text("a,b,c,label\n" + "".join(f"{n % 7},{n % 5},{n * 0.3},{'xy'[n % 2]}\n" for n in range(40)))
    status, output, _ = capsnet_command("inspect", "a.csv")
    assert (status, "Unicode" in output) == (0, False)
