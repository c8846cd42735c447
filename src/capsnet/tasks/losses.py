"""The terms from which the losses of the models that vote for poses are made."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional


def constant(values: tuple[float, ...], like: Tensor) -> Tensor:
    """Kept on the device, since a copy from the host would wait for a card. It must not be changed."""
    return _constant(values, like.dtype, like.device)


@cache
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor could not be saved by later calls
        return torch.tensor(values, dtype=dtype, device=device)


def quality_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy towards soft targets, in which easy cases count for little (the quality focal loss)."""
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return entropy * (logits.sigmoid() - targets).square()


def distance_loss(errors: Tensor) -> Tensor:
    """Smooth L1, summed over the last axis. A NaN is an unlabelled value, and costs nothing."""
    return functional.smooth_l1_loss(errors.nan_to_num(), torch.zeros_like(errors), reduction="none", beta=0.1).sum(-1)


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)
