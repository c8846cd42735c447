"""Published networks.

Dynamic routing is from Sabour, Frosst and Hinton (2017), Fast CapsNet from Mobiny and Nguyen (2018), Efficient-CapsNet
from Mazzia, Salvetti and Chiaberge (2021), and matrix capsules with EM routing from Hinton, Sabour and Frosst (2018).
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, cast

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.models.base import Batch, TrainingDefaults, channels_last
from capsnet.models.classifier import CapsuleModel, ModelOptions, StackOptions
from capsnet.nn import CapsuleConv, CapsuleOutput, ConvDecoder, Convolution, PrimaryCapsules, spread_loss
from capsnet.nn.convolution import BATCH_NORMS, FusedSequential
from capsnet.nn.decoders import GridDecoder
from capsnet.nn.linear import rescale_hidden_layers
from capsnet.nn.losses import multi_hot, squared_error
from capsnet.nn.stages import Stage, Window, build_stages
from capsnet.routing.attention import exponential_squash
from capsnet.settings import Count

_KERNEL = 9
_SMALLEST = 2 * _KERNEL - 1
# Channels and primary types. At the 2017 widths, one 32³ volume takes 25 billion multiply-adds.
_WIDTHS, _WIDTHS_FOR_VOLUMES = (256, 32), (8, 4)
_PRIMARY_CAPSULES = 16
_EM_ITERATIONS = 2  # the paper has three, which learn worse, as Gritzman (2019) found too
_FIRST_MARGIN, _LAST_MARGIN = 0.2, 0.9


@dataclass(frozen=True, kw_only=True)
class SabourOptions(StackOptions):
    channels: Count = 256
    primary_types: Count = 32
    primary_dim: Count = 8
    decoder_widths: tuple[Count, ...] = (512, 1024)


class Sabour(CapsuleModel):
    """The 2017 paper's network, exactly. Choose it to reproduce or compare with published work."""

    Options: ClassVar[type[StackOptions]] = SabourOptions
    # The schedule is a triangle, so its mean is the paper's 0.001.
    recipe = TrainingDefaults(optimizer="adam", learning_rate=2e-3, batch_size=128)

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, options: SabourOptions, backend: str) -> None:
        super().__init__(input_shape, num_classes, options, backend)
        self.require_sides(_SMALLEST, type(self).__name__.lower())
        channels, *size = input_shape
        rank = len(size)
        self.features = Convolution(rank, channels, options.channels, _KERNEL)
        self.primary = PrimaryCapsules(
            options.channels, options.primary_types, options.primary_dim, _KERNEL, rank=rank, stride=2, relu_input=True
        )
        self.grid = tuple((side - _SMALLEST) // 2 + 1 for side in size)
        self.classes = self.class_capsules(math.prod(self.grid), options.primary_types, options.primary_dim)
        self._add_decoder()
        # The squash squares short lengths, so PyTorch's default scale would leave the class capsules near zero.
        torch.nn.init.kaiming_normal_(self.features.weight, nonlinearity="relu")
        torch.nn.init.kaiming_normal_(self.primary.convolution.weight, nonlinearity="linear")

    def encode(self, x: Tensor) -> Tensor:
        return self.classes(self.primary(self.features(x)))


@dataclass(frozen=True, kw_only=True)
class FastOptions(StackOptions):
    routing: str = "consistent"
    channels: Count | None = None
    primary_types: Count | None = None
    primary_dim: Count = 8
    decoder_channels: Count = 16
    decode_from: Literal["pose", "votes"] = "pose"  # "votes" is the paper's, and cannot decode a capsule alone


class Fast(Sabour):
    """Fast CapsNet: the 2017 network with one coupling for each position. Choose it for that network on volumes."""

    Options = FastOptions
    recipe = TrainingDefaults(optimizer="adam", learning_rate=1e-3, length=0.3)

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, options: FastOptions, backend: str) -> None:
        channels, types = _WIDTHS_FOR_VOLUMES if len(input_shape) == 4 else _WIDTHS
        options = replace(options, channels=options.channels or channels, primary_types=options.primary_types or types)
        super().__init__(input_shape, num_classes, cast(SabourOptions, options), backend)
        self._decodes_votes = options.decoder and options.decode_from == "votes"

    def _add_decoder(self) -> None:
        sizes = self.num_classes, self.options.class_dim, self.input_shape
        if not self.options.decoder:
            return
        if self.options.decode_from == "pose":
            self.decoder = ConvDecoder(*sizes, channels=self.options.decoder_channels)
        elif self.options.hidden_layers:
            raise CapsnetError(
                "Hidden capsules lie on no grid, so their votes cannot be decoded. Use decode_from='pose'."
            )
        else:
            self.painter = GridDecoder(*sizes, self.options.decoder_channels)

    def forward(self, x: Tensor, target: Tensor | None = None) -> CapsuleOutput:
        if target is None or not self._decodes_votes:
            return super().forward(x, target)
        children = self.primary(self.features(self.standardised(x)))
        poses = self.classes(children)
        reconstruction = self._decode_votes(children, multi_hot(target, poses))
        return CapsuleOutput(poses, torch.linalg.vector_norm(poses, dim=-1), reconstruction)

    def training_loss(self, batch: Batch, reconstruction_weight: float) -> Tensor:
        if not self._decodes_votes:
            return super().training_loss(batch, reconstruction_weight)
        _, lengths, reconstruction = self(batch.x, batch.target)
        return self.class_loss(lengths, batch) + reconstruction_weight * squared_error(reconstruction, batch.clean)

    def reconstruct(self, x: Tensor) -> Tensor:
        return self(x, self(x).lengths.argmax(1)).reconstruction if self._decodes_votes else super().reconstruct(x)

    def decode(self, poses: Tensor, classes: Tensor, size: tuple[int, ...] | None = None) -> Tensor:
        if self._decodes_votes:
            raise CapsnetError(
                "This model decodes votes, not a pose. Use reconstruct(x), or train with decode_from='pose'."
            )
        return super().decode(poses, classes, size)

    def _decode_votes(self, children: Tensor, present: Tensor) -> Tensor:
        """Decode each position's summed vote for the classes that are present."""
        assert self.grid is not None
        by_position = children.unflatten(1, (-1, self.options.primary_types))
        weight = self.classes.weight.unflatten(0, (-1, self.options.primary_types))
        votes = torch.einsum("bptd,ptjed->bepj", by_position, weight)
        return self.painter((votes * present[:, None, None]).sum(-1).unflatten(2, self.grid), present)


