"""How much an answer's pixels resemble those of the labelled objects, which is evidence apart from the model's."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from capsnet.data.store import Array
from capsnet.data.targets.boxes import ANGLE, LABEL, SCORE, SIDES
from capsnet.nn.geometric.poses import centres
from capsnet.tasks.detection.scale import Warp, WorkingImages

_PATCH = 12  # pixels
_LEAST_SPREAD = 0.05  # of the marks' log colours


def patches_of(images: WorkingImages, objects: list[tuple[int, Array]]) -> Tensor:
    """Rows, each with its image's number, as small images in their own frames, (N, S, S, C)."""
    patches, middle = np.zeros((len(objects), _PATCH, _PATCH, len(images.mode))), _PATCH * (1.5 + 1.5j)
    for patch, (number, row) in zip(patches, objects, strict=True):
        factor = np.exp(1j * np.radians(row[ANGLE])) * 2.5 * _PATCH / max(*row[SIDES], 1)
        warp = Warp(1, 1j).times(factor).taking(complex(*row[:ANGLE]), middle)
        patch[:] = np.atleast_3d(np.asarray(images.warped(number, warp, (3 * _PATCH,) * 2).reduce(3)))
    return torch.from_numpy(patches[..., : images.channels])


def likeness_of(patches: Tensor, rows: Array, known: Tensor, labels: Array) -> tuple[Array, Array]:
    """How each answer's disc correlates in grey with the mean of its class, as it lies and once rotated by 180°.

    The best answers join the marks in that mean.
    """
    discs = _within(torch.cat([patches, known]), 0.5).mean(2)
    discs = functional.normalize(discs - discs.mean(1, keepdim=True), dim=1)
    classes = torch.from_numpy(np.append(rows[:, LABEL], labels)).long()
    weights = torch.from_numpy(np.append(rows[:, SCORE] ** 5, np.ones(len(known))))
    means = discs.new_zeros(int(classes.numpy().max(initial=0)) + 1, discs.shape[1])
    means = functional.normalize(means.index_add_(0, classes, discs * weights[:, None]), dim=1)
    as_found, rotated = ((each * means[classes]).sum(1)[: len(rows)].numpy() for each in (discs, discs.flip(1)))
    return as_found, rotated


def colour_match(patches: Tensor, known: Tensor) -> Array:
    """1 for a hue and saturation within the marks' own range, and less beyond it."""
    colours, usual = colours_of(patches), colours_of(known)
    spread = (usual - usual.mean(0)).norm(dim=1).mean() + _LEAST_SPREAD
    distances = torch.cdist(colours, usual).amin(1) / spread
    return (1.5 - distances / 2).clamp(0.3, 1).numpy()


def colours_of(patches: Tensor) -> Tensor:
    """The log colour (N, C) in the middle of each, less its brightness."""
    logs = (_within(patches, 0.3).mean(1) + 16).log()
    return logs - logs.mean(1, keepdim=True)


def _within(patches: Tensor, radius: float) -> Tensor:
    """The pixels (N, I, C) that lie within this share of a patch's side from its centre."""
    return patches[:, torch.hypot(*centres((_PATCH, _PATCH), 1, patches)) < radius * _PATCH]


def are_alike(patches: Tensor, known: Tensor) -> Array:
    """Which are as near to a known patch, in some quarter rotation, as most known patches are to another."""
    if len(known) < 2:
        return np.zeros(len(patches), bool)
    patches, known = (each - each.mean((1, 2), keepdim=True) for each in (patches, known))
    rotated = torch.stack([known.rot90(quarters, (1, 2)).flatten(1) for quarters in range(4)])
    among, between = (torch.cdist(each.flatten(1)[None], rotated).amin(0) for each in (known, patches))
    return (between.amin(1) <= among.fill_diagonal_(math.inf).amin(1).quantile(0.9)).numpy()
