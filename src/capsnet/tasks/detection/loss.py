"""What the detectors learn from a batch of crops: the votes, the glimpses, the baseline's heat map, and the decoder."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.models.base import Batch, Model
from capsnet.models.detection.base import (
    KEYPOINTS,
    LABEL,
    SCORE,
    SIDES,
    Detector,
    cell_places,
    frames_of,
    grid_places,
    visibility,
)
from capsnet.models.detection.centernet import CenterNet
from capsnet.models.detection.voting import Voting
from capsnet.nn.geometric.capsules import agreement, squared_distance
from capsnet.nn.geometric.cells import SHORTEST_SIDE, CellVotes, tolerances_at
from capsnet.nn.geometric.poses import compose, invert, make_poses, take, times_angle
from capsnet.nn.geometric.refiner import PartDecoder
from capsnet.nn.geometric.trunk import STRIDE
from capsnet.ops.checks import without_autocast
from capsnet.tasks.losses import constant, distance_loss, quality_loss, weighted_mean

_GLIMPSES_OF_LABELS, _GLIMPSES_OF_ANSWERS, _DECODED = 4, 3, 2  # in each crop
_JITTER = (0.08, 0.08, 0.22, 0.16)  # the deviations of a label's x and y in sizes, its radians and its log size
_PRECISIONS = (0.12, 0.12, 0.3, 0.3, 0.15)  # the errors of a corrected pose that cost the same
_SPREAD = 0.4  # the deviation of an object's Gaussian in the heat map, as a share of the way to its rim
_WAVES, _BEND = 3, 0.06  # that bend a glimpse, and their height for each size from its centre


class Truth(NamedTuple):
    """The N objects of each crop, and its I cells."""

    objects: Tensor  # (B, N, 7 + 2 P)
    frames: Tensor  # (B, N, 5)
    present: Tensor  # (B, N): False for padding
    symmetries: Tensor  # (B, N)
    firmness: Tensor  # (B, N): from 0 for an object whose angle means nothing, to 1
    radii: Tensor  # (B, N, I): how far out each cell lies on each object, from 0 at the centre to 1 on the rim
    trust: Tensor  # (B, I)


def detector_loss(model: Detector, batch: Batch, reconstruction_weight: float) -> Tensor:
    x = model.standardised(batch.x)
    truth = _truth(model, x, batch)
    if type(model).training_loss is not Model.training_loss or not isinstance(model, Voting | CenterNet):
        loss = model.training_loss(batch, reconstruction_weight)
    elif isinstance(model, CenterNet):
        loss = _centre_loss(model, x, truth)
    else:
        votes = model.vote(x)
        loss = _vote_loss(model, votes, truth) + _glimpse_loss(model, x, truth, *_glimpsed(model, x, votes, truth))
    return loss if model.decoder is None else loss + _decoder_loss(model, model.decoder, batch, truth)


def filled(polygons: Tensor, side: int) -> Tensor:
    """How much of each pixel (..., side, side) lies within polygons (..., V, 2), by the sides that each row crosses."""
    (left, top), (right, bottom) = (ends.unsqueeze(-3).unbind(-1) for ends in (polygons, polygons.roll(-1, -2)))
    rows = torch.arange(side, device=polygons.device).unsqueeze(1) + 0.5
    signs = (top <= rows).to(polygons.dtype) - (bottom <= rows).to(polygons.dtype)
    crossings = torch.addcmul(left, rows - top, (right - left) / (bottom - top)).nan_to_num().clamp(0, side)
    columns, beyond = crossings.long(), signs * crossings.frac()
    steps = polygons.new_zeros(*signs.shape[:-1], side + 2).scatter_add_(-1, columns, signs - beyond)
    return steps.scatter_add_(-1, columns + 1, beyond).cumsum(-1)[..., :side].abs().clamp(max=1)


def _truth(model: Detector, x: Tensor, batch: Batch) -> Truth:
    objects, grid = batch.target, (x.shape[2] // STRIDE, x.shape[3] // STRIDE)
    frames, present = frames_of(objects, x.shape[2:]), objects[..., SCORE] > 0
    centre_x, centre_y, cos, sin, _ = frames.unsqueeze(2).unbind(-1)
    cell_x, cell_y = cell_places(x).unbind(-1)
    right, down = cell_x - centre_x, cell_y - centre_y
    length, width = objects[..., None, SIDES].clamp(min=SHORTEST_SIDE).unbind(-1)
    radii = 2 * torch.hypot((right * cos - down * sin) / length, (right * sin + down * cos) / width)
    symmetries = model.symmetries[objects[..., LABEL].long()]
    firmness = (symmetries > 0).to(x.dtype)
    if (outlines := batch.annotations.get("outlines")) is not None:
        inside = filled(outlines / STRIDE, grid[0]).flatten(2) > 0.4
        by_outline = torch.where(inside, radii.clamp(max=0.99), torch.where(radii < 0.4, radii, radii.clamp(min=1.2)))
        radii = torch.where(outlines[..., :1, 0].isnan(), radii, by_outline)
        elongation = (2.5 * (length / width).log()).clamp(0, 1).squeeze(-1)
        firmness = torch.where(symmetries == 2, elongation, firmness)
    trust = functional.adaptive_avg_pool2d(batch.annotations.get("trust", torch.ones_like(x[:, :1])), grid).flatten(1)
    return Truth(objects, frames, present, symmetries, firmness, radii.masked_fill(~present[..., None], 100.0), trust)


def _voted_poses(truth: Truth, symmetry: int) -> Tensor:
    """The poses (B, N, 5) that cells should give. Their cos and sin shrink where the votes cannot hold the angle."""
    poses = times_angle(truth.frames, symmetry)
    if symmetry:
        known = truth.firmness * (symmetry % truth.symmetries.clamp(min=1) == 0)
        poses = torch.cat([poses[..., :2], poses[..., 2:4] * known.unsqueeze(-1), poses[..., 4:]], -1)
    return poses


def _vote_loss(model: Voting, votes: CellVotes, truth: Truth) -> Tensor:
    """A cell on an object learns that object's pose, and its share learns how well its own vote agrees with it."""
    radii, owners = truth.radii.min(1)
    poses, on_object = take(_voted_poses(truth, model.axis_symmetry), owners), (radii < 1).to(radii.dtype)
    errors = (votes.votes.mT - poses) / tolerances_at(poses, model.axis_symmetry)
    areas = truth.objects[..., SIDES].clamp(min=SHORTEST_SIDE).prod(-1)
    thinness = (weighted_mean(areas.log(), truth.present).exp() / areas) ** 0.75  # or few cells would count for little
    weights = on_object * thinness.clamp(0.3, 3).gather(1, owners)
    targets = on_object * agreement(errors.detach().square().sum(-1) / (2 * model.options.tolerance**2))
    rim = (radii >= 1) & (radii < 1.3)  # neither on the object nor clear of it
    counted = weights + (1 - on_object) * truth.trust * (1 - 0.8 * rim)
    shares = (quality_loss(votes.logits, targets) * counted).sum() / weights.sum().clamp(min=20)
    misses = distance_loss(torch.cat([errors, votes.sides.mT - take(_log_sides(truth.objects), owners)], -1))
    return 4 * shares + 0.4 * weighted_mean(misses, weights)


