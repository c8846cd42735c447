import sys

import pytest
import torch

from capsnet.ops.squash import length_of, polar, squash
from tests.ops.routing.operands import assert_close, differentiate, poisoned_buffers

module = sys.modules["capsnet.ops.squash"]
FUNCTIONS = {"squash": squash, "length": length_of, "polar": lambda s: torch.cat(polar(s), -1)}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("layout", ["contiguous", "samples last", "strided"])
@pytest.mark.parametrize("scale", [0, 1e-4, 1, 1e15])
def test_the_kernels_match_the_reference(name, layout, scale, monkeypatch):
    s = scale * torch.randn(32, 3, 5, generator=torch.Generator().manual_seed(0))
    s = {"contiguous": s, "samples last": s.permute(1, 2, 0).contiguous().permute(2, 0, 1), "strided": s[1:, :2]}[
        layout
    ]
    exact, s = s.double().requires_grad_(), s.requires_grad_()
    wanted = differentiate(FUNCTIONS[name](exact), {"s": exact})
    monkeypatch.setattr(module, "_FEWEST", 1)
    with poisoned_buffers():
        found = differentiate(FUNCTIONS[name](s), {"s": s})
    if scale == 0 and name == "squash":  # where the slope is only what keeps the root finite
        assert found.pop("s").abs().max() < 1e-8 > wanted.pop("s").abs().max()
    assert_close(found, wanted)


def test_a_capsule_whose_square_overflows_is_still_squashed():
    torch.testing.assert_close(squash(torch.full((4096, 4), 1e30)), torch.full((4096, 4), 0.5))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives(name, monkeypatch):
    monkeypatch.setattr(module, "_FEWEST", 1)
    assert torch.autograd.gradgradcheck(FUNCTIONS[name], torch.randn(2, 3, dtype=torch.float64, requires_grad=True))
