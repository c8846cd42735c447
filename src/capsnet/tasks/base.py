"""All that the trainer, the predictor and the commands ask of a task."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from capsnet.data import Samples, Targets
from capsnet.data.preprocess.augmentation import Augmentation
from capsnet.data.store import Array
from capsnet.errors import CapsnetError
from capsnet.models import Batch, Model, TrainingDefaults
from capsnet.models.base import OwnNetwork
from capsnet.tasks.forward import Inputs, Progress, TrainedModel, input_batches, joined, spread
from capsnet.tasks.results import Answers, Result
from capsnet.tasks.scores import Evaluation, Scores

if TYPE_CHECKING:
    from capsnet.data import LabelledData


_SAMPLES_FOR_STATISTICS = 1000
_VALUES_FOR_STATISTICS = 2**24
_SEEN_PER_ROOT_SAMPLE = 1200
_MOST_EPOCHS = 200
_TASK_FLAGS = ("top", "invert", "min_score", "upright", "count", "region", "pixel_size")


class Sampler(Protocol):
    def __call__(self, seed: int, size: int, part: slice = slice(None)) -> Batch:
        """Only this part of the batch of `size` that the seed stands for, on the CPU or on the model's device."""


@runtime_checkable
class Reviser(Protocol):
    """A sampler that now and then revises its labels by the model's answers. A checkpoint holds the last revision."""

    def is_due(self, step: int, steps: int) -> bool: ...

    def revision(self, model: Any, step: int, steps: int) -> Tensor:
        """What a model in evaluation mode has found, as float64 values. The batches change only with `revise`."""

    def revise(self, revision: Tensor) -> None: ...

    def summary(self) -> list[str]:
        """Lines for the end of a run."""


Session = Callable[[Mapping[str, Array]], dict[str, Array]]  # runs an ONNX file


class Schedule(NamedTuple):
    """How long a run is, unless the user says otherwise."""

    epoch_size: int  # the examples that one epoch shows the model
    epochs: int
    batch_size: int


class Checked(NamedTuple):
    """How near an ONNX file came to the model."""

    difference: float
    words: str


class Graph(NamedTuple):
    """What an ONNX file computes. Without `inputs`, `outputs` is given a batch in the model's shape, in 0..1."""

    outputs: Callable[..., dict[str, Tensor]]  # by name, the one that matters most first
    axes: Mapping[int, str] = {0: "batch"}  # those of the first input that are left free, with their names
    metadata: Mapping[str, object] = {}  # beside the classes, the thresholds and the preprocessing
    inputs: Mapping[str, Tensor] = {}  # by name, an example of each, if `outputs` takes them raw
    check: Callable[[Session], Checked] | None = None  # for those; it raises an error if the file is wrong


def smooth_noise(batch: int, shape: Sequence[int]) -> Tensor:
    """Random inputs in 0..1. Plain noise leaves every capsule short, which would make any check easy."""
    coarse = torch.rand(batch, shape[0], *[6] * (len(shape) - 1), generator=torch.Generator().manual_seed(batch))
    return torch.nn.functional.interpolate(coarse, list(shape[1:])).square()