@torch.no_grad()
def _glimpsed(model: Voting, x: Tensor, votes: CellVotes, truth: Truth) -> tuple[Tensor, Tensor]:
    """The frames to learn from, with the trust at each: jittered labels, and the model's votes, false ones first."""
    in_view = (truth.frames[..., :2].abs() < x.shape[3] / 2 - 2).all(-1)
    chosen = _drawn((truth.present & in_view) + 1e-6, _GLIMPSES_OF_LABELS)
    labels = _jittered(model, truth, chosen, 1.0, any_end=True)
    is_false = _nearest(votes.votes.mT, truth)[0] > 0.25
    chances = (votes.logits.sigmoid() ** 1.5 * (0.005 + is_false) * truth.trust).nan_to_num() + 1e-12
    cells = (chances / torch.empty_like(chances).exponential_()).topk(_GLIMPSES_OF_ANSWERS).indices  # none twice
    frames = torch.cat([labels, model.frames(take(votes.votes.mT, cells))], 1)
    return frames, torch.cat([torch.ones_like(labels[..., 0]), truth.trust.gather(1, cells)], 1)


def _drawn(odds: Tensor, count: int) -> Tensor:
    """Indices (B, count) by the odds (B, N), with replacement. On a card, `multinomial` does not repeat exactly."""
    return (odds.unsqueeze(1) / odds.new_empty(len(odds), count, odds.shape[1]).exponential_()).argmax(-1)


def _jittered(model: Detector, truth: Truth, chosen: Tensor, amount: float, *, any_end: bool) -> Tensor:
    """The frames (B, K, 5) of the `chosen` objects, a little off and at any rotation that looks the same."""
    frames, symmetries = take(truth.frames, chosen), truth.symmetries.gather(1, chosen)
    noise = torch.randn_like(frames[..., :4]) * constant(_JITTER, frames)
    right, down, radians, log_scale = (amount * noise * (0.3 + 1.1 * torch.rand_like(noise[..., :1]))).unbind(-1)
    folds = _folds(symmetries) if any_end else symmetries.clamp(min=1)
    radians = radians + (torch.rand_like(radians) * folds).floor() * (math.tau / folds)
    radians = radians + (1 - truth.firmness.gather(1, chosen)) * torch.randn_like(radians)
    return compose(frames, make_poses(right, down, radians if model.symmetry else 0 * radians, log_scale))


