"""What the segmentation models share: their options, the scaling of their input, and their usual loss."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from capsnet.errors import CapsnetError, format_shape
from capsnet.models.base import Batch, Model, TrainingDefaults, channels_last
from capsnet.ops.checks import check_counts, describe
from capsnet.settings import Count

IGNORED = -1  # in a batch's target, a pixel that is in no class
Stride = Literal[1, 2]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e6)]


@dataclass(frozen=True, kw_only=True)
class SegmenterOptions:
    """An empty tuple stands for the usual value on every axis."""

    spacing: tuple[Positive, ...] = ()  # of the model's pixels: in millimetres, or in a file's pixels if it has none
    patch: tuple[Count, ...] = ()  # the size of a training patch
    intensity: Literal["each", "fixed"] = "each"  # standardise each input by itself, or all of them alike


@dataclass(frozen=True, kw_only=True)
class RoutingOptions(SegmenterOptions):
    routing: Literal["dynamic", "uniform"] = "dynamic"
    iterations: Annotated[int, msgspec.Meta(ge=1, le=10)] = 3

    @property
    def routed(self) -> int:
        """The iterations that are run."""
        return self.iterations if self.routing == "dynamic" else 1


class Segmenter(Model):
    """Images (B, C, H, W) or volumes (B, C, Z, H, W) of any size, to the scores of J classes, (B, J, ...).

    A subclass defines `logits`, and sets `multiple`. In `training_loss`, the batch's x is patches that are already
    standardised, and its target is class indices (B, ...), with −1 where a pixel is to be ignored.

    Args:
        input_shape: The shape of one input: (C, L), (C, H, W) or (C, Z, H, W).
        num_classes: The number of classes.
        options: An instance of the class's `Options`.
        backend: What computes the routing: "auto", "reference", "factored", "cpu" or "triton".
    """

    recipe = TrainingDefaults(optimizer="muon", learning_rate=0.004, batch_size=4)
    free_options: ClassVar[tuple[str, ...]] = ("patch",)
    options: SegmenterOptions
    multiple: tuple[int, ...]  # what the sides given to `logits` must be multiples of
    input_limits: Tensor  # (2, C, 1, ...): with a fixed intensity, inputs are clipped to these

    def __init__(
        self, input_shape: tuple[int, ...], num_classes: int, options: SegmenterOptions, backend: str = "auto"
    ) -> None:
        super().__init__(input_shape, num_classes, options, backend)
        self.channels, self.rank = input_shape[0], len(input_shape) - 1
        if self.rank not in (2, 3):
            raise CapsnetError(f"Segmentation needs images or volumes, and these are {format_shape(input_shape)}.")
        check_counts(num_classes=num_classes)
        for name in ("spacing", "patch"):
            if len(getattr(options, name)) not in (0, self.rank):
                raise CapsnetError(f"The option {name} is {getattr(options, name)}, but needs {self.rank} numbers.")
        self.register_buffer("input_limits", self.input_mean.new_full((2, *self.input_mean.shape), 1e30))
        self.input_limits[0].fill_(-1e30)

    def forward(self, x: Tensor) -> Tensor:
        return self.padded_logits(self.standardised(x)).softmax(1)

    def logits(self, x: Tensor) -> Tensor:
        """Of a standardised batch whose sides are multiples of `multiple`."""
        raise NotImplementedError(f"{type(self).__name__} must define logits.")

    def padded_logits(self, x: Tensor) -> Tensor:
        """The same for sides of any length."""
        logits = self.logits(self.padded(x))
        for axis in range(2, x.ndim):
            logits = logits.narrow(axis, 0, x.shape[axis])
        return logits

    def padded(self, x: Tensor, value: float = 0) -> Tensor:
        sides = zip(x.shape[-self.rank :], self.multiple, strict=True)
        ends = [(side + step - 1) // step * step - side for side, step in sides]
        padded = functional.pad(x, [margin for end in reversed(ends) for margin in (0, end)], value=value)
        return channels_last(padded) if x.ndim == self.rank + 2 else padded

    def standardised(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or x.ndim != self.rank + 2 or x.shape[1] != self.channels:
            axes = "×".join("ZHW"[-self.rank :])
            raise CapsnetError(f"This model needs a batch B×{self.channels}×{axes}, and got {describe(x)}.")
        if self.options.intensity == "fixed":
            lowest, highest = self.input_limits.to(x.device)
            return (x.clamp(lowest, highest) - self.input_mean.to(x.device)) / self.input_deviation.to(x.device)
        deviation, mean = torch.std_mean(x, tuple(range(2, x.ndim)), correction=0, keepdim=True)
        return (x - mean).div_(deviation.clamp(min=1e-12))

    def training_loss(self, batch: Batch, reconstruction_weight: float = 0.0) -> Tensor:
        return dice_and_entropy(self.padded_logits(batch.x), batch.target)

    def reconstruction_loss(self, decoded: Tensor, x: Tensor, inside: Tensor, weight: float) -> Tensor:
        """The squared error of the pixels (n, C) that are `inside`. `weight` is for a sum over one patch."""
        error = (decoded - x.movedim(1, -1)[inside]).square().sum() / max(1, decoded.numel())
        return weight * x[0].numel() * error


def dice_and_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy, plus one minus the soft Dice of the whole batch, as in nnU-Net (Isensee et al. 2021)."""
    logs = logits.float().contiguous().log_softmax(1).flatten(2)
    target, classes = target.flatten(1).unsqueeze(1), torch.arange(logits.shape[1], device=logits.device)
    truth, counted = (target == classes.unsqueeze(1)).float(), (target != IGNORED).float()
    chances = logs.exp() * counted
    dice = (2 * (chances * truth).sum((0, 2)) + 1) / (chances.sum((0, 2)) + truth.sum((0, 2)) + 1)
    return 1 - dice.mean() - (logs * truth).sum() / counted.sum().clamp(min=1)
