"""The pose model for studying parts: a detector in turned frames, under one or two layers of pose capsules."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.errors import CapsnetError
from capsnet.models.base import Batch, TrainingDefaults
from capsnet.models.pose import scenes
from capsnet.models.pose.framed_losses import route_with_loss, scale_slope_loss
from capsnet.models.pose.model import Pose, by_name
from capsnet.models.pose.options import PoseOptions
from capsnet.nn.checks import multi_hot
from capsnet.nn.geometric.capsules import PoseCapsules
from capsnet.nn.geometric.detector import PartDetector
from capsnet.nn.geometric.poses import POSE_DIM, Placed, compose, from_placements, place_at
from capsnet.nn.losses import squared_error

_SHIFT, _LOG_ZOOM, _FRAGMENTS = 0.11, 0.33, 3
_FAR = 2.0
_MARGIN = 1.1  # the window's side over the image's
_PART_CODE = 4.0  # the size of the one-hot code that tells which part a capsule is


class FramedPose(Pose):
    """One capsule for each class, routed from children that may each see as little as one part."""

    is_framed = True
    recipe = TrainingDefaults(optimizer="muon", learning_rate=7e-3, batch_size=64, augmentation={}, upright=True)

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, options: PoseOptions, backend: str) -> None:
        super().__init__(input_shape, num_classes, options, backend)
        resolved, content = self.options, options.class_dim - POSE_DIM
        self.detector = PartDetector(input_shape[0], resolved.stages, frames=resolved.frames)
        rule = {"tolerance": resolved.tolerance, "iterations": resolved.iterations}
        rule["pooled"] = resolved.routing == "uniform"
        self.parts = PoseCapsules(self.detector.out_dim, options.parts, content, **rule) if options.parts else None
        in_dim = content + options.parts if options.parts else self.detector.out_dim
        self.classes = PoseCapsules(in_dim, num_classes, content, **rule)
        self._add_decoder()

    def children_of(self, x: Tensor) -> Placed:
        """The detector's children in standardised images."""
        return self.detector(x, self._window(x.shape[2], x.shape[3]))

    def encode(self, x: Tensor) -> Tensor:
        children = self.children_of(x)
        if self.parts is not None:
            children = _with_part_codes(self.parts(children))
        return self.classes(children).capsules()

    def locate_parts(self, x: Tensor) -> dict[str, Tensor]:
        if self.parts is None:
            return super().locate_parts(x)
        parts = self.parts(self.children_of(self.standardised(x)))
        return by_name(parts.poses, x) | {"length": parts.activations}

    def training_loss(self, batch: Batch, reconstruction_weight: float) -> Tensor:
        """Each image is taken to be upright, and is seen from one random view, so its pose in that view is known.

        A view and its quarter turns are four of the frames, and those of all views make up the whole circle.
        """
        pictures, (_, height, width) = self.standardised(batch.x), self.input_shape
        window = self._window(height, width)
        ranges = map(scenes.about_zero, (_SHIFT * width, _SHIFT * height, math.pi / 4, _LOG_ZOOM))
        truth = scenes.random_poses(pictures, *ranges)  # type: ignore[arg-type]
        truth[::4, :2] *= _FAR  # so that the children far from an object learn too
        view = place_at(pictures, truth, window)
        cluttered = (torch.rand(len(view)) < self.options.clutter).nonzero().flatten()
        if len(cluttered):
            view[cluttered] = scenes.with_clutter(view[cluttered], pictures, _FRAGMENTS)

        children, loss = self.detector.detect(scenes.with_random_blur_and_contrast(view)), view.new_zeros(())
        if self.parts is not None:
            wanted = compose(truth[:, None], self._known_parts(batch))
            routed, loss = route_with_loss(self.parts, children, wanted, aligned=True)
            children = _with_part_codes(routed.parents)
        present = multi_hot(batch.target, view.new_empty(len(view), self.num_classes)).bool()
        wanted = truth[:, None].where(present[..., None], math.nan)
        routed, class_loss = route_with_loss(self.classes, children, wanted, aligned=self.parts is None)
        # Early on every scale is a guess, and unbiasing it would only add noise.
        loss = loss + class_loss + batch.progress * scale_slope_loss(routed.parents, wanted)
        if batch.target.ndim == 1:
            loss = loss + functional.cross_entropy(routed.logits, batch.target)
        if self.decoder is not None:
            objects = routed.parents._replace(poses=routed.parents.poses.detach())
            clean = place_at(batch.clean - self.input_mean, truth, window) + self.input_mean
            loss = loss + reconstruction_weight * squared_error(self.decoder.draw(objects, batch.target, window), clean)
        return loss

    def _known_parts(self, batch: Batch) -> Tensor:
        known = batch.annotations.get("parts")
        if known is None or known.shape[1] != self.options.parts:
            found = "none" if known is None else known.shape[1]
            raise CapsnetError(
                f"A middle layer of {self.options.parts} parts learns from their known places, and this data has "
                f"{found}. Train on faces with --model-options.parts 4, or leave the option out."
            )
        return from_placements(known.to(batch.x), self.input_shape[1:])

    def _window(self, height: int, width: int) -> tuple[int, int]:
        """Room in every view for an object of the training size, wherever it lies wholly inside the image."""
        _, own_height, own_width = self.input_shape
        spare = (max(0, height - own_height), max(0, width - own_width))
        return self.detector.window_for(*spare, margin=_MARGIN * max(own_height, own_width))


def _with_part_codes(parts: Placed) -> Placed:
    """The parts, with which part each is added to its content, so that each can vote in its own way."""
    batch, count, _ = parts.content.shape
    identity = _PART_CODE * torch.eye(count, dtype=parts.content.dtype, device=parts.content.device)
    return parts._replace(content=torch.cat([parts.content, identity.expand(batch, -1, -1)], -1))
