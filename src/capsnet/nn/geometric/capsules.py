"""The capsule layer that routes by agreement on where a parent lies.

Votes are (B, J, 5, I) here, with the children last, so that every sum runs along memory.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.errors import CapsnetError
from capsnet.nn.geometric.poses import POSE_DIM, Placed, compose, make_poses
from capsnet.nn.linear import Trace
from capsnet.ops.checks import check_counts, describe
from capsnet.ops.squash import widened

_ANGLE_TOLERANCE, _SCALE_TOLERANCE = 0.45, 0.3  # radians, and log scale
_START_LOGIT, _START_GAIN = -4.0, 5.0
_LOWEST_LOGIT = -25.0  # a shorter capsule would lose its direction, and so its pose, to underflow
_CANDIDATES = 8
_FARTHEST = 60.0  # a squared distance; beyond it, exp gives subnormal numbers, which are slow
_TINY = 1e-12


class PoseVotes(NamedTuple):
    """The children's votes and beliefs, before routing."""

    votes: Tensor  # (B, J, 5, I)
    shares: Tensor  # (B, J, I): each child's activation, shared out between the parents and the background


class RoutedPoses(NamedTuple):
    """What routing found."""

    parents: Placed
    logits: Tensor  # (B, J), of the activations
    couplings: list[Tensor]  # (B, J, I) for each iteration


