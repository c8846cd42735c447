"""`auto` tries the kernels once, and falls back if they are at fault."""

import warnings

import pytest
import torch

from capsnet import ops
from capsnet.ops import selfcheck as verdicts
from capsnet.ops.routing import dynamic, factored
from capsnet.ops.routing.reference import Call
from capsnet.ops.routing.triton import selfcheck
from tests.ops.routing.triton.layers import assert_close, draw, expected, results


@pytest.fixture
def kernels(monkeypatch):
    """Make `auto` treat the CPU as a card, with a function of the test's in place of the kernels. Lists its calls."""

    def install(function):
        calls = []
        monkeypatch.setattr(dynamic, "_run_triton", lambda call, exact: calls.append(call) or function(call))
        return calls

    monkeypatch.setattr(dynamic, "why_no_triton_kernels", lambda call: None)
    monkeypatch.setattr(dynamic, "prefers_triton", dynamic.is_verified)
    monkeypatch.setattr(selfcheck, "_TILES", 2)
    return install


def crash(call):
    raise RuntimeError("Failed to find C compiler.")


def wrong_gradient(name):
    def route(call):
        x = getattr(call, name)
        return factored.route(call._replace(**{name: x + 1e-3 * (x - x.detach())}))

    return route


@pytest.mark.parametrize("exact", [True, False])
def test_the_real_kernels_pass(device, monkeypatch, exact):
    if device.type == "cpu":
        monkeypatch.setattr(selfcheck, "_TILES", 0)
    u, weight, prior, bias = draw(device, 1, 2, 2, 8, 16, prior=True, bias=True).values()
    assert selfcheck.passes(dynamic._run_triton, Call(u, weight, prior, bias, 2, True, False), exact)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (crash, "RuntimeError: Failed to find C compiler"),
        (lambda call: factored.route(call) * 1.001, "the result is off by 1.0e-03"),
        (lambda call: factored.route(call) * torch.nan, "the result is off by nan"),
        *((wrong_gradient(name), f"gradient of {name} is off") for name in ("u", "weight", "prior", "bias")),
    ],
)
def test_a_fault_warns_once_and_falls_back(kernels, fault, message):
    calls, operands = kernels(fault), draw("cpu", 3, 4, 2, 8, 16, prior=True, bias=True)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert_close(results(operands, "auto"), expected(operands))
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        results(operands, "auto")
        results(draw("cpu", 3, 4, 2, 8, 16), "auto")
    assert len(calls) == 1


def test_a_missing_pass_shows_even_at_the_tolerance_of_tf32(kernels):
    kernels(lambda call: factored.route(call._replace(iterations=2)))
    with pytest.warns(RuntimeWarning, match="is off"), torch.autocast("cpu"):
        results(draw("cpu", 3, 4, 2, 8, 16), "auto")


def test_each_variant_is_tried_once_and_random_state_is_kept(kernels):
    calls, state = kernels(factored.route), torch.get_rng_state()
    ops.dynamic_routing(**draw("cpu", 3, 4, 2, 8, 16))
    assert len(calls) == 2
    ops.dynamic_routing(**draw("cpu", 5, 7, 3, 8, 16))
    with torch.no_grad():
        ops.dynamic_routing(**draw("cpu", 5, 7, 3, 8, 16))
    assert len(calls) == 4
    ops.dynamic_routing(**draw("cpu", 5, 7, 3, 4, 16))
    assert len(calls) == 6
    assert torch.equal(torch.get_rng_state(), state)


def test_a_trial_for_inference_does_not_vouch_for_the_gradients(kernels):
    calls, operands = kernels(wrong_gradient("u")), draw("cpu", 3, 4, 2, 8, 16)
    with torch.inference_mode():
        ops.dynamic_routing(**operands)
    assert len(calls) == 2
    with pytest.warns(RuntimeWarning, match="gradient of u"):
        ops.dynamic_routing(**operands)


def test_a_trial_inside_checkpointing_or_a_transform(kernels):
    kernels(factored.route)
    u, weight = draw("cpu", 3, 4, 2, 8, 16).values()
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        torch.utils.checkpoint.checkpoint(ops.dynamic_routing, u, weight, use_reentrant=False).sum().backward()
        verdicts._passed.clear()
        found = torch.func.grad(lambda u: ops.dynamic_routing(u, weight).sum())(u.detach())
    torch.testing.assert_close(found, u.grad)


def test_running_out_of_memory_is_no_verdict(kernels):
    def exhausted(call):
        raise torch.OutOfMemoryError

    operands = draw("cpu", 3, 4, 2, 8, 16)
    kernels(exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        ops.dynamic_routing(**operands)
    calls = kernels(factored.route)
    ops.dynamic_routing(**operands)
    assert len(calls) == 2


def test_the_compiler_takes_the_kernels_once_an_eager_call_has_tried_them(device, monkeypatch):
    monkeypatch.setattr(dynamic, "prefers_triton", dynamic.is_verified)
    monkeypatch.setattr(selfcheck, "_find_fault", lambda *arguments: None)
    operands, graphs = draw(device, 1, 2, 2, 8, 16), []

    def route():
        return ops.dynamic_routing(**operands, iterations=2)

    compiled = torch.compile(route, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    compiled()
    assert not verdicts._passed
    route()
    compiled()
    assert ["route_triton" in code for code in graphs] == [False, True]
