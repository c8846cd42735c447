import pytest
import torch

from capsnet.ops import transposed as module
from tests.ops.routing.operands import poisoned_buffers, threads


@pytest.mark.parametrize("shape", [(1, 1), (37, 50), (50, 37), (64, 32)])
def test_the_copy_and_its_gradient(shape, monkeypatch):
    monkeypatch.setattr(module, "_FEWEST", 1)
    monkeypatch.setattr(module, "_GRAIN", 1)
    x, upstream = torch.randn(shape[0], shape[1] + 3)[:, 3:].requires_grad_(), torch.randn(shape[::-1])
    with poisoned_buffers(), threads(2):
        y = module.transposed(x)
        (grad,) = torch.autograd.grad(y, x, upstream)
    assert y.grad_fn.name() == "_TransposedBackward"
    assert torch.equal(y, x.T)
    assert torch.equal(grad, upstream.T)
    assert y.is_contiguous()


def test_chosen_rows_and_their_two_derivatives():
    x, rows = torch.randn(5, 3, dtype=torch.float64, requires_grad=True), torch.tensor([4, 0, 4, 2])
    assert torch.equal(module.rows_of(x, rows), x[rows])
    assert torch.autograd.gradcheck(module.rows_of, (x, rows))
    assert torch.autograd.gradgradcheck(module.rows_of, (x, rows))
