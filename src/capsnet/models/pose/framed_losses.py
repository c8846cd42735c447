"""The losses of a layer of pose capsules, from parents whose presence and pose are known."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.nn.geometric.capsules import PoseCapsules, PoseVotes, RoutedPoses, agreement, squared_distance
from capsnet.nn.geometric.poses import Placed

_PRESENCE_WEIGHT, _SHARE_WEIGHT, _VOTE_WEIGHT, _POSE_WEIGHT = 0.3, 0.5, 0.1, 0.2
_BIAS_WEIGHT = 5.0
_STRICTNESS = (1, 1, 1.3, 1.3, 3)  # routing forgives a wrong angle or scale more than the user does
_NEAR = math.cos(math.radians(60))


def route_with_loss(
    layer: PoseCapsules, children: Placed, truth: Tensor, *, aligned: bool
) -> tuple[RoutedPoses, Tensor]:
    """Route, and give the loss. `truth` (B, J, 5) is NaN for the parents that are absent.

    With `aligned`, only children whose frames are near a parent's own learn to vote for it.
    """
    unrouted = layer.vote(children)
    routed = layer.route(children, unrouted, truth)
    present = truth[..., 0].isfinite()
    rows, parents = present.nonzero(as_tuple=True)
    wanted, votes, shares = truth[rows, parents], unrouted.votes[rows, parents], unrouted.shares[rows, parents]
    strict = layer.tolerances / truth.new_tensor(_STRICTNESS)

    weights = shares.detach() + 0.01
    if aligned:
        weights = weights * ((children.poses[rows, :, 2:4] * wanted[:, None, 2:4]).sum(-1) > _NEAR)
    vote_errors = (_error(votes, wanted, strict) * weights).sum(1) / weights.sum(1)
    pose_errors = _error(routed.parents.poses[rows, parents].unsqueeze(-1), wanted, strict)
    right = agreement(squared_distance(votes.detach(), wanted, layer.tolerances))
    presence = functional.binary_cross_entropy_with_logits(routed.logits, present.to(truth.dtype), reduction="sum")
    loss = _PRESENCE_WEIGHT * presence + _VOTE_WEIGHT * vote_errors.sum() + _POSE_WEIGHT * pose_errors.sum()
    return routed, (loss + _SHARE_WEIGHT * _share_loss(children, unrouted, rows, shares, right)) / len(truth)


def scale_slope_loss(parents: Placed, truth: Tensor) -> Tensor:
    """A loss on the slope of the found log scales against the true ones, over the batch.

    The guess with the least error leans towards the usual size, and so understates every change of size.
    """
    present = truth[..., 0].isfinite()
    found, wanted = parents.poses[..., 4][present], truth[..., 4][present]
    return _BIAS_WEIGHT * (((found - wanted) * wanted).sum() / (wanted.square().sum() + 0.1)).square()


def _error(votes: Tensor, wanted: Tensor, tolerances: Tensor) -> Tensor:
    return (squared_distance(votes, wanted, tolerances) + 0.05).sqrt()


def _share_loss(children: Placed, unrouted: PoseVotes, rows: Tensor, shares: Tensor, right: Tensor) -> Tensor:
    """A cross-entropy that makes a child's share for a parent the chance that its vote for that parent is right."""
    activations = children.activations.detach()
    background = (children.activations - unrouted.shares.sum(1)).clamp(min=1e-6)
    none_right = torch.ones_like(background).index_add(0, rows, right, alpha=-1).clamp(min=0)
    entropy = (none_right * background.log()).index_add(0, rows, right * (shares + 1e-8).log())
    return -(activations * entropy).mean(1).sum()
