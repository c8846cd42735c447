"""What the classifiers share: their options, and the way from class capsules to an output and a loss."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from capsnet.errors import CapsnetError, format_shape
from capsnet.models.base import OWN, Batch, Model
from capsnet.nn import CapsuleLinear, CapsuleOutput, MaskedDecoder, margin_loss
from capsnet.nn.linear import rescale_hidden_layers
from capsnet.nn.losses import multi_hot, squared_error
from capsnet.ops.checks import describe
from capsnet.ops.squash import widened
from capsnet.settings import Count

Depth = Annotated[int, msgspec.Meta(ge=0, le=100)]
Iterations = Annotated[int, msgspec.Meta(ge=1, le=100)]
Widths = Annotated[tuple[Count, ...], msgspec.Meta(max_length=100)]

ROUTING_OPTIONS = ("routing", "iterations", "prior", "bias", "leaky")


@dataclass(frozen=True, kw_only=True)
class ClassifierOptions:
    """What every classifier takes, with or without routing."""

    class_dim: Count = 16
    decoder: bool = True


@dataclass(frozen=True, kw_only=True)
class ModelOptions(ClassifierOptions):
    """The options of a classifier with routing. The model file stores every one, with each None resolved.

    Attributes:
        class_dim: The numbers in a class capsule.
        decoder: Have a decoder that reconstructs the input.
        routing: The routing rule's name, perhaps with options.
        iterations: The number of routing iterations; None is the rule's own.
        prior: Learn the starting logits.
        bias: Learn a vector for each parent, added before the squash.
        leaky: Let a child go to no parent.
        shared: Use the same matrices at every position.
    """

    routing: str = "dynamic"
    iterations: Iterations | None = None
    prior: bool = False
    bias: bool = False
    leaky: bool = False
    shared: bool = False


@dataclass(frozen=True, kw_only=True)
class StackOptions(ModelOptions):
    """For a model that can have further capsule layers below its classes."""

    hidden_layers: Depth = 0
    hidden_capsules: Count = 32
    hidden_dim: Count = 8


class CapsuleModel(Model):
    """A network that ends in one capsule for each class. A subclass defines `encode`, and may set `decoder`.

    Args:
        input_shape: The shape of one input: (C, L), (C, H, W) or (C, Z, H, W).
        num_classes: The number of classes.
        options: An instance of the class's `Options`.
        backend: What computes the routing: "auto", "reference", "factored", "cpu" or "triton".
    """

    Options: ClassVar[type[Any]] = ModelOptions
    geometric: ClassVar[bool] = False  # whether it takes images of any size, and its capsules hold a place and an angle
    any_polarity: ClassVar[bool] = False  # whether it reads light ink on dark and dark ink on light alike

    decoder: torch.nn.Module | None
    grid: tuple[int, ...] | None = None  # the positions of the first routing layer's children, if they have any

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, options: Any, backend: str = "auto") -> None:
        super().__init__(input_shape, num_classes, options, backend)
        self.decoder = None

    @classmethod
    def options_for_labels(cls, multi_label: bool) -> dict[str, object]:
        """Options that suit one label per sample, or several."""
        return {"multi_label": multi_label} if hasattr(cls.Options, "multi_label") else {}

    def encode(self, x: Tensor) -> Tensor:
        """Standardised inputs (B, *input_shape) to class capsules (B, J, E)."""
        raise NotImplementedError(f"{type(self).__name__} must define encode(x).")

    def class_poses(self, x: Tensor) -> Tensor:
        """A batch with values in 0..1 to the class capsules that `forward` answers with."""
        return self.encode(self.standardised(x))

    def forward(self, x: Tensor, target: Tensor | None = None) -> CapsuleOutput:
        """The class capsules of x, whose values lie in 0..1. With a target, also the reconstruction masked by it."""
        poses = self.class_poses(x)
        lengths = torch.linalg.vector_norm(poses, dim=-1)
        if target is None or self.decoder is None:
            return CapsuleOutput(poses, lengths)
        return CapsuleOutput(poses, lengths, self.decoder(poses, target))

    def training_loss(self, batch: Batch, reconstruction_weight: float) -> Tensor:
        output = self(batch.x)
        error = self.reconstruction_error(output.poses, batch)
        return self.class_loss(output.lengths, batch) + reconstruction_weight * error

    def count_parameters(self) -> int:
        """The number of weights that decide the answer. The decoder's do not, so they are left out."""
        return sum(weight.numel() for name, weight in self.named_parameters() if not name.startswith("decoder."))

    def class_loss(self, lengths: Tensor, batch: Batch) -> Tensor:
        return margin_loss(lengths, batch.target)

    def reconstruction_error(self, poses: Tensor, batch: Batch) -> Tensor:
        """A sample's summed squared error. Each object of an overlap is decoded alone, against its source."""
        if self.decoder is None:
            return poses.new_zeros(())
        if batch.sources is None:
            return squared_error(self.decoder(poses, batch.target), batch.clean)
        sources, classes = batch.sources
        reconstructions = self.decoder(poses.repeat_interleave(classes.shape[1], 0), classes.flatten())
        return squared_error(reconstructions, sources.flatten(0, 1))

    def reconstruct(self, x: Tensor) -> Tensor:
        """Reconstruct x from its longest capsule."""
        output = self(x)
        return self.decode(output.poses, output.lengths.argmax(1), x.shape[2:])

    def decode(self, poses: Tensor, classes: Tensor, size: tuple[int, ...] | None = None) -> Tensor:
        """Decode one chosen capsule of each sample: poses (B, J, E) and classes (B,) to (B, *input_shape).

        A geometric model can decode onto a canvas of another `size`.
        """
        if self.decoder is None:
            raise CapsnetError("This model has no decoder. Create or train it with decoder=True.")
        chosen = torch.as_tensor(classes, device=self.input_mean.device)
        return self.decoder(poses, chosen, size) if self.geometric else self.decoder(poses, chosen)

    def class_capsules(self, positions: int, types: int, dim: int, *, matrix_poses: bool = False) -> Any:
        """The last layer as the options describe it, over a grid of children. It resolves `options.iterations`.

        If the options ask for hidden layers, it is a `torch.nn.Sequential` of those and the last.
        """
        options = self.options
        hidden = [(options.hidden_capsules, options.hidden_dim) for _ in range(getattr(options, "hidden_layers", 0))]
        layers: list[CapsuleLinear] = []
        for parents, width in (*hidden, (self.num_classes, options.class_dim)):
            own = self.routing_options
            own.update(per_position=types, shared=options.shared and not layers)
            layers.append(CapsuleLinear(positions * types, dim, parents, width, matrix_poses=matrix_poses, **own))
            positions, types, dim = parents, 1, width
        rescale_hidden_layers(layers[:-1])
        self.options = replace(options, iterations=layers[-1].routing.iterations)
        return torch.nn.Sequential(*layers) if hidden else layers[0]

    def _add_decoder(self) -> None:
        """The dense decoder, if the options ask for one, at the sizes that they give."""
        options, shape = self.options, self.input_shape
        hidden, grid = getattr(options, "decoder_widths", (512, 1024)), getattr(options, "decoder_grid", None)
        if options.decoder:
            self.decoder = MaskedDecoder(self.num_classes, options.class_dim, shape, hidden=hidden, grid=grid)

    @property
    def routing_options(self) -> dict[str, Any]:
        """What every routing layer of this model is given."""
        return {name: getattr(self.options, name) for name in ROUTING_OPTIONS} | {"backend": self.backend}

    def require_sides(self, smallest: int, name: str) -> None:
        size = self.input_shape[1:]
        if min(size) < smallest:
            raise CapsnetError(
                f"The {name} model needs inputs of at least {format_shape([smallest] * len(size))}, and these are "
                f"{format_shape(size)}. Pass --size {max(28, smallest)}, or use --model small."
            )


