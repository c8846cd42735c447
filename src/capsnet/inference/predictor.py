"""Answers from trained models."""

import os
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from capsnet.errors import CapsnetError
from capsnet.files import PathLike, user_path, write_atomically
from capsnet.inference import hub
from capsnet.inference.devices import choose_device
from capsnet.inference.model_file import MODEL_FILE, model_bytes, read_model
from capsnet.inference.pretrained import PREFIX, pretrained_file
from capsnet.tasks import Task, TrainedModel
from capsnet.tasks.forward import Inputs, Progress
from capsnet.tasks.registry import get_task


class Predicts:
    """What one model and an ensemble share."""

    task: str
    thresholds: tuple[float, ...] | None
    members: Sequence["Predictor"]

    def predict(
        self,
        inputs: Any,
        *,
        top: int | None = None,
        invert: bool = False,
        progress: Progress | None = None,
        **reading: object,
    ) -> Any:
        """Answer for new inputs, which are prepared as the training data was.

        An array holds values in the range of the training data, with channels first, last or absent.

        Args:
            inputs: Paths of files, folders, tables or arrays; PIL images; a batch as an array; or sentences.
            top: Name this many classes for each input, the longest capsule first.
            invert: Swap dark and light, as for ink on paper given to a model that learnt from light ink on black.
            progress: It is called with a label, the amount done and the total.
            **reading: How to read the files: the fields of `capsnet.data.DataOptions` that `capsnet predict` takes.
                A `pose` model also takes `min_score`, and `upright=True` if no object is turned.

        Returns:
            A classifier's `Prediction`. For other tasks, see `detect` and `segment`.
        """
        task = get_task(self.task)
        options, shared = task_options(task, reading, top=top, invert=invert), Inputs(inputs, reading, progress)
        each = [task.predict(member, shared, **options) for member in self.members]
        return each[0] if isinstance(self, Predictor) else task.combine(as_one(self), each, **options)


class Predictor(TrainedModel, Predicts):
    """A trained model with its classes and preprocessing. `capsnet.train` and `capsnet.load` return one."""

    results: dict[str, Any] | None = None  # the run's results.json, in the predictor that `train` returns

    @property
    def members(self) -> Sequence["Predictor"]:  # type: ignore[override]
        return (self,)

    def detect(self, inputs: Any, *, min_score: float | None = None, **options: Any) -> list[dict[str, Any]]:
        """Find the objects in images or videos.

        Args:
            inputs: Paths, PIL images or a batch as an array, as for `Predictor.predict`.
            min_score: The score from which an object counts, in place of the model's own threshold.
            **options: As for `predict`.

        Returns:
            For each image or frame, `{"input", "objects"}`, as `capsnet predict --json` prints it.
        """
        task = get_task(self.task)
        if not task.finds_objects(self.model):
            raise CapsnetError(f"This model is for the task {self.task}, and finds no objects. Use predict.")
        return list(task.records(self, self.predict(inputs, min_score=min_score, **options)))

    def segment(self, inputs: Any, **options: Any) -> list[np.ndarray]:
        """Give every pixel or voxel of some images or volumes its class.

        Args:
            inputs: Paths, PIL images or a batch as an array, as for `Predictor.predict`.
            **options: As for `predict`.

        Returns:
            A mask for each, at its own size and with the values that the training masks had. A NIfTI file's mask has
            that file's axes.
        """
        if "masks" not in get_task(self.task).formats:
            raise CapsnetError(f"This model is for the task {self.task}, and gives no masks. Use predict.")
        return list(self.predict(inputs, **options).masks)

    def save(self, path: PathLike) -> None:
        """Write a self-contained model file.

        Args:
            path: The file to write.
        """
        write_atomically(user_path(path, "The model file"), model_bytes(self))


class Ensemble(Predicts):
    """Several predictors that answer together, by the mean of their outputs.

    Args:
        members: Predictors with the same classes and task.
    """

    def __init__(self, members: Sequence[Predictor]) -> None:
        first = members[0]
        for number, member in enumerate(members, 1):
            if (member.classes, member.task) != (first.classes, first.task):
                raise CapsnetError(
                    f"An ensemble's runs need the same classes and task, and run {number} differs from run 1. "
                    "Give runs that were trained on the same data."
                )
        if not get_task(first.task).ensembles:
            raise CapsnetError(f"Models for the task {first.task} cannot answer as an ensemble. Give one run.")
        self.members = tuple(members)
        self.classes = first.classes
        self.task = first.task
        each = [member.thresholds for member in members if member.thresholds]
        self.thresholds = tuple(sum(same) / len(each) for same in zip(*each, strict=True)) or None


