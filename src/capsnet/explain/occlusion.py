"""What an answer rests on, found by covering each part of the input in turn (Zeiler and Fergus 2014).

It needs no gradient and no particular layer, so capsules, CNNs and frozen backbones are all measured in one way.
"""

import math
from itertools import product

import numpy as np
import torch
from PIL import Image, ImageStat
from torch import Tensor

from capsnet.data.store import Array
from capsnet.data.targets.boxes import ANGLE, LABEL, SCORE, SIDES
from capsnet.models import CapsuleModel, Detector
from capsnet.models.pose import VotingPose
from capsnet.nn.geometric.poses import Placed
from capsnet.sentences import from_code_points, to_code_points
from capsnet.tasks.classification.symmetry import outputs_of
from capsnet.tasks.detection.tiles import find_objects

_CELLS = {1: 64, 2: 14, 3: 6}  # along each axis
_WINDOWS = {1: 6, 2: 3, 3: 2}  # the cells along each axis that are covered together
_CELLS_ON_AN_OBJECT, _PERIOD = 4, 8


def occlusion_map(model: CapsuleModel, x: Tensor, multi_label: bool) -> tuple[Tensor, int]:
    """For one input (1, C, *size), how much of its lead the winner loses when each cell is covered; and the winner."""
    if isinstance(model, VotingPose):
        x = _reduced(model, x)
    size, window = x.shape[2:], _WINDOWS[x.ndim - 2]
    grid = [min(side, _CELLS[len(size)]) for side in size]
    windows = torch.zeros(math.prod(grid), *grid)
    for own, centre in zip(windows, product(*map(range, grid)), strict=True):
        own[tuple(slice(max(0, at - window // 2), at - window // 2 + window) for at in centre)] = 1
    blank = x.flatten(2).median(2).values.view(1, -1, *[1] * len(size))
    covered = (
        x.lerp(blank, torch.nn.functional.interpolate(some.unsqueeze(1), size, mode="nearest-exact").to(x))
        for some in windows.split(32)
    )
    lengths = torch.cat([outputs_of(model, batch).lengths for batch in (x, *covered)])
    losses, winner = _lost_lead(lengths, multi_label)
    return torch.tensordot(losses, windows, 1) / windows.sum(0), winner


def _reduced(model: VotingPose, x: Tensor) -> Tensor:
    """A large image takes long to search so often, and is halved for as long as its best object stays large enough."""
    output = outputs_of(model, x)
    log_scale = Placed.from_capsules(output.poses[0, output.lengths.argmax()]).poses[4]
    halvings = max(0, round(float(log_scale) / math.log(2)))
    size = [math.ceil(side / 2**halvings) for side in x.shape[2:]]
    return torch.nn.functional.interpolate(x, size, mode="bilinear", antialias=True)


def word_weights(model: CapsuleModel, x: Tensor, multi_label: bool) -> tuple[list[str], Tensor, int]:
    """For one sentence, its words, how much of its lead the winner loses without each, and the winner."""
    (sentence,) = from_code_points(x.cpu().numpy())
    separator = "" if len(sentence.split()) == 1 and not sentence.isascii() else " "  # as in Chinese
    words = sentence.split() if separator else list(sentence)
    without = [separator.join(words[:at] + words[at + 1 :]) for at in range(len(words))]
    lengths = outputs_of(model, torch.from_numpy(to_code_points([sentence, *without]))).lengths
    return words, *_lost_lead(lengths, multi_label)


def object_occlusion(model: Detector, picture: Image.Image, objects: Array) -> Tensor:
    """How much score the objects lose when each cell is covered. Cells that lie far apart are covered in one pass."""
    if not len(objects):
        return torch.zeros(1, 1)
    lengths = objects[:, SIDES].max(1)
    grid = np.maximum(1, np.rint(np.array(picture.size) * _CELLS_ON_AN_OBJECT / np.median(lengths))).astype(int)
    columns, rows = np.meshgrid(*map(np.arange, grid))
    centres = (np.stack([columns, rows], -1) + 0.5) * picture.size / grid
    blank = Image.new(picture.mode, picture.size, tuple(ImageStat.Stat(picture).median))
    heat = np.zeros(rows.shape)
    for right, down in product(range(_PERIOD), repeat=2):
        covered = ((columns - right) % _PERIOD < 2) & ((rows - down) % _PERIOD < 2)
        mask = Image.fromarray(covered).resize(picture.size, Image.Resampling.NEAREST)
        found = find_objects(model, Image.composite(blank, picture, mask))
        for row, length in zip(objects, lengths, strict=True):
            same = (np.hypot(*(found[:, :ANGLE] - row[:ANGLE]).T) < length / 3) & (found[:, LABEL] == row[LABEL])
            near = np.linalg.norm(centres[covered] - row[:ANGLE], axis=-1) < 0.75 * length
            heat[covered] += near * (row[SCORE] - found[same, SCORE].max(initial=0)) / 4
    return torch.from_numpy(heat).float()


def _lost_lead(lengths: Tensor, multi_label: bool) -> tuple[Tensor, int]:
    """From the lengths for the whole input, and then for each change. With several labels, classes do not compete."""
    winner = int(lengths[0].argmax())
    rivals = 0 if multi_label else lengths.index_fill(1, torch.tensor(winner), 0).amax(1)
    leads = lengths[:, winner] - rivals
    return leads[0] - leads[1:], winner
