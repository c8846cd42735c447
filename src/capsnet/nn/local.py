"""The capsule layer in which only the children near a parent vote for it."""

import math
from typing import Any

import torch
from torch import Tensor

from capsnet.errors import CapsnetError, format_shape
from capsnet.nn.linear import CapsuleLinear, Trace
from capsnet.ops import Votes
from capsnet.ops.checks import check_compatible, check_counts, check_mask, check_rank, describe, per_axis
from capsnet.ops.local import route_windows
from capsnet.ops.routing.fused import peaks_and_masses
from capsnet.ops.transposed import rows_of, transposed
from capsnet.routing import Routing
from capsnet.routing.dynamic import DynamicRouting

_STACK_GAIN = 3.5


class CapsuleConv(CapsuleLinear):
    """Local routing on a grid: (B, *size, in_types, in_dim) -> (B, *size', out_types, out_dim).

    Each window of children is routed to the parents at its place. All windows use the same matrices, so the parameters
    do not grow with the input. Padding is absent children, not zero ones.

    Args:
        in_types: The number of children at each position.
        in_dim: The numbers in a child, D.
        out_types: The number of parents at each position.
        out_dim: The numbers in a parent, E.
        kernel_size: The size of the window, for all axes or for each.
        rank: The number of axes: 1 for signals, 2 for images, 3 for volumes.
        stride: The step from one window to the next.
        padding: The positions added at each end of an axis.
        dilation: The step between a window's positions.
        **options: Those of `CapsuleLinear`. Here `shared` gives every place within a window the same matrices too.
    """

    def __init__(
        self,
        in_types: int,
        in_dim: int,
        out_types: int,
        out_dim: int,
        kernel_size: int | tuple[int, ...],
        *,
        rank: int = 2,
        stride: int | tuple[int, ...] = 1,
        padding: int | tuple[int, ...] = 0,
        dilation: int | tuple[int, ...] = 1,
        **options: Any,
    ) -> None:
        check_rank(rank)
        check_counts(in_types=in_types)
        kernel = per_axis("kernel_size", kernel_size, rank, least=1)
        super().__init__(math.prod(kernel) * in_types, in_dim, out_types, out_dim, per_position=in_types, **options)
        self.in_types = in_types
        self.kernel_size = kernel
        self.stride = per_axis("stride", stride, rank, least=1)
        self.padding = per_axis("padding", padding, rank, least=0)
        self.dilation = per_axis("dilation", dilation, rank, least=1)
        self._spans = [gap * (side - 1) + 1 for side, gap in zip(kernel, self.dilation, strict=True)]

    @property
    def weight_scale(self) -> float:
        """These layers come in stacks, so votes that are summed start long enough to keep the children's length."""
        if type(self.routing).vote_length is not Routing.vote_length:
            return super().weight_scale
        parents, children = self.shape.out_capsules, self.shape.in_capsules or 1
        gain = _STACK_GAIN * parents**-0.25  # with more parents, routing itself lengthens them more
        return gain * parents / math.sqrt(children * self.weight.shape[2])

    def forward(self, u: Tensor, mask: Tensor | None = None) -> Tensor:
        """Route the children u. `mask` (B, *size, in_types) is True where a child is present."""
        self._check(u, mask)
        if (parents := self._route_in_place(u, mask)) is not None:
            return parents
        votes = self._window_votes(u, mask)
        return votes.on_grid(self.routing(votes))

    def trace(self, u: Tensor, mask: Tensor | None = None) -> Trace:
        """For P windows of K children: votes (B, P, K, J, E), couplings (iterations, B, P, K, J), children (P, K)."""
        self._check(u, mask)
        votes = self._window_votes(u, mask)
        dense, couplings, parents, poses, _ = self._trace(votes)
        windows = votes.windows.flatten(0, -2)
        by_window = (len(windows), u.shape[0])
        dense = dense.unflatten(0, by_window).transpose(0, 1)
        couplings = couplings.unflatten(1, by_window).transpose(1, 2)
        return Trace(dense.contiguous(), couplings.contiguous(), votes.on_grid(parents), votes.on_grid(poses), windows)

    def _route_in_place(self, u: Tensor, mask: Tensor | None) -> Tensor | None:
        """The fused kernels gather no windows. They serve dynamic routing with neither a prior nor detaching."""
        rule = self.routing
        if type(rule) is not DynamicRouting or not rule.has_kernels or rule.has_prior or rule.detach_agreement:
            return None
        check_compatible("weight", self.weight, "the children are", u)
        weight = self._matrices()
        return route_windows(
            u if mask is None else u.where(mask.bool().unsqueeze(-1), 0),
            weight.repeat(math.prod(self.kernel_size), 1, 1, 1) if self.shared else weight,
            weight.new_zeros(weight.shape[1:3]) if rule.bias is None else rule.bias,
            kernel_size=self.kernel_size,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            iterations=rule.iterations,
            leaky=rule.leaky,
            backend=self.backend,
        )

    def _window_votes(self, u: Tensor, mask: Tensor | None) -> "WindowVotes":
        windows = self._windows(u.shape[1:-1], u.device)
        present = None if mask is None else _gathered(mask.bool().unsqueeze(-1), windows).squeeze(-1)
        if any(self.padding):
            inside = _for_each_sample((windows >= 0).flatten(0, -2), u.shape[0])
            present = inside if present is None else inside & present
        return WindowVotes(self._votes(_gathered(u, windows), present), windows, math.prod(u.shape[1:-1]))

    def _windows(self, grid: torch.Size, device: torch.device) -> Tensor:
        """The numbers of the children in each window, (*size', K), by place, then type. Padding is −1."""
        numbers = torch.arange(math.prod(grid), device=device).view(grid)
        margins = [side for margin in reversed((*self.padding, 0)) for side in (margin, margin)]
        numbers = torch.nn.functional.pad(numbers, margins, value=-1)
        for axis, (span, step, gap) in enumerate(zip(self._spans, self.stride, self.dilation, strict=True)):
            numbers = numbers.unfold(axis, span, step)[..., ::gap]
        return numbers.movedim(len(self.kernel_size), -1).flatten(len(self.kernel_size))

    def _check(self, u: Tensor, mask: Tensor | None) -> None:
        least = [max(1, side - 2 * margin) for side, margin in zip(self._spans, self.padding, strict=True)]
        capsules = (self.in_types, self.shape.in_dim)
        fits = isinstance(u, Tensor) and u.ndim == len(least) + 3 and u.shape[-2:] == capsules
        if not fits or any(side < needed for side, needed in zip(u.shape[1:-2], least, strict=True)):
            raise CapsnetError(
                f"This layer needs children (B, *size, types, D) with a size of at least {format_shape(least)} and "
                f"{format_shape(capsules)} at each position, and got {describe(u)}. Unflatten them onto their grid, "
                "or add padding."
            )
        if mask is not None:
            check_mask(mask, u, "B, *size, types")

    def extra_repr(self) -> str:
        sizes = ", ".join(map(str, (self.in_types, *self.shape[1:4])))
        return f"{sizes}, kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"


