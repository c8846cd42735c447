"""Both back ends against `formula.evaluate` in float64: every result and every gradient."""

import pytest
import torch

from capsnet.ops.sweep import cpu as launch
from capsnet.ops.sweep import function
from capsnet.ops.sweep.formula import VOTES, Mean, Moments, Output, apply, constant, given, shape_of, softmax
from capsnet.ops.sweep.function import Sweeps, reference
from tests.ops.routing.operands import assert_close, poisoned_buffers, threads

AXES = ["bje", "bje", "bij", "bi", "ij", "bj", "b", ""]
CENTRES, FACTORS, BY_PAIR, BY_CHILD, PRIOR, BY_PARENT, BY_SAMPLE, NUMBER = (given(*x) for x in enumerate(AXES))
AGREEMENT = apply("sum_e", VOTES * CENTRES)
DISTANCE = apply("sqrt", apply("sum_e", (FACTORS * FACTORS) * ((VOTES - CENTRES) * (VOTES - CENTRES))))
COUPLINGS = softmax(AGREEMENT + PRIOR + BY_PARENT, leaky=True)
CLAMPED = apply("maximum", DISTANCE * BY_SAMPLE, NUMBER) * apply("reciprocal", constant(2) + BY_PAIR * BY_PAIR)
TOTAL = apply("sum_j", DISTANCE)
PROGRAMS = {
    "couplings": (Output(COUPLINGS * VOTES, "bje"), Output(COUPLINGS * BY_CHILD, "bj")),
    "stored": (Output(CLAMPED, "bij"), Output(apply("sum_j", CLAMPED), "bi"), Output(apply("sum_j", BY_PAIR), "b")),
    "read back": (Output(DISTANCE, "bij"), Output(TOTAL, "bi"), Output(apply("exp", DISTANCE - TOTAL) * VOTES, "bje")),
    "mean": Mean(apply("exp", AGREEMENT + PRIOR)),
    "moments": Moments(softmax(-DISTANCE) * apply("exp", BY_CHILD), 0.5),
}


def draw(device, batch=19, children=18, types=18, parents=3, rows=5, columns=3, repeats=1):
    lengths, generator = (batch, children, parents, rows * repeats), torch.Generator().manual_seed(0)
    shapes = [
        (batch, children, columns * repeats),
        (types, parents, rows, columns),
        *(shape_of(x, lengths) for x in AXES),
    ]
    return [(torch.randn(shape, generator=generator) / 2).to(device).requires_grad_() for shape in shapes]


def results(outputs, operands):
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(x.shape, generator=generator).to(x) for x in outputs]
    grads = torch.autograd.grad(outputs, operands, upstream, allow_unused=True)
    return {k: x.detach().cpu() for k, x in enumerate([*outputs, *grads]) if x is not None}


def check(program, backend, operands):
    with poisoned_buffers():
        found = results(Sweeps(*operands[:2], backend)(program, operands[2:]), operands)
    doubles = [x.detach().cpu().double().requires_grad_() for x in operands]
    assert_close(found, results(reference(program, *doubles), doubles))


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_kind_of_input_operation_and_output(name, backend, place):
    check(PROGRAMS[name], backend, draw(place) if backend == "cpu" else draw(place, children=3, types=3))


@pytest.mark.parametrize(
    "sizes",
    [
        {"children": 18, "types": 6, "rows": 3, "repeats": 3},
        {"batch": 1, "columns": 19, "rows": 18},
        {"parents": 1, "rows": 1, "columns": 1},
    ],
    ids=["matrix poses", "wide", "narrow"],
)
def test_other_layers(sizes, backend, place):
    check(PROGRAMS["moments"], backend, draw(place, **{"batch": 5, "children": 4, "types": 4} | sizes))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(("batch", "types"), [(19, 60), (48, 60), (48, 3)], ids=["children", "samples", "shared"])
def test_threads_tiles_and_couplings_that_are_not_kept(name, batch, types, monkeypatch):
    monkeypatch.setattr(launch, "_GRAIN", 1)
    monkeypatch.setattr(launch, "_TILE_BYTES", 1)
    monkeypatch.setattr(launch, "_plan_for", launch._plan_for.__wrapped__)
    monkeypatch.setattr(function, "MOST_KEPT", 0)
    with threads(3):
        check(PROGRAMS[name], "cpu", draw("cpu", batch, 60, types))


def test_the_maximum_over_the_children(backend, place):
    program, operands = (Output(AGREEMENT, "bj", "max"),), [x.detach() for x in draw(place)]
    torch.testing.assert_close(Sweeps(*operands[:2], backend)(program, operands[2:]), reference(program, *operands))


def test_a_tight_cluster_far_from_zero_keeps_its_variance(backend, place):
    u = 100 + torch.randn(3, 64, 1, generator=torch.Generator().manual_seed(0)).to(place) / 100
    ones = torch.ones(1, 1, 1, device=place)
    variance = Sweeps(u, ones[None], backend)(Moments(given(0, ""), 1e-8), [ones])[2]
    torch.testing.assert_close(variance.flatten(), u.double().var(1, correction=0).flatten().float(), rtol=0.01, atol=0)


def test_second_derivatives():
    def run(u, weight, centres, factors, by_child):
        return Sweeps(u, weight, "cpu")(PROGRAMS["moments"], [centres, factors, torch.zeros(1, 1, 1), by_child])

    operands = [x.detach().double().requires_grad_() for x in draw("cpu", 2, 4, 4)]
    assert torch.autograd.gradgradcheck(run, [*operands[:4], operands[5]], fast_mode=True)


def test_a_backward_pass_that_stops_short_of_the_layer_leaves_nothing_behind():
    operands = draw("cpu")
    loss = Sweeps(*operands[:2], "cpu")(PROGRAMS["couplings"], operands[2:])[0].square().sum()
    first = torch.autograd.grad(loss, operands[:2], retain_graph=True)
    torch.autograd.grad(loss, operands[2], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, operands[:2]), first, rtol=0, atol=0)
