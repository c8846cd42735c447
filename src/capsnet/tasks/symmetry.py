"""How a model's answers respond when its images are rotated, moved, resized and cluttered."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.errors import CapsnetError
from capsnet.models import CapsuleModel
from capsnet.models.pose.views import empty_canvas as empty_canvas
from capsnet.nn import CapsuleOutput
from capsnet.nn.geometric.poses import Placed, compose, make_poses, place_at, view_from
from capsnet.nn.losses import multi_hot
from capsnet.ops.checks import describe
from capsnet.tasks.forward import batch_size

Range = tuple[float, ...]  # the least and the most
Amount = float | tuple[float, float]

_FEWEST_TO_FIT = 20
_FRAGMENT = 8 / 28  # of an image's side


@dataclass(frozen=True, kw_only=True)
class Change:
    """What is done to each image. A number is an exact amount, and a pair is a range to draw from.

    Attributes:
        turn: Degrees counter-clockwise, about the centre.
        shift: Pixels, to the right and down; from a range, each is drawn by itself.
        zoom: The factor of the size.
        canvas: The new height and width.
        clutter: Fragments of the batch's images, strewn anywhere.
        seed: The seed of the random choices.
    """

    turn: Amount = 0.0
    shift: Amount = 0.0
    zoom: Amount = 1.0
    canvas: tuple[int, int] | None = None
    clutter: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in (("turn", -math.inf), ("shift", -math.inf), ("zoom", 0)):
            ends = _range(getattr(self, name))
            if len(ends) != 2 or not all(isinstance(end, Real) and least < end < math.inf for end in ends):
                needed = "a number above 0" if name == "zoom" else "a number"
                raise CapsnetError(f"{name} must be {needed} or a pair of them, and is {getattr(self, name)!r}.")
        sides = (1, 1) if self.canvas is None else self.canvas
        is_pair = isinstance(sides, tuple | list) and len(sides) == 2
        if not is_pair or not all(isinstance(side, Integral) and side >= 1 for side in sides):
            raise CapsnetError(f"canvas must be a height and a width in pixels, and is {self.canvas!r}.")
        if not isinstance(self.clutter, Integral) or self.clutter < 0:
            raise CapsnetError(f"clutter must be a number of fragments from 0 up, and is {self.clutter!r}.")

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The changed images, and each one's change as a geometric pose (B, 5)."""
        if not isinstance(x, Tensor) or x.ndim != 4 or not x.is_floating_point() or not len(x):
            raise CapsnetError(f"A change needs floating-point images B×C×H×W in 0..1, and got {describe(x)}.")
        generator, empty = torch.Generator().manual_seed(self.seed), empty_canvas(x)
        radians, log_scale = tuple(map(math.radians, _range(self.turn))), tuple(map(math.log, _range(self.zoom)))
        poses = random_poses(x, _range(self.shift), _range(self.shift), radians, log_scale, generator)
        ink, size = x - empty, self.canvas or (x.shape[2], x.shape[3])
        changed = with_clutter(place_at(ink, poses, size), ink, self.clutter, generator)
        return changed + empty, poses


def random_poses(
    like: Tensor, x: Range, y: Range, radians: Range, log_scale: Range, generator: torch.Generator | None = None
) -> Tensor:
    """A pose for each sample of `like`, each number drawn evenly from its range."""
    shares = torch.rand(len(like), 4, generator=generator, device=_source(generator, like)).to(like)
    ranges = zip((x, y, radians, log_scale), shares.unbind(1), strict=True)
    return make_poses(*(low + (high - low) * share for (low, high), share in ranges))  # type: ignore[arg-type]


def _source(generator: torch.Generator | None, like: Tensor) -> torch.device:
    return like.device if generator is None else generator.device


def with_clutter(canvas: Tensor, images: Tensor, count: int, generator: torch.Generator | None = None) -> Tensor:
    """Strew each canvas with `count` rotated fragments of `images`, also on its object. Empty canvas is 0 in both."""

    def within(width: float, height: float, radians: float) -> Tensor:
        return random_poses(canvas, (-width, width), (-height, height), (-radians, radians), (0, 0), generator)

    (height, width), (source_height, source_width) = canvas.shape[2:], images.shape[2:]
    side = max(1, round(_FRAGMENT * math.sqrt(source_height * source_width)))
    for _ in range(count):
        sources = images[
            torch.randint(len(images), (len(canvas),), generator=generator, device=_source(generator, images))
        ]
        fragments = view_from(sources, within(source_width / 4, source_height / 4, 0), (side, side))
        fragments = place_at(fragments, within(width / 2, height / 2, math.pi), (height, width))
        is_stronger = fragments.abs().sum(1, keepdim=True) > canvas.abs().sum(1, keepdim=True)
        canvas = torch.where(is_stronger, fragments, canvas)
    return canvas


class Invariance(NamedTuple):
    agreement: float  # the share of images whose predicted class stays the same
    length_change: float  # the mean, over images, of the largest change in a capsule's length
    accuracy: float | None  # on the changed images; None without a target