class OwnClassifier(CapsuleModel):
    """Wraps a module that maps a batch in 0..1 to class capsules (B, J, E), or to logits (B, J)."""

    name = OWN

    def __init__(
        self, network: torch.nn.Module, input_shape: tuple[int, ...], num_classes: int, multi_label: bool = False
    ) -> None:
        super().__init__(input_shape, num_classes, ClassifierOptions(decoder=False))
        self.network, self.multi_label = network, multi_label

    def encode(self, x: Tensor) -> Tensor:
        output = self._poses_or_logits(x)
        return output if output.ndim == 3 else probabilities(output, self.multi_label).to(self.input_mean.dtype)

    def training_loss(self, batch: Batch, reconstruction_weight: float) -> Tensor:
        output = self._poses_or_logits(self.standardised(batch.x))
        if output.ndim == 2:
            return cross_entropy(output, batch.target, self.multi_label)
        return self.class_loss(torch.linalg.vector_norm(output, dim=-1), batch)

    def _poses_or_logits(self, x: Tensor) -> Tensor:
        output = self.network(x)
        output = output.poses if isinstance(output, CapsuleOutput) else getattr(output, "logits", output)
        is_binary = self.num_classes == 2 and not self.multi_label
        if is_binary and isinstance(output, Tensor) and output.shape[1:] in ((), (1,)):  # the second class's logit
            output = functional.pad(output.reshape(-1, 1), (1, 0))
        if not isinstance(output, Tensor) or output.ndim not in (2, 3) or output.shape[1] != self.num_classes:
            raise CapsnetError(
                f"Your model must return one capsule for each class, B×{self.num_classes}×E, or logits "
                f"B×{self.num_classes}, and returned {describe(output)}. End it with a CapsuleLinear of "
                f"{self.num_classes} capsules, or a Linear of {self.num_classes} outputs."
            )
        return output


def probabilities(logits: Tensor, multi_label: bool) -> Tensor:
    """(B, J) to (B, J, 1): capsules of one number, whose lengths are the classes' probabilities."""
    return (widened(logits).sigmoid() if multi_label else widened(logits).softmax(1)).unsqueeze(-1)


def cross_entropy(logits: Tensor, target: Tensor, multi_label: bool, smoothing: float = 0.0) -> Tensor:
    """A mean over the batch."""
    logits, outcomes = widened(logits), 2 if multi_label else logits.shape[1]
    present = multi_hot(target, logits).lerp(logits.new_full((), 1 / outcomes), smoothing)
    if multi_label:
        return functional.binary_cross_entropy_with_logits(logits, present, reduction="sum") / len(logits)
    return functional.cross_entropy(logits, present)
