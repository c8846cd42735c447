"""The baseline detector: a heat map of centres, with the rest regressed at each peak (Zhou et al. 2019)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from capsnet.models.detection.base import OBJECT_SIZE, Detector, DetectorOptions, cell_places, make_objects
from capsnet.nn.geometric.cells import local_maxima
from capsnet.nn.geometric.poses import POSE_DIM, take, times_angle
from capsnet.nn.geometric.trunk import STRIDE, Trunk
from capsnet.ops.checks import without_autocast

_CELLS_FOR_AN_OBJECT = 8  # at the densest


class Cells(NamedTuple):
    """What each of an image's I cells gives for the object that it lies on."""

    logits: Tensor  # (B, I), that it is the centre
    poses: Tensor  # (B, I, 5), with the angle times the symmetry
    sides: Tensor
    classes: Tensor
    keypoints: Tensor


class CenterNet(Detector):
    """A plain convolutional detector, to compare `voting` with.

    As in TTFNet (Liu et al. 2020), an object's Gaussian has its shape, and every cell under it learns the regression.
    """

    Options = DetectorOptions
    recipe = Detector.recipe._replace(
        learning_rate=0.002, length=1.6, pretrained=True
    )  # its steps are that much quicker
    rate_from_random = 0.005
    threshold = 0.35

    def __init__(
        self, input_shape: tuple[int, ...], num_classes: int, options: DetectorOptions, backend: str = "auto"
    ) -> None:
        super().__init__(input_shape, num_classes, options, backend)
        self.trunk = Trunk(self.channels, options.width, turned=False)
        self.sections = [1, POSE_DIM, 2, num_classes, 2 * self.regressed]
        self.head = torch.nn.Conv2d(self.trunk.out_channels, sum(self.sections), 1)
        self.gains = torch.nn.Parameter(torch.ones(sum(self.sections)))

    def forward(self, x: Tensor, min_score: float = 0.0) -> Tensor:
        return self.proposals(x, min_score, None)[0]

    def proposals(self, x: Tensor, min_score: float, expected: Tensor | None) -> tuple[Tensor, Tensor]:
        x = self.standardised(x)
        logits, *values = self.cells(x)
        heat = logits.sigmoid().unflatten(1, (1, x.shape[2] // STRIDE, x.shape[3] // STRIDE))
        peaks = (heat * (heat == local_maxima(heat))).flatten(1)
        count = peaks.shape[1] // _CELLS_FOR_AN_OBJECT + 1
        scores, chosen = peaks.topk(count if self.max_objects is None else min(count, self.max_objects))
        poses, sides, classes, keypoints = (take(one, chosen) for one in values)
        frames = times_angle(poses, 1 / self.symmetry if self.symmetry else 0)
        return make_objects(frames, sides, classes.argmax(-1), scores, keypoints, x.shape[2:]), classes

    def cells(self, x: Tensor) -> Cells:
        """Of standardised images."""
        features = self.trunk(x).to(x.dtype)
        with without_autocast(x.device):
            maps = self.head(features)
        logits, poses, sides, classes, keypoints = (maps.flatten(2).mT * self.gains).split(self.sections, -1)
        places = cell_places(x)
        centres = places + poses[..., :2] * (OBJECT_SIZE / 6)
        poses = torch.cat([centres, poses[..., 2:4], (poses[..., 4:] / 3).clamp(-3, 3) + math.log(OBJECT_SIZE)], -1)
        keypoints = places.repeat(1, self.regressed) + keypoints * (OBJECT_SIZE / 2)
        return Cells(2 * logits.squeeze(-1) - 3, poses, sides / 3, classes, keypoints)
