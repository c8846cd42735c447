import pytest
import torch

from capsnet.ops import resizing
from tests.ops.routing.operands import poisoned_buffers, threads


def random_filter(inputs, outputs, taps):
    return resizing.Filter(torch.randint(*inputs, (outputs, taps)), torch.rand(outputs, taps))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("columns", [(0, 37), (20, 37), (35, 37), (3, 5)], ids=str)
def test_the_kernel_gives_the_reference(channels, columns, monkeypatch):
    pixels = torch.randint(256, (19, 37, channels), dtype=torch.uint8)
    filters = random_filter((0, 19), 7, 5), random_filter(columns, 23, 3)
    expected = resizing.reference(pixels, *filters)
    monkeypatch.setattr(resizing, "_GRAIN", 1)
    monkeypatch.setattr(resizing, "reference", None)
    with poisoned_buffers(), threads(2):
        torch.testing.assert_close(resizing.resized(pixels, *filters), expected)