def _folds(symmetries: Tensor) -> Tensor:
    """How many rotations are one to a glimpse's correction. It finds an axis, and tells the front apart by itself."""
    return symmetries.clamp(min=2)


def _glimpse_loss(model: Voting, x: Tensor, truth: Truth, frames: Tensor, trust: Tensor) -> Tensor:
    """A glimpse near an object learns the way to it. Its presence learns how near the correction then comes."""
    glimpse, slack = model.glimpse(x, frames), model.options.tolerance
    distances, nearest = _nearest(frames, truth)
    owned, symmetries = take(truth.objects, nearest), truth.symmetries.gather(1, nearest)
    right, down, cos, sin, log_scale = compose(invert(frames), take(truth.frames, nearest)).unbind(-1)
    has_front, period = (symmetries == 1).to(x.dtype), math.tau / _folds(symmetries)
    is_forwards = 1 - has_front * (cos <= 0)
    radians = ((torch.atan2(sin, cos) + period / 2) % period - period / 2) * truth.firmness.gather(1, nearest)
    poses = make_poses(right, down, radians, log_scale)
    near = ((distances < 0.4) & (poses[..., 2] > 0.6) & (log_scale.abs() < 0.7)).to(x.dtype)
    tolerances = constant((0.12, 0.12, 0.3, 0.3, 0.35), x)
    agreed = agreement(squared_distance(glimpse.poses.detach().unsqueeze(-1), poses, tolerances * slack))[..., 0]
    presence = functional.binary_cross_entropy_with_logits(glimpse.presence, near * agreed, torch.maximum(near, trust))
    losses = (
        0.6 * distance_loss((glimpse.poses - poses) / constant(_PRECISIONS, x))
        + 0.15 * distance_loss((glimpse.votes.mT - poses.unsqueeze(2)) / tolerances).mean(-1)
        + distance_loss(glimpse.sides - _log_sides(owned))
    )
    if model.has_front:
        wrong_end = functional.binary_cross_entropy_with_logits(glimpse.forwards, is_forwards, reduction="none")
        losses = losses + 2 * has_front * wrong_end
    if model.num_classes > 1:
        losses = losses + functional.cross_entropy(glimpse.classes.mT, owned[..., LABEL].long(), reduction="none")
    if model.regressed:
        points = compose(invert(frames).unsqueeze(2), functional.pad(_keypoints(owned, x), (0, 3)))[..., :2]
        losses = losses + distance_loss(4 * (glimpse.keypoints - points.flatten(2))) / model.regressed * is_forwards
    return 2 * presence + weighted_mean(losses, near)


def _centre_loss(model: CenterNet, x: Tensor, truth: Truth) -> Tensor:
    cells, closest = model.cells(x), truth.radii.amin(2, keepdim=True)
    gaussians = (-0.5 * (truth.radii.square() - closest.square()) / _SPREAD**2).clamp(min=-30).exp() * (closest < 1)
    heat, owners = gaussians.max(1)
    is_centre, chances = heat == 1, cells.logits.sigmoid()
    hits = -functional.logsigmoid(cells.logits) * (1 - chances).square()
    misses = -functional.logsigmoid(-cells.logits) * chances.square() * (1 - heat) ** 4 * truth.trust
    focal = torch.where(is_centre, hits, misses).sum() / is_centre.sum().clamp(min=2)

    owned, poses = take(truth.objects, owners), take(_voted_poses(truth, model.symmetry), owners)
    losses = (
        0.6 * distance_loss((cells.poses - poses) / tolerances_at(poses, model.symmetry))
        + 0.6 * distance_loss(cells.sides - _log_sides(owned))
        + functional.cross_entropy(cells.classes.mT, owned[..., LABEL].long(), reduction="none")
    )
    if model.regressed:
        errors = (cells.keypoints - _keypoints(owned, x).flatten(2)) / poses[..., 4:].exp()
        losses = losses + distance_loss(2 * errors) / model.regressed
    return focal + weighted_mean(losses, heat / gaussians.sum(2).gather(1, owners).clamp(min=1))


