"""What every model has, whatever its task, and what it learns from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from capsnet.errors import CapsnetError, format_shape
from capsnet.nn import CapsuleLinear, Trace
from capsnet.nn.linear import routing_calls
from capsnet.ops.checks import describe, is_autocasting

OWN = "own"  # in place of a name, for a module of the user's own

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True, kw_only=True)
class Batch:
    """B training samples, as `training_loss` gets them.

    Attributes:
        x: What the model is shown: augmented, and perhaps with noise.
        target: The task's targets, moved with x; for classification, class indices (B,) or a multi-hot (B, J).
        clean: What the decoder should reconstruct: x without the noise.
        sources: Of overlaps: each object alone (B, n, ...), and its class (B, n).
        annotations: Known of the samples before augmentation.
        progress: The share of the run that is done.
        rows: The samples' numbers in the training set, (B,); None if a sampler made the batch.
        lookup: Gives the inputs, without augmentation, and the targets of any such numbers.
    """

    x: Tensor
    target: Tensor
    clean: Tensor
    sources: tuple[Tensor, Tensor] | None = None
    annotations: Mapping[str, Tensor] = field(default_factory=dict)
    progress: float = 0.0
    rows: Tensor | None = None
    lookup: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None

    def to(self, device: torch.device) -> "Batch":
        """A sampler's batch on a device. The host does not wait for a card."""
        x, target, *known = (to_device(one, device) for one in (self.x, self.target, *self.annotations.values()))
        return replace(self, x=x, target=target, clean=x, annotations=dict(zip(self.annotations, known, strict=True)))


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the work that a card has before it."""
    return x.pin_memory().to(device, non_blocking=True) if x.is_cpu and device.type == "cuda" else x.to(device)


class TrainingDefaults(NamedTuple):
    """How a model trains unless the user says otherwise.

    Attributes:
        optimizer: The optimiser.
        learning_rate: The highest learning rate.
        batch_size: The largest batch.
        weight_decay: Decoupled weight decay.
        augmentation: In place of the general rules; {} is none at all.
        length: Multiplies the usual number of epochs.
        upright: The model learns poses from how its inputs lie, so the trainer must not move them.
        reconstruction_weight: In place of the 2017 paper's, scaled to the input's size.
        precision: "mixed" for a model that learns as well in 16 bits, wherever the device is faster in them.
        pretrained: It starts from trained weights, so a few labels need few steps.
    """

    optimizer: Literal["adam", "muon"] = "adam"
    learning_rate: float = 1e-3
    batch_size: int = 128
    weight_decay: float = 0.0
    augmentation: Mapping[str, float] | None = None
    length: float = 1.0
    upright: bool = False
    reconstruction_weight: float | None = None
    precision: Literal["mixed"] | None = None
    pretrained: bool = False


@dataclass(frozen=True)
class NoOptions:
    pass


class Model(torch.nn.Module):
    """A network that can be built again from its name, input shape, number of classes and options.

    A subclass defines `forward`. The first line of its docstring is what `capsnet models` prints.

    Args:
        input_shape: The shape of one input: (C, L), (C, H, W) or (C, Z, H, W).
        num_classes: The number of classes.
        options: An instance of the class's `Options`.
        backend: What computes the routing: "auto", "reference", "factored", "cpu" or "triton".
    """

    Options: ClassVar[type[Any]] = NoOptions  # a frozen dataclass, which the model file stores
    free_options: ClassVar[tuple[str, ...]] = ()  # those that can change while the weights stay
    training_state: ClassVar[tuple[str, ...]] = ()  # buffers that a checkpoint holds, and a model file does not
    recipe: TrainingDefaults = TrainingDefaults()

    name: str
    input_mean: Tensor
    input_deviation: Tensor

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, options: Any, backend: str = "auto") -> None:
        super().__init__()
        self.input_shape = input_shape
        self.num_classes = num_classes
        self.options = options
        self.backend = backend
        per_channel = (input_shape[0],) + (1,) * (len(input_shape) - 1)
        self.register_buffer("input_mean", torch.zeros(per_channel))
        self.register_buffer("input_deviation", torch.ones(per_channel))

    @classmethod
    def options_for(cls, effort: float) -> dict[str, object]:
        """Options that suit data of this difficulty, from 0 (nearly solved by its nearest neighbours) to 1."""
        return {}

    def training_loss(self, batch: Batch, reconstruction_weight: float) -> Tensor:
        """What the trainer lowers, as a mean over the batch, unless the task has a loss of its own."""
        raise NotImplementedError(f"{type(self).__name__} must define training_loss, or its task must define loss.")

    def count_parameters(self) -> int:
        """The number of weights that decide the answer, frozen or not. Every report gives this count."""
        return sum(weight.numel() for weight in self.parameters())

    def frozen_split(self) -> "tuple[Callable[[Tensor], Tensor], Model] | None":
        """If the first layers never learn: a function that gives their features, and the rest as a model of those."""
        return None

    def trace(self, x: Tensor) -> list[Trace]:
        """The trace of each routing layer, from the first to the last."""
        with routing_calls(self) as calls:
            self(x)
        return [layer.trace(*arguments, **keywords) for layer, arguments, keywords in calls]

    @torch.no_grad()
    def standardise_like(self, x: Tensor) -> None:
        """From now on, bring inputs like the batch x to mean 0 and deviation 1 in each channel."""
        deviation, mean = torch.std_mean(x.transpose(0, 1).flatten(1), dim=1, correction=0)
        self.input_mean.copy_(mean.view_as(self.input_mean))
        self.input_deviation.copy_(deviation.where(deviation > 1e-6, 1).view_as(self.input_deviation))

    def rate_factors(self) -> dict[Tensor, float]:
        """What the trainer multiplies the learning rate by, for the weights that need another."""
        return {layer.weight: layer.rate_factor for layer in self.modules() if isinstance(layer, CapsuleLinear)}

    def standardised(self, x: Tensor) -> Tensor:
        """A batch in 0..1, checked and brought to mean 0 and deviation 1."""
        self._check_input(x)
        return (x - self.input_mean) / self.input_deviation

    def _check_input(self, x: Tensor) -> None:
        if not isinstance(x, Tensor) or x.shape[1:] != self.input_shape or not x.is_floating_point():
            raise CapsnetError(
                f"This model needs a floating-point batch B×{format_shape(self.input_shape)} with values in 0..1, "
                f"and got {describe(x)}. Reshape and scale the batch, or let predictor.predict prepare it."
            )
        own = self.input_mean
        if x.device != own.device or (x.dtype != own.dtype and not is_autocasting(x.device)):
            raise CapsnetError(
                f"The model is {own.dtype} on {own.device} and the batch is {x.dtype} on {x.device}. "
                "Convert one with .to()."
            )


def channels_last(x: Tensor) -> Tensor:
    """The memory layout in which small convolutions are fastest."""
    return x.to(memory_format=_CHANNELS_LAST[x.ndim]) if x.ndim in _CHANNELS_LAST else x


class OwnNetwork(Model):
    """A user's module, which takes a batch with values in 0..1, given the interface of a model."""

    name = OWN

    def __init__(self, network: torch.nn.Module, input_shape: tuple[int, ...], num_classes: int) -> None:
        super().__init__(input_shape, num_classes, NoOptions())
        self.network = network

    def forward(self, x: Tensor) -> Any:
        return self.network(x)