@dataclass(frozen=True, kw_only=True)
class EfficientOptions(ModelOptions):
    routing: str = "attention"
    width: Count = 32
    first_kernel: Count = 5
    first_stride: Count = 1
    norm: Literal["batch", "instance"] = "batch"  # "instance", with leaky ReLUs, is the paper's for smallNORB
    decoder_widths: tuple[Count, ...] = (512, 1024)


class Efficient(CapsuleModel):
    """Efficient-CapsNet. Choose it for high accuracy from few parameters, on small, centred objects."""

    Options = EfficientOptions
    recipe = TrainingDefaults(
        optimizer="muon",
        learning_rate=6e-3,
        augmentation={"shift": 0.07, "rotate": 15, "zoom": 0.15, "erase": 0.2},
        length=1.6,
    )

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, options: EfficientOptions, backend: str) -> None:
        super().__init__(input_shape, num_classes, options, backend)
        self.require_sides(options.first_kernel + 6 * options.first_stride, "efficient")
        channels, *size = input_shape
        rank, width = len(size), options.width
        first = (width, options.first_kernel, options.first_stride)
        self.features = FusedSequential()
        for wider, kernel, stride in (first, (2 * width, 3, 1), (2 * width, 3, 1), (4 * width, 3, 2)):
            size = [(side - kernel) // stride + 1 for side in size]
            convolution = Convolution(rank, channels, wider, kernel, stride=stride)
            self.features += torch.nn.Sequential(convolution, *_activation(options.norm, wider, size))
            channels = wider
        self.primary = DepthwiseCapsules(channels, math.prod(size), math.gcd(channels, _PRIMARY_CAPSULES))
        self.classes = self.class_capsules(1, self.primary.capsules, channels // self.primary.capsules)
        self._add_decoder()

    def encode(self, x: Tensor) -> Tensor:
        return self.classes(self.primary(self.features(channels_last(x))))


class DepthwiseCapsules(torch.nn.Module):
    """A linear depthwise convolution over the whole map, read as capsules: (B, C, *size) -> (B, I, C / I)."""

    def __init__(self, channels: int, positions: int, capsules: int) -> None:
        super().__init__()
        self.capsules = capsules
        self.weight = torch.nn.Parameter(torch.randn(channels, positions) / math.sqrt(positions * channels / capsules))
        self.bias = torch.nn.Parameter(torch.zeros(channels))

    def forward(self, features: Tensor) -> Tensor:
        pooled = (features.flatten(2).mT * self.weight.T.contiguous()).sum(1) + self.bias
        return exponential_squash(pooled.unflatten(1, (self.capsules, -1)))


def _activation(norm: str, channels: int, size: list[int]) -> list[torch.nn.Module]:
    if math.prod(size) == 1:  # one position of one sample has no deviation
        return [torch.nn.ReLU()]
    if norm == "instance":
        return [torch.nn.LeakyReLU(0.3), torch.nn.GroupNorm(channels, channels)]
    return [torch.nn.ReLU(), BATCH_NORMS[len(size)](channels)]


@dataclass(frozen=True, kw_only=True)
class MatrixOptions(ModelOptions):
    routing: str = "em"
    decoder: bool = False
    channels: Count = 64
    primary_types: Count = 8
    hidden_types: Count = 16


class Matrix(CapsuleModel):
    """4×4 poses, convolutional capsules and EM routing. Choose it to compare with the 2018 paper."""

    Options = MatrixOptions
    recipe = TrainingDefaults(optimizer="adam", learning_rate=1e-2, batch_size=32)

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, options: MatrixOptions, backend: str) -> None:
        if options.routing == "em":
            options = replace(options, iterations=options.iterations or _EM_ITERATIONS)
        super().__init__(input_shape, num_classes, options, backend)
        self.require_sides(13, "matrix")
        rank, dim, types = len(input_shape) - 1, options.class_dim, options.hidden_types
        if math.isqrt(dim) ** 2 != dim:
            raise CapsnetError(f"The matrix model's poses are square, so class_dim cannot be {dim}. Use 9, 16 or 25.")
        first = Stage(options.channels, Window((5,) * rank, (2,) * rank))
        self.features, (channels, *size) = build_stages([first], input_shape)
        self.grid = tuple(size)
        self.primary = PrimaryCapsules(channels, options.primary_types, dim, 1, rank=rank, batch_norm=True)
        local = self.routing_options | {"rank": rank, "matrix_poses": True}
        self.lower = CapsuleConv(options.primary_types, dim, types, dim, 3, stride=2, **local)
        self.upper = CapsuleConv(types, dim, types, dim, 3, **local)
        rescale_hidden_layers([self.lower, self.upper])
        positions = math.prod((side - 3) // 2 - 1 for side in size)
        self.classes = self.class_capsules(positions, types, dim, matrix_poses=True)
        self._add_decoder()

    def encode(self, x: Tensor) -> Tensor:
        assert self.grid is not None
        children = self.primary(self.features(channels_last(x))).unflatten(1, (*self.grid, self.primary.types))
        return self.classes(self.upper(self.lower(children)).flatten(1, -2))

    def class_loss(self, lengths: Tensor, batch: Batch) -> Tensor:
        if batch.target.ndim == 2:  # thresholds need lengths on one scale in every sample, which a spread does not give
            return super().class_loss(lengths, batch)
        return spread_loss(
            lengths, batch.target, margin=_FIRST_MARGIN + (_LAST_MARGIN - _FIRST_MARGIN) * batch.progress
        )
