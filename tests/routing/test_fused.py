"""Each rule gives the same through the sweeps, where its couplings are never stored, as through stored votes."""

import copy

import pytest
import torch

from capsnet import CapsnetError, nn
from capsnet.ops import Votes
from capsnet.ops.routing import fused
from capsnet.routing import Routed, Routing
from capsnet.routing.clustering import EMRouting
from tests.ops.routing.operands import assert_close, differentiate, poisoned_buffers

RULES = ["distance", "scaled-distance", "attention", "top-down", "inverted", "self", "em"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]

pytestmark = pytest.mark.filterwarnings("error:capsnet's Triton kernels")


@pytest.fixture(autouse=True)
def fuse_small_layers(monkeypatch):
    monkeypatch.setattr(fused, "_FEWEST_VOTES", 1)
    torch.manual_seed(0)


def check(layer, u, mask=None, device="cpu"):
    def run(layer, u):
        output = layer(u.requires_grad_(), None if mask is None else mask.to(u.device))
        assert output.is_contiguous()
        return differentiate(output.cpu(), {"u": u, **dict(layer.named_parameters())})

    exact = copy.deepcopy(layer).double()
    exact.backend = "reference"
    with poisoned_buffers(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = run(layer.to(device), u.to(device, copy=True))
    assert "_Sweep" in {event.key for event in profile.key_averages()}
    assert_close({name: x.cpu() for name, x in found.items()}, run(exact, u.double()), 1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rule", RULES)
def test_a_rule_with_absent_children(rule, device):
    u, mask = torch.randn(19, 24, 3) / 3, torch.rand(19, 24) > 0.2
    check(nn.CapsuleLinear(24, 3, 4, 5, routing=rule), u.where(mask[..., None], torch.nan), mask, device)


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_on_whole_blocks_of_samples(rule):
    check(nn.CapsuleLinear(24, 3, 4, 5, routing=rule), torch.randn(32, 24, 3) / 3)


@pytest.mark.parametrize("device", DEVICES)
def test_em_over_windows_of_matrix_poses(device):
    layer = nn.CapsuleConv(2, 4, 3, 4, 3, padding=1, routing="em", iterations=2, matrix_poses=True)
    check(layer, torch.randn(2, 4, 4, 2, 4) / 3, torch.rand(2, 4, 4, 2) > 0.2, device)


@pytest.mark.parametrize("rule", ["dynamic", *RULES])
@pytest.mark.parametrize("scale", [1e-6, 1e-3, 1e6, 1e12])
def test_large_and_small_children_lose_no_more_digits_than_in_the_reference(rule, scale):
    layer, u = nn.CapsuleLinear(24, 3, 4, 5, routing=rule), scale * torch.randn(19, 24, 3)

    def run(backend, dtype):
        own, x = copy.deepcopy(layer).to(dtype), u.to(dtype, copy=True).requires_grad_()
        own.backend = backend
        return differentiate(own(x), {"u": x, "weight": own.weight})

    found, plain = run("cpu", torch.float32), run("reference", torch.float32)
    for name, exact in run("reference", torch.float64).items():
        assert (found[name] - exact).norm() <= max(1e-5 * exact.norm(), 3 * (plain[name] - exact).norm()), name


class Sharp(Routing):
    """Its logits end in a product, which must be rounded alike where their peak is found and where it is taken off."""

    fuses_passes = True

    def route(self, votes):
        couplings = (votes.agreement(torch.ones(())) * 0.3).softmax(-2)
        return Routed(votes.weighted_sum(couplings), [couplings])


def test_a_softmax_over_the_children_of_huge_logits():
    check(nn.CapsuleLinear(24, 3, 4, 5, routing=Sharp()), 1e12 * torch.randn(19, 24, 3))


class Nearest(Routing):
    """Uses each sum, and what only real tensors have."""

    def route(self, votes):
        centres = votes.weighted_sum(torch.ones(()))
        logits = votes.agreement(centres) - votes.squared_distances(centres, centres.square())
        couplings = logits.view(len(logits), -1).softmax(1).view_as(logits)
        return Routed(votes.spread(centres, couplings) + votes.moments(couplings)[2].view_as(centres), [couplings])


def test_a_rule_of_ones_own_gets_plain_tensors_from_the_kernels():
    check(nn.CapsuleLinear(24, 3, 4, 5, routing=Nearest()), torch.randn(19, 24, 3) / 3)


class Mixed(Routing):
    """Mixes the stand-ins of two sets of votes, and of two modes of autograd."""

    fuses_passes = True

    def build(self, shape):
        self.offsets = torch.nn.Parameter(torch.rand(shape.out_capsules))

    def route(self, votes):
        centres = votes.weighted_sum(self.offsets)
        logits = votes.agreement(centres)
        with torch.no_grad():
            constants = logits * self.offsets, votes.squared_distances(centres) * self.offsets
        others = votes.of(votes.children.sin()).agreement(centres)
        couplings = (constants[1] - logits + constants[0] * others).softmax(-1)
        return Routed(votes.weighted_sum(couplings), [couplings])


def test_a_fused_iteration_keeps_other_votes_and_no_grad_apart():
    check(nn.CapsuleLinear(24, 3, 4, 5, routing=Mixed()), torch.randn(19, 24, 3) / 3)


class Keeps(Routing):
    """Keeps one value within another, and first needs them in the sweep that `first` names."""

    fuses_passes = True

    def __init__(self, first):
        super().__init__()
        self.first = first

    def route(self, votes):
        logits = votes.keep(votes.agreement(votes.weighted_sum(torch.full((), 0.1))))
        odds = votes.keep((logits * 0.5).exp())
        with torch.set_grad_enabled(self.first != "no_grad"):
            centres = votes.moments(odds)[1] if self.first == "moments" else votes.weighted_sum(odds)
        scales = (odds + logits).logsumexp(-1, keepdim=True)
        return Routed(centres + votes.weighted_sum(odds * scales - logits), [odds])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("first", ["sum", "moments", "no_grad"])
@pytest.mark.parametrize(("batch", "parents"), [(19, 4), (1, 1)])
def test_kept_values_have_their_gradients_whichever_sweep_needs_them_first(first, batch, parents, device):
    layer = nn.CapsuleLinear(24, 3, parents, 5, routing=Keeps(first))
    check(layer, torch.randn(batch, 24, 3) / 3, device=device)


@pytest.mark.parametrize("routing", ["distance", "scaled-distance"])
def test_keeping_a_value_takes_no_sweep_of_its_own(routing):
    layer = nn.CapsuleLinear(24, 3, 4, 5, routing=routing)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(torch.randn(19, 24, 3))
    assert sum(event.name == "_Sweep" for event in profile.events()) == 3 + 2  # weighted sums, and mean distances


def test_a_subclass_with_its_own_route_gets_plain_tensors():
    class Logged(EMRouting):
        def route(self, votes):
            self.routed = super().route(votes)
            return self.routed

    layer = nn.CapsuleLinear(24, 3, 4, 5, routing=Logged(iterations=2))
    layer(torch.randn(19, 24, 3))
    assert layer.routing.routed.couplings[-1].shape == (19, 24, 4)


def test_a_fused_iteration_says_what_it_cannot_do():
    logits = Votes(torch.randn(19, 24, 3), torch.randn(24, 4, 5, 3)).fused().agreement(torch.ones(()))
    with pytest.raises(AttributeError, match=r"no topk.*fuses_passes = False"):
        logits.topk(2)
    with pytest.raises(CapsnetError, match="not over axis 0"):
        logits.softmax(0)
    with pytest.raises(CapsnetError, match=r"19×24×4.*shape 3"):
        logits + torch.ones(3)


@pytest.mark.parametrize("routing", ["distance", "scaled-distance"])
def test_distances_too_many_to_store_are_worked_out_again(routing, monkeypatch):
    monkeypatch.setattr(fused, "MOST_KEPT", 0)
    monkeypatch.delattr(fused.Pairwise, "kept")
    check(nn.CapsuleLinear(12, 4, 3, 5, routing=routing), 0.3 * torch.randn(7, 12, 4))
