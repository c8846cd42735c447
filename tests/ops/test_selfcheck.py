"""`auto` tries the kernels once, and falls back if they are at fault."""

import warnings

import pytest
import torch

from capsnet.ops import operators
from capsnet.ops.operators import Trial, verified

OPERAND = torch.zeros(1, requires_grad=True)


def product(x):
    return x["u"] @ x["weight"]


def crash(x):
    raise RuntimeError("Failed to find C compiler.")


def wrong_gradient(name):
    return lambda x: product(x | {name: x[name] + 1e-3 * (x[name] - x[name].detach())})


def trial_of(kernels):
    """The trial, and a list that gains each call of the kernels."""
    calls = []
    return Trial(lambda x: calls.append(x) or kernels(x), product, {"u": (3, 4), "weight": (4, 5)}), calls


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (crash, "RuntimeError: Failed to find C compiler"),
        (lambda x: product(x) * 1.001, "the result is off by 1.0e-03"),
        (lambda x: product(x) * torch.nan, "the result is off by nan"),
        *((wrong_gradient(name), f"gradient of {name} is off") for name in ("u", "weight")),
    ],
)
def test_a_fault_warns_once_and_holds_for_every_variant(fault, message):
    trial, calls = trial_of(fault)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert not verified("first", trial, OPERAND)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        assert not verified("first", trial, OPERAND)
        assert not verified("second", trial_of(product)[0], OPERAND)
    assert len(calls) == 1


def test_each_variant_is_tried_once_and_random_state_is_kept():
    (trial, calls), state = trial_of(product), torch.get_rng_state()
    assert verified("first", trial, OPERAND, None)
    assert verified("first", trial, OPERAND)
    with torch.no_grad():
        assert verified("first", trial, OPERAND)
    assert len(calls) == 1
    assert verified("second", trial, OPERAND)
    assert len(calls) == 2
    assert torch.equal(torch.get_rng_state(), state)


def test_a_trial_for_inference_does_not_vouch_for_the_gradients():
    trial, _ = trial_of(wrong_gradient("u"))
    with torch.inference_mode():
        assert verified("first", trial, OPERAND)
    with pytest.warns(RuntimeWarning, match="gradient of u"):
        assert not verified("first", trial, OPERAND)


def test_a_trial_inside_checkpointing_autocast_or_a_transform():
    def layer(x):
        operators._passed.clear()
        assert verified("first", trial_of(product)[0], x)
        return x.sin().sum()

    with torch.autocast("cpu"):
        (slope,) = torch.autograd.grad(torch.utils.checkpoint.checkpoint(layer, OPERAND, use_reentrant=False), OPERAND)
    assert torch.func.grad(layer)(OPERAND.detach()) == slope


def test_running_out_of_memory_is_no_verdict():
    def exhausted(x):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        verified("first", trial_of(exhausted)[0], OPERAND)
    assert verified("first", trial_of(product)[0], OPERAND)


def test_a_check_within_another_is_declined_and_does_not_wait_for_it():
    x, answers = torch.ones(2), []
    inner = operators.Trial(lambda given: given["x"], lambda given: given["x"], {"x": (2,)})
    outer = inner._replace(ours=lambda given: answers.append(operators.verified("inner", inner, x)) or given["x"])
    assert operators.verified("outer", outer, x)
    assert answers == [False]