def _gathered(children: Tensor, windows: Tensor) -> Tensor:
    """(B, *size, types, D) as (windows · B, K, D), with the first axis innermost. Padding repeats the first child."""
    width, by_place = children.shape[-1], windows.flatten(0, -2).T.clamp(min=0)
    rows = by_place.unsqueeze(1) * width + torch.arange(width, device=windows.device).unsqueeze(1)  # (K, D, windows)
    chosen = rows_of(transposed(children.flatten(1)), rows.flatten())
    return chosen.unflatten(0, rows.shape).flatten(2).permute(2, 0, 1)


def _for_each_sample(by_window: Tensor, batch: int) -> Tensor:
    """(windows, K) as (windows · B, K), with the first axis innermost."""
    return by_window.T.unsqueeze(2).expand(-1, -1, batch).flatten(1).T


class WindowVotes(Votes):
    """The votes of every window of every sample, as one batch, ordered by window. A child may lie in several."""

    def __init__(self, votes: Votes, windows: Tensor, children: int) -> None:
        vars(self).update(vars(votes))
        self.windows = windows
        self._distinct = children

    def on_grid(self, parents: Tensor) -> Tensor:
        size = self.windows.shape[:-1]
        return parents.unflatten(0, (*size, parents.shape[0] // math.prod(size))).movedim(len(size), 0).contiguous()

    def share_out(self, logits: Tensor) -> Tensor:
        """One softmax for each child, over the parents of all its windows."""
        windows = self.windows.flatten(0, -2)
        batch, owners = self.shape[0] // len(windows), (windows.T + 1).flatten()  # all padding is one further child
        if isinstance(logits, Tensor) and logits.shape == (1, 1, 1):  # all equal, so the windows alone decide
            counts = logits.new_zeros(self._distinct + 1).index_add(0, owners, logits.new_ones(len(owners)))
            return _for_each_sample(counts.reciprocal()[windows + 1], batch).unsqueeze(-1)
        logits = self.keep(logits)
        peaks, masses = (x.permute(1, 0, 2).reshape(len(owners), batch) for x in peaks_and_masses(logits))
        blank, places = peaks.new_zeros(self._distinct + 1, batch), owners.unsqueeze(1).expand(peaks.shape)
        highest = blank.scatter_reduce(0, places, peaks, "amax", include_self=False).index_select(0, owners)
        masses = masses * (peaks - highest).exp()
        scales = blank.to(masses.dtype).scatter_add(0, places, masses).index_select(0, owners).reciprocal()
        highest, scales = (x.view(windows.shape[1], self.shape[0]).T.unsqueeze(-1) for x in (highest, scales))
        return (logits - highest).exp() * scales
