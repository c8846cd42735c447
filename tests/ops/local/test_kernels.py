"""The fused kernels against the float64 reference: the output and every gradient."""

import copy
from contextlib import nullcontext

import pytest
import torch

from capsnet import CapsnetError, nn
from capsnet.ops.local import dispatch, reference, route_types
from tests.ops.routing.operands import poisoned_buffers, threads


@pytest.fixture(params=["cpu", "triton"])
def kernels(request, poisoned):
    """A back end and its device. The CPU's has two threads, and NaN in its buffers."""
    device = request.getfixturevalue("device") if request.param == "triton" else torch.device("cpu")
    with threads(2), poisoned_buffers() if request.param == "cpu" else nullcontext():
        yield request.param, device


def results(parents, operands):
    upstream = torch.randn(parents.shape, generator=torch.Generator().manual_seed(1)).to(parents)
    return parents, *torch.autograd.grad(parents, operands, upstream)


def assert_close(found, expected):
    for ours, exact in zip(found, expected, strict=True):
        assert (ours.cpu() - exact).abs().max() < 1e-4 * exact.abs().max()


@pytest.mark.parametrize(("shape", "iterations"), [((2, 37, 3, 5, 7), 3), ((1, 19, 1, 1, 3), 1), ((3, 9, 2, 2, 16), 4)])
@pytest.mark.parametrize("layout", ["positions first", "types first", "with gaps"])
def test_votes_of_types(kernels, shape, iterations, layout):
    backend, device = kernels
    votes, bias = torch.randn(shape), 0.3 * torch.randn(shape[3:])
    votes[0, 0] = 0
    laid = {
        "positions first": lambda x: x,
        "types first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        "with gaps": lambda x: torch.stack([x, x * torch.nan], -1)[..., 0],
    }
    ours = [x.detach().requires_grad_() for x in (laid[layout](votes.to(device)), bias.to(device))]
    exact = [x.double().requires_grad_() for x in (votes, bias)]
    found = results(route_types(*ours, iterations, backend=backend), ours)
    assert_close(found, results(reference.route_votes(*exact, iterations)[0], exact))


@pytest.mark.parametrize(
    ("shape", "parents", "kernel", "options"),
    [
        ((2, 5, 7, 2, 3), (3, 5), (2, 2), {"padding": 1, "bias": True}),
        ((1, 41, 1, 17), (2, 16), 3, {"stride": 2, "dilation": 3, "leaky": True, "iterations": 4}),
        ((2, 3, 4, 3, 2, 4), (1, 4), (2, 1, 1), {"stride": (1, 2, 1), "iterations": 1, "matrix_poses": True}),
        ((1, 4, 4, 3, 8), (4, 8), (1, 2), {"shared": True, "iterations": 2}),
        ((1, 13, 23, 2, 3), (3, 5), (2, 2), {"padding": 1, "bias": True}),  # several groups of blocks, and a short one
    ],
)
def test_votes_of_windows(kernels, shape, parents, kernel, options):
    backend, device = kernels
    exact = nn.CapsuleConv(*shape[-2:], *parents, kernel, rank=len(shape) - 3, backend="reference", **options)
    if options.get("bias"):
        torch.nn.init.normal_(exact.routing.bias, std=0.3)
    ours, u, mask = copy.deepcopy(exact).to(device), 0.3 * torch.randn(shape), torch.rand(shape[:-1]) < 0.8
    ours.backend, u[~mask] = backend, torch.nan
    sides = [(ours, u.to(device, copy=True).requires_grad_()), (exact.double(), u.double().requires_grad_())]
    assert_close(*(results(layer(x, mask.to(x.device)), [x, *layer.parameters()]) for layer, x in sides))


def test_threads_that_share_children_at_the_edge_of_their_spans(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr("capsnet.ops.local.cpu._GRAIN", 1)
    layer, u = nn.CapsuleConv(2, 4, 2, 4, 3, padding=1), torch.randn(2, 9, 7, 2, 4, requires_grad=True)
    found = results(layer(u), [u, layer.weight])
    assert_close(found, results(layer.trace(u).output, [u, layer.weight]))


def test_windows_are_not_gathered(monkeypatch):
    monkeypatch.delattr(nn.CapsuleConv, "_window_votes")
    assert nn.CapsuleConv(2, 4, 2, 4, 3)(torch.randn(1, 5, 5, 2, 4)).shape == (1, 3, 3, 2, 4)


def test_zero_votes_and_second_derivatives():
    operands = [torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in [(1, 2, 2, 2, 3), (2, 3)]]
    assert all(part.abs().max() < 1e-6 for part in results(route_types(*operands), operands))
    operands[0] = torch.randn_like(operands[0]).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda *both: route_types(*both, backend="cpu"), operands)
    layer = nn.CapsuleConv(1, 2, 2, 2, 2, rank=1, backend="cpu").double()
    assert torch.autograd.gradgradcheck(layer, torch.randn(1, 4, 1, 2, dtype=torch.float64, requires_grad=True))


def test_types_that_agree_are_coupled_more_strongly():
    votes = torch.tensor([[[2.0, 0], [2, 0]], [[2, 0], [-2, 0]]])
    parents, couplings = reference.route_votes(votes, torch.zeros(2, 2), 3)
    assert couplings[:, 0].min() > 0.9
    assert parents.norm(dim=-1).tolist() == pytest.approx([0.94, 0], abs=0.01)


def test_half_precision_and_what_the_kernels_cannot_serve():
    votes, bias = torch.randn(1, 2, 2, 2, 4), torch.zeros(2, 4)
    torch.testing.assert_close(
        route_types(votes.bfloat16(), bias), route_types(votes, bias).bfloat16(), atol=0.02, rtol=0
    )
    with pytest.raises(CapsnetError, match="NVIDIA GPU"):
        route_types(votes, bias, backend="triton")
    with pytest.raises(CapsnetError, match="a bias"):
        route_types(votes, bias.T)


def test_parents_too_large_for_a_card_are_refused(device):
    with pytest.raises(CapsnetError, match="J·E of at most 512"):
        route_types(torch.zeros(1, 1, 1, 33, 16, device=device), torch.zeros(33, 16, device=device), backend="triton")


@pytest.mark.parametrize("has_weight", [True, False])
def test_the_check_on_a_card_passes_the_kernels_and_catches_a_wrong_gradient(device, has_weight, monkeypatch):
    weight = torch.zeros(1, 8, 16, 4, device=device) if has_weight else None
    source, bias = torch.zeros(0, device=device, requires_grad=True), torch.zeros(8, 16, device=device)
    call = reference.Call(source, weight, bias, None, None, 1, 3, False)
    assert dispatch._is_verified(call)

    def wrong(_, source, *others):
        return reference.route(reference.Call(source + 1e-3 * (source - source.detach()), *others))

    monkeypatch.setattr(dispatch._FusedRouting, "apply", wrong)
    with pytest.warns(RuntimeWarning, match="gradient of source is off"):
        assert not dispatch._is_verified(call._replace(run=2))
