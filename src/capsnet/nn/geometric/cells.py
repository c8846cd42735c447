"""Every cell of a map votes for the object that it lies on, and the votes are routed to any number of objects.

The poses here carry the log of the object's size in pixels, and its angle times its symmetry, so rotations that look
alike are one pose. An upright box has symmetry 0. Time is linear in the cells and in the objects, because an object
hears only the cells in a window around it, and objects compete only through the cells that they share.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.types import Device

from capsnet.nn.geometric.capsules import agreement, mean_pose, squared_distance
from capsnet.nn.geometric.detector import TURNS
from capsnet.nn.geometric.poses import grid_points, take
from capsnet.nn.geometric.trunk import STRIDE
from capsnet.ops.internals import promise

SHORTEST_SIDE = 6.0  # pixels; an object counts as at least this long and wide, so that a cell always lies on it
_CELLS_FOR_AN_OBJECT = 8  # at the densest


class CellVotes(NamedTuple):
    """What the I cells of a map say, row by row."""

    votes: Tensor  # (B, 5, I); cos and sin shrink where the angle is unsure
    sides: Tensor  # (B, 2, I): the logs of the object's length and width, over its size
    logits: Tensor  # (B, I), of the shares: whether the cell is on an object, and its vote right
    grid: tuple[int, int]

    def masses(self) -> Tensor:
        """The shares (B, I), scaled so that the cells of an object of any size add up to at most about 1."""
        sides = (self.votes[:, 4:] + self.sides).exp().clamp(min=SHORTEST_SIDE)
        return self.logits.sigmoid() * (4 * STRIDE**2 / math.pi) / (sides[:, 0] * sides[:, 1])


class Wholes(NamedTuple):
    """K objects in each image, each with the W cells of its window."""

    poses: Tensor  # (B, K, 5)
    cells: Tensor  # (B, K, W): indices into the I cells
    couplings: Tensor  # (B, K, W): the mass that each gave, which adds up to the object's support


def tolerances_at(poses: Tensor, symmetry: int, place: float = 0.15) -> Tensor:
    """How far (..., 5) a vote may be from each pose and still agree. `place` is a share of the object's size."""
    pixels = (place * poses[..., 4:].exp()).clamp(min=1.5)
    angle = torch.full_like(pixels, 0.45 if symmetry == 1 else 0.7)
    return torch.cat([pixels, pixels, angle, angle, torch.full_like(pixels, 0.35)], -1)


