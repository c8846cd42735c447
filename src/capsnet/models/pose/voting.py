"""The pose model, on the voting detector's layers: cells vote at every size, and each object is read upright."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from capsnet.models.base import TrainingDefaults
from capsnet.models.pose.base import GeometricOptions, PoseModel
from capsnet.models.pose.candidates import Candidates, ClassVotes, Level, class_votes, explained_away
from capsnet.models.pose.views import (
    VOTING_UNIT,
    ObjectKind,
    Pyramid,
    in_tones_of,
    with_even_contrast,
    with_local_contrast,
)
from capsnet.nn.geometric.capsules import mean_pose
from capsnet.nn.geometric.cells import CellRouting, CellVoter, CellVotes
from capsnet.nn.geometric.detector import TURNS
from capsnet.nn.geometric.poses import POSE_DIM, Placed, compose, take, times_angle, zoomed
from capsnet.nn.geometric.refiner import PoseRefiner
from capsnet.nn.geometric.selection import indices_of, updated
from capsnet.nn.geometric.trunk import COARSEST, Trunk
from capsnet.nn.linear import Trace
from capsnet.ops.checks import without_autocast
from capsnet.ops.operators import is_exporting
from capsnet.settings import Share

SCENE = 2  # the side of a training scene, in objects
WIDEST_WINDOW = 1.14  # of a glimpse, in the sides of a training image

_GLIMPSE = 32  # pixels along its side
_CLOSER = 0.12  # in log scale
_LARGEST_IN_A_LEVEL = 1.5
_LEAST_SUPPORT = 0.08  # for a glimpse
_WORTH_MORE_GLIMPSES = 0.1  # the presence after the first
_SURE_SUPPORT, _SURE_IF_ALONE = 0.7, 0.35  # in an image with room for one object, no background can outvote it
_MOST_IN_A_LEVEL = 512
_LEAST_LOG_PRIOR = -1.5
_CENTRED, _FILLING = 0.055, 0.25  # the distance in an image's sides, and the log scale
_SIDE_FOR_DETAIL = 42
_HARD_SAMPLES = 2048


@dataclass(frozen=True, kw_only=True)
class PoseOptions(GeometricOptions):
    """docs/pose.md explains each. Those that are None follow from the training images."""

    multi_label: bool = False  # training sets it from the targets
    upright: bool = False
    class_evidence: bool = True
    looks: Annotated[int, msgspec.Meta(ge=1, le=16)] = 2
    detail: Annotated[int, msgspec.Meta(ge=1, le=8)] | None = None
    window: Annotated[float, msgspec.Meta(ge=0.25, le=4)] | None = None
    objects: ObjectKind | None = None
    grounds: Share = 0.5
    clutter: Share = 0.3
    replay: Annotated[float, msgspec.Meta(ge=0, le=4)] = 0.5
    distortion: Annotated[float, msgspec.Meta(ge=0, le=3)] = 1.0


class Glimpse(NamedTuple):
    """What a glimpse says of objects (B, K). It gives an axis, and for each class which end of that is the top."""

    poses: Tensor  # in the frame that it was given, whose unit is the object's size
    votes: Tensor
    presence: Tensor  # a logit
    classes: Tensor  # (B, K, J) logits
    forwards: Tensor  # (B, K, J): the logit that an object of this class is upright in the frame, not upside down
    sides: Tensor
    content: Tensor  # (B, K, 2, D): if it is upside down, and if it is upright


class Pose(PoseModel):
    """Finds objects at any rotation and size, on any background, with each one's angle, place and scale. Images only.

    A class capsule is the best object of its class.
    """

    Options = PoseOptions
    any_polarity = True
    free_options = ("multi_label", "upright", "looks", "window", "objects", "grounds", "replay", "distortion")
    training_state = ("hard_rows", "hard_count")
    usual_iterations = 2
    recipe = TrainingDefaults(optimizer="muon", learning_rate=5e-3, batch_size=128, augmentation={}, upright=True)

    hard_rows: Tensor  # the numbers of the training samples that are to be replayed
    hard_count: Tensor  # how many were ever noted

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, options: PoseOptions, backend: str) -> None:
        detail = options.detail or (2 if max(input_shape[1:]) >= _SIDE_FOR_DETAIL else 1)
        super().__init__(input_shape, num_classes, replace(options, detail=detail), backend)
        options, channels = self.options, input_shape[0]
        self.side, pooled = max(input_shape[1:]), options.routing == "uniform"
        self.trunk = Trunk(channels, TURNS * math.ceil(0.75 * options.width), turned=True)
        self.voter = CellVoter(self.trunk.out_channels, VOTING_UNIT, 2)
        self.routing = CellRouting(2, 0.7 * VOTING_UNIT, 0 if pooled else options.iterations)
        self.values = [1, 2 * num_classes, 2, 2 * (options.class_dim - POSE_DIM), 2 * num_classes]
        in_channels, width = 2 * channels * detail**2, 4 * options.width
        self.refiner = PoseRefiner(
            in_channels, width, sum(self.values), (_GLIMPSE, _GLIMPSE), _GLIMPSE, pooled=pooled, deep=True
        )
        self.register_buffer("hard_rows", torch.zeros(_HARD_SAMPLES, dtype=torch.long))
        self.register_buffer("hard_count", torch.zeros((), dtype=torch.long))
        self._add_decoder()

    def standardised(self, x: Tensor) -> Tensor:
        """Each window gets its own contrast, so the batch is only checked."""
        self._check_input(x)
        return x.to(self.input_mean.dtype)

    def encode(self, x: Tensor) -> Tensor:
        return self.capsules(self.search(x)[0])

    def capsules(self, objects: Candidates) -> Tensor:
        return objects.capsules(math.log(self.side))

    def search(self, x: Tensor, iteration: int = -1) -> tuple[Candidates, list[Level]]:
        """The candidates in images of any size, and the votes behind them, level after level.

        With an `iteration`, routing is taken to have stopped there. 0 is before it began.
        """
        steps = self._steps(x.shape[2], x.shape[3])
        pyramid = Pyramid(x, steps[-1] * max(1, _LARGEST_IN_A_LEVEL / self.options.detail))
        levels = [self._level(pyramid, step) for step in steps]
        routed = [(level.iterations[iteration], level.step) for level in levels]
        frames = torch.cat([zoomed(times_angle(wholes.poses, 0.5), step) for wholes, step in routed], 1)
        support = torch.cat([wholes.couplings.sum(-1) for wholes, _ in routed], 1)
        # A batch is padded to its fullest image, and an answer must not depend on that.
        kept = torch.cat([level.wanted for level in levels], 1)
        is_large = self._most(pyramid.size, steps[0]) * len(steps) > 1
        sure = _SURE_IF_ALONE if self.options.class_evidence and not is_large else _SURE_SUPPORT
        trust, looks = (support / sure).clamp(1e-2, 1.0) * kept, self.options.looks
        if not is_large:
            return self._read(pyramid, frames, trust, kept, looks)[0], levels
        # Most of a larger image's candidates are plainly nothing. The rest have further to go, from unsure votes.
        first, glimpse = self._read(pyramid, frames, trust, kept, 1)
        is_hopeful = first.presence >= _WORTH_MORE_GLIMPSES
        chosen = indices_of(is_hopeful.any(0), is_exporting())
        frames, trust, kept, *parts = (values.index_select(1, chosen) for values in (frames, trust, kept, *glimpse))
        again = self._read(pyramid, frames, trust, kept, 2 * looks, Glimpse(*parts))[0]
        objects = Candidates(*updated(first, again, chosen, is_hopeful))
        return explained_away(objects), levels

    def class_votes(self, x: Tensor) -> ClassVotes:
        """The cells' votes for the object of each class capsule, iteration by iteration."""
        return class_votes(*self.search(self.standardised(x)), self.side)

    def trace(self, x: Tensor) -> list[Trace]:
        _, votes, couplings, parents = self.class_votes(x)
        return [
            Trace(votes, couplings[-self.options.iterations :], parents[-1], Placed.from_capsules(parents[-1]).poses)
        ]

    def best_object(self, x: Tensor, capsules: Tensor) -> tuple[Tensor, Tensor]:
        """The object of the longest capsule, upright and at its training size: as it is in x, and reconstructed."""
        assert self.decoder is not None
        (poses, content, lengths), (_, height, width) = Placed.from_capsules(capsules), self.input_shape
        frames = take(poses, (winners := lengths.argmax(1)).unsqueeze(1))
        seen = Pyramid(x, 1.4 * max(x.shape[2:]) / self.side).views(frames, (height, width), 1)[:, 0]
        upright = self.decoder.draw_upright(content, winners)
        return seen, in_tones_of(seen, upright) if self.options.objects == "ink" else upright

    def _steps(self, height: int, width: int) -> list[float]:
        """The levels, an octave apart, up to that of an object that fills the image."""
        largest = 1.4 * min(max(height, width), 2 * min(height, width)) / self.side
        count = 1 + max(0, math.ceil(math.log2(largest / _LARGEST_IN_A_LEVEL)))
        return [self.side / VOTING_UNIT * 2**level for level in range(count)]

    def _most(self, size: tuple[int, ...], step: float) -> int:
        """How many candidates a level has room for."""
        room = math.prod(size) / (step * VOTING_UNIT) ** 2
        return 1 if room <= 1.2 else min(math.ceil(2 * room), _MOST_IN_A_LEVEL)

    def _level(self, pyramid: Pyramid, step: float) -> Level:
        height, width = (math.ceil(side / step / COARSEST + 0.5) * COARSEST for side in pyramid.size)
        cells = self.vote(pyramid.whole(step, (height, width)))
        with without_autocast(cells.votes.device):
            return Level(step, cells, *self.routing.iterate(cells, _LEAST_SUPPORT, self._most(pyramid.size, step)))

    def vote(self, seen: Tensor) -> CellVotes:
        """The votes of the cells of one level."""
        with without_autocast(seen.device):
            seen = with_local_contrast(seen)
        maps = self.trunk(seen)
        with without_autocast(maps.device):
            return self.voter.vote(maps.to(seen.dtype))

    def _read(
        self, pyramid: Pyramid, frames: Tensor, trust: Tensor, kept: Tensor, count: int, first: Glimpse | None = None
    ) -> tuple[Candidates, Glimpse]:
        """Each glimpse corrects the frame, and the next is from the other end, so that neither end is favoured.

        Given the `first` glimpse, it goes on from there, and ends with two closer ones. It also returns the first.
        """
        upright, is_centred = self.options.upright, _is_centred(frames, pyramid.size)
        glimpses, corrected = [first] if first else [], []

        def placed(frames: Tensor) -> Tensor:
            frames = times_angle(frames, 0) if upright else frames
            return torch.cat([frames[..., :2] * ~is_centred, frames[..., 2:]], -1)

        for number in range(count):
            frames, is_reversed = placed(frames), number % 2
            if number == len(glimpses):
                glimpses.append(self.glimpse(pyramid, _negated(frames, 2) if is_reversed else frames, is_centred))
            poses = glimpses[number].poses
            corrected.append(frames := compose(frames, _negated(poses, 0) if is_reversed else poses))
        glimpse, last = glimpses[-1], torch.stack(corrected[-2:], -1)
        frames = mean_pose(last, torch.ones_like(last[..., 0, :]))
        if first:
            closer = placed(torch.cat([frames[..., :4], frames[..., 4:] - _CLOSER], -1))  # shows less of the background
            both = self.glimpse(pyramid, torch.cat([closer, _negated(closer, 2)], 1), is_centred.repeat(1, 2, 1))
            glimpses += map(Glimpse._make, zip(*(part.chunk(2, 1) for part in both), strict=True))
        ends = [-one.forwards if number % 2 else one.forwards for number, one in enumerate(glimpses)]
        aligned = glimpses[1:] if len(glimpses) > 2 else glimpses  # the first is from the votes' frame
        classes, forwards = torch.stack([glimpse.classes for glimpse in aligned]).mean(0), torch.stack(ends).mean(0)
        if self.options.multi_label:
            chances = classes.sigmoid() * (forwards.sigmoid() if upright else 1)
        else:
            chances = (classes + functional.logsigmoid(forwards) if upright else classes).softmax(-1)
        content = glimpse.content if count % 2 else glimpse.content.flip(2)
        logits = torch.stack([glimpse.presence for glimpse in glimpses]).mean(0) + _log_prior(frames, pyramid.size)
        presence = trust * logits.sigmoid()
        forwards = torch.full_like(forwards, math.inf) if upright else forwards
        return Candidates(frames, glimpse.sides, presence, chances, forwards, content, kept), glimpses[0]

    def glimpse(self, pyramid: Pyramid, frames: Tensor, is_centred: Tensor) -> Glimpse:
        """What is seen at each of the frames (B, K, 5). One that `is_centred` (B, K, 1) lies at its object's centre.

        How an object lies about that centre helps to tell its top, but would mislead at a centre that was guessed.
        """
        detail, window = self.options.detail, self.options.window or WIDEST_WINDOW
        with without_autocast(frames.device):
            views = pyramid.views(frames, (_GLIMPSE * detail,) * 2, _GLIMPSE * detail / window)
            views = with_even_contrast(views, self.options.objects == "ink")
        if detail > 1:  # finer pixels become channels, so that they cost only the first layer more
            views = functional.pixel_unshuffle(views.flatten(0, 1), detail).unflatten(0, frames.shape[:2])
        poses, values, votes = (part.to(frames.dtype) for part in self.refiner.read(views))
        presence, logits, sides, content, if_centred = values.split(self.values, -1)
        classes, forwards = (3 * (logits + is_centred * if_centred)).chunk(2, -1)
        sides, presence = (sides / 2 - 0.3).clamp(-2.0, 0.5), 3 * presence[..., 0]
        if self.options.class_evidence:  # a class's logit sums the parts' votes, and stays low unless they agree on it
            presence = presence + classes.logsumexp(-1) - math.log(self.num_classes)
        return Glimpse(poses, votes, presence, classes, forwards, sides, content.unflatten(-1, (2, -1)))


def _is_centred(frames: Tensor, size: tuple[int, ...]) -> Tensor:
    """Whether each object (B, K, 1) fills its image as the training objects did, so that its centre is the image's."""
    fills = (frames[..., 4:] - math.log(max(size))).abs() < _FILLING
    return fills & (frames[..., :2].square().sum(-1, keepdim=True) < (_CENTRED * max(size)) ** 2)


def _log_prior(frames: Tensor, size: tuple[int, ...]) -> Tensor:
    """The more places an image has for an object of some size, the likelier one of them looks like it by chance."""
    log_scenes = math.log(math.prod(size) / SCENE**2) - 2 * frames[..., 4]
    return (-log_scenes / 2).clamp(_LEAST_LOG_PRIOR, 0.0)


def _negated(poses: Tensor, first: int) -> Tensor:
    """With the place (from 0) or the direction (from 2) rotated through half a circle."""
    return torch.cat([poses[..., :first], -poses[..., first : first + 2], poses[..., first + 2 :]], -1)
