"""What the kernels are told. Shapes that start with `blocks` or `parts` count vectors, and the others count numbers."""

from typing import NamedTuple

from torch import Tensor


class Layer(NamedTuple):
    batch: int
    blocks: int
    children: int
    types: int
    parents: int
    out_dim: int
    in_dim: int
    passes: int
    leaky: int
    has_prior: int
    voted: int  # the votes were worked out beforehand, and stand in for u, with D = J·E
    folded: int  # a block is one sample, and its lanes hold LANES children at a time; `children` counts those groups
    tile: int  # children taken through all blocks at a time, so their matrices are read from memory once; 1 if voted
    block_step: int  # the strides of u and of its gradient
    lane_step: int
    child_step: int
    u: Tensor  # (B, I, D)
    weight: Tensor  # (T, J, E, D)
    prior: Tensor  # (I, J), of vectors if folded
    lanes: Tensor  # (blocks, I, D): u, with samples along the lanes
    state: Tensor  # (blocks, passes, 2, J, E): a pass's weighted sums, and the total of the parents so far
    pieces: Tensor  # (parts, blocks, J, E): each part's share of a sum over the children
    work: Tensor  # (parts, work_size)
    work_size: int


class Forward(NamedTuple):
    has_bias: int
    bias: Tensor  # (J, E)
    result: Tensor  # (B, J, E)


class Backward(NamedTuple):
    detach: int
    wants_u: int
    wants_weight: int
    adds_weight: int  # add to `grad_weight` instead of writing it
    earliest: int  # the first pass that `factors` holds
    grad: Tensor  # (B, J, E)
    terms: Tensor  # (blocks, passes, 2, J, E): the total that a pass starts from, and the gradient of its sums
    factors: Tensor  # (blocks, I, passes − earliest, 2, J): the gradient of a pass's logits, and its couplings
    grad_u: Tensor  # (B, I, D)
    grad_weight: Tensor  # (T, J, E, D), and if matrices are shared, one of those for each part
