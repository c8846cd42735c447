import pytest
import torch

from capsnet import CapsnetError
from capsnet.nn import Convolution


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("bias", [True, False])
def test_starts_and_computes_like_pytorchs_own_layer(rank, bias):
    options = {"stride": 2, "padding": 1, "bias": bias}
    torch.manual_seed(0)
    ours = Convolution(rank, 3, 5, 4, relu_input=True, **options)
    torch.manual_seed(0)
    theirs = getattr(torch.nn, f"Conv{rank}d")(3, 5, 4, **options)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x = torch.randn(2, 3, *[7] * rank)
    torch.testing.assert_close(ours(x), theirs(x.relu()))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((4, 1, 1, 3), {}, "rank must be"),
        ((2, 0, 1, 3), {}, "1 or more channels"),
        ((2, 1, 1, (3, 3, 3)), {}, "kernel_size must be"),
        ((2, 1, 1, 3), {"padding": -1}, "padding must be"),
        ((2, 1, 1, 3), {"backend": "fast"}, "fast"),
    ],
)
def test_bad_sizes_are_refused_when_it_is_built(arguments, options, message):
    with pytest.raises(CapsnetError, match=message):
        Convolution(*arguments, **options)
