"""A run loses no file, flatters no score, and says when its model is of no use."""

import json
import re
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import capsnet
from capsnet import CapsnetError
from capsnet.data import load_data
from capsnet.errors import Failure
from capsnet.models.small import Small
from capsnet.tasks.classification.task import SingleLabel
from capsnet.training.api import Processes, RunContext, RunFolder, fit
from capsnet.training.config.arguments import asked_options
from capsnet.training.config.options import Options
from capsnet.training.config.plan import usual_augmentation
from capsnet.training.display import Display
from capsnet.training.run.machine import check_batch_fits
from tests import tiny

pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.mark.parametrize("name", ["predictions.csv", "fold-2/notes.txt"])
def test_folds_replace_nothing_unasked(tmp_path, name):
    (mine := tmp_path / name).parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    for resume in (False, True):
        with pytest.raises(CapsnetError, match="--overwrite"):
            tiny.train(out=tmp_path, folds=2, resume=resume)
    assert mine.read_text() == "mine"


def test_overwriting_spares_what_only_looks_like_folds(run_copy):
    (run_copy / "fold-1").mkdir()
    (run_copy / "predictions.csv").write_text("mine")
    tiny.train(out=run_copy, overwrite=True, epochs=1)
    assert (run_copy / "predictions.csv").read_text() == "mine"
    assert (run_copy / "fold-1").is_dir()


def test_not_even_overwrite_replaces_an_input(run_copy):
    before = (run_copy / "model.safetensors").read_bytes()
    for start in (run_copy, run_copy / "model.safetensors"):
        with pytest.raises(CapsnetError, match="--out is"):
            tiny.train(out=run_copy, start_from=start, model_options=None, overwrite=True)
    (table := run_copy / "predictions.csv").write_text("a,label\n1,x")
    with pytest.raises(CapsnetError, match="which this command reads"):
        tiny.train(table, run_copy, folds=2, overwrite=True)
    assert (run_copy / "model.safetensors").read_bytes() == before


def test_a_run_may_lie_beside_its_data(tmp_path):
    assert tiny.train(tiny.save_bars(tmp_path / "bars.npz"), tmp_path, epochs=1).results["test"]["samples"] == 30


def test_a_run_inside_its_data_is_no_class_of_it(tmp_path):
    for number, (image, label) in enumerate(zip(*tiny.bars(24), strict=True)):
        (tmp_path / tiny.NAMES[label]).mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / tiny.NAMES[label] / f"{number}.png")
    tiny.train(tmp_path, tmp_path / "runs/a", epochs=1)
    Image.fromarray(image).save(tmp_path / "runs/a/heat.png")
    assert tiny.train(tmp_path, tmp_path / "runs/a", epochs=1, resume=True).classes == tuple(tiny.NAMES)


def test_folds_answer_each_sample_of_their_tests_once(monkeypatch):
    answered, infer = [], SingleLabel.infer

    def counting(self, trained, samples, *others):
        answered.append(len(samples))
        return infer(self, trained, samples, *others)

    monkeypatch.setattr(SingleLabel, "infer", counting)
    monkeypatch.setattr(SingleLabel, "diagnose", lambda *_: [])
    data = load_data(tiny.bars())
    tiny.train(data, folds=2, epochs=1)
    runs = [*data.folds(2, 0), data]
    assert answered == [size for run in runs for size in (len(run.val), len(run.val), len(run.test))]


def test_what_the_first_model_saw_is_in_no_score(finished_run, bars_file):
    options = {"start_from": finished_run, "model_options": None, "epochs": 1}
    results = tiny.train(bars_file, **options).results
    assert (results["val"], results["test"]["samples"]) == (None, 30)
    with pytest.raises(CapsnetError, match="too little to score"):
        tiny.train(bars_file, folds=2, **options)


def test_folds_score_only_what_the_first_model_never_saw(finished_run, tmp_path):
    (x, y), (new_x, new_y) = tiny.bars(120), tiny.bars(60, seed=7)
    data = np.concatenate([x, new_x]), tiny.NAMES[np.concatenate([y, new_y])]
    tiny.train(data, tmp_path, start_from=finished_run, model_options=None, epochs=1, folds=2, test_fraction=0)
    rows = (tmp_path / "predictions.csv").read_text().splitlines()[1:]
    assert sorted(int(re.search(r"\d+", row)[0]) for row in rows) == list(range(120, 180))


def test_a_failure_that_no_score_shows_is_an_error_but_a_study_can_read_it(monkeypatch, tmp_path):
    monkeypatch.setattr(SingleLabel, "diagnose", lambda *_: ["Odd.", Failure("It finds nothing.")])
    data = load_data(tiny.bars())
    assert tiny.train(data, epochs=1).results["failure"] == "It finds nothing."
    unjudged = replace(data, val=data.val.subset(slice(0)), test=None)
    with pytest.raises(CapsnetError, match=r"run failed\. It finds nothing"):
        tiny.train(unjudged, tmp_path / "a", epochs=1)
    assert json.loads((tmp_path / "a/results.json").read_text())["failure"] == "It finds nothing."
    context = RunContext(processes=Processes(torch.device("cpu")))
    results = fit(unjudged, Options(steps=1, model_options=tiny.MODEL_OPTIONS), RunFolder(tmp_path / "b"), context)[0]
    assert (results["failure"], results["warnings"][-2:]) == ("It finds nothing.", ["Odd.", "It finds nothing."])


def test_a_run_far_shorter_than_usual_is_undertrained_unless_it_has_learnt(finished_run):
    results = tiny.train(epochs=1, learning_rate=1e-9).results
    assert re.search(r"had 5 of the \d+ steps", results["undertrained"])
    assert tiny.train(epochs=10, learning_rate=1e-9).results["undertrained"] is None
    learnt = json.loads((finished_run / "results.json").read_text())
    assert (learnt["undertrained"], learnt["failure"]) == (None, None)


def test_a_models_own_augmentation_leaves_hounsfield_units_alone():
    x, y = tiny.bars()
    recipe = Small.recipe._replace(augmentation={"contrast": 0.2})
    ct = load_data((x.astype(np.int16) * 6 - 1024, y), capsnet.data.DataOptions(window="lung"))
    assert [usual_augmentation(data, 20, 0, recipe).contrast for data in (load_data((x, y)), ct)] == [0.2, 0]


def test_an_earlier_releases_config_splits_as_its_run_did(tmp_path):
    (tmp_path / "config.toml").write_text("exact_duplicates = true")
    assert asked_options({}, tmp_path / "config.toml").data_version == 1


def test_a_log_gets_a_line_of_progress_now_and_then(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr("capsnet.training.display.time.monotonic", lambda: now[0])
    with Display() as display:
        for done in range(1, 51):
            now[0] = done
            display.progress("Reading", done, 50)
    lines = capsys.readouterr().err.splitlines()
    assert [line.split("  ")[0] for line in lines] == [f"Reading: {done} of 50" for done in (16, 32, 48)]


def test_judging_the_memory_of_a_batch_frees_it():
    weight, kept = torch.ones(3, requires_grad=True), []

    def loss_of(size):
        hidden = (weight * torch.ones(size, 3)).exp()
        kept.append(weakref.ref(hidden))
        return hidden.sum()

    check_batch_fits(tiny.narrow_model("small"), loss_of, 4, 1, 1)
    assert [one() for one in kept] == [None] * 3
