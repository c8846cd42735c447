"""The 2017 network in plain PyTorch, to measure capsnet against."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Routing = Callable[[Tensor, Tensor], Tensor]
PASSES = 3


def squash(s: Tensor) -> Tensor:
    square = s.square().sum(-1, keepdim=True)
    return s * (torch.sqrt(square + 1e-20) / (1 + square))


def textbook_routing(u: Tensor, weight: Tensor) -> Tensor:
    """As tutorials write it: a broadcast `matmul` for the votes, and elementwise products over them."""
    votes = (weight @ u[:, :, None, :, None]).squeeze(-1)
    logits = votes.new_zeros(*votes.shape[:3], 1)
    for current in range(PASSES):
        parents = squash((logits.softmax(2) * votes).sum(1, keepdim=True))
        if current < PASSES - 1:
            logits = logits + (votes * parents).sum(-1, keepdim=True)
    return parents.squeeze(1)


def plain_routing(u: Tensor, weight: Tensor) -> Tensor:
    """The votes from one `bmm`, stored as (B, J, I, E) so that every sum over them is a `bmm` too."""
    votes = torch.bmm(u.transpose(0, 1), weight.flatten(1, 2).mT)
    votes = votes.unflatten(2, weight.shape[1:3]).permute(1, 2, 0, 3).contiguous()
    logits = votes.new_zeros(votes.shape[:3])
    for current in range(PASSES):
        parents = squash(logits.softmax(1)[:, :, None] @ votes)
        if current < PASSES - 1:
            logits = logits + (votes @ parents.mT).squeeze(-1)
    return parents.squeeze(2)


class CapsNet(nn.Module):
    def __init__(self, routing: Routing) -> None:
        super().__init__()
        self.routing = routing
        self.convolutions = nn.Sequential(nn.Conv2d(1, 256, 9), nn.ReLU(), nn.Conv2d(256, 256, 9, stride=2))
        self.weight = nn.Parameter(torch.empty(1152, 10, 16, 8))
        layers = [nn.Linear(160, 512), nn.ReLU(), nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 784), nn.Sigmoid()]
        self.decoder = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        primary = self.convolutions(x).movedim(1, -1).reshape(len(x), -1, 8)
        return self.routing(squash(primary), self.weight)

    def loss(self, x: Tensor, target: Tensor) -> Tensor:
        poses = self(x)
        lengths, is_true = poses.norm(dim=-1), nn.functional.one_hot(target, 10).bool()
        margins = torch.where(is_true, (0.9 - lengths).relu().square(), (lengths - 0.1).relu().square() / 2)
        errors = self.decoder((poses * is_true[..., None]).flatten(1)) - x.flatten(1)
        return (margins.sum() + 0.0005 * errors.square().sum()) / len(x)
