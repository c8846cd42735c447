"""The generated kernels fit a card, and `auto` checks them before it trusts them."""

import pytest
import torch

from capsnet.ops.sweep import selfcheck
from capsnet.ops.sweep.function import Sweeps
from capsnet.ops.sweep.triton.tiling import Tile


@pytest.mark.parametrize(("capability", "tile"), [(80, Tile(10, 16, 8, 1)), (90, Tile(16, 2, 2, 2))])
def test_kernels_compile_and_fit(capability, tile):
    pytest.importorskip("triton")
    from tests.ops.routing.triton.compiler_report import compile_launches

    def step():
        u = torch.zeros(4, 4, tile.columns * tile.repeats, requires_grad=True)
        inputs = torch.zeros(4, tile.parents, tile.rows * tile.repeats), torch.zeros(4, 4, 1)
        Sweeps(u, torch.zeros(4, *tile[:3]), "triton")(selfcheck._PROGRAM, inputs)[2].sum().backward()

    kernels = compile_launches(capability, step)
    assert {kernel["kernel"] for kernel in kernels} == {"sweep", "vote_gradients"}
    assert not [kernel for kernel in kernels if kernel["spilled_bytes"] or kernel["atomics"]]


def test_the_check_passes_right_kernels_and_warns_of_wrong_ones(device, monkeypatch):
    from capsnet.ops.sweep.triton import launch

    u, gradients = torch.zeros(1, device=device, requires_grad=True), launch.gradients
    assert selfcheck.passes(u, u, Tile(33, 4, 1, 4))
    monkeypatch.setattr(launch, "gradients", lambda *arguments: [1.01 * x for x in gradients(*arguments)])
    with pytest.warns(RuntimeWarning, match="gradient of u is off"):
        assert not selfcheck.passes(u, u, Tile(33, 16, 1, 1))
