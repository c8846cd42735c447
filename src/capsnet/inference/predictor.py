"""Answers from trained models."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from capsnet.data.inputs import read_inputs
from capsnet.data.options import DataOptions, ReadingOptions
from capsnet.data.samples import Samples
from capsnet.errors import CapsnetError
from capsnet.files import user_path
from capsnet.inference.devices import choose_device
from capsnet.inference.model_file import MODEL_FILE, TrainedModel, read_model, write_model
from capsnet.models import CapsuleModel
from capsnet.nn import CapsuleOutput
from capsnet.settings import parse_settings

Label = str | int
Progress = Callable[[str, int, int], None]
PathLike = str | os.PathLike[str]

_BATCH_VALUES = 2**19
_LARGEST_BATCH = 128


@dataclass(frozen=True, eq=False)
class Prediction:
    """The answers for N inputs."""

    labels: list[Any]  # an entry of `classes` for each input; with several labels a sample, a list of them
    scores: Tensor  # (N, J): each class capsule's length
    names: Sequence[str]  # each input's file, row or number
    poses: Tensor | None  # (N, J, E); None from an ensemble, whose members' poses have no common meaning
    warnings: Sequence[str] = ()  # the inputs that were left out


class Predictor(TrainedModel):
    """A trained model with its classes and preprocessing. `capsnet.train` and `capsnet.load` return one."""

    results: dict[str, Any] | None = None  # the run's results.json, in the predictor that `train` returns

    @property
    def members(self) -> Sequence["Predictor"]:
        return (self,)

    def predict(self, inputs: Any, *, progress: Progress | None = None, **reading: object) -> Prediction:
        """Classify paths (of files, folders, tables or arrays), PIL images, or a batch as an array.

        An array holds values in the range of the training data, with channels first, last or absent.
        `reading` takes the flags of `capsnet predict`, such as `skip_unreadable`.
        """
        options = reading_options(reading)
        samples = read_inputs(inputs, self.preprocessing, options, progress=progress)
        poses = torch.cat([output.poses.float().cpu() for output in run_batches(self.model, samples, progress)])
        scores = torch.linalg.vector_norm(poses, dim=-1)
        return Prediction(
            _labels(scores, self.classes, self.thresholds), scores, samples.names, poses, samples.warnings
        )

    def save(self, path: PathLike) -> None:
        """Write a self-contained model file."""
        write_model(user_path(path, "The model file"), self)


class Ensemble:
    """Several predictors that answer together, by the mean of their capsules' lengths."""

    def __init__(self, members: Sequence[Predictor]) -> None:
        first = members[0]
        for number, member in enumerate(members, 1):
            if (member.classes, member.task) != (first.classes, first.task):
                raise CapsnetError(
                    f"An ensemble's runs need the same classes and task, and run {number} differs from run 1. "
                    "Give runs that were trained on the same data."
                )
        self.members = tuple(members)
        self.classes = first.classes
        self.task = first.task
        each = [member.thresholds for member in members if member.thresholds]
        self.thresholds = tuple(sum(same) / len(each) for same in zip(*each, strict=True)) or None

    def predict(self, inputs: Any, *, progress: Progress | None = None, **reading: object) -> Prediction:
        """As `Predictor.predict`."""
        each = [member.predict(inputs, progress=progress, **reading) for member in self.members]
        scores = torch.stack([prediction.scores for prediction in each]).mean(0)
        return Prediction(_labels(scores, self.classes, self.thresholds), scores, each[0].names, None, each[0].warnings)


def load(run: PathLike, *, device: str | torch.device = "cpu", backbone: torch.nn.Module | None = None) -> Predictor:
    """Open a run folder, or its model.safetensors.

    Args:
        device: where the model runs; "auto" is the GPU if there is one.
        backbone: your own module, made as for training, if the run was trained with one.
    """
    trained = read_model(find_model_file(run), backbone)
    trained.model.to(choose_device(device))
    return Predictor(**vars(trained))


def load_ensemble(runs: Sequence[PathLike], *, device: str | torch.device = "cpu") -> Ensemble:
    """Open several runs with the same classes, to answer together."""
    if isinstance(runs, str | os.PathLike) or not runs:
        raise CapsnetError(f"An ensemble needs a list of runs, and got {runs!r}.")
    return Ensemble([load(run, device=device) for run in runs])


def find_model_file(run: PathLike) -> Path:
    if isinstance(run, list | tuple):
        raise CapsnetError("A run is named by one path. For several, use load_ensemble.")
    path = user_path(run, "A run")
    if not path.exists():
        raise CapsnetError(
            f"There is no run or model file at {path}. Give the folder that `capsnet train --out` wrote."
        )
    if path.is_dir() and not (path / MODEL_FILE).exists():
        raise CapsnetError(
            f"{path} holds no {MODEL_FILE}. Give the folder that `capsnet train --out` wrote. "
            "If that run stopped in its first epoch, finish it with --resume."
        )
    return path / MODEL_FILE if path.is_dir() else path


def reading_options(values: Mapping[str, object]) -> DataOptions:
    return DataOptions(**vars(parse_settings(ReadingOptions, values, "option")))


def run_batches(model: CapsuleModel, samples: Samples, progress: Progress | None = None) -> Iterator[CapsuleOutput]:
    """The model's outputs in evaluation mode, batch by batch."""
    model.eval()
    size = max(1, min(_LARGEST_BATCH, _BATCH_VALUES // math.prod(samples.shape)))
    for indices in torch.arange(len(samples)).split(size):
        with torch.no_grad():
            output = model(samples.take(indices).to(model.input_mean))
        if progress and len(indices):
            progress("Scoring", int(indices[-1]) + 1, len(samples))
        yield output


def lengths_of(model: CapsuleModel, samples: Samples, progress: Progress | None = None) -> Tensor:
    """The class capsules' lengths, (N, J), on the CPU."""
    return torch.cat([output.lengths for output in run_batches(model, samples, progress)]).float().cpu()


def _labels(scores: Tensor, classes: Sequence[Label], thresholds: Sequence[float] | None) -> list[Any]:
    if not scores.isfinite().all():
        raise CapsnetError("The model's answer is not finite. Check that the inputs are like the training data.")
    if thresholds is None:
        return [classes[index] for index in scores.argmax(1).tolist()]
    present = (scores.double() >= torch.tensor(thresholds, dtype=torch.float64)).tolist()
    return [[name for name, there in zip(classes, row, strict=True) if there] for row in present]
