"""Inputs that break capsule code written for MNIST. Each trains and predicts with the default model."""

from dataclasses import replace

import numpy as np
import pytest

import capsnet


@pytest.mark.parametrize(
    ("shape", "classes", "options", "model_shape"),
    [
        ((16, 16), 2, {}, (1, 16, 16)),
        ((60, 80, 3), 3, {}, (3, 60, 80)),
        ((48, 48, 3), 68, {}, (3, 48, 48)),
        ((227, 227, 3), 196, {}, (3, 64, 64)),
        ((227, 227, 3), 2, {"size": 227}, (3, 227, 227)),
        ((64, 64, 20), 2, {}, (1, 47, 47, 15)),
        ((11, 11, 103), 9, {}, (103, 11, 11)),
        ((3, 200), 2, {"layout": "CL"}, (3, 200)),
    ],
    ids=str,
)
def test_it_trains_and_predicts(shape, classes, options, model_shape):
    labels = np.arange(max(12, 2 * classes)) % classes
    x = np.random.default_rng(0).integers(0, 256, (len(labels), *shape), dtype=np.uint8)
    predictor = capsnet.train((x, labels), steps=2, batch_size=4, test_fraction=0, verbose=False, **options)
    scores = predictor.predict(x[:2]).scores
    assert predictor.model.input_shape == model_shape
    assert scores.shape == (2, classes)
    assert 0 < scores.min() < scores.max() < 1


def test_a_last_batch_of_one_sample():
    data = capsnet.data.load_data("digits")
    data = replace(data, train=data.train.subset(slice(33)), test=data.test.subset(slice(129)))
    results = capsnet.train(data, epochs=1, batch_size=32, verbose=False).results
    assert (results["steps"], results["test"]["samples"]) == (2, 129)


def test_classes_with_no_sample_held_out_give_a_model_and_a_report(tmp_path):
    data = capsnet.data.load_data("digits")
    data = replace(data, train=data.train.subset(slice(32)), val=data.val.subset(slice(0)), test=None)
    predictor = capsnet.train(data, tmp_path, steps=2, verbose=False)
    assert (predictor.results["val"], predictor.error_threshold) == (None, None)
    assert "No sample was held out" in (tmp_path / "report.html").read_text()