class PoseCapsules(torch.nn.Module):
    """Each child says where each parent would lie, and a parent is as active as those votes agree.

    A vote is made in the child's own frame, from its content, and then carried into the image's. So moving or rotating
    the children moves and rotates the parents, whatever the weights. The number of children is free.

    Args:
        in_dim: The width of the children's content.
        out_capsules: The number of parents, J.
        out_dim: The width of the parents' content.
        tolerance: The distance in pixels at which a vote's agreement has fallen to 0.6.
        iterations: The number of routing iterations.
        pooled: A control, in which every vote counts whether it agrees or not.
        device: Where the weights lie.
        dtype: The weights' type.
    """

    tolerances: Tensor

    def __init__(
        self,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        *,
        tolerance: float = 4.0,
        iterations: int = 3,
        pooled: bool = False,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(in_dim=in_dim, out_capsules=out_capsules, out_dim=out_dim, iterations=iterations)
        if not isinstance(tolerance, int | float) or not 0 < tolerance < math.inf:
            raise CapsnetError(f"tolerance must be a distance in pixels, above 0, and is {tolerance!r}.")
        self.tolerance, self.iterations, self.pooled = tolerance, 1 if pooled else iterations, pooled
        self.voter = torch.nn.Linear(in_dim, POSE_DIM * out_capsules)
        self.describer = torch.nn.Linear(in_dim, out_dim)
        self.log_gain = torch.nn.Parameter(torch.tensor(math.log(_START_GAIN)))
        self.bias = torch.nn.Parameter(torch.zeros(out_capsules))
        # x and y share a tolerance, and so do cos and sin: otherwise agreement would depend on how the object lies.
        tolerances = [tolerance, tolerance, _ANGLE_TOLERANCE, _ANGLE_TOLERANCE, _SCALE_TOLERANCE]
        self.register_buffer("tolerances", torch.tensor(tolerances))
        with torch.no_grad():
            self.voter.weight.mul_(0.3)
            self.voter.bias.zero_()[-out_capsules:] = _START_LOGIT
        self.to(device, dtype)

    def forward(self, children: Placed) -> Placed:
        return self.route(children, self.vote(children)).parents

    def trace(self, children: Placed) -> Trace:
        """Route as `forward` does. The trace's votes and poses are geometric, and its output is `Placed.capsules`."""
        unrouted = self.vote(children)
        parents, _, couplings = self.route(children, unrouted)
        return Trace(unrouted.votes.permute(0, 3, 1, 2), torch.stack(couplings).mT, parents.capsules(), parents.poses)

    def vote(self, children: Placed) -> PoseVotes:
        self._check(children)
        outputs = (self.voter.weight @ children.content.mT).to(self.bias.dtype) + self.voter.bias.unsqueeze(1)
        right, down, angle, log_scale, logits = outputs.unflatten(1, (POSE_DIM, -1)).unbind(1)
        reach = 2 * self.tolerance
        local = make_poses(reach * right, reach * down, angle / 2, (log_scale / 5).clamp(-2, 2), dim=2)
        shares = functional.pad(logits, (0, 0, 0, 1)).softmax(1)[:, :-1]  # the padding is the background's logit
        return PoseVotes(compose(children.poses.mT.unsqueeze(1), local, 2), shares * children.activations.unsqueeze(1))

    def route(self, children: Placed, ballot: PoseVotes, start: Tensor | None = None) -> RoutedPoses:
        """`start` (B, J, 5) gives the poses to start from, and is NaN where they are to be found."""
        votes, shares = ballot
        with torch.autocast(votes.device.type, enabled=False):
            couplings = [shares]
            if not self.pooled:
                # Its squares are expanded, and in half precision their difference would be mostly rounding.
                found = _best_supported(widened(votes.detach()), widened(shares.detach()), self.tolerances).to(votes)
                start = found if start is None else torch.where(start.isnan(), found, start)
                couplings = _iterate(votes, shares, self.tolerances, start, self.iterations)
            mass = couplings[-1].sum(-1) + 1e-6
            logits = self.log_gain.exp() * mass.log() + self.bias
            content = self.describer(couplings[-1] @ children.content.to(mass.dtype) / mass.unsqueeze(-1))
            activations = functional.softplus(-logits).clamp(max=-_LOWEST_LOGIT).neg().exp()
            return RoutedPoses(Placed(mean_pose(votes, couplings[-1]), content, activations), logits, couplings)

    def _check(self, children: Placed) -> None:
        content = children.content if isinstance(children, Placed) else children
        if not isinstance(children, Placed) or content.ndim != 3 or content.shape[2] != self.voter.in_features:
            raise CapsnetError(
                f"This layer needs Placed children with content B×I×{self.voter.in_features}, and got "
                f"{describe(content)}. Put a PartDetector or PoseCapsules before it, and match in_dim to that."
            )

    def extra_repr(self) -> str:
        return f"tolerance={self.tolerance:.3g}, iterations={self.iterations}, pooled={self.pooled}"


def squared_distance(votes: Tensor, poses: Tensor, tolerances: Tensor) -> Tensor:
    """From votes (..., 5, I) to poses (..., 5), in tolerances (5,): (..., I)."""
    return ((votes - poses.unsqueeze(-1)) / tolerances.unsqueeze(-1)).square().sum(-2)


def agreement(distance: Tensor) -> Tensor:
    """1 for a vote that is right, 0.6 one tolerance away, and 0.01 three away."""
    return (-0.5 * distance.clamp(max=_FARTHEST)).exp()


def mean_pose(votes: Tensor, weights: Tensor) -> Tensor:
    """The mean (..., 5) of votes (..., 5, I) with weights (..., I)."""
    weights = weights.clamp(min=_TINY)  # not added, which the ONNX exporter would drop as adding zero
    mean = (votes * weights.unsqueeze(-2)).sum(-1) / weights.sum(-1, keepdim=True)
    place, angle, size = mean.split([2, 2, 1], -1)
    return torch.cat([place, angle / angle.norm(dim=-1, keepdim=True).clamp(min=_TINY), size], -1)


def _best_supported(votes: Tensor, shares: Tensor, tolerances: Tensor) -> Tensor:
    """Among each parent's strongest votes, the one that most others agree with: (B, J, 5).

    The mean of all votes would be a bad start, since it lies between an object and its neighbour or the clutter.
    """
    strongest = shares.topk(min(_CANDIDATES, shares.shape[-1])).indices
    scaled = votes / tolerances.unsqueeze(-1)
    candidates = scaled.gather(-1, strongest.unsqueeze(-2).expand(-1, -1, votes.shape[-2], -1)).mT
    squares = candidates.square().sum(-1, keepdim=True) + scaled.square().sum(-2, keepdim=True)
    support = agreement(squares - 2 * candidates @ scaled) @ shares.unsqueeze(-1)
    best = support.argmax(-2, keepdim=True).expand(-1, -1, -1, votes.shape[-2])
    return candidates.gather(-2, best).squeeze(-2) * tolerances


def _iterate(votes: Tensor, shares: Tensor, tolerances: Tensor, start: Tensor, iterations: int) -> list[Tensor]:
    """Each iteration's couplings, (B, J, I). It keeps the votes near the pose, and then moves the pose to their mean.

    Gradients flow through the last iteration only.
    """
    pose, couplings = start.detach(), []
    for _ in range(iterations - 1):
        couplings.append(shares * agreement(squared_distance(votes.detach(), pose, tolerances)))
        pose = mean_pose(votes.detach(), couplings[-1].detach())
    return [*couplings, shares * agreement(squared_distance(votes, pose, tolerances))]