def typical_inputs(samples: Samples) -> Tensor:
    """Enough inputs, from all over the set, to take statistics from."""
    count = min(_SAMPLES_FOR_STATISTICS, _VALUES_FOR_STATISTICS // math.prod(samples.shape) + 1)
    return spread(samples, count).take(slice(None))


class Task:
    """What a model is trained to do: how its targets are read, its batches and loss, its scores and its result.

    A subclass sets `default_model` and `headline`, and defines `score`. The rest has defaults. "Outputs" are what
    `infer` gives for some samples, joined into one tensor on the CPU with a row for each.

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
    can_balance: ClassVar[bool] = False  # whether a sample has one class, by which it can be drawn more or less often
    ensembles: ClassVar[bool] = False  # whether the mean of several models' outputs is an output too
    predict_options: ClassVar[tuple[str, ...]] = ()  # the keywords that its `predict` takes
    export_options: ClassVar[tuple[str, ...]] = ()  # and those that its `graph` takes
    evaluation: ClassVar[type[Evaluation]] = Evaluation
    scores: ClassVar[type[Scores]] = Scores
    result: ClassVar[type[Result[Any]]] = Answers
    explainer: ClassVar[str | None] = None  # the class that makes its pages, as "module:name"

    def __init__(self, name: str) -> None:
        self.name = name

    # The model

    def for_model(self, family: type[Model]) -> "Task":
        """The task as a model of this family does it, which may be in a way of its own."""
        return self

    def wrap(self, module: torch.nn.Module, input_shape: tuple[int, ...], num_classes: int) -> Model:
        """A user's own module as a model."""
        return OwnNetwork(module, input_shape, num_classes)

    def model_for(self, train: Samples) -> str:
        """The model that a run gets if the user names none."""
        return self.default_model

    def model_options(self, family: type[Any], train: Samples) -> dict[str, object]:
        """The options that a model of this family needs for this task and data."""
        return {}

    def initialise(self, model: Any) -> None:
        """Give a new model better weights to start from than random ones."""

    def adapt(self, model: Any, train: Samples) -> None:
        """Give a model that is about to be trained what it takes from the data as it is."""
        model.standardise_like(typical_inputs(train))

    def legend(self, train: Samples) -> dict[str, Any]:
        """What the model file must hold of the labels beside the classes, as JSON values."""
        return {}

    def describe(self, model: Any, train: Samples) -> list[str]:
        """What the task chose for this model, for the start of a run."""
        return []

    # Training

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

    def sampler(self, model: Any, train: Samples, augmentation: Augmentation, budget: int) -> Sampler | None:
        """What draws the batches, if they are not rows of `train`. It may hold `budget` bytes in memory."""
        return None

    def loss(self, model: Any, batch: Batch, reconstruction_weight: float) -> Tensor:
        """What the trainer lowers, as a mean over the batch."""
        return model.training_loss(batch, reconstruction_weight)

    def loss_input(self, model: Any, batch: Batch) -> Any:
        """The `output` that a user's own `loss(output, x, target)` gets."""
        return model(batch.x).float()

    def diagnose(self, trained: TrainedModel, train: Samples, val: Scores | None, steps: int, rate: float) -> list[str]:
        """Warnings about a finished run, from any validation scores. A `Failure` says that the model is useless."""
        return []

    def calibrate(self, trained: TrainedModel, val: Samples) -> None:
        """Set whatever else the model file holds, once training has ended."""

    # Scoring

    def reading_options(self, trained: TrainedModel) -> dict[str, object]:
        """The options that make labelled data read as the training data did."""
        return dict(trained.columns)

    @torch.no_grad()
    def infer(self, trained: TrainedModel, samples: Samples, progress: Progress | None = None) -> Iterator[Tensor]:
        """The outputs, a batch at a time."""
        for x in input_batches(trained.model, samples, progress):
            yield trained.model(x).float().cpu()

    def evaluate(self, trained: TrainedModel, samples: Samples, outputs: Tensor | None = None) -> Evaluation:
        """The model's outputs for labelled samples, which are computed unless they are given."""
        outputs = joined(list(self.infer(trained, samples))) if outputs is None else outputs
        return self.evaluation(self, trained, samples, outputs)

    def score(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> Mapping[str, Any]:
        """Each score by name, as JSON values. "intervals", if present, gives each overall score's 95% interval."""
        raise NotImplementedError(f"{type(self).__name__} must define score.")

    # Predicting

    def own_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Take the options that are given for `predict` out of `options`, which leaves those for reading files."""
        named = {name: options.pop(name) for name in (*self.predict_options, *_TASK_FLAGS) if name in options}
        given = {name: value for name, value in named.items() if value is not None}
        if foreign := [name for name in given if name not in self.predict_options and given[name] is not False]:
            raise CapsnetError(
                f"--{foreign[0].replace('_', '-')} does not apply to the task {self.name}. Leave it out."
            )
        return {name: value for name, value in given.items() if name in self.predict_options}

    def predict(self, trained: TrainedModel, inputs: Inputs, **options: Any) -> Iterator[Result[Any]]:
        """The result in parts, each of which is printed or written before the next is asked for."""
        samples = inputs.read(trained.preprocessing)
        values = self.answers(joined(list(self.infer(trained, samples, inputs.progress))), samples)
        yield Answers.of(trained, samples, values=values)

    def answers(self, outputs: Tensor, samples: Samples) -> Tensor:
        """The outputs as the user wants them. `samples.transform.inverse()` leads back to the original files."""
        return outputs

    def graph(self, trained: TrainedModel) -> Graph:
        """For export. The model is a copy, from which it may drop what the graph does not need."""
        return Graph(lambda x: {"output": trained.model(x)})
