"""The objects that the voting design finds, how they compete, and the class capsules that they make."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from capsnet.nn.geometric.cells import CellVotes, Wholes
from capsnet.nn.geometric.poses import Placed

_SHORTEST = 1e-9  # a shorter capsule would lose its direction, and so its pose, to underflow
_EXPLAINED = 1e-3  # what is left of an object's score once another explains it
_FAVOUR = 0.25  # the power of an object's size in its strength, by which a whole wins over its strokes


class Level(NamedTuple):
    """The votes at one size."""

    step: float  # the image's pixels in one of the level's
    said: CellVotes
    passes: list[Wholes]
    wanted: Tensor  # (B, K): the candidate is more than padding


class Objects(NamedTuple):
    """K candidates in each image. Most are no object, and have a low presence."""

    frames: Tensor  # (B, K, 5): along each one's axis, with the log of its size in pixels
    sides: Tensor  # (B, K, 2): the logs of its width and height, over its size
    presence: Tensor  # (B, K)
    classes: Tensor  # (B, K, J): the chance of each class, if it is an object
    forwards: Tensor  # (B, K, J): whether an object of that class is upright in the frame, not upside down
    content: Tensor  # (B, K, 2, D): if it is upside down, and if it is upright
    kept: Tensor  # (B, K): it is not padding, and no other explains it

    def scores(self) -> Tensor:
        """(B, K, J)."""
        return self.presence.unsqueeze(-1) * self.classes

    def poses(self, log_side: float) -> Tensor:
        """The pose (B, K, J, 5) that each would have as each class, against an object whose size is exp(log_side)."""
        place, axis, log_size = self.frames.unsqueeze(2).expand(-1, -1, self.classes.shape[2], -1).split([2, 2, 1], -1)
        return torch.cat([place, torch.where(self.forwards.unsqueeze(-1), axis, -axis), log_size - log_side], -1)

    def best(self) -> Tensor:
        """The best candidate for each class, (B, J)."""
        return self.scores().argmax(1)

    def capsules(self, log_side: float) -> Tensor:
        """The class capsules (B, J, E): each class's best candidate."""

        def of_best(values: Tensor) -> Tensor:
            return values.gather(1, self.best()[:, None, :, None].expand(-1, -1, -1, values.shape[3])).squeeze(1)

        content = torch.where(self.forwards.unsqueeze(-1), self.content[:, :, 1:], self.content[:, :, :1])
        lengths = self.scores().amax(1).clamp(min=_SHORTEST)
        return Placed(of_best(self.poses(log_side)), of_best(content), lengths).capsules()


def zoomed(frames: Tensor, factor: float) -> Tensor:
    """Frames (..., 5) in an image that is `factor` times as large."""
    return torch.cat([frames[..., :2] * factor, frames[..., 2:4], frames[..., 4:] + math.log(factor)], -1)


def explained_away(objects: Objects) -> Objects:
    """Of two candidates of which one's centre lies on the other, the stronger stays. Thus sizes compete."""
    x, y, cos, sin, log_size = objects.frames.detach().unsqueeze(2).unbind(-1)
    right, down = x.mT - x, y.mT - y
    half_width, half_height = ((objects.sides.detach().unsqueeze(2) + log_size.unsqueeze(-1)).exp() / 2).unbind(-1)
    covers = ((right * cos - down * sin) / half_width).square() + (
        (right * sin + down * cos) / half_height
    ).square() < 1
    strength = objects.scores().detach().amax(2, keepdim=True) * (_FAVOUR * log_size).exp()
    order = torch.arange(strength.shape[1], device=strength.device)
    is_stronger = (strength > strength.mT) | ((strength == strength.mT) & (order.unsqueeze(1) < order))
    beats = (covers | covers.mT) & is_stronger
    loses = beats.any(1)
    for _ in range(2):  # one that has itself lost explains nothing
        loses = (beats & ~loses.unsqueeze(2)).any(1)
    presence = torch.where(loses, _EXPLAINED * objects.presence, objects.presence)
    return objects._replace(presence=presence, kept=objects.kept & ~loses)
