"""What the framed pose model learns from: random views of its images, in which every parent's pose is known."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.errors import CapsnetError
from capsnet.models import Batch
from capsnet.models.pose.framed import FramedPose, with_part_codes
from capsnet.nn.geometric.capsules import PoseCapsules, PoseVotes, RoutedPoses, agreement, squared_distance
from capsnet.nn.geometric.poses import Placed, compose, from_placements, place_at
from capsnet.nn.losses import multi_hot, squared_error
from capsnet.tasks.backgrounds import uniform
from capsnet.tasks.losses import constant
from capsnet.tasks.symmetry import random_poses, with_clutter

_SHIFT, _LOG_ZOOM, _FRAGMENTS = 0.11, 0.33, 3
_FAR = 2.0
_BLUR, _CONTRAST = (-0.3, 0.6), (0.75, 1.2)
_PRESENCE_WEIGHT, _SHARE_WEIGHT, _VOTE_WEIGHT, _POSE_WEIGHT = 0.3, 0.5, 0.1, 0.2
_BIAS_WEIGHT = 5.0
_STRICTNESS = (1, 1, 1.3, 1.3, 3)  # routing forgives a wrong angle or scale more than the user does
_NEAR = math.cos(math.radians(60))


def framed_loss(model: FramedPose, batch: Batch, reconstruction_weight: float) -> Tensor:
    """Each image is taken to be upright, and is seen from one random view, so its pose in that view is known.

    A view and its quarter rotations are four of the frames, and those of all views make up the whole circle.
    """
    images, (_, height, width) = model.standardised(batch.x), model.input_shape
    window = model.window(height, width)
    x, y, radians, log_scale = ((-most, most) for most in (_SHIFT * width, _SHIFT * height, math.pi / 4, _LOG_ZOOM))
    truth = random_poses(images, x, y, radians, log_scale)
    truth[::4, :2] *= _FAR  # so that the children far from an object learn too
    view = place_at(images, truth, window)
    if cluttered := round(model.options.clutter * len(view)):  # a batch is in random order
        view[:cluttered] = with_clutter(view[:cluttered], images, _FRAGMENTS)

    children, loss = model.detector.detect(_with_random_blur_and_contrast(view)), view.new_zeros(())
    if model.parts is not None:
        wanted = compose(truth[:, None], _known_parts(model, batch))
        routed, loss = route_with_loss(model.parts, children, wanted, aligned=True)
        children = with_part_codes(routed.parents)
    present = multi_hot(batch.target, view.new_empty(len(view), model.num_classes)).bool()
    wanted, most = truth[:, None].where(present[..., None], math.nan), 1 if batch.target.ndim == 1 else None
    routed, class_loss = route_with_loss(model.classes, children, wanted, aligned=model.parts is None, most=most)
    # Early on every scale is a guess, and unbiasing it would only add noise.
    loss = loss + class_loss + batch.progress * _scale_slope_loss(routed.parents, wanted)
    if batch.target.ndim == 1:
        loss = loss + functional.cross_entropy(routed.logits, batch.target)
    if model.decoder is not None:
        objects = routed.parents._replace(poses=routed.parents.poses.detach())
        clean = place_at(batch.clean - model.input_mean, truth, window) + model.input_mean
        loss = loss + reconstruction_weight * squared_error(model.decoder.draw(objects, batch.target, window), clean)
    return loss


def _known_parts(model: FramedPose, batch: Batch) -> Tensor:
    known = batch.annotations.get("parts")
    if known is None or known.shape[1] != model.options.parts:
        found = "none" if known is None else known.shape[1]
        raise CapsnetError(
            f"A middle layer of {model.options.parts} parts learns from their known places, and this data has "
            f"{found}. Train on faces with --model-options.parts 4, or leave the option out."
        )
    return from_placements(known.to(batch.x), model.input_shape[1:])


def _with_random_blur_and_contrast(images: Tensor) -> Tensor:
    """Blur or sharpen each image, and vary its contrast.

    Enlarging blurs. Without this, a model would read the scale from the blur and not from the object's size.
    """
    blur, contrast = (uniform(images, low, high, 1, 1, 1) for low, high in (_BLUR, _CONTRAST))
    for axis in (2, 3):
        padded = functional.pad(images.transpose(axis, 3), (1, 1))
        neighbours = (padded[..., :-2] + padded[..., 2:]).transpose(axis, 3) / 2
        images = images.lerp(neighbours, blur)
    return images * contrast


def route_with_loss(
    layer: PoseCapsules, children: Placed, truth: Tensor, *, aligned: bool, most: int | None = None
) -> tuple[RoutedPoses, Tensor]:
    """Route, and give the loss. `truth` (B, J, 5) is NaN for the parents that are absent.

    No sample has more than `most` parents. With `aligned`, only children whose frames are near a parent's own learn to
    vote for it.
    """
    unrouted = layer.vote(children)
    routed = layer.route(children, unrouted, truth)
    present = truth[..., 0].isfinite()
    counted, parents = present.to(truth.dtype).topk(most or present.shape[1])  # (B, K)
    rows = torch.arange(len(truth), device=truth.device).unsqueeze(1)
    wanted, votes, shares = (each[rows, parents] for each in (truth.nan_to_num(), unrouted.votes, unrouted.shares))
    strict = layer.tolerances / constant(_STRICTNESS, truth)

    weights = shares.detach() + 0.01
    if aligned:
        weights = weights * ((children.poses[:, None, :, 2:4] * wanted[:, :, None, 2:4]).sum(-1) > _NEAR)
    vote_errors = counted * (_error(votes, wanted, strict) * weights).sum(-1) / weights.sum(-1).clamp(min=1e-6)
    pose_errors = counted * _error(routed.parents.poses[rows, parents].unsqueeze(-1), wanted, strict).squeeze(-1)
    right = counted.unsqueeze(-1) * agreement(squared_distance(votes.detach(), wanted, layer.tolerances))
    presence = functional.binary_cross_entropy_with_logits(routed.logits, present.to(truth.dtype), reduction="sum")
    loss = _PRESENCE_WEIGHT * presence + _VOTE_WEIGHT * vote_errors.sum() + _POSE_WEIGHT * pose_errors.sum()
    return routed, (loss + _SHARE_WEIGHT * _share_loss(children, unrouted, shares, right)) / len(truth)


def _scale_slope_loss(parents: Placed, truth: Tensor) -> Tensor:
    """A loss on the slope of the found log scales against the true ones, over the batch.

    The guess with the least error leans towards the usual size, and so understates every change of size.
    """
    found, wanted = parents.poses[..., 4], truth[..., 4].nan_to_num()  # a scale of 0 adds to neither sum
    return _BIAS_WEIGHT * (((found - wanted) * wanted).sum() / (wanted.square().sum() + 0.1)).square()


def _error(votes: Tensor, wanted: Tensor, tolerances: Tensor) -> Tensor:
    return (squared_distance(votes, wanted, tolerances) + 0.05).sqrt()


def _share_loss(children: Placed, unrouted: PoseVotes, shares: Tensor, right: Tensor) -> Tensor:
    """A cross-entropy that makes a child's share for a parent the chance that its vote for that parent is right."""
    activations = children.activations.detach()
    background = (children.activations - unrouted.shares.sum(1)).clamp(min=1e-6)
    none_right = (1 - right.sum(1)).clamp(min=0)
    entropy = none_right * background.log() + (right * (shares + 1e-8).log()).sum(1)
    return -(activations * entropy).mean(1).sum()
