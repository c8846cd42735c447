"""What the back end refuses, and how it lives with the rest of PyTorch."""

import subprocess
import sys

import pytest
import torch

from capsnet import CapsnetError, ops
from capsnet.ops.routing.dynamic import choose_backend
from capsnet.ops.routing.reference import Call
from tests.ops.routing.triton.layers import assert_close, draw


def route(name):
    return lambda u, weight: ops.dynamic_routing(u, weight, iterations=2, backend=name)


def assert_like_reference(compute):
    """`compute` turns a routing function into tensors."""
    found, right = (dict(enumerate(compute(route(name)))) for name in ("triton", "reference"))
    assert_close(found, {k: x.detach() for k, x in right.items()})


@pytest.fixture
def layer(device):
    return tuple(draw(device, 2, 2, 2, 4, 3).values())


def test_triton_is_not_imported_until_it_is_needed():
    code = "import sys, capsnet.ops; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("elsewhere", ["cpu", "meta"])
def test_other_devices_are_refused(monkeypatch, elsewhere):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(CapsnetError, match=f"needs tensors on an NVIDIA GPU, and these are on {elsewhere}"):
        route("triton")(*draw(elsewhere, 2, 2, 2, 4, 3).values())


@pytest.mark.parametrize(
    ("batch", "child_dim", "parent_dim", "dtype", "message"),
    [
        (2, 8, 16, torch.float64, "float64"),
        (2, 257, 16, torch.float32, r"they are \(257, 16\)"),
        (2, 256, 17, torch.float32, r"they are \(256, 17\)"),
        (2, 8, 65, torch.float32, r"they are \(8, 65\)"),
        (2**27, 8, 2, torch.float32, "32 bits"),
    ],
)
def test_what_cannot_be_served_is_refused(device, batch, child_dim, parent_dim, dtype, message):
    zero = torch.zeros((), dtype=dtype, device=device)
    u, weight = zero.expand(batch, 2, child_dim), zero.expand(2, 2, parent_dim, child_dim)
    with pytest.raises(CapsnetError, match=message):
        route("triton")(u, weight)
    assert choose_backend(Call(u, weight, None, None, 3, False, False), "auto") != "triton"


def test_a_missing_package_is_named(layer, monkeypatch):
    monkeypatch.setattr("capsnet.ops.operators._HAS_TRITON", False)
    with pytest.raises(CapsnetError, match="needs the triton package"):
        route("triton")(*layer)


def test_a_kernel_that_cannot_be_built_names_the_remedy(layer, monkeypatch):
    import triton

    def too_large(*arguments, **options):
        raise triton.OutOfResources(2, 1, "shared memory")

    monkeypatch.setattr(triton.JITFunction, "run", too_large)
    with pytest.raises(CapsnetError, match=r"shared memory.*backend='factored'"):
        route("triton")(*layer)


def test_auto_takes_the_kernels_only_on_a_card(layer):
    assert (choose_backend(Call(*layer, None, None, 3, False, False), "auto") == "triton") == layer[0].is_cuda
    assert choose_backend(Call(*layer, None, None, 1, False, False), "auto") != "triton"


@pytest.mark.parametrize(("extras", "passes"), [(False, 2), (True, 1)])
def test_opcheck(device, extras, passes):
    operands = draw(device, 2, 2, 1, 4, 3, prior=extras, bias=extras)
    tensors = map(operands.get, ("u", "weight", "prior", "bias"))
    torch.library.opcheck(torch.ops.capsnet.route_triton.default, (*tensors, passes, True, False, True))


def test_compile_with_a_full_graph_and_any_batch(layer):
    def compute(function):
        compiler = "inductor" if layer[0].is_cuda else "aot_eager"
        parents = torch.compile(function, fullgraph=True, dynamic=True, backend=compiler)(*layer)
        return parents, *torch.autograd.grad(parents.sum(), layer)

    assert_like_reference(compute)


def test_transforms(layer):
    def compute(function):
        u, weight = (x.detach() for x in layer)
        gradient = torch.func.grad(lambda weight, u: function(u[None], weight).sum())
        by_sample = torch.func.vmap(gradient, (None, 0))(weight, u)
        return gradient(weight, u[0]), by_sample, torch.func.jvp(function, (u, weight), (u.cos(), weight.cos()))[1]

    assert_like_reference(compute)


def test_second_derivatives(layer):
    def compute(function):
        grads = torch.autograd.grad(function(*layer).sum(), layer, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), layer)

    assert_like_reference(compute)


def test_two_forward_calls_before_one_backward(layer):
    u, weight = layer
    assert_like_reference(lambda f: torch.autograd.grad((f(u, weight) * f(u.cos(), weight)).sum(), layer))


def test_inference_mode(layer):
    with torch.inference_mode():
        assert_like_reference(lambda function: [function(*layer)])


def test_what_is_kept_for_the_backward_pass_has_no_axis_of_children_and_parents(device):
    batch, children, parents, child_dim, parent_dim = 5, 7, 3, 2, 4
    u, weight = draw(device, batch, children, parents, child_dim, parent_dim).values()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        route("triton")(u, weight)
    assert sum(kept) == u.numel() + weight.numel() + 4 * batch * parents * parent_dim + batch * children
