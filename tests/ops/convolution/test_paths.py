"""Each fast path against PyTorch in float64: the output and every gradient."""

import random

import pytest
import torch

from capsnet.ops.convolution import dispatch, tiling, transform, winograd
from capsnet.ops.convolution.dispatch import Paths
from capsnet.ops.convolution.reference import Shape
from tests.ops.convolution.cases import PRIMARY, SMALL, Case, assert_close, results

pytestmark = pytest.mark.usefixtures("nan_in_fresh_memory")
each_path = pytest.mark.parametrize("backend", ["transform", "patches"])
THREE_BY_THREE = Case(3, 8, 16, (9, 10), (3, 3), (1, 1), (1, 0))
each_path_with_a_case = pytest.mark.parametrize(
    ("backend", "case"), [("transform", SMALL), ("patches", SMALL), ("winograd", THREE_BY_THREE)]
)

CASES = {
    "primary capsules": PRIMARY,
    "first layer": Case(7, 1, 40, (28, 28), (9, 9), (1, 1), (0, 0)),
    "one sample under large weights": Case(1, 37, 50, (20, 20), (9, 9), (2, 2), (0, 0)),
    "ragged tiles": Case(3, 17, 33, (23, 14), (5, 5), (1, 1), (2, 2)),
    "axes that differ": Case(130, 3, 2, (11, 16), (2, 7), (1, 3), (0, 5)),
    "stride beyond the kernel": Case(2, 5, 5, (12, 13), (2, 1), (3, 2), (1, 0)),
    "padding beyond the kernel": Case(2, 4, 3, (3, 4), (3, 3), (2, 1), (5, 4)),
    "kernel as large as the map": Case(2, 16, 16, (6, 5), (6, 5), (1, 2), (0, 0)),
    "signal": Case(5, 20, 7, (301,), (11,), (3,), (4,)),
    "longest kernel": Case(4, 16, 16, (500,), (32,), (1,), (3,)),
    "volume": Case(3, 16, 24, (9, 8, 7), (3, 3, 3), (1, 1, 1), (1, 1, 1)),
    "strided volume": Case(2, 8, 9, (12, 9, 11), (5, 3, 4), (2, 1, 2), (0, 1, 2)),
}


@each_path
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_float64(case, backend, set_threads):
    set_threads(2)
    operands = case.operands()
    assert_close(results(case.function(backend), operands), case.exact(operands))


@each_path
@pytest.mark.parametrize("seed", range(30))
def test_random_geometries(seed, backend):
    draw = random.Random(seed).randint
    rank = draw(1, 3)
    kernel, stride, padding = ([draw(*bounds) for _ in range(rank)] for bounds in ((1, 5), (1, 3), (0, 3)))
    size = [max(1, taps - 2 * pad) + draw(0, 9) for taps, pad in zip(kernel, padding, strict=True)]
    case = Case(draw(1, 5), draw(1, 35), draw(1, 35), size, kernel, stride, padding)
    operands, relu = case.operands()[: draw(2, 3)], bool(draw(0, 1))
    assert_close(results(case.function(backend, relu), operands), case.exact(operands, relu))


@pytest.mark.parametrize("seed", range(24))
def test_the_winograd_path_on_random_maps(seed, set_threads, monkeypatch):
    draw, channels = random.Random(seed).randint, [(8, 16), (24, 64), (32, 24)][seed % 3]
    set_threads(draw(1, 3))
    monkeypatch.setattr(winograd, "_GRAIN", 1)
    padding = draw(0, 3), draw(0, 3)
    size = [max(1, 3 - 2 * pad) + draw(0, 20) for pad in padding]
    case = Case(draw(1, 5), *channels, size, (3, 3), (1, 1), padding)
    operands, relu = case.operands()[: draw(2, 3)], bool(draw(0, 1))
    assert_close(results(case.function("winograd", relu), operands), case.exact(operands, relu))


