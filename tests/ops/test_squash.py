import pytest
import torch

from capsnet import CapsnetError, ops
from capsnet.ops.squash import squash_by_triton


def test_it_keeps_the_direction_and_sets_the_length():
    torch.testing.assert_close(ops.squash(torch.tensor([[3.0, 4.0]])), torch.tensor([[0.6, 0.8]]) * 25 / 26)


@pytest.mark.parametrize("scale", [1e-6, 0.1, 1, 1e3, 1e30])
def test_value_and_gradient_match_the_formula(scale):
    s = (scale * torch.randn(4, 3, 8, generator=torch.Generator().manual_seed(0))).requires_grad_()
    exact = s.detach().double().requires_grad_()
    length = exact.norm(dim=-1, keepdim=True)
    found, right = ops.squash(s), length**2 / (1 + length**2) * exact / length
    for v in (found, right):
        v.sum().backward()
    torch.testing.assert_close(found.double(), right, rtol=1e-5, atol=0)
    assert (s.grad - exact.grad).norm() < 1e-5 * exact.grad.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_zero_tiny_and_huge_capsules_stay_finite(dtype):
    limits = torch.finfo(dtype)
    s = torch.tensor([[0, 0], [limits.tiny, 0], [limits.max, -limits.max]], dtype=dtype, requires_grad=True)
    v = ops.squash(s)
    (grad,) = torch.autograd.grad(v.sum(), s, create_graph=True)
    (second,) = torch.autograd.grad(grad.sum(), s)
    assert v.dtype == dtype
    assert v.float().norm(dim=-1).tolist() == pytest.approx([0, 0, 1], abs=1e-2)
    assert grad.isfinite().all()
    assert second.isfinite().all()


def test_first_and_second_derivatives():
    s = torch.tensor([[0.1, -0.2, 0.3], [5, 1, -2]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(ops.squash, s, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ops.squash, s)


@pytest.mark.parametrize("s", [torch.ones(2, dtype=torch.int64), torch.tensor(1.0), torch.ones(2, 0), [1.0]])
def test_it_refuses_what_is_no_capsule(s):
    with pytest.raises(CapsnetError, match="floating-point capsules"):
        ops.squash(s)


@pytest.mark.parametrize("shape", [(3, 50, 16), (300, 5), (1, 1), (7, 32)])
@pytest.mark.parametrize("size", [0, 1e-3, 1, 1e30])
def test_the_triton_kernel_agrees_with_torch(device, poisoned, shape, size):
    s, upstream = (size * torch.randn(shape)).requires_grad_(), torch.randn(shape)
    found, expected = squash_by_triton(s.to(device)).cpu(), ops.squash(s.double()).float()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, s, upstream) for each in (found, expected)))
