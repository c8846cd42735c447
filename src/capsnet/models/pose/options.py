"""The pose model's options, and the rules that fit them to an image's size."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import msgspec

from capsnet.errors import CapsnetError, format_shape
from capsnet.models.classifier import ModelOptions
from capsnet.nn.geometric.poses import POSE_DIM
from capsnet.settings import Count, Share

Pixels = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
Objects = Literal["ink", "cutouts", "photos"]

_RULES = ("geometric", "uniform")
_FRAMED = ("field", "frames", "tolerance", "parts", "stages")
_VOTING = ("upright", "looks", "detail", "window", "objects", "grounds", "replay", "distortion")
_SIDE_FOR_DETAIL = 42


@dataclass(frozen=True, kw_only=True)
class PoseOptions(ModelOptions):
    routing: str = "geometric"
    width: Count = 8
    clutter: Share | None = None
    decoder_widths: Annotated[tuple[Count, ...], msgspec.Meta(max_length=100)] = (128, 256)
    multi_label: bool = False  # training sets it from the targets

    # The voting design
    upright: bool = False
    looks: Annotated[int, msgspec.Meta(ge=1, le=16)] = 2
    detail: Annotated[int, msgspec.Meta(ge=1, le=8)] | None = None
    window: Annotated[float, msgspec.Meta(ge=0.25, le=4)] | None = None
    objects: Objects | None = None
    grounds: Share = 0.5
    replay: Annotated[float, msgspec.Meta(ge=0, le=4)] = 0.5
    distortion: Annotated[float, msgspec.Meta(ge=0, le=3)] = 1.0

    # Any of these selects the framed design. Its model files hold them all.
    field: Pixels | None = None
    frames: Annotated[int, msgspec.Meta(ge=4, le=360, multiple_of=4)] | None = None
    tolerance: Pixels | None = None
    parts: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 0
    stages: Annotated[tuple[tuple[Count, Count], ...], msgspec.Meta(min_length=1, max_length=100)] | None = None

    @property
    def is_framed(self) -> bool:
        return any(getattr(self, name) for name in _FRAMED)


def resolve(options: PoseOptions, input_shape: tuple[int, ...]) -> PoseOptions:
    """The options with nothing left open, but for what the training images decide."""
    _check(options, input_shape)
    if not options.is_framed:
        return replace(
            options,
            iterations=1 if options.routing == "uniform" else options.iterations or 2,
            clutter=0.3 if options.clutter is None else options.clutter,
            detail=options.detail or (2 if max(input_shape[1:]) >= _SIDE_FOR_DETAIL else 1),
        )
    side = math.sqrt(math.prod(input_shape[1:]))
    field = options.field or side
    return replace(
        options,
        iterations=1 if options.routing == "uniform" else options.iterations or 3,
        field=field,
        frames=options.frames or 8,
        tolerance=options.tolerance or round(side / 7, 2),
        clutter=(0.0 if options.parts else 0.3) if options.clutter is None else options.clutter,
        stages=options.stages or _fit_stages(side, field, options.width),
    )


def _fit_stages(side: float, field: float, width: int) -> tuple[tuple[int, int], ...]:
    """Halve until the image is 6 to 12 positions wide, then deepen, both while a child sees no more than `field`."""
    halvings = max(1, int(math.log2(min(side / 6, field / 3))))
    stages = [(max(1, width // 2) if halvings > 2 else width, 6)]
    stages += [(width * (2 if later == halvings - 1 else 1), 4) for later in range(1, halvings)]
    stride = 2**halvings
    seen = 3 * stride
    while seen + 2 * stride <= field and len(stages) < halvings + 4:
        stages.append((width * (2 if len(stages) == halvings else 3), 3))
        seen += 2 * stride
    return (*stages, (4 * width, 1))


def _check(options: PoseOptions, input_shape: tuple[int, ...]) -> None:
    if len(input_shape) != 3:
        kind = "signals" if len(input_shape) == 2 else "volumes"
        raise CapsnetError(
            f"The pose model needs images, since its votes are places and turns in a plane, and these are {kind} of "
            f"{format_shape(input_shape[1:])}. Use --model small."
        )
    if options.routing not in _RULES:
        raise CapsnetError(
            f"The pose model cannot route by {options.routing!r}, which would not keep its votes geometric. "
            "Leave --routing out, or pass uniform to pool the votes instead."
        )
    if unused := [name for name in ("prior", "bias", "leaky", "shared") if getattr(options, name)]:
        raise CapsnetError(f"The pose model's routing has no option {unused[0]}. Leave it out.")
    changed = [name for name in _VOTING if getattr(options, name) != getattr(PoseOptions, name)]
    if options.is_framed and changed:
        framed = next(name for name in _FRAMED if getattr(options, name))
        raise CapsnetError(
            f"The option {framed} selects the pose model's framed design, which has no option {changed[0]}. "
            "Leave one of them out."
        )
    if options.class_dim <= POSE_DIM:
        raise CapsnetError(f"class_dim must be over 5, since the pose takes five numbers, and is {options.class_dim}.")
