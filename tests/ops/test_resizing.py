import pytest
import torch

from capsnet.ops import resizing
from tests.ops.routing.operands import poisoned_buffers, threads


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("columns", [(0, 37), (20, 37), (35, 37), (3, 5)], ids=str)
def test_the_kernel_gives_the_reference(dtype, channels, columns, monkeypatch):
    rows = torch.randint(256, (41, 37, channels), dtype=torch.uint8)
    sources = torch.randint(*columns, (23 * 3,)).sort().values.view(23, 3)
    along = resizing.Filter(sources, torch.randint(6, (23, 3)) / 16)  # whose sums are exact
    expected = resizing.reference(rows, along, dtype)
    monkeypatch.setattr(resizing, "_GRAIN", 1)
    monkeypatch.setattr(resizing, "reference", None)
    with poisoned_buffers(), threads(2):
        assert torch.equal(resizing.filtered(rows, along, dtype), expected)
