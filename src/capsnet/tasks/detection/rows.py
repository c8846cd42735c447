"""Objects as rows of a tensor, in operations that `predict` and an exported graph both run.

A graph cannot always drop a row, so one with a score of 0 counts as absent.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from capsnet.data.targets.boxes import ANGLE, LENGTH, SCORE, SIDES, WIDTH
from capsnet.nn.geometric.selection import indices_of

Found = dict[str, Tensor]  # the rows as "objects", and what else the model gives for each

_NEIGHBOURS = 12  # the most that an object is compared with, where shapes are static
_CORNERS = ((-0.5, 0.5, 0.5, -0.5, -0.5), (-0.5, -0.5, 0.5, 0.5, -0.5))  # along and across, back to the first


def taken(found: Found, indices: Tensor) -> Found:
    return {name: values.index_select(0, indices) for name, values in found.items()}


def joined(parts: Sequence[Found]) -> Found:
    return parts[0] if len(parts) == 1 else {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def with_scores(rows: Tensor, scores: Tensor) -> Tensor:
    return torch.cat([rows[:, :SCORE], scores.unsqueeze(1), rows[:, SCORE + 1 :]], 1)


def only(found: Found, wanted: Tensor, is_static: bool) -> Found:
    if not torch.compiler.is_exporting():
        return taken(found, wanted.nonzero().squeeze(1))
    rows = found["objects"]
    rows = with_scores(rows, torch.where(wanted, rows[:, SCORE], 0))
    return taken(found | {"objects": rows}, indices_of(wanted, is_static))


def best_first(found: Found) -> Found:
    scores = found["objects"][:, SCORE]
    if torch.compiler.is_exporting():  # ONNX keeps equal ones in order without being asked
        return taken(found, scores.argsort(descending=True))
    return taken(found, scores.argsort(descending=True, stable=True))


def parts_of(wanted: Tensor, most: int, is_static: bool) -> Sequence[Tensor]:
    """The indices of those that are wanted, `most` at a time. A graph takes them at once, and may take others too."""
    if torch.compiler.is_exporting():
        return [indices_of(wanted, is_static)]
    indices = wanted.nonzero().squeeze(1)
    return indices.split(most) if len(indices) else []


def directions(degrees: Tensor) -> Tensor:
    """(K, 2, 2): the unit vectors along each axis and across it."""
    radians = degrees.deg2rad()
    cos, sin = radians.cos(), radians.sin()
    return torch.stack([cos, -sin, sin, cos], 1).unflatten(1, (2, 2))


def reaches(rows: Tensor) -> Tensor:
    """(K, 2): how far each box extends from its centre, along x and y."""
    return (rows[:, SIDES, None] * directions(rows[:, ANGLE]).abs()).sum(1) / 2


def areas(rows: Tensor) -> Tensor:
    return rows[:, LENGTH] * rows[:, WIDTH]


def overlapping(a: Tensor, b: Tensor, is_static: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Pairs, as their rows in `a`, their rows in `b`, and the areas that they share. Some may share none."""
    if not torch.compiler.is_exporting():  # a tree keeps the time linear
        import shapely

        first, second = (
            shapely.box(*torch.cat([rows[:, :ANGLE] - reaches(rows), rows[:, :ANGLE] + reaches(rows)], 1).T.numpy())
            for rows in (a, b)
        )
        i, j = torch.from_numpy(shapely.STRtree(second).query(first))
        return i, j, _shared(a[i], b[j])
    every = torch.broadcast_tensors(torch.arange(a.shape[0]).unsqueeze(1), torch.arange(b.shape[0]))
    i, j = (indices.flatten() for indices in every)
    if is_static:
        shared, j = _shared(a[i], b[j]).view_as(every[0]).topk(min(_NEIGHBOURS, b.shape[0]))
        return every[0][:, : j.shape[1]].flatten(), j.flatten(), shared.flatten()
    gaps = (a[:, None, :ANGLE] - b[:, :ANGLE]).abs() - reaches(a).unsqueeze(1) - reaches(b)
    near = indices_of((gaps.amax(2) <= 0).flatten())
    i, j = i[near], j[near]
    return i, j, _shared(a[i], b[j])


def _shared(a: Tensor, b: Tensor) -> Tensor:
    """The area that each box shares with its partner: that of its outline, once that is pressed into the partner."""
    corners = directions(a[:, ANGLE]).mT @ (a[:, SIDES, None] * a.new_tensor(_CORNERS))
    x, y = (directions(b[:, ANGLE]) @ (corners + (a[:, :ANGLE] - b[:, :ANGLE]).unsqueeze(2))).unbind(1)
    low, high, enters, leaves = _pressed(y[:, :-1], y[:, 1:], b[:, WIDTH, None] / 2)
    start, run = x[:, :-1], x[:, 1:] - x[:, :-1]
    left, right, enters, leaves = _pressed(start + enters * run, start + leaves * run, b[:, LENGTH, None] / 2)
    mean = left + (right - left) * (1 - (enters + leaves) / 2)
    shared = (mean * (high - low)).sum(1).abs()
    return torch.where((shared > 1e-5 * areas(b)) & (a[:, SCORE] > 0) & (b[:, SCORE] > 0), shared, 0)


def _pressed(start: Tensor, end: Tensor, limit: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The ends of a stretch once it is held within ±`limit`, and the shares of the way at which it reaches them."""
    first, last = (ends.minimum(limit).maximum(-limit) for ends in (start, end))
    way = torch.where(end == start, 1, end - start)
    return first, last, ((first - start) / way).clamp(0, 1), ((last - start) / way).clamp(0, 1)
