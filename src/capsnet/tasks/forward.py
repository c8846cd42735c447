"""A trained model, and giving it samples: read as it needs them, and a batch at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from capsnet.data.dataset.inputs import Input, each_input, read_inputs
from capsnet.data.dataset.samples import Samples
from capsnet.data.dataset.seen import Seen
from capsnet.data.formats.manifest import Progress as Progress
from capsnet.data.options import DataOptions, ReadingOptions
from capsnet.data.preprocess.preprocessing import Preprocessing
from capsnet.data.store import Array
from capsnet.models import Model
from capsnet.settings import parse_settings

Label = str | int

_BATCH_VALUES = 2**19
_LARGEST_BATCH = 128


@dataclass(kw_only=True, eq=False)
class TrainedModel:
    """What a model file holds.

    Attributes:
        model: A `Model`, of the task's `model_type`.
        classes: The classes' names, in the order of the model's outputs.
        task: The task's name.
        preprocessing: What turns a file into an input.
        thresholds: The score from which each class counts as present.
        error_threshold: The reconstruction error above which an input is out of distribution.
        columns: The options that named a table's labels, splits and groups.
        legend: What the task must know of the training labels beside the classes, such as the values of the masks.
        trained_on: The name of the training data. It is kept in the run, and not in the model file.
        origin: That data's path or catalogue name. It is kept in the run too.
        seen: What tells the samples that it was trained or chosen on. It is kept in the run too.
    """

    model: Any
    classes: tuple[Label, ...]
    task: str
    preprocessing: Preprocessing
    thresholds: tuple[float, ...] | None = None
    error_threshold: float | None = None
    columns: dict[str, str] = field(default_factory=dict)
    legend: dict[str, Any] = field(default_factory=dict)
    trained_on: str = ""
    origin: str = ""
    seen: Seen = field(default_factory=Seen, repr=False)


class Inputs:
    """What was given to `predict`, which a task may read more than once, and at several sizes.

    With `keep_going`, inputs that cannot be read are left out, and named in `Samples.unreadable`.
    """

    def __init__(
        self, source: Any, reading: Mapping[str, object], progress: Progress | None = None, keep_going: bool = False
    ) -> None:
        self.source = list(source) if isinstance(source, Iterator) else source
        self.options = reading_options(reading)
        self.progress = progress
        if keep_going:
            self.options = replace(self.options, skip_unreadable=True)

    def read(self, preprocessing: Preprocessing, edit: Callable[[Array], Array] | None = None) -> Samples:
        return read_inputs(self.source, preprocessing, self.options, progress=self.progress, edit=edit)

    def each(self, preprocessing: Preprocessing, read: Callable[[Any, Preprocessing], Any]) -> Iterator[Input]:
        """One at a time and at their own size. `read` is `read_original` or `read_whole`."""
        return each_input(self.source, preprocessing, self.options, self.progress, read=read)


def reading_options(values: Mapping[str, object]) -> DataOptions:
    return DataOptions(**vars(parse_settings(ReadingOptions, values, "option")))


def evaluating(model: Any) -> Any:
    """`model.eval()`, which is slow to change nothing."""
    return model.eval() if any(layer.training for layer in model.modules()) else model


def batch_size(model: Model) -> int:
    return max(1, min(_LARGEST_BATCH, _BATCH_VALUES // math.prod(model.input_shape)))


def input_batches(
    model: Model, samples: Samples, progress: Progress | None = None, label: str = "Scoring"
) -> Iterator[Tensor]:
    """The samples in order, on the model's device. The model is left in evaluation mode."""
    model.eval()
    for indices in torch.arange(len(samples)).split(batch_size(model)):
        yield samples.take(indices).to(model.input_mean)
        if progress and len(indices):
            progress(label, int(indices[-1]) + 1, len(samples))


def targets_of(samples: Samples) -> Tensor:
    assert samples.targets is not None, "training and evaluation load labelled samples only"
    return samples.targets


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Outputs one after another. Those with fewer entries for each sample, such as objects, are padded with zeros."""
    shape = np.max([part.shape[1:] for part in parts], axis=0).tolist() if parts else []
    outputs, start = torch.zeros(sum(map(len, parts)), *shape), 0
    for part in parts:
        outputs[(slice(start, start := start + len(part)), *map(slice, part.shape[1:]))] = part
    return outputs


def spread(samples: Samples, most: int) -> Samples:
    """Up to `most` samples from all over the set, the same on every run."""
    return samples.subset(np.sort(np.random.default_rng(0).permutation(len(samples))[:most]))
