"""The capsule detector: cells vote for objects, and a glimpse of each object in its own frame then refines it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.models.detection.base import (
    OBJECT_SIZE,
    Detector,
    DetectorOptions,
    Factor,
    frames_of,
    make_objects,
)
from capsnet.nn.geometric.cells import CellRouting, CellVoter, CellVotes, Wholes
from capsnet.nn.geometric.poses import compose, times_angle
from capsnet.nn.geometric.refiner import PoseRefiner
from capsnet.nn.geometric.selection import either, indices_of, updated
from capsnet.nn.geometric.trunk import Trunk
from capsnet.ops.checks import without_autocast
from capsnet.settings import Count

_LEAST_SUPPORT = 0.04  # for a glimpse
_REMATCHES, _RECHECKS = 3, 2
_WRONG_SIZE, _WORTH_A_RECHECK = 0.06, -2.0  # a correction of the log size, and the logit of the presence


@dataclass(frozen=True, kw_only=True)
class VotingOptions(DetectorOptions):
    routing: Literal["geometric", "none"] = "geometric"  # "none" is a control: an object is its one strongest vote
    agreement: Factor = 0.7  # multiplies how far a vote may be off in routing; more would merge neighbours
    glimpses: Count = 1
    recheck: bool = True  # further glimpses of each object whose size the votes had wrong


class Glimpse(NamedTuple):
    """What a glimpse shows of objects (B, K), in the frames that it was given."""

    poses: Tensor
    votes: Tensor
    presence: Tensor  # a logit
    forwards: Tensor  # the logit that the frame points to the object's front, and not to its back
    sides: Tensor
    classes: Tensor
    keypoints: Tensor


class Detection(NamedTuple):
    """The objects, and the votes behind them. Poses are from the centre of the image, once padded to whole cells."""

    objects: Tensor
    classes: Tensor  # logits
    votes: CellVotes
    wholes: Wholes  # row for row with `objects`: which cells voted for each, and how much


class Voting(Detector):
    """Parts vote for objects at any angle, and an object that takes a vote explains it away."""

    Options = VotingOptions
    recipe = Detector.recipe._replace(learning_rate=0.004, pretrained=True)
    rate_from_random = 0.01
    threshold = 0.4
    options: VotingOptions
    free_options = (*Detector.free_options, "agreement", "glimpses", "recheck")

    def __init__(
        self, input_shape: tuple[int, ...], num_classes: int, options: VotingOptions, backend: str = "auto"
    ) -> None:
        super().__init__(input_shape, num_classes, options, backend)
        routed = options.routing == "geometric"
        if options.tolerance > 1:  # more votes agree, also with what is no object; but outlined objects vary most
            self.threshold = 0.45 if options.outlines == "none" else 0.35
        self.has_front, self.axis_symmetry = self.symmetry == 1, 2 if self.symmetry == 1 else self.symmetry
        self.trunk = Trunk(self.channels, options.width, turned=bool(self.symmetry) or options.isotropic)
        self.voter = CellVoter(self.trunk.out_channels, OBJECT_SIZE, self.axis_symmetry)
        is_rough = options.tolerance > 1 and options.outlines != "overlapping"  # and centres lie far apart
        self.routing = CellRouting(
            self.axis_symmetry,
            0.85 * OBJECT_SIZE,
            2 if routed else 0,
            tolerance=options.tolerance if is_rough else options.agreement,
            unsure_angles=bool(options.symmetries) or options.outlines != "none",
            crossing=options.crossing,
        )
        values, window = 4 + num_classes + 2 * self.regressed, (24 if options.slender else 40, 40)
        self.refiner = PoseRefiner(self.channels, options.width, values, window, 30, pooled=not routed)

    def forward(self, x: Tensor, min_score: float = 0.0) -> Tensor:
        return self.detect(x, min_score).objects

    def proposals(self, x: Tensor, min_score: float, expected: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.detect(x, min_score, expected)[:2]

    def detect(self, x: Tensor, min_score: float = 0.0, expected: Tensor | None = None) -> Detection:
        x = self.standardised(x)
        votes = self.vote(x)
        least = max(_LEAST_SUPPORT, 0.9 * min_score**2)  # a score is at most its support's root
        (*_, wholes), wanted = self.routing.iterate(votes, least, self.max_objects, self.is_static)
        poses, support = wholes.poses, wholes.couplings.sum(-1)
        if expected is not None:  # two objects whose votes make one peak may thus stay two
            foreseen = times_angle(frames_of(expected, x.shape[2:]), self.axis_symmetry)
            shares = self.routing.compete(votes, foreseen, torch.ones_like(foreseen[..., 0])).couplings
            poses, support = torch.cat([poses, foreseen], 1), torch.cat([support, shares.sum(-1)], 1)
        seen_from, glimpse = self._first_glimpse(x, self.frames(poses))
        for _ in range(_RECHECKS if self.options.recheck else 0):
            seen_from, glimpse = self._rechecked(x, seen_from, glimpse)
        frames = self.corrected(seen_from, glimpse.poses)
        for _ in range(self.options.glimpses - 1):
            seen_from, glimpse = frames, self.glimpse(x, frames)
            frames = self.corrected(frames, glimpse.poses)
        presence, poses = glimpse.presence.sigmoid(), times_angle(frames, self.axis_symmetry)
        if self.is_static:  # padding must claim no votes
            presence = presence * wanted
        wholes = self.routing.compete(votes, poses, presence * support)
        for _ in range(0 if expected is None else _REMATCHES):  # or two guesses at one object would halve its votes
            wholes = self.routing.compete(votes, poses, presence * wholes.couplings.sum(-1))
        scores = (presence * wholes.couplings.sum(-1).clamp(max=1)).sqrt()
        points = functional.pad(glimpse.keypoints.unflatten(-1, (self.regressed, 2)), (0, 3))
        keypoints = compose(seen_from.unsqueeze(2), points)[..., :2].flatten(2)
        objects = make_objects(frames, glimpse.sides, glimpse.classes.argmax(-1), scores, keypoints, x.shape[2:])
        return Detection(objects, glimpse.classes, votes, wholes)

    def vote(self, x: Tensor) -> CellVotes:
        """Of standardised images."""
        features = self.trunk(x).to(x.dtype)
        with without_autocast(x.device):
            return self.voter.vote(features)

    def frames(self, poses: Tensor) -> Tensor:
        """The frames of poses that were voted for, whose angles are multiplied by the symmetry."""
        return times_angle(poses, 1 / max(self.axis_symmetry, 1))

    def glimpse(self, x: Tensor, frames: Tensor) -> Glimpse:
        return self._read(self.refiner.views(x, frames))

    def _read(self, views: Tensor) -> Glimpse:
        poses, values, votes = self.refiner.read(views)
        sections = [1, 1, 2, self.num_classes, 2 * self.regressed]
        presence, forwards, sides, classes, keypoints = values.split(sections, -1)
        return Glimpse(
            poses, votes, 3 * presence.squeeze(-1), 3 * forwards.squeeze(-1), sides / 2, 3 * classes, keypoints / 2
        )

    def corrected(self, frames: Tensor, corrections: Tensor) -> Tensor:
        frames = compose(frames, corrections)
        return frames if self.symmetry else times_angle(frames, 0)

    def _rechecked(self, x: Tensor, frames: Tensor, glimpse: Glimpse) -> tuple[Tensor, Glimpse]:
        """A large correction falls short, so such an object is glimpsed again from where the correction leads."""
        is_off = (glimpse.poses[..., 4].abs() > _WRONG_SIZE) & (glimpse.presence > _WORTH_A_RECHECK)
        if not torch.compiler.is_exporting() and not is_off.any():
            return frames, glimpse
        chosen = indices_of(is_off.any(0), self.is_static)
        nearer = self.corrected(frames, glimpse.poses).index_select(1, chosen)
        frames, *parts = updated((frames, *glimpse), (nearer, *self.glimpse(x, nearer)), chosen, is_off)
        again = Glimpse(*parts)
        return frames, again._replace(presence=again.presence.minimum(glimpse.presence))  # which doubts the front too

    def _first_glimpse(self, x: Tensor, frames: Tensor) -> tuple[Tensor, Glimpse]:
        """An object with a front is glimpsed from both ends, and is only as sure as the choice between them."""
        if not self.has_front:
            return frames, self.glimpse(x, frames)
        both = torch.stack([frames, frames * frames.new_tensor([1, 1, -1, -1, 1])], 2)
        views = self.refiner.views(x, frames)
        views = torch.stack([views, views.flatten(3).flip(3).unflatten(3, views.shape[3:])], 2)  # rotated by 180°
        glimpse = Glimpse(*(part.unflatten(1, (-1, 2)) for part in self._read(views.flatten(1, 2))))
        lead = (glimpse.forwards[..., 0] - glimpse.forwards[..., 1]) / 2

        def chosen(part: Tensor) -> Tensor:
            return either(lead >= 0, part[:, :, 0], part[:, :, 1])

        classes = glimpse.classes.mean(2) if self.options.sizes else chosen(glimpse.classes)
        glimpse = Glimpse(*map(chosen, glimpse))
        doubted = glimpse.presence - functional.softplus(glimpse.presence - lead.abs())  # OpenCV gets logaddexp wrong
        presence = torch.where(self.symmetries[classes.argmax(-1)] == 1, doubted, glimpse.presence)
        return chosen(both), glimpse._replace(presence=presence, classes=classes)
