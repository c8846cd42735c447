"""All that the trainer, the predictor and the commands ask of a task."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsnet.data import Preprocessing, Samples, Targets
from capsnet.data.preprocess.augmentation import Augmentation
from capsnet.errors import CapsnetError
from capsnet.files import write_atomically
from capsnet.formatting import csv_text, table_lines
from capsnet.models import Batch, Model, TrainingDefaults
from capsnet.models.base import OwnNetwork
from capsnet.tasks.bootstrap import Weighted
from capsnet.tasks.forward import Inputs, Progress, input_batches, joined, spread, targets_of

if TYPE_CHECKING:
    from capsnet.data import LabelledData

Label = str | int
Scores = dict[str, Any]
Sampler = Callable[[int, int], Batch]  # a seed and a size, to a batch on the CPU

_SAMPLES_FOR_STATISTICS = 1000
_VALUES_FOR_STATISTICS = 2**24
_SEEN_PER_ROOT_SAMPLE = 1200
_MOST_EPOCHS = 200


class Schedule(NamedTuple):
    """How long a run is, unless the user says otherwise."""

    epoch_size: int  # the examples that one epoch shows the model
    epochs: int
    batch_size: int


class Curve(NamedTuple):
    """One model's line in a figure of a comparison. Both axes run from 0 to 1."""

    x: np.ndarray
    y: np.ndarray
    x_label: str
    y_label: str
    diagonal: bool = False  # whether the line y = x means something, and is drawn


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
        trained_on: The name of the training data.
        columns: The options that named a table's labels, splits and groups.
        seen: Fingerprints of "train" and "val".
    """

    model: Any
    classes: tuple[Label, ...]
    task: str
    preprocessing: Preprocessing
    thresholds: tuple[float, ...] | None = None
    error_threshold: float | None = None
    trained_on: str = ""
    columns: dict[str, str] = field(default_factory=dict)
    seen: dict[str, np.ndarray] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, eq=False)
class Answers:
    """What `predict` returns for a task that has no result type of its own.

    Attributes:
        values: A row for each input.
        names: Each input's file, row or number.
        warnings: What a reader should know, such as inputs that were left out.
    """

    values: Tensor
    names: Sequence[str]
    warnings: Sequence[str] = ()


class Task:
    """What a model is trained to do.

    A subclass sets `default_model` and `headline`, and defines `score`. The rest has defaults. "Outputs" are what
    `forward` gives for some samples, joined into one tensor on the CPU with a row for each.

    Args:
        name: The name that it is registered under.
    """

    targets: ClassVar[type[Targets]] = Targets  # how its targets are read, split and moved
    model_type: ClassVar[type[Model]] = Model  # what its models must be
    default_model: ClassVar[str]
    headline: ClassVar[str]  # the score that picks the best epoch
    lower_is_better: ClassVar[bool] = False
    has_thresholds: ClassVar[bool] = False  # whether the model file holds `thresholds`
    has_slow_sampler: ClassVar[bool] = False  # whether its `sampler` is worth a core of its own
    predict_options: ClassVar[tuple[str, ...]] = ()  # the keywords that its `predict` takes
    formats: ClassVar[Mapping[str, bool]] = {"csv": False}  # of `predict --out`, and whether each is a folder
    ensembles: ClassVar[bool] = False  # whether the mean of several models' outputs is an output too
    loss_curves: ClassVar[Mapping[str, str]] = {"train_loss": "training"}  # the entries of the history to draw
    report_template: ClassVar[Path | None] = None  # its section of the run's report, which gets `report_values`

    def __init__(self, name: str) -> None:
        self.name = name

    # Training

    def wrap(self, module: torch.nn.Module, input_shape: tuple[int, ...], num_classes: int) -> Model:
        """A user's own module as a model."""
        return OwnNetwork(module, input_shape, num_classes)

    def model_for(self, train: Samples) -> str:
        """The model that a run gets if the user names none."""
        return self.default_model

    def model_options(self, family: type[Any], train: Samples) -> dict[str, object]:
        """The options that a model of this family needs for this task and data."""
        return {}

    def adapt(self, model: Any, train: Samples) -> None:
        """Give a model that is about to be trained what it takes from the data as it is."""
        count = min(_SAMPLES_FOR_STATISTICS, _VALUES_FOR_STATISTICS // math.prod(train.shape) + 1)
        model.standardise_like(spread(train, count).take(slice(None)))

    def describe(self, model: Any, train: Samples) -> list[str]:
        """What the task chose for this model, for the start of a run."""
        return []

    def difficulty(self, train: Samples) -> float:
        """From 0 to 1: how much training, and how large a model, the data is likely to repay."""
        return 0.5

    def schedule(self, train: Samples, defaults: TrainingDefaults, difficulty: float) -> Schedule:
        """The samples seen, and the batch, grow with the root of the set's size: a small set still gets many steps."""
        epochs = min(_MOST_EPOCHS, _SEEN_PER_ROOT_SAMPLE * (1 + difficulty / 4) / math.sqrt(len(train)))
        batch_size = min(defaults.batch_size, max(16, 2 ** int(math.log2(len(train)) / 2)))
        return Schedule(len(train), max(2, round(epochs * defaults.length)), batch_size)

    def augmentation(self, data: "LabelledData", epochs: float, difficulty: float) -> Augmentation:
        """What a run gets if neither the user nor the model says otherwise."""
        return Augmentation()

    def balances(self, train: Samples, asked: bool | None) -> bool:
        """Whether every class is to be drawn equally often."""
        if asked:
            raise CapsnetError(
                f"--balance and --class-weight need one label per sample, and the task is {self.name}. Leave them out."
            )
        return False

    def check_class_weights(self, data: "LabelledData", weights: Mapping[str, float]) -> None:
        """Refuse weights, by the classes' names, that `epoch_order` cannot follow."""
        self.balances(data.train, bool(weights))

    def epoch_order(
        self, train: Samples, balance: bool, weights: Mapping[str, float], generator: torch.Generator
    ) -> Tensor:
        """The rows that an epoch goes through."""
        return torch.randperm(len(train), generator=generator)

    def sample_losses(self, outputs: Tensor, samples: Samples) -> Tensor:
        """How badly each sample is answered, (N,), for hard example mining. Only their order counts."""
        raise NotImplementedError(f"{type(self).__name__} must define sample_losses.")

    def sampler(self, model: Any, train: Samples, augmentation: Augmentation, budget: int) -> Sampler | None:
        """What draws the batches, if they are not rows of `train`. It may hold `budget` bytes in memory."""
        return None

    def loss(self, model: Any, batch: Batch, reconstruction_weight: float) -> Tensor:
        """What the trainer lowers, as a mean over the batch."""
        return model.training_loss(batch, reconstruction_weight)

    def loss_input(self, model: Any, batch: Batch) -> Any:
        """The `output` that a user's own `loss(output, x, target)` gets."""
        return model(batch.x).float()

    # Scoring

    def forward(self, model: Any, x: Tensor) -> Tensor:
        """The outputs for one batch."""
        return model(x)

    @torch.no_grad()
    def output_batches(self, model: Any, samples: Samples, progress: Progress | None = None) -> Iterator[Tensor]:
        for x in input_batches(model, samples, progress):
            yield self.forward(model, x).float().cpu()

    def outputs(self, model: Any, samples: Samples, progress: Progress | None = None) -> Tensor:
        return joined(list(self.output_batches(model, samples, progress)))

    def reading_options(self, trained: TrainedModel) -> dict[str, object]:
        """The options that make labelled data read as the training data did."""
        return dict(trained.columns)

    def score(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> Scores:
        """Each score by name, as JSON values. "intervals", if present, gives each overall score's 95% interval."""
        raise NotImplementedError(f"{type(self).__name__} must define score.")

    def validate(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> dict[str, float]:
        """The few scores that are recorded after each epoch, with `headline` among them."""
        return {
            name: value for name, value in self.score(trained, outputs, samples).items() if isinstance(value, float)
        }

    def is_best(self, latest: float, earlier: Sequence[float], samples: Samples) -> bool:
        """Whether the epoch with the `latest` headline score is the one to keep."""
        return all(latest <= other if self.lower_is_better else latest >= other for other in earlier)

    def thresholds(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> tuple[float, ...] | None:
        """A threshold for each class, from the validation split. They are stored with the model."""
        return None

    def calibrate(self, trained: TrainedModel, val: Samples) -> None:
        """Set whatever else the model file holds, once training has ended."""

    def diagnose(self, model: Any, train: Samples, val: Scores, steps: int, learning_rate: float) -> list[str]:
        """Warnings about a finished run, from its validation scores."""
        return []

    # Comparing

    def weighted_scores(
        self, trained: TrainedModel, outputs: Tensor, samples: Samples, weights: np.ndarray
    ) -> dict[str, Weighted]:
        """The scores of a comparison under weightings (R, N) of the samples. By default a sample is in or out."""
        each = [self.validate(trained, outputs[rows], samples.subset(rows)) for rows in map(np.flatnonzero, weights)]
        values = np.array([scores[self.headline] for scores in each])
        return {self.headline: Weighted(values, is_share=False, higher_is_better=not self.lower_is_better)}

    def group_outputs(self, outputs: Tensor, samples: Samples) -> tuple[Tensor, Samples] | None:
        """One output and one sample for each group, such as a patient, if a group has one answer."""
        return None

    def sample_rows(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> Iterator[dict[str, Any]]:
        """For each sample its columns in predictions.csv, from which the scores can be computed again."""
        for target, output in zip(targets_of(samples).tolist(), outputs.tolist(), strict=True):
            yield {"target": target, "output": output}

    def curves(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> dict[str, Curve]:
        """By the name of its figure, each curve that a comparison draws for a model."""
        return {}

    # Predicting

    def predict(self, trained: TrainedModel, inputs: Inputs, **options: Any) -> Any:
        """What `Predictor.predict` returns. It has `names` and `warnings`."""
        samples = inputs.read(trained.preprocessing)
        outputs = self.outputs(trained.model, samples, inputs.progress)
        return Answers(self.answers(outputs, samples), samples.names, samples.warnings)

    def finds_objects(self, model: Any) -> bool:
        """Whether this model's records list "objects"."""
        return "min_score" in self.predict_options

    def predict_in_parts(self, trained: TrainedModel, inputs: Inputs, **options: Any) -> Iterator[Any]:
        """The same for the command, which prints or writes each part before it asks for the next."""
        yield self.predict(trained, inputs, **options)

    def answers(self, outputs: Tensor, samples: Samples) -> Tensor:
        """The outputs as the user wants them. `samples.transform.inverse()` leads back to the original files."""
        return outputs

    def combine(self, trained: TrainedModel, each: Sequence[Any], **options: Any) -> Any:
        """An ensemble's prediction, from its members'."""
        return replace(each[0], values=torch.stack([answers.values for answers in each]).mean(0))

    def records(self, trained: TrainedModel, prediction: Any) -> Iterator[dict[str, Any]]:
        """For each input, the line that `predict --json` prints."""
        for name, values in zip(prediction.names, prediction.values.tolist(), strict=True):
            yield {"input": name, "answer": values}

    def prediction_lines(self, trained: TrainedModel, prediction: Any) -> list[str]:
        """What `predict` prints."""
        return table_lines([list(record.values()) for record in self.records(trained, prediction)], indent="")

    def prediction_remarks(self, prediction: Any) -> list[str]:
        """What `predict` says at its end, on standard error."""
        return []

    def prediction_table(self, trained: TrainedModel, prediction: Any) -> str:
        """The CSV file that `predict --out` writes."""
        records = list(self.records(trained, prediction))
        return csv_text([list(records[0]), *(record.values() for record in records)])

    def format_of(self, path: Path) -> str:
        """Which of `formats` a name given to `predict --out` stands for."""
        return "csv"

    @contextmanager
    def writer(self, trained: TrainedModel, path: Path, format: str) -> Iterator[Callable[[Any], None]]:
        """A function that writes each part of a prediction."""
        yield lambda prediction: write_atomically(path, self.prediction_table(trained, prediction))

    def onnx_axes(self, model: Any) -> dict[int, str]:
        """The input's axes that the exported graph leaves free, with their names."""
        return {0: "batch"}

    def onnx_outputs(self, model: Any, x: Tensor) -> dict[str, Tensor]:
        """The exported graph's outputs by name, the one that matters most first."""
        return {"output": self.forward(model, x)}

    def onnx_metadata(self, model: Any) -> dict[str, object]:
        """What a user of the graph must know beside the classes, the thresholds and the preprocessing."""
        return {}

    def for_export(self, model: Any) -> None:
        """Drop from a copy of the model what the graph does not need."""

    # Reporting

    def score_name(self, name: str) -> str:
        return name.replace("_", " ")

    def score_value(self, name: str, value: float | None) -> str:
        return "–" if value is None else f"{value:.3f}"

    def score_rows(self, scores: Scores) -> list[tuple[str, str, str]]:
        """The name, value and 95% interval of each overall score, the most telling first."""
        return [self._score_row(scores, name, self.score_name(name)) for name in scores["intervals"]]

    def score_details(self, scores: Scores, by_class: bool) -> list[str]:
        """The lines that follow the overall scores on a terminal."""
        return []

    def score_lines(self, title: str, scores: Scores, by_class: bool = False) -> list[str]:
        rows = [(name, value, f"({bounds})" * bool(bounds)) for name, value, bounds in self.score_rows(scores)]
        heading = f"{title}, {scores['samples']:,} samples (95% interval):"
        return [heading, *table_lines(rows), *self.score_details(scores, by_class)]

    def report_values(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> dict[str, Any]:
        """What `report_template` needs beside `scores`, `split` and `task`."""
        return {}

    def _score_row(self, scores: Scores, name: str, words: str) -> tuple[str, str, str]:
        bounds = " to ".join(self.score_value(name, bound) for bound in scores["intervals"][name] or ())
        return words, self.score_value(name, scores[name]), bounds


def full_scores(task: Task, trained: TrainedModel, outputs: Tensor, samples: Samples) -> Scores:
    """The task's scores, always with "samples", and with "intervals", whose keys are the overall scores."""
    if not outputs.isfinite().all():
        raise CapsnetError("The model's answers are not finite. Check that the data is like the training data.")
    scores = {"samples": len(samples)} | task.score(trained, outputs, samples)
    scores.setdefault("intervals", {name: None for name, value in scores.items() if isinstance(value, float)})
    return scores
