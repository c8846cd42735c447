"""Every registered rule is enrolled in these tests."""

import pytest
import torch

import capsnet
from capsnet import CapsnetError, nn, ops
from capsnet.routing import Routed, Routing
from capsnet.routing.registry import RULES

every_rule = pytest.mark.parametrize("rule", capsnet.list_routings())


@every_rule
def test_gradients(rule):
    layer = nn.CapsuleLinear(4, 3, 3, 2, routing=rule).double()
    names = [name for name, _ in layer.named_parameters()]

    def route(u, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), u)

    assert torch.autograd.gradcheck(route, (torch.randn(2, 4, 3).double().requires_grad_(), *layer.parameters()))


@every_rule
def test_a_sample_is_routed_the_same_alone_as_in_a_batch(rule):
    layer, u = nn.CapsuleLinear(12, 8, 3, 16, routing=rule).eval(), ops.squash(torch.randn(9, 12, 8))
    torch.testing.assert_close(torch.cat([layer(one) for one in u.split(1)]), layer(u))


@every_rule
def test_trace_has_a_coupling_for_each_pass(rule):
    layer, u = nn.CapsuleLinear(12, 8, 3, 16, routing=rule), ops.squash(torch.randn(5, 12, 8))
    trace = layer.trace(u)
    assert trace.couplings.shape == (layer.routing.iterations, 5, 12, 3)
    torch.testing.assert_close(trace.output, layer(u))


def test_uniform_routing_is_the_squashed_mean_share():
    layer, u = nn.CapsuleLinear(12, 8, 3, 16, routing="uniform"), torch.randn(5, 12, 8)
    torch.testing.assert_close(layer(u), ops.squash(torch.einsum("ijed,bid->bje", layer.weight, u) / 3))


class Strongest(Routing):
    """Each child goes to the parent for which its vote is longest."""

    def route(self, votes):
        couplings = torch.nn.functional.one_hot(votes.dense().norm(dim=-1).argmax(-1), votes.shape[2])
        return Routed(ops.squash(votes.weighted_sum(couplings)), [couplings])


@pytest.fixture
def _own_registry(monkeypatch):
    monkeypatch.setattr(RULES, "_entries", dict(RULES._entries))


@pytest.mark.usefixtures("_own_registry")
def test_a_registered_rule_works_by_name():
    capsnet.register_routing("strongest", Strongest)
    model = capsnet.create_model("small", input_shape=(1, 12, 12), num_classes=3, routing="strongest")
    again = capsnet.create_model("small", input_shape=(1, 12, 12), num_classes=3, **vars(model.options))
    assert isinstance(again.classes.routing, Strongest)
    assert model(torch.rand(2, 1, 12, 12)).poses.shape == (2, 3, 16)
    with pytest.raises(CapsnetError, match="already"):
        capsnet.register_routing("dynamic", Strongest)
    with pytest.raises(CapsnetError, match="subclass of Routing"):
        capsnet.register_routing("linear", torch.nn.Linear)


def test_another_package_adds_a_rule_through_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "extra-1.dist-info").mkdir()
    (tmp_path / "extra-1.dist-info/METADATA").write_text("Name: extra\nVersion: 1\n")
    (tmp_path / "extra-1.dist-info/entry_points.txt").write_text(f"[capsnet.routings]\nextra = {__name__}:Strongest\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "extra" in capsnet.list_routings()
    assert isinstance(nn.CapsuleLinear(4, 3, 3, 2, routing="extra").routing, Strongest)