class Equivariance(NamedTuple):
    """Median differences between the change that was made and the change in the pose."""

    angle: float  # degrees
    position: float  # pixels
    scale: float  # a share


def measure_invariance(model: CapsuleModel, x: Tensor, change: Change, target: Tensor | None = None) -> Invariance:
    """Measure whether the predicted class stays the same when the images are changed.

    Args:
        model: A classifier, such as `predictor.model`.
        x: A batch of images with values in 0..1.
        change: What is done to each image.
        target: Their class indices, if they are known.

    Returns:
        `agreement`, the share that keeps its class; `length_change`; and, with a target, `accuracy`.
    """
    changed, _ = change(x)
    before, after = outputs_of(model, x).lengths, outputs_of(model, changed).lengths
    accuracy = None if target is None else float(_of_class(multi_hot(after.argmax(1), after), target).mean())
    same = before.argmax(1) == after.argmax(1)
    return Invariance(float(same.float().mean()), float((after - before).abs().amax(1).mean()), accuracy)


def measure_equivariance(model: CapsuleModel, x: Tensor, change: Change, target: Tensor | None = None) -> Equivariance:
    """Measure whether a capsule's pose changes as the image did.

    The capsule is the target's, or else the longest. A pose model's own poses are used. For any other model, a linear
    map from each class's capsule to the pose is fitted on every second image, and judged on the rest.

    Args:
        model: A classifier, such as `predictor.model`.
        x: A batch of images with values in 0..1.
        change: What is done to each image.
        target: Their class indices, if they are known.

    Returns:
        The median errors: `angle` in degrees, `position` in pixels, and `scale` as a share.
    """
    changed, applied = change(x)
    outputs = [outputs_of(model, images) for images in (x, changed)]
    classes = outputs[0].lengths.argmax(1) if target is None else target
    if model.geometric:
        before, after = (Placed.from_capsules(_of_class(output.poses, classes)).poses for output in outputs)
        return pose_errors(compose(applied.to(before), before), after)
    before, after = _fitted_poses(outputs, classes, applied.to(outputs[0].poses))
    return pose_errors(compose(applied[1::2].to(before), before), after)


def pose_errors(expected: Tensor, found: Tensor) -> Equivariance:
    """The median differences between geometric poses (N, 5)."""
    rotations = [torch.complex(poses[:, 2], poses[:, 3]) for poses in (expected, found)]
    angle = (rotations[1] * rotations[0].conj()).angle().rad2deg().abs()
    position, scale = (found - expected)[:, :2].norm(dim=1), (found - expected)[:, 4].expm1().abs()
    return Equivariance(*(float(errors.median()) for errors in (angle, position, scale)))


@torch.no_grad()
def outputs_of(model: CapsuleModel, x: Tensor) -> CapsuleOutput:
    """In evaluation mode and in batches, on the CPU. The model's mode is left as it was."""
    if not isinstance(model, CapsuleModel):
        raise CapsnetError(f"This needs a capsnet model, such as predictor.model, and got a {type(model).__name__}.")
    modes = {module: module.training for module in model.modules()}
    try:
        outputs = [
            model.eval()(part.to(model.input_mean))
            for part in x.split(max(1, batch_size(model) * math.prod(model.input_shape) // x[0].numel()))
        ]
    finally:
        for module, training in modes.items():
            module.training = training
    return CapsuleOutput(*(torch.cat([output[field] for output in outputs]).float().cpu() for field in (0, 1)))


def _fitted_poses(outputs: list[CapsuleOutput], classes: Tensor, applied: Tensor) -> list[Tensor]:
    if len(applied) < _FEWEST_TO_FIT:
        raise CapsnetError(
            f"This model's poses must be fitted, which takes at least {_FEWEST_TO_FIT} images, and there are "
            f"{len(applied)}. Give some hundreds."
        )
    chosen = multi_hot(classes.cpu(), outputs[0].poses).unsqueeze(-1)
    features = [(functional.pad(out.poses, (0, 1), value=1.0) * chosen).flatten(1).double() for out in outputs]
    unchanged = make_poses(*torch.zeros(4, len(applied)))
    known, wanted = torch.cat([part[::2] for part in features]), torch.cat([unchanged[::2], applied[::2]]).double()
    ridge = 1e-4 * torch.eye(known.shape[1], dtype=known.dtype)
    weight = torch.linalg.solve(known.T @ known + ridge, known.T @ (wanted - unchanged[0]))
    fitted = [(part[1::2] @ weight).float() + unchanged[0] for part in features]
    return [torch.cat([p[:, :2], functional.normalize(p[:, 2:4]), p[:, 4:]], 1) for p in fitted]


def _of_class(values: Tensor, classes: Tensor) -> Tensor:
    if not isinstance(classes, Tensor) or classes.ndim != 1:
        raise CapsnetError(f"The target must be one class index for each image, and is {describe(classes)}.")
    return values[multi_hot(classes.cpu(), values).bool()]


def _range(amount: Amount) -> Range:
    return tuple(amount) if isinstance(amount, tuple | list) else (amount, amount)
