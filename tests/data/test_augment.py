import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from capsnet.data import Targets
from capsnet.data.preprocess.augmentation import Augmentation, _affine_grid

EVERYTHING = Augmentation(shift=0.2, rotate=20, zoom=0.2, mirror=True, contrast=0.2, erase=0.3)


def seeded():
    return torch.Generator().manual_seed(1)


def centres(x):
    """Each sample's centre of mass, in pixels from the middle."""
    axes = torch.meshgrid(*[torch.arange(side) - (side - 1) / 2 for side in x.shape[2:]], indexing="ij")
    return torch.stack([(x[:, 0] * axis).flatten(1).sum(1) for axis in axes], 1) / x.flatten(1).sum(1, keepdim=True)


def test_no_augmentation_changes_nothing():
    x = torch.rand(3, 1, 8, 8)
    assert torch.equal(Augmentation()(x, seeded()), x)


@pytest.mark.parametrize("size", [(20,), (20, 30), (10, 20, 10)])
def test_shifts_are_whole_pixels_up_to_the_share_of_each_side(size):
    x = torch.zeros(300, 1, *size)
    x[(..., *[side // 2 for side in size])] = 1
    moved = Augmentation(shift=0.1)(x, seeded())
    assert set(moved.unique().tolist()) == {0, 1}
    steps = centres(moved) - centres(x)
    assert steps.amax(0).tolist() == (-steps.amin(0)).tolist() == [side / 10 for side in size]


@pytest.mark.parametrize("size", [(21, 41), (21, 25, 31)])
def test_turns_are_rigid_on_oblong_inputs_and_stay_within_the_angle(size):
    x = torch.zeros(100, 1, *size)
    x[(..., *[slice(side // 2 + 4, side // 2 + 7) for side in size])] = 1
    before, after = centres(x), centres(Augmentation(rotate=30)(x, seeded()))
    torch.testing.assert_close(after.norm(dim=1), before.norm(dim=1), atol=0.1, rtol=0)
    angles = torch.cosine_similarity(before, after).clamp(max=1).acos()
    assert math.radians(20) < angles.max() < math.radians(31)


def test_a_channel_far_from_the_others_keeps_its_own_scale():
    x = torch.rand(50, 2, 30) / 1000 + torch.tensor([[0.0], [0.9]])
    assert 1e-5 < (Augmentation(contrast=0.2)(x, seeded()) - x).abs().max() < 3e-4


def test_mirroring_turns_some_samples_left_to_right():
    x = torch.rand(1, 1, 4, 4).expand(40, 1, 4, 4)
    mirrored = Augmentation(mirror=True)(x, seeded())
    kept, turned = ((mirrored == form).flatten(1).all(1) for form in (x, x.flip(-1)))
    assert (kept ^ turned).all()
    assert 10 < turned.sum() < 30


@pytest.mark.parametrize("size", [(30,), (10, 12), (6, 7, 8)])
def test_a_part_of_a_batch_changes_as_it_would_in_the_whole(size):
    x = torch.rand(9, 2, *size)
    whole = EVERYTHING(x, seeded())
    assert not torch.equal(whole, x)
    torch.testing.assert_close(EVERYTHING(x[4:7], seeded(), slice(4, 7), 9), whole[4:7])


class Dots(Targets):
    geometric = True

    def transformed(self, transform):
        return replace(self, values=transform.points(self.values))


@pytest.mark.parametrize("size", [(60,), (31, 50), (24, 30, 36)])
@pytest.mark.parametrize("amounts", [{"shift": 0.1}, {"rotate": 25}, {"shift": 0.1, "rotate": 25, "zoom": 0.15}])
def test_targets_stay_on_their_pixels(size, amounts):
    x, corner = torch.zeros(24, 1, *size), [side // 2 + axis for axis, side in enumerate(size)]
    x[(..., *[slice(start, start + 3) for start in corner])] = 1
    dots, augmentation = Dots(np.tile(corner[::-1], (24, 1)) + 1.5), Augmentation(mirror=True, **amounts)
    changed, moved = augmentation.apply(x, dots, seeded())
    assert torch.equal(changed, augmentation(x, seeded()))
    np.testing.assert_allclose(moved.values[:, ::-1], centres(changed).numpy() + np.divide(size, 2), atol=0.1)
    part = augmentation.apply(x[4:7], dots.take(slice(4, 7)), seeded(), slice(4, 7), 24)[1]
    np.testing.assert_allclose(part.values, moved.values[4:7], atol=1e-4)


def test_targets_that_are_not_geometric_are_left_alone():
    targets = Targets(np.arange(3))
    assert EVERYTHING.apply(torch.rand(3, 1, 8, 8), targets, seeded())[1] is targets


@pytest.mark.parametrize("shape", [(3, 2, 5, 8), (2, 1, 4, 7, 3)])
def test_the_sampling_grid_is_torchs(shape):
    matrices = torch.randn(shape[0], len(shape) - 2, len(shape) - 1)
    wanted = torch.nn.functional.affine_grid(matrices, shape, align_corners=False)
    torch.testing.assert_close(_affine_grid(matrices, torch.empty(shape)), wanted)