def _decoder_loss(model: Detector, decoder: PartDecoder, batch: Batch, truth: Truth) -> Tensor:
    """Each glimpse is bent at random, so that a leg is found by its own pixels and not by where it usually is."""
    known, side, span, half = batch.annotations, decoder.side, model.options.span, batch.x.shape[3] / 2
    outside = (truth.frames[..., :2].abs().amax(-1) + truth.frames[..., 4].exp() * span / 2 - half).clamp(min=0)
    odds = truth.present * (-outside / 4).exp()
    chosen = _drawn(odds + 1e-12, _DECODED)
    frames = _jittered(model, truth, chosen, 0.5 * model.options.tolerance, any_end=False)
    x, y, cos, sin, log_scale = frames.unsqueeze(2).unbind(-1)
    centres, axes = torch.complex(x, y), torch.complex(cos, -sin) * log_scale.exp()
    heights, waves = (size * torch.randn_like(axes.unsqueeze(-1).expand(-1, -1, -1, _WAVES)) for size in (_BEND, 5))
    phases = math.tau * torch.rand_like(waves.real)

    def bend(local: Tensor) -> Tensor:
        angles = torch.addcmul(phases + local.real.unsqueeze(-1) * waves.real, local.imag.unsqueeze(-1), waves.imag)
        return torch.view_as_complex(angles.sin() @ torch.view_as_real(heights.squeeze(2))) * local.abs()

    def in_glimpse(points: Tensor) -> Tensor:
        """From a crop's pixels (B, N, V, 2) to those of the chosen glimpses, from their centres."""
        straight = local = (take(torch.view_as_complex(points - half), chosen) - centres) / axes
        for _ in range(4):
            local = straight - bend(local)
        return torch.view_as_real(local) * (side / span)

    with without_autocast(x.device):
        local = torch.view_as_complex(grid_places((side, side), 1, x)) * (span / side)
        grid = torch.view_as_real(centres + axes * (local + bend(local))) / half
        outlines, keypoints = (in_glimpse(known[name]) if name in known else None for name in ("outlines", "keypoints"))
    glimpses = functional.grid_sample(model.standardised(known.get("fine", batch.x)), grid, align_corners=False)
    masks, maps = decoder(glimpses.transpose(1, 2).flatten(0, 1).unflatten(2, (side, side)))
    weights, loss = truth.present.gather(1, chosen).flatten().to(x.dtype), x.new_zeros(())
    if outlines is not None:
        outlines, in_crop = outlines.flatten(0, 1), (grid.abs().amax(-1) < 1).view_as(masks)
        losses = _mask_losses(masks, filled(outlines + side / 2, side), in_crop)
        loss = loss + 4 * weighted_mean(losses, weights * ~outlines[:, 0, 0].isnan())
    if keypoints is not None:
        seen = take(known["seen"], chosen).flatten(0, 1)
        loss = loss + weighted_mean(_keypoint_losses(maps, keypoints.flatten(0, 1) / 2, seen), weights)
    return loss


def _mask_losses(logits: Tensor, targets: Tensor, counted: Tensor) -> Tensor:
    """Cross-entropy and Dice, (N,)."""
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, counted.to(logits.dtype), reduction="none")
    masks, targets = logits.sigmoid() * counted, targets * counted
    dice = (2 * (masks * targets).sum((1, 2)) + 1) / ((masks + targets).sum((1, 2)) + 1)
    return entropy.mean((1, 2)) + 0.5 * (1 - dice)


def _keypoint_losses(maps: Tensor, points: Tensor, seen: Tensor) -> Tensor:
    """(N,), from maps (N, P, S, S) and points in their cells. One that is hidden still teaches where to guess."""
    side = maps.shape[-1]
    is_placed = points.abs().amax(-1) < side / 2  # False where unlabelled
    steps = torch.arange(side, device=maps.device) - (side - 1) / 2
    across, down = (-(steps - points.nan_to_num().unsqueeze(-1)).square() / 0.8).softmax(-1).unbind(2)
    misses = maps.flatten(2).logsumexp(-1) - (maps * down.unsqueeze(-1) * across.unsqueeze(-2)).sum((2, 3))
    shown = functional.binary_cross_entropy_with_logits(visibility(maps.flatten(2)), seen * is_placed, reduction="none")
    return (misses * is_placed * (0.3 + 0.7 * seen) + shown).mean(1)


def _nearest(frames: Tensor, truth: Truth) -> tuple[Tensor, Tensor]:
    """For each frame (B, K, 5), the distance to the nearest object in that object's sizes, and which it is."""
    offsets = frames[:, :, None, :2] - truth.frames[:, None, :, :2]
    distances = torch.hypot(*offsets.unbind(-1)) / truth.frames[:, None, :, 4].exp().clamp(min=8)
    nearest = distances.masked_fill(~truth.present.unsqueeze(1), 100.0).min(-1)
    return nearest.values, nearest.indices


def _log_sides(objects: Tensor) -> Tensor:
    """The logs (..., 2) of the length and the width, over the longer of them."""
    sides = objects[..., SIDES].clamp(min=1).log()
    return sides - sides.amax(-1, keepdim=True)


def _keypoints(objects: Tensor, x: Tensor) -> Tensor:
    """(..., P, 2), from the centre of images x."""
    return objects[..., KEYPOINTS:].unflatten(-1, (-1, 2)) - constant((x.shape[3] / 2, x.shape[2] / 2), objects)
