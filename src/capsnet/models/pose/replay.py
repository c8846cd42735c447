"""A store of the training images that were hardest to read, which are shown again in new scenes."""

import math

import torch
from torch import Tensor

_MOST_SAMPLES, _MOST_VALUES = 2048, 2**21
_KEPT = 32  # one in so many of a batch


class HardSamples(torch.nn.Module):
    """Most images are soon read without fault, and teach little more. The oldest here gives way to the newest."""

    images: Tensor
    targets: Tensor
    written: Tensor

    def __init__(self, shape: tuple[int, ...], num_classes: int) -> None:
        super().__init__()
        count = min(_MOST_SAMPLES, _MOST_VALUES // max(math.prod(shape), num_classes) + 1)
        self.register_buffer("images", torch.zeros(count, *shape, dtype=torch.float16))
        self.register_buffer("targets", torch.zeros(count, num_classes, dtype=torch.bool))
        self.register_buffer("written", torch.zeros((), dtype=torch.long))

    def around(self, x: Tensor, target: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The batch between two lots of `count` stored samples. While there are none, its own stand in."""
        draws = torch.rand(2 * count, device=x.device)
        rows, own = ((draws * most).long() for most in (self.written.clamp(max=len(self.images)), len(x)))
        targets = self.targets[rows].to(target.dtype)
        more_x = torch.where(self.written > 0, self.images[rows].to(x.dtype), x[own])
        more = torch.where(self.written > 0, targets.argmax(1) if target.ndim == 1 else targets, target[own])
        return torch.cat([more_x[:count], x, more_x[count:]]), torch.cat([more[:count], target, more[count:]])

    @torch.no_grad()
    def keep_hardest(self, x: Tensor, target: Tensor, losses: Tensor) -> None:
        rows = losses.topk(min(math.ceil(len(x) / _KEPT), len(self.images))).indices
        places = (self.written + torch.arange(len(rows), device=x.device)) % len(self.images)
        classes = torch.arange(self.targets.shape[1], device=x.device)
        self.images[places] = x[rows].to(self.images.dtype)
        self.targets[places] = target[rows, None] == classes if target.ndim == 1 else target[rows] > 0.5
        self.written += len(rows)
