"""Scoring a trained model on data, with the samples that it trained on told apart."""

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch

from capsnet.data.dataset.loading import LabelledData, load_for_evaluation
from capsnet.data.dataset.samples import Samples
from capsnet.errors import CapsnetError, unknown_name
from capsnet.files import PathLike
from capsnet.inference.predictor import Ensemble, Predictor, as_one, load
from capsnet.tasks.base import Scores, full_scores
from capsnet.tasks.classification.finding import for_finding
from capsnet.tasks.forward import Progress, reading_options
from capsnet.tasks.registry import get_task

_SPLITS = ("train", "val", "test", "all")


def evaluate(
    run: Predictor | Ensemble | PathLike,
    data: Any,
    *,
    split: str | None = None,
    upright: bool = False,
    progress: Progress | None = None,
    **reading: object,
) -> Scores:
    """Score a run on the test split of `data` if it has one, else on every sample that training did not see.

    Args:
        run: A predictor, an ensemble, or what `capsnet.load` takes.
        data: Labelled data, as for `train`. Its classes are matched by name.
        split: Score "train", "val", "test" or "all" instead. `seen_in_training` and `warnings` say what was seen.
        upright: For a pose model: no object is turned.
        progress: It is called with a label, the amount done and the total.
        **reading: How to read the files: the fields of `capsnet.data.DataOptions` that `capsnet predict` takes.

    Returns:
        Each score by name, with its 95% interval under "intervals", as `capsnet evaluate --json` prints them.
    """
    if split is not None and split not in _SPLITS:
        raise unknown_name("split", split, _SPLITS)
    predictor = run if isinstance(run, Predictor | Ensemble) else load(run)
    read: dict[object, tuple[str, Samples]] = {}
    for member in predictor.members:
        if member.preprocessing not in read:
            read[member.preprocessing] = _chosen(read_labelled(data, member, reading, progress), split)
    name, samples = next(iter(read.values()))
    views = [(for_finding(one, upright=upright), read[one.preprocessing][1]) for one in predictor.members]
    seen = np.any([np.isin(view.fingerprints, prints) for member, view in views for prints in _seen(member)], axis=0)

    rows, warnings = np.arange(len(samples)), list(samples.warnings)
    if split is None and name != "test" and not seen.all():
        rows, name = rows[~seen], "unseen"
        if seen.any():
            warnings.append(f"Left out {seen.sum():,} samples that the model trained or was chosen on.")
    if count := int(seen[rows].sum()):
        warnings.append(
            f"{count:,} of {len(rows):,} samples were seen in training or validation, so the score is too high."
        )
    if name != "test" and not all(member.seen for member in predictor.members):
        warnings.append("The model file does not record its training samples, so any that are here are scored too.")
    task = get_task(predictor.task)
    outputs = torch.stack([task.outputs(member.model, view.subset(rows), progress) for member, view in views]).mean(0)
    scores = full_scores(task, as_one(predictor), outputs, samples.subset(rows))
    return scores | {"split": name, "seen_in_training": count, "warnings": warnings}


def read_labelled(
    data: Any, model: Predictor, reading: dict[str, object], progress: Progress | None = None
) -> dict[str, Samples]:
    """The data's own splits, or "all", read and prepared as the model's training data was."""
    if isinstance(data, LabelledData):
        raise CapsnetError("evaluate prepares the data as the model needs it. Give its path, its name or (X, y).")
    as_trained = get_task(model.task).reading_options(model)
    remembered = {name: value for name, value in as_trained.items() if name not in reading}
    options = replace(reading_options(reading), **remembered)  # type: ignore[arg-type]
    try:
        return load_for_evaluation(data, model.preprocessing, model.classes, model.task, options, progress=progress)
    except CapsnetError as error:
        flags = " ".join(f"--{n.replace('_', '-')} {value!r}" for n, value in model.columns.items() if n in remembered)
        if not flags:
            raise
        raise CapsnetError(f"{error} (It was read as in training, with {flags}.)") from None


def _seen(member: Predictor) -> list[np.ndarray]:
    return [np.empty(0, np.uint64), *member.seen.values()]


def _chosen(splits: dict[str, Samples], asked: str | None) -> tuple[str, Samples]:
    name = asked or ("test" if "test" in splits else "all")
    if name == "all":
        return name, reduce(Samples.join, splits.values())
    if name not in splits:
        raise CapsnetError(
            f"The data has no {name} split. Leave --split out, or choose from: {', '.join({*splits, 'all'})}."
        )
    return name, splits[name]
