"""What the detectors share: their options, their input, their rows, and the decoding of keypoints and masks.

A row is as `data.targets.boxes` describes it: x, y, angle, length, width, label, score, and each keypoint's x and y.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, NamedTuple

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from capsnet.errors import CapsnetError, format_shape
from capsnet.models.base import Model, TrainingDefaults
from capsnet.nn.geometric.poses import compose, from_placements, grid_points, to_placements
from capsnet.nn.geometric.refiner import PartDecoder, views_from
from capsnet.nn.geometric.selection import indices_of
from capsnet.nn.geometric.trunk import COARSEST, STRIDE
from capsnet.ops.checks import check_counts, describe
from capsnet.settings import Count

OBJECT_SIZE = 32  # images are resized until the usual object's longer side has this many pixels
PRETRAINED_WIDTH = 16
X, Y, ANGLE, LENGTH, WIDTH, LABEL, SCORE, KEYPOINTS = range(8)
SIDES = slice(LENGTH, WIDTH + 1)

Edges = Literal["whole", "visible", "upright"]
Natural = Annotated[int, msgspec.Meta(ge=0, le=100_000)]
Factor = Annotated[float, msgspec.Meta(gt=0, le=100)]

_PEAK = 2.5  # cells; a keypoint is the mean of its map this near to the highest value


@dataclass(frozen=True, kw_only=True)
class DetectorOptions:
    width: Annotated[int, msgspec.Meta(ge=4, le=1024, multiple_of=4)] = PRETRAINED_WIDTH
    start: Literal["pretrained", "random"] = "pretrained"  # another width always starts from random weights
    symmetry: Natural = 1  # how many rotations of an object look alike; 0 for upright boxes, which have no angle
    symmetries: tuple[Natural, ...] = ()  # each class's own, where they differ
    isotropic: bool = False  # objects without an angle lie any way round, so filters are shared by their rotations
    slender: bool = False  # objects are at most about half as wide as long
    crossing: bool = False  # objects lie over each other
    edges: Edges = "whole"  # the box that an object gets where the image's edge cuts it
    levels: Annotated[int, msgspec.Meta(ge=1, le=8)] = 1  # of the pyramid, for objects of very different sizes
    zoom: Factor = 1.0  # brings an image to the scale of the training crops
    contrast: Factor = 1.0  # multiplies the local contrast of faint images
    tolerance: Factor = 1.0  # multiplies how far a vote may be off, for labels that give a pose only roughly
    sizes: tuple[tuple[float, float, Factor, Factor], ...] = ()  # each class's mean log sides, and their deviations
    templates: tuple[tuple[Count, Count, bool], ...] = ()  # each class's height, width, and whether it is handed
    keypoints: Natural = 0
    outlines: Literal["none", "touching", "overlapping"] = "none"  # whether two may share pixels
    decoder: bool = True  # keypoints come from maps of their own, and are not regressed
    span: Factor = 1.5  # the side of the decoder's window, in object sizes
    detail: Literal[1, 2] = 1  # the decoder sees images this many times as large as the rest does


class Answer(NamedTuple):
    """All that a detector finds in images (B), in no order."""

    objects: Tensor  # (B, K, 7 + 2 P)
    keypoint_scores: Tensor | None = None  # (B, K, P)
    masks: Tensor | None = None  # (B, K, S, S): logits, in a window of `span` sizes in each object's frame


class Detector(Model):
    """Images (B, C, H, W) in 0..1, of any size, to a row for each object, (B, K, 7 + 2 `regressed`), in no order.

    `forward` also takes a `min_score`, and need spend no time on rows that cannot reach it.
    In `training_loss`, the batch's target is such rows. Its annotation "trust" (B, 1, H, W), if it has one, is how
    sure it is, from 0 to 1, that a pixel with no label is on no object. `answer` adds keypoints and masks.

    Args:
        input_shape: The shape of one input: (C, L), (C, H, W) or (C, Z, H, W).
        num_classes: The number of classes.
        options: An instance of the class's `Options`.
        backend: What computes the routing: "auto", "reference", "factored", "cpu" or "triton".
    """

    recipe = TrainingDefaults(optimizer="muon", learning_rate=0.01, batch_size=6, precision="mixed")
    rate_from_random: ClassVar[float]  # of a pretrained recipe, until the stored weights are loaded
    free_options: ClassVar[tuple[str, ...]] = ("zoom", "levels", "edges", "contrast", "sizes")
    threshold: float  # the score from which an answer counts, unless a validation split chooses better
    max_objects: int | None = None  # an export with static shapes sets it on its copy: the rows of every answer
    options: DetectorOptions
    symmetries: Tensor  # (classes,)
    template: Tensor  # (2 classes, H, W), if the options name templates: each one's grey values and mask, top left

    def __init__(
        self, input_shape: tuple[int, ...], num_classes: int, options: DetectorOptions, backend: str = "auto"
    ) -> None:
        super().__init__(input_shape, num_classes, options, backend)
        if len(input_shape) != 3:
            raise CapsnetError(f"A detector needs images C×H×W, and these are {format_shape(input_shape)}.")
        check_counts(num_classes=num_classes)
        for name in ("symmetries", "sizes", "templates"):
            if len(getattr(options, name)) not in (0, num_classes):
                raise CapsnetError(f"The option {name} needs an entry for each of the {num_classes} classes.")
        self.channels, self.symmetry = input_shape[0], options.symmetry
        is_stored = type(self).__module__.startswith("capsnet.") and options.width == PRETRAINED_WIDTH
        self.has_stored_start = self.recipe.pretrained and is_stored and options.start == "pretrained"
        if self.recipe.pretrained:
            self.recipe = self.recipe._replace(learning_rate=self.rate_from_random, pretrained=False)
        self.input_mean.fill_(0.5)
        self.input_deviation.fill_(0.25)
        symmetries = torch.tensor(options.symmetries or (options.symmetry,) * num_classes)
        self.register_buffer("symmetries", symmetries, persistent=False)
        if options.templates:
            heights, widths, _ = zip(*options.templates, strict=True)
            self.register_buffer("template", torch.zeros(2 * num_classes, max(heights), max(widths)))
        self.regressed = 0 if options.decoder else options.keypoints  # the keypoints that `forward` gives
        self.decoder = None
        if options.keypoints > self.regressed or options.outlines != "none":
            keypoints = options.keypoints - self.regressed
            self.decoder = PartDecoder(self.channels, options.width, keypoints, 32 + 16 * options.detail)

    @property
    def is_static(self) -> bool:
        """Whether no shape may depend on what an image shows. Rows that are not wanted then stay, with a score of 0."""
        return self.max_objects is not None

    def standardised(self, x: Tensor) -> Tensor:
        """Also pads the right and the bottom to whole cells."""
        if not isinstance(x, Tensor) or x.ndim != 4 or x.shape[1] != self.channels:
            raise CapsnetError(f"The detector needs images B×{self.channels}×H×W, and got {describe(x)}.")
        right, bottom = ((side + COARSEST - 1) // COARSEST * COARSEST - side for side in (x.shape[3], x.shape[2]))
        return functional.pad((x - self.input_mean).mul_(1 / self.input_deviation), (0, right, 0, bottom))

    def proposals(self, x: Tensor, min_score: float, expected: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The rows of `forward`, with their classes' logits (B, K, classes) if the model has them.

        `expected` are rows (B, E, 7) where objects may lie, as a tracker foresees them. A model may ignore them.
        """
        return self(x, min_score), None

    def prepared(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Images at `detail` times the model's scale, as the decoder and as `forward` must get them."""
        detail = self.options.detail
        fine = enhanced(x, self.options.contrast, COARSEST * detail)
        return fine, fine if detail == 1 else _pooled(fine, detail)

    def answer(self, x: Tensor, min_score: float = 0.0, level: int = 0, expected: Tensor | None = None) -> Answer:
        """For images at `detail` times the model's scale, at a `level` of the pyramid. Rows are in their pixels."""
        fine, coarse = self.prepared(x)
        expected = None if expected is None else scaled(expected, 1 / self.options.detail)
        objects, logits = self.proposals(coarse, min_score, expected)
        if logits is not None and self.options.sizes:
            objects = self._classified(objects, logits, level)
        objects = scaled(objects, self.options.detail)
        if self.decoder is None:
            return Answer(objects)
        kept = indices_of(objects[..., SCORE].amax(0) >= max(min_score, 1e-3), self.is_static)
        return self._decoded(self.decoder, self.standardised(fine), objects.index_select(1, kept))

    def _classified(self, objects: Tensor, logits: Tensor, level: int) -> Tensor:
        """A glimpse has no size, so each class's sizes are further evidence. Heavy tails let it be overruled."""
        means, deviations = objects.new_tensor(self.options.sizes).split(2, -1)
        sides = (objects[..., None, SIDES].clamp(min=1e-3) * 2**level).log()
        distances = ((sides - means) / deviations).square().sum(-1)
        chances, labels = (logits - 4 * (1 + distances / 6).log() - deviations.log().sum(-1)).softmax(-1).max(-1)
        misfits = (distances.gather(-1, labels.unsqueeze(-1)).squeeze(-1) / 9).clamp(min=1)  # past three deviations
        scores = objects[..., SCORE] * chances.sqrt() * misfits**-0.25
        chosen = torch.stack([labels.to(scores.dtype), scores], -1)
        return torch.cat([objects[..., :LABEL], chosen, objects[..., KEYPOINTS:]], -1)

    def _decoded(self, decoder: PartDecoder, x: Tensor, objects: Tensor) -> Answer:
        side, span, frames = decoder.side, self.options.span, frames_of(objects, x.shape[2:])
        glimpses = views_from(x, frames, (side, side), side / span)
        masks, maps = (part.unflatten(0, (x.shape[0], -1)) for part in decoder(glimpses.flatten(0, 1)))
        answer = Answer(objects, masks=None if self.options.outlines == "none" else masks)
        if self.options.keypoints == self.regressed:
            return answer
        logits, places = maps.flatten(3), grid_places((side // 2, side // 2), 1, x)
        distances = (places - places[logits.argmax(-1)].unsqueeze(-2)).square().sum(-1)
        near = logits.softmax(-1) * (distances < _PEAK**2)
        local = near @ places / near.sum(-1, keepdim=True) * (2 * span / side)
        points = compose(frames.unsqueeze(2), functional.pad(local, (0, 3)))[..., :2].flatten(2)
        objects = torch.cat([objects, _from_corner(points, x.shape[2:])], -1)
        return answer._replace(objects=objects, keypoint_scores=near.sum(-1) * visibility(logits).sigmoid())


def visibility(maps: Tensor) -> Tensor:
    """The logit that a keypoint is seen, from its map (..., I): the map's level, which a softmax ignores."""
    return maps.logsumexp(-1) - 6


def enhanced(x: Tensor, contrast: float, step: int) -> Tensor:
    """Images with their differences from the mean over five `step`s around each pixel multiplied by `contrast`."""
    if contrast == 1:
        return x
    means = functional.avg_pool2d(functional.pad(_pooled(x, step), (2, 2, 2, 2), "replicate"), 5, 1)
    means = functional.interpolate(means, scale_factor=float(step), mode="bilinear")
    means = means.narrow(2, 0, x.shape[2]).narrow(3, 0, x.shape[3])
    return (means + contrast * (x - means)).clamp(0, 1)


def _pooled(x: Tensor, step: int) -> Tensor:
    """The means of squares, which the right and the bottom edge may cut."""
    if not torch.compiler.is_exporting():
        return functional.avg_pool2d(x, step, ceil_mode=True)
    right, bottom = ((side + step - 1) // step * step - side for side in (x.shape[3], x.shape[2]))
    sums, counts = (
        functional.avg_pool2d(functional.pad(v, (0, right, 0, bottom)), step) for v in (x, torch.ones_like(x))
    )
    return sums / counts  # `ceil_mode` cannot be traced at a size that the graph works out itself


def grid_places(size: tuple[int, int], step: int, like: Tensor) -> Tensor:
    """The x and y (I, 2) of a centred grid of points, row by row."""
    return grid_points(size, step, like)[:2].T.contiguous()


def cell_places(x: Tensor) -> Tensor:
    """The centres (I, 2) of the cells of images x, from the images' centre."""
    return grid_places((x.shape[2] // STRIDE, x.shape[3] // STRIDE), STRIDE, x)


def scaled(objects: Tensor, factor: float) -> Tensor:
    """The rows of an image that is `factor` times as large."""
    if factor == 1:
        return objects
    factors = [1 if column in (ANGLE, LABEL, SCORE) else factor for column in range(objects.shape[-1])]
    return objects * objects.new_tensor(factors)


def frames_of(objects: Tensor, size: Sequence[int]) -> Tensor:
    """The objects' poses (..., 5) in an image of `size`. Their scale is the longer side, in pixels."""
    longer = objects[..., SIDES].amax(-1).clamp(min=1)
    return from_placements(torch.stack([objects[..., ANGLE], objects[..., X], objects[..., Y], longer], -1), size)


def make_objects(
    frames: Tensor, sides: Tensor, labels: Tensor, scores: Tensor, keypoints: Tensor, size: Sequence[int]
) -> Tensor:
    """Rows from poses, the logs of the sides over the poses' scale, and keypoints (..., 2 P) from the centre."""
    angle, place, longer = to_placements(frames, size).split([1, 2, 1], -1)
    chosen = torch.stack([labels.to(place.dtype), scores], -1)
    return torch.cat([place, angle, longer * sides.exp(), chosen, _from_corner(keypoints, size)], -1)


def _from_corner(points: Tensor, size: Sequence[int]) -> Tensor:
    is_x = (torch.arange(points.shape[-1], device=points.device) % 2 == 0).to(points.dtype)
    return points + is_x * (size[1] / 2) + (1 - is_x) * (size[0] / 2)