class CellVoter(torch.nn.Conv2d):
    """Each quarter rotation of a cell votes in its own frame. The cell's vote is their mean in the image's frame.

    Upright boxes do not rotate with the image, so for them one frame reads the channels of all four frames.

    Args:
        in_channels: The channels of the input.
        size: The usual size of an object, in pixels.
        symmetry: How many times in a full circle an object looks the same; 0 if it has no angle.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
    """

    carriers: Tensor

    def __init__(
        self, in_channels: int, size: float, symmetry: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        frames = TURNS if symmetry else 1
        super().__init__(in_channels // frames, 8, 1, bias=False)
        self.size, self.symmetry, self.frames = size, symmetry, frames
        self.offsets = torch.nn.Parameter(torch.tensor([0.0, 0.0, -0.5, -3.0]))
        self.gains = torch.nn.Parameter(torch.tensor([1.0, 1.0, 0.3, 0.3, 0.3, 2.0]))
        # y runs down, so a place rotates the other way round than an angle's cos and sin.
        radians = [2 * math.pi * frame / TURNS for frame in range(frames)]
        with torch.device("cpu"):  # on the meta device, this would import the compiler
            carriers = [torch.block_diag(_rotation(-one), _rotation(symmetry * one), torch.eye(4)) for one in radians]
        self.register_buffer("carriers", torch.stack(carriers).to(self.weight.device), persistent=False)
        self.to(device, dtype)

    def vote(self, maps: Tensor) -> CellVotes:
        outputs = functional.conv2d(maps, self.carried()).flatten(2).contiguous()
        places = grid_points((maps.shape[2], maps.shape[3]), STRIDE, outputs)[:2] + outputs[:, :2] * (self.size / 4)
        angle = outputs[:, 2:4] if self.symmetry else outputs[:, 2:4] * 0 + self.carriers[0, :2, :1]  # cos 0, sin 0
        log_size, sides, logits = (outputs[:, 4:] + self.offsets.unsqueeze(1)).split([1, 2, 1], 1)
        votes = torch.cat([places, angle, log_size.clamp(-3, 3) + math.log(self.size)], 1)
        return CellVotes(votes, sides.clamp(-4, 1), logits.squeeze(1), (maps.shape[2], maps.shape[3]))

    def row_gains(self) -> Tensor:
        """What multiplies each output's weights, (8, 1)."""
        gains = torch.cat([self.gains[:2, None].expand(2, 2).flatten(), self.gains[2:]])
        return gains.unsqueeze(1) * (2 / self.frames) ** 0.5

    def carried(self) -> Tensor:
        """Carrying a vote out of a frame is linear, so it is done to the weights once, and not to every vote."""
        weight = self.weight.flatten(1) * self.row_gains()
        return (self.carriers @ weight).transpose(0, 1).flatten(1)[..., None, None]


class CellRouting(torch.nn.Module):
    """Routing by agreement, from the places where votes pile up. An object that takes a vote explains it away.

    Args:
        symmetry: How many times in a full circle an object looks the same; 0 if it has no angle.
        reach: How many pixels from its centre an object hears cells.
        iterations: The number of routing iterations. 0 is a control, in which an object is its one strongest vote.
        tolerance: Multiplies how far a vote may be from a pose and still agree.
        unsure_angles: Some objects have no clear angle. Their votes for one are short, and need not agree.
        crossing: Objects may cross, and then share one peak. The votes that no object explains start further ones.
    """

    def __init__(
        self,
        symmetry: int,
        reach: float,
        iterations: int = 2,
        *,
        tolerance: float = 1,
        unsure_angles: bool = False,
        crossing: bool = False,
    ) -> None:
        super().__init__()
        self.tolerance, self.unsure_angles, self.crossing = tolerance, unsure_angles, crossing
        self.symmetry, self.radius, self.iterations = symmetry, round(reach / STRIDE), iterations

    def forward(self, ballot: CellVotes, least: float) -> Wholes:
        """The objects whose support may reach `least`. Images with fewer than others are padded with weaker ones."""
        return self.iterate(ballot, least)[0][-1]

    def iterate(
        self, ballot: CellVotes, least: float, most: int | None = None, padded: bool = False
    ) -> tuple[list[Wholes], Tensor]:
        """Up to `most` of those before routing and after each iteration, and which (B, K) are not padding.

        With `padded` the weak ones stay as padding, so that K does not depend on what the images show.
        """
        poses, support = self._starts(ballot, 0 if padded else least, most)
        if self.crossing and self.iterations:
            history, wanted = self._routed(ballot, poses, support, least, most)
            hidden, left = self._starts(_unexplained(ballot, history[-1], wanted), 0 if padded else least, most)
            poses, support = torch.cat([poses, hidden], 1), torch.cat([support, left], 1)
            if most is not None and padded:
                support, best = support.topk(min(most, support.shape[1]))
                poses = take(poses, best)
        return self._routed(ballot, poses, support, least, most)

    def compete(self, ballot: CellVotes, poses: Tensor, strengths: Tensor) -> Wholes:
        """Share the cells out between objects whose poses are settled. Of two at one pose, the weaker gets none."""
        cells, votes, masses = self._windows(ballot, poses)
        agreed = agreement(squared_distance(votes, poses, self._tolerances(ballot, poses, 0.2)))
        return Wholes(poses, cells, masses * agreed * _won(agreed.sqrt() * strengths.unsqueeze(-1), cells, ballot))

    def _routed(
        self, ballot: CellVotes, poses: Tensor, support: Tensor, least: float, most: int | None
    ) -> tuple[list[Wholes], Tensor]:
        wanted = (support >= least) | (torch.arange(support.shape[1], device=support.device) == 0)
        if not self.iterations:
            cells = self._cell_of(poses[..., 0], poses[..., 1], ballot.grid)
            return [Wholes(poses, cells[..., None], support[..., None])], wanted
        cells, votes, masses = self._windows(ballot, poses)
        history = [Wholes(poses, cells, masses)]
        for _ in range(self.iterations):
            agreed = agreement(squared_distance(votes, poses, self._tolerances(ballot, poses, 0.15)))
            couplings = masses * agreed
            if most != 1:
                couplings = couplings * _won(agreed * (support * wanted).unsqueeze(-1), cells, ballot)
            poses, support = mean_pose(votes, couplings), couplings.sum(-1)
            history.append(Wholes(poses, cells, couplings))
        return history, wanted

    def _tolerances(self, ballot: CellVotes, poses: Tensor, place: float) -> Tensor:
        tolerances = tolerances_at(poses, self.symmetry, place) * self.tolerance
        if not self.unsure_angles:
            return tolerances
        centre = self._cell_of(poses[..., 0], poses[..., 1], ballot.grid)
        sureness = ballot.votes[:, 2:4].square().sum(1).sqrt().gather(1, centre).clamp(0.05, 1.0).unsqueeze(-1)
        return torch.cat([tolerances[..., :2], tolerances[..., 2:4] / sureness, tolerances[..., 4:]], -1)

    def _starts(self, ballot: CellVotes, least: float, most: int | None = None) -> tuple[Tensor, Tensor]:
        """The peaks of a Hough transform, each with the strongest vote that fell in it, and its height."""
        votes, shares = ballot.votes, ballot.logits.sigmoid()
        landed, empty = self._cell_of(votes[:, 0], votes[:, 1], ballot.grid), torch.zeros_like(shares)
        strongest = empty.scatter_reduce(1, landed, shares, "amax")
        numbers = torch.arange(shares.shape[1], device=shares.device) * (shares == strongest.gather(1, landed))
        voters = torch.zeros_like(landed).scatter_reduce(1, landed, numbers, "amax")
        heights = empty.scatter_add(1, landed, ballot.masses()) if self.iterations else strongest
        heights = heights.unflatten(1, (1, *ballot.grid))
        is_peak = heights == local_maxima(heights)
        if self.iterations:  # an object's votes may fall on both sides of a cell's edge
            heights = (heights + _over_neighbours(heights, torch.add)) / 2
        count = shares.shape[1] // _CELLS_FOR_AN_OBJECT + 1
        support, peaks = (heights * is_peak).flatten(1).topk(count if most is None else min(count, most))
        kept = torch.arange(peaks.shape[1], device=peaks.device)
        if most != 1 and least > 0:
            kept = ((support.amax(0) >= least) | (kept == 0)).nonzero().squeeze(1)
            promise(kept.shape[0] >= 1)  # an export cannot tell
        chosen = voters.gather(1, peaks.index_select(1, kept))
        return _unit(votes.gather(2, chosen.unsqueeze(1).expand(-1, 5, -1))).mT, support.index_select(1, kept)

    def _windows(self, ballot: CellVotes, poses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The cells (B, K, W) around each pose, their votes (B, K, 5, W), and their masses, 0 beyond the map."""
        height, width = ballot.grid
        steps = torch.arange(-self.radius, self.radius + 1, device=poses.device)
        columns = (poses[..., 0, None, None] / STRIDE + width / 2).floor().long() + steps
        rows = (poses[..., 1, None, None] / STRIDE + height / 2).floor().long() + steps.unsqueeze(1)
        inside = ((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)).flatten(2)
        cells = (rows * width + columns).flatten(2) * inside
        votes = ballot.votes.gather(2, cells.flatten(1).unsqueeze(1).expand(-1, 5, -1))
        votes = _unit(votes).unflatten(2, (-1, len(steps) ** 2)).transpose(1, 2)
        return cells, votes, ballot.masses().gather(1, cells.flatten(1)).view_as(cells) * inside

    @staticmethod
    def _cell_of(x: Tensor, y: Tensor, grid: tuple[int, int]) -> Tensor:
        height, width = grid
        rows, columns = (y / STRIDE + height / 2).clamp(0, height - 1), (x / STRIDE + width / 2).clamp(0, width - 1)
        return rows.long() * width + columns.long()


def local_maxima(maps: Tensor) -> Tensor:
    """The largest of each 3×3 cells, none of them negative."""
    return _over_neighbours(maps, torch.maximum)


def _over_neighbours(maps: Tensor, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Joins each 3×3 cells, with zeros beyond the edge. Pooling takes up to ten times as long for one channel."""
    maps = functional.pad(maps, (1, 1, 1, 1))
    maps = join(join(maps[..., :-2], maps[..., 1:-1]), maps[..., 2:])
    return join(join(maps[..., :-2, :], maps[..., 1:-1, :]), maps[..., 2:, :])


def _rotation(radians: float) -> Tensor:
    return torch.tensor([[math.cos(radians), -math.sin(radians)], [math.sin(radians), math.cos(radians)]])


def _unit(votes: Tensor) -> Tensor:
    places, angles, sizes = votes.split([2, 2, 1], 1)
    return torch.cat([places, angles * angles.square().sum(1, keepdim=True).clamp(min=1e-12).rsqrt(), sizes], 1)


def _unexplained(ballot: CellVotes, wholes: Wholes, wanted: Tensor) -> CellVotes:
    """The votes, each with the part of its share that no wanted object took."""
    taken = (wholes.couplings * wanted.unsqueeze(-1)).flatten(1)
    explained = torch.zeros_like(ballot.logits).scatter_add(1, wholes.cells.flatten(1), taken)
    shares = (ballot.logits.sigmoid() * (1 - explained / ballot.masses().clamp(min=1e-9))).clamp(1e-6, 1 - 1e-6)
    return ballot._replace(logits=(shares / (1 - shares)).log())


def _won(claims: Tensor, cells: Tensor, ballot: CellVotes) -> Tensor:
    """Whether each claim (B, K, W) is the strongest on its cell."""
    best = torch.zeros_like(ballot.logits).scatter_reduce(1, cells.flatten(1), claims.flatten(1), "amax")
    return claims >= best.gather(1, cells.flatten(1)).view_as(claims)