LAYOUTS = {
    "channels last": lambda x: x.movedim(min(1, x.dim() - 1), -1).contiguous().movedim(-1, min(1, x.dim() - 1)),
    "with gaps": lambda x: torch.stack([x, x * torch.nan], -1)[..., 0],
    "reversed axes": lambda x: x.permute(*reversed(range(x.dim()))).contiguous().permute(*reversed(range(x.dim()))),
    "broadcast": lambda x: x[:1].expand_as(x),
    "off alignment": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@each_path_with_a_case
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_of_operands_and_upstream_gradient(layout, backend, case):
    operands = [layout(x.detach()).requires_grad_() for x in case.operands()]
    outputs = [case.function(name)(*operands) for name in (backend, "reference")]
    grad = layout(torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(1)))
    assert_close(*([y, *torch.autograd.grad(y, operands, grad)] for y in outputs))


@each_path_with_a_case
@pytest.mark.parametrize("index", range(3))
def test_one_gradient_alone(index, backend, case):
    operands = [x.requires_grad_(k == index) for k, x in enumerate(case.operands())]
    _, found = results(lambda _: case.function(backend)(*operands), [operands[index]])
    assert_close([found], [case.exact(operands)[1 + index]])


def test_the_winograd_path_keeps_its_precision_under_autocast():
    operands = THREE_BY_THREE.operands()
    with torch.autocast("cpu"):
        found = results(THREE_BY_THREE.function("winograd"), operands)
    assert_close(found, THREE_BY_THREE.exact(operands))


def test_the_winograd_path_in_float64_and_its_result_changed_in_place():
    operands = [x.detach().double().requires_grad_() for x in THREE_BY_THREE.operands()]
    found = results(lambda *given: THREE_BY_THREE.function("winograd")(*given).mul_(1), operands)
    assert_close(found, THREE_BY_THREE.exact(operands), 1e-12)


@pytest.mark.parametrize("threads", [1, 3])
def test_blocks_that_cut_through_samples_and_channels(threads, set_threads, monkeypatch):
    set_threads(threads)
    for name, value in {"_CACHED_NUMBERS": 1, "_MOST_NUMBERS": 1, "_FEWEST_BLOCK_TILES": 6}.items():
        monkeypatch.setattr(tiling, name, value)
    monkeypatch.setattr(transform, "_GRAIN", 1)
    monkeypatch.setattr(transform, "_STREAMED", 1)
    case = Case(2 + threads, 70, 19, (25, 27), (3, 5), (1, 2), (1, 2))
    chosen = tiling.plan(Shape(*case))
    assert chosen.block_tiles % chosen.tiles
    assert chosen.count > chosen.block_tiles
    assert chosen.block_channels == 32
    operands = case.operands()
    assert_close(results(case.function("transform"), operands), case.exact(operands))


@pytest.mark.parametrize("paths", [("reference", "transform", "patches"), ("patches", "transform", "reference")])
@pytest.mark.parametrize("case", [SMALL, SMALL._replace(in_channels=1, out_channels=1), CASES["signal"]])
def test_each_pass_may_take_its_own_path(case, paths, monkeypatch):
    monkeypatch.setattr(dispatch, "choose", lambda *_: Paths(*paths))
    operands = case.operands()
    found = results(case.function("transform"), operands)
    assert_close(found, case.exact(operands))
    assert found[0].movedim(1, -1).is_contiguous()


def test_inputs_far_from_zero_mean_lose_no_accuracy():
    x, weight, bias = PRIMARY.operands()
    operands = [(x + 10).detach().requires_grad_(), weight, bias]
    assert_close(results(PRIMARY.function("transform"), operands), PRIMARY.exact(operands))


@each_path
def test_a_nan_reaches_its_own_sample_only_and_unused_inputs_reach_nothing(backend):
    x, weight, bias = (operand.detach() for operand in PRIMARY.operands())
    x[:, :, 19] = torch.nan  # the last row, which a stride of 2 leaves over
    x[3, 0, 0, 0] = torch.nan
    y = PRIMARY.function(backend)(x, weight, bias)
    assert y.isnan().flatten(1).any(1).nonzero().tolist() == [[3]]


@pytest.mark.slow
@each_path
def test_gradcheck_to_the_second_order(backend):
    case = Case(2, 2, 3, (6, 5), (3, 3), (2, 1), (1, 0))
    operands = [x.detach().double().requires_grad_() for x in case.operands()]
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(case.function(backend), operands, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(case.function(backend), operands, check_fwd_over_rev=True, **options)