def predict_in_parts(predictor: Predicts, inputs: Any, progress: Progress | None, **options: Any) -> Iterator[Any]:
    """As `predict`, but a part at a time where the task can, so that memory stays flat."""
    if not isinstance(predictor, Predictor):
        return iter([predictor.predict(inputs, progress=progress, **options)])
    task = get_task(predictor.task)
    own = task_options(task, options, **{name: options.pop(name, None) for name in ("top", "invert")})
    return task.predict_in_parts(predictor, Inputs(inputs, options, progress), **own)


def as_one(predictor: Predicts) -> TrainedModel:
    """What a task needs to know of an ensemble: its first member, with the thresholds of all."""
    return replace(predictor.members[0], thresholds=predictor.thresholds)


def load(run: PathLike, *, device: str | torch.device = "cpu", backbone: torch.nn.Module | None = None) -> Predictor:
    """Open a trained model. No code from the file is run.

    Args:
        run: A run's folder, its model.safetensors, a model of the package's own such as "pretrained:mnist", or
            "hf:owner/name" on the Hugging Face Hub.
        device: Where the model runs; "auto" is the GPU if there is one.
        backbone: Your own module, made as for training, if the run was trained with one. If it lies on another device,
            a copy of it is moved.

    Returns:
        The predictor, in evaluation mode.
    """
    chosen = choose_device(device)
    if isinstance(backbone, torch.nn.Module) and any(t.device != chosen for t in backbone.state_dict().values()):
        backbone = deepcopy(backbone)
    trained = read_model(find_model_file(run), backbone)
    trained.model.to(chosen)
    return Predictor(**vars(trained))


def load_ensemble(runs: Sequence[PathLike], *, device: str | torch.device = "cpu") -> Ensemble:
    """Open several runs with the same classes, to answer together.

    Args:
        runs: Each is what `load` takes.
        device: Where the models run; "auto" is the GPU if there is one.

    Returns:
        The ensemble, which has `predict` and can be given to `evaluate`.
    """
    if isinstance(runs, str | os.PathLike) or not runs:
        raise CapsnetError(f"An ensemble needs a list of runs, and got {runs!r}.")
    return Ensemble([load(run, device=device) for run in runs])


def find_model_file(run: PathLike) -> Path:
    if isinstance(run, list | tuple):
        raise CapsnetError("A run is named by one path. For several, use load_ensemble.")
    if isinstance(run, str) and run.startswith(PREFIX):
        return pretrained_file(run)
    if isinstance(run, str) and run.startswith(hub.PREFIX):
        return hub.download(run, MODEL_FILE)
    if isinstance(run, torch.nn.Module):
        raise CapsnetError(
            "This is a module, which knows neither its classes nor its preprocessing. "
            "Give it those first: predictor = capsnet.wrap(module, data)."
        )
    path = user_path(run, "A run")
    if not path.exists():
        raise CapsnetError(
            f"There is no run or model file at {path}. Give the folder that `capsnet train --out` wrote, "
            f"or a model of the package's own, such as {PREFIX}mnist."
        )
    if path.is_dir() and not (path / MODEL_FILE).exists():
        raise CapsnetError(
            f"{path} holds no {MODEL_FILE}. Give the folder that `capsnet train --out` wrote. "
            "If that run stopped in its first epoch, finish it with --resume."
        )
    return path / MODEL_FILE if path.is_dir() else path


def task_options(task: Task, reading: dict[str, object], **named: object) -> dict[str, object]:
    """The options that were given for the task itself. Those among `reading` are taken out of it."""
    named |= {name: reading.pop(name) for name in (*task.predict_options, "min_score", "upright") if name in reading}
    given = {name: value for name, value in named.items() if value is not None and value is not False}
    if foreign := given.keys() - set(task.predict_options):
        raise CapsnetError(f"--{min(foreign).replace('_', '-')} does not apply to the task {task.name}. Leave it out.")
    return given
