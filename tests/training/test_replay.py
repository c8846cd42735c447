"""Training from CUDA graphs. All but the choice of what may be replayed needs a card."""

import signal

import pytest
import torch

import capsnet
from capsnet.training.callbacks import Stopped
from capsnet.training.run import replay
from tests import blobs, scenes, tiny

on_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
CLASSIFIERS = ["small", "efficient", "deep", "matrix", "cnn", "pose", "framed-pose"]
MODELS = [*CLASSIFIERS, "voting", "centernet", "outlines", "caps-unet", "volumes"]


class StopAtOnce(capsnet.Callback):
    def on_step(self, step, loss):
        signal.raise_signal(signal.SIGTERM)


def job(name, folder):
    """The data and the options of a run of 30 steps."""
    options = {"steps": 30, "device": "cuda", "verbose": False}
    if name in CLASSIFIERS:
        return tiny.marks(), options | {"model": name, "model_options": tiny.NARROW[name], "batch_size": 8}
    if name in ("voting", "centernet"):
        return scenes.write_coco(folder, scenes.write_scenes(folder)), options | {"model": name}
    (blobs.write_scans if name == "volumes" else blobs.write_pairs)(folder)
    return folder, options | ({"task": "detection"} if name == "outlines" else {})


@pytest.fixture
def replays(monkeypatch):
    counted, original = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: counted.append(1) or original(graph))
    return counted


@on_a_card
@pytest.mark.parametrize("name", MODELS)
def test_replayed_eager_and_resumed_runs_end_bit_for_bit_the_same(name, tmp_path, monkeypatch, replays, no_reports):
    data, options = job(name, tmp_path / "data")
    capsnet.train(data, tmp_path / "replayed", **options)
    assert len(replays) > 45  # two for each step, but for the first few
    with pytest.raises(Stopped):
        capsnet.train(data, tmp_path / "resumed", **options, callbacks=[StopAtOnce()])
    capsnet.train(data, tmp_path / "resumed", resume=True, verbose=False)
    monkeypatch.setattr(replay, "_EAGER_CALLS", 100)
    capsnet.train(data, tmp_path / "eager", **options)
    for other in ("eager", "resumed") if name != "framed-pose" else ():  # its decoder's gradient adds atomically
        assert tiny.same_tensors(*(tmp_path / run / "checkpoint.safetensors" for run in ("replayed", other))), other
    assert not torch.are_deterministic_algorithms_enabled()


@on_a_card
@pytest.mark.parametrize("factor", [lambda x: float(x.sum()), lambda x: float(torch.rand(()))], ids=["waits", "draws"])
def test_work_that_needs_the_host_is_not_replayed(factor, replays):
    function = replay.Replayed(lambda tensors: tensors["x"] * factor(tensors["x"]), [])
    with replay.training_on(torch.device("cuda")):
        results = [float(function({"x": torch.full((), float(n), device="cuda")})) / n for n in range(1, 6)]
    assert len(set(results)) == 5
    assert not replays


@on_a_card
def test_a_replay_counts_as_a_change_to_its_tensors(replays):
    total = torch.zeros((), device="cuda")
    function = replay.Replayed(lambda tensors: total.add_(tensors["x"]), [total])
    with replay.training_on(total.device):
        for n in range(5):
            before = total._version
            function({"x": torch.full_like(total, n)})
            assert total._version > before
    assert (float(total), len(replays)) == (10, 3)


def test_only_the_packages_own_code_is_replayed():
    class Counting(torch.nn.Identity):
        pass

    plain, hooked, extended = (tiny.narrow_model("small") for _ in range(3))
    hooked.classes.register_forward_hook(lambda *_: None)
    extended.extra = Counting()
    assert [replay.is_replayable(model) for model in (plain, hooked, extended)] == [True, False, False]
