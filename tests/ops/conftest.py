"""The Triton kernels' tests run on the card if there is one, and otherwise in Triton's interpreter."""

import dataclasses
import functools
import importlib

import numpy as np
import pytest
import torch

from capsnet.ops import operators


@pytest.fixture
def card():
    pytest.importorskip("triton")
    if not has_card():
        pytest.skip("needs an NVIDIA GPU of compute capability 8.0 or more")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture
def device(request, monkeypatch):
    """Where the kernels can run."""
    pytest.importorskip("triton")
    if has_card():
        return request.getfixturevalue("card")
    interpret(monkeypatch)
    return torch.device("cpu")


@pytest.fixture
def poisoned():
    """Fresh buffers hold NaN, so that reading or returning an unwritten number shows."""
    new_empty, empty_like = torch.Tensor.new_empty, torch.empty_like

    def poison(x):
        return x.fill_(torch.nan) if x.is_floating_point() else x

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", lambda *a, **k: poison(new_empty(*a, **k)))
        patch.setattr(torch, "empty_like", lambda *a, **k: poison(empty_like(*a, **k)))
        yield


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch):
    monkeypatch.setattr(operators, "_passed", set())
    monkeypatch.setattr(operators, "_failed", set())


def has_card():
    return torch.cuda.is_available() and torch.version.hip is None and torch.cuda.get_device_capability() >= (8, 0)


def interpret(monkeypatch):
    """Interpret every kernel until the test ends.

    Triton reads TRITON_INTERPRET when it is first imported, so the variable alone would hold for all tests or none.
    """
    import triton.language as tl
    from triton.runtime import JITFunction, interpreter

    for module in ("local.triton", "squash_triton"):  # which make their kernels, before the variable is set
        importlib.import_module(f"capsnet.ops.{module}")
    builder, multiply = interpreter.interpreter_builder, interpreter.interpreter_builder.create_dot

    def run(kernel, *arguments, **options):
        patches = interpreter._patch_lang(tl.zeros.fn)  # for Triton's own functions, once and not at every call
        try:
            with np.errstate(all="ignore"):  # a card does not warn about infinities
                return interpreter.InterpretedFunction(kernel.fn).run(*arguments, **options)
        finally:
            patches.restore()

    def tensor_core(left, right, *others):
        """The interpreter multiplies whole float32 numbers. A tensor core ignores their last 13 bits."""
        cut = [dataclasses.replace(x, data=(x.data.view(np.int32) & -0x2000).view(np.float32)) for x in (left, right)]
        return multiply(*cut, *others)

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr("triton.jit", JITFunction)  # a sweep's kernel is made later, and outlives the test
    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(JITFunction, "__call__", lambda function, *a, **k: rewritten(function.fn)(*a, **k))
    monkeypatch.setattr(builder, "create_dot", tensor_core)
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


@functools.cache
def rewritten(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function).rewrite()
