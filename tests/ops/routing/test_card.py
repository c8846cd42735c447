"""What only a real card can show."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from capsnet import ops
from capsnet.ops import operators
from tests.ops.routing.operands import assert_close, draw, expected, results

pytestmark = pytest.mark.filterwarnings("error:capsnet's Triton kernels")


def has_checked_sweeps():
    return any(variant[0] != "squash" for _, variant, _ in operators._passed)


def step(operands, backend="auto"):
    """As `results`, with no copy from the host."""
    parents = ops.dynamic_routing(**operands, backend=backend)
    grads = torch.autograd.grad(parents.sin().sum(), list(operands.values()))
    return {"parents": parents.detach(), **dict(zip(operands, grads, strict=True))}


@pytest.mark.parametrize(
    ("shape", "types"),
    [  # B, I, J, D, E
        ((128, 1152, 10, 8, 16), None),
        ((130, 1152, 10, 8, 16), 32),
        ((7, 300, 196, 8, 16), None),
        ((50, 1000, 43, 4, 8), None),
        ((70, 70, 5, 32, 64), None),
    ],
)
def test_whole_layers(card, shape, types):
    operands = draw(*shape, types=types, extras="prior bias", device=card)
    assert_close(results(operands, "triton", shared=True), expected(operands, shared=True), tolerance=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_whole_layer_under_autocast(card, dtype):
    operands = draw(128, 1152, 10, 8, 16, device=card)
    with torch.autocast("cuda", dtype):
        found = results(operands, "auto")
    assert has_checked_sweeps()
    assert_close(found, expected(operands), tolerance=1e-4)


def test_the_host_never_waits(card):
    operands = draw(32, 100, 10, 8, 16, extras="prior bias", device=card)
    first = step(operands)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step(operands)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(second, first, tolerance=0)


@pytest.mark.parametrize("warmed", ["auto", "factored"])
def test_a_step_replays_from_a_graph(card, warmed):
    operands, stream, graph = draw(32, 100, 10, 8, 16, device=card), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(operands, warmed)
    with torch.cuda.graph(graph, stream=stream):
        replayed = step(operands)
    assert has_checked_sweeps() == (warmed == "auto")
    with torch.no_grad():
        operands["u"].sin_()
    graph.replay()
    assert_close(replayed, step(operands, "reference"), tolerance=1e-4)


def test_two_threads(card):
    layers = [draw(batch, 100, 10, 8, 16, device=card) for batch in (7, 130)] * 4
    with ThreadPoolExecutor(2) as threads:
        for operands, found in zip(layers, list(threads.map(step, layers)), strict=True):
            assert_close(found, step(operands), tolerance=0)


def test_a_card_that_is_not_the_current_one(card):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    operands = draw(7, 100, 10, 8, 16, device=torch.device("cuda", 1 if card.index == 0 else 0))
    assert_close(results(operands, "triton"), expected(operands), tolerance=1e-4)
