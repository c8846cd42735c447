"""A first layer that is computed from the data, and never trained."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.errors import CapsnetError, format_shape
from capsnet.nn.stages import Sizes

_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_LEAST_VARIANCE = 5e-4  # of standardised inputs; fainter components, such as a JPEG's fine colour, are not blown up
_MOST_PATCH_VALUES = 1024
_MOST_VALUES_FITTED = 2**20


def whitened_shape(input_shape: Sequence[int], kernel: Sizes, stride: Sizes) -> tuple[int, ...]:
    channels, *size = input_shape
    values = channels * math.prod(kernel)
    fits = len(size) == len(kernel) == len(stride) and all(k <= side for k, side in zip(kernel, size, strict=True))
    if not fits or values > _MOST_PATCH_VALUES:
        raise CapsnetError(
            f"Inputs of {format_shape(input_shape)} cannot be whitened in patches of {format_shape(kernel)}. Give a "
            f"side and a stride for each axis, for a patch of at most {_MOST_PATCH_VALUES} values that fits in them."
        )
    return 2 * values, *((side - k) // step + 1 for side, k, step in zip(size, kernel, stride, strict=True))


class Whitening(torch.nn.Module):
    """Each small patch as its principal components at unit variance, each with both signs (Jordan 2024).

    Neighbouring pixels and colours are nearly equal, so without this the first layers learn their differences slowly.
    Until `fit` is called, the components are the patch's own values.
    """

    filters: Tensor

    def __init__(self, input_shape: Sequence[int], kernel: Sizes, stride: Sizes) -> None:
        super().__init__()
        self.kernel, self.stride = kernel, stride
        channels = whitened_shape(input_shape, kernel, stride)[0]
        self.register_buffer("filters", torch.empty(channels, input_shape[0], *kernel))
        if not self.filters.is_meta:
            self.filters.copy_(self._with_both_signs(torch.eye(channels // 2)))

    @torch.no_grad()
    def fit(self, x: Tensor) -> None:
        """Take the components from a batch with mean 0. Only the first call counts: later layers build on those."""
        if not torch.equal(self.filters, self._with_both_signs(torch.eye(len(self.filters) // 2))):
            return
        patches = x[:: max(1, x.numel() // _MOST_VALUES_FITTED)].cpu().double()
        for axis, window in enumerate(zip(self.kernel, self.stride, strict=True), 2):
            patches = patches.unfold(axis, *window)
        rows = patches.movedim(1, len(self.kernel) + 1).reshape(-1, len(self.filters) // 2)
        variances, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
        self.filters.copy_(self._with_both_signs((directions / (variances + _LEAST_VARIANCE).sqrt()).T))

    def forward(self, x: Tensor) -> Tensor:
        return _CONVOLUTIONS[len(self.kernel)](x, self.filters, stride=self.stride).relu_()

    def _with_both_signs(self, components: Tensor) -> Tensor:
        return torch.cat([components, -components]).reshape(self.filters.shape).to(self.filters)

    def extra_repr(self) -> str:
        return f"kernel={self.kernel}, stride={self.stride}"
