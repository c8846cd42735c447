"""The runs behind docs/pose.md, and the baselines that only it needs."""

import dataclasses
import math
import time
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

import capsnet
from capsnet.cli.app import app
from capsnet.data import DataOptions, load_data
from capsnet.models import CapsuleModel
from capsnet.models.base import Batch
from capsnet.models.cnn import CNN
from capsnet.nn.geometric.poses import make_poses, place_at


class TurnedCNN(CNN):
    """A CNN that sees every training image turned through any angle. `--rotate` would leave half of them upright."""

    recipe = CNN.recipe._replace(augmentation={})
    log_zoom = 0.0

    def training_loss(self, batch: Batch, reconstruction_weight: float) -> Tensor:
        right, down, turn, log_scale = batch.x.new_empty(4, len(batch.x)).uniform_(-1, 1)
        poses = make_poses(2 * right, 2 * down, math.pi * turn, self.log_zoom * log_scale)
        turned = place_at(batch.x, poses, self.input_shape[1:])
        return super().training_loss(dataclasses.replace(batch, x=turned), reconstruction_weight)


capsnet.register_model("turned-cnn", TurnedCNN)

_DEEPER = "[[32,[[5,5],[2,2]]],[32,[[3,3],[1,1]]],[64,[[3,3],[2,2]]],[64,[[3,3],[1,1]]],[64,[[3,3],[1,1]]]]"
_CNN = f"--val-fraction 0.02 --model-options.head dense --model-options.stages {_DEEPER} --model"
_LOCAL_CNN = "--model cnn --epochs 5 --model-options.primary_window [[1,1],[1,1]] --model-options.stages"


class Pooled(NamedTuple):
    """The run called "pose" with pooling in place of its routing, trained on for some steps to suit that."""

    steps: int


RUNS: dict[str, dict[str, str | Pooled]] = {
    "mnist": {
        "pose": "pretrained:mnist-pose",
        "pooled": Pooled(600),
        "CNN": f"{_CNN} cnn --epochs 1 --rotate 22.5",
        "CNN, full rotation": f"{_CNN} turned-cnn --epochs 6",
    },
    "fashion-mnist": {
        "pose": "--model pose --epochs 1 --val-fraction 0.02",
        "pooled": Pooled(400),
        "CNN": f"{_CNN} cnn --epochs 1 --rotate 22.5",
        "CNN, full rotation": f"{_CNN} turned-cnn --epochs 3",
    },
    "faces": {
        "pose with parts": "--config pose-parts --epochs 6 --model-options.parts 4 --model-options.tolerance 3.5",
        "CNN, pooled parts": f"{_LOCAL_CNN} [[16,[[7,7],[2,2]]],[32,[[3,3],[1,1]]]]",
        "CNN, pooled pieces": f"{_LOCAL_CNN} [[16,[[7,7],[2,2]]],[32,[[1,1],[1,1]]]]",
    },
}


def trained(folder: Path, data: str, name: str) -> capsnet.Predictor:
    """The run, which is trained first if the folder does not hold it."""
    how, run = RUNS[data][name], folder / data / name.replace(",", "").replace(" ", "-")
    if isinstance(how, str) and how.startswith("pretrained:"):
        return capsnet.load(how)
    if not (run / "results.json").exists():
        start = time.process_time()
        if isinstance(how, Pooled):
            model = _pooling(trained(folder, data, "pose").model)
            held_out = dataclasses.replace(load_data(data, DataOptions(val_fraction=0.01)), test=None)
            capsnet.train(held_out, run, model=model, steps=how.steps, learning_rate=0.003, resume=True)
        else:
            app(["train", data, "--out", str(run), "--resume", *how.split()])
        print(f"{data}, {name}: trained in {time.process_time() - start:.0f} s of processor time", flush=True)
    return capsnet.load(run)


def _pooling(routed: CapsuleModel) -> CapsuleModel:
    options = vars(routed.options) | {"routing": "uniform"}
    pooled = capsnet.create_model("pose", input_shape=routed.input_shape, num_classes=routed.num_classes, **options)
    pooled.load_state_dict(routed.state_dict())
    return pooled
