import itertools

import pytest
import torch

from capsnet import nn, ops


@pytest.mark.parametrize("size", [(7,), (5, 6), (4, 3, 5)])
def test_a_capsule_is_consecutive_channels_at_one_position(size):
    layer, x = nn.PrimaryCapsules(2, 3, 4, 2, rank=len(size)), torch.randn(2, 2, *size)
    maps, capsules = layer.convolution(x), layer(x)
    places = list(itertools.product(*map(range, maps.shape[2:]), range(3)))
    assert capsules.shape == (2, len(places), 4)
    for child, (*position, kind) in enumerate(places):
        channels = maps[(slice(None), slice(4 * kind, 4 * kind + 4), *position)]
        torch.testing.assert_close(capsules[:, child], ops.squash(channels))
