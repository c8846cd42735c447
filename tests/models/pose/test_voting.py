import math

import numpy as np
import pytest
import torch

import capsnet
from capsnet.models.pose.candidates import Candidates, explained_away
from capsnet.models.pose.views import Pyramid, with_even_contrast
from capsnet.models.pose.voting import _log_prior
from capsnet.nn.geometric.poses import make_poses
from capsnet.nn.geometric.refiner import sampled, view_points
from tests.explain.subjects import digit


def test_a_large_image_is_answered_alike_alone_and_beside_a_fuller_one():
    model, x = capsnet.load("pretrained:mnist-pose").model.double(), torch.zeros(2, 1, 56, 84, dtype=torch.float64)
    x[:, 0] = torch.tensor(np.tile(digit(4), (2, 3)) / 255)
    with torch.no_grad():
        x[1, :, 28:] = 0
        counts = [model.search(one[None])[0].kept.shape[1] for one in x]
        torch.testing.assert_close(torch.cat([model(one[None]).poses for one in x]), model(x).poses)
    assert len(set(counts)) > 1


@pytest.mark.parametrize("size", [10.0, 37.0, 90.0])
def test_every_level_of_the_pyramid_shows_the_same_place(size):
    ramp = torch.arange(301.0) + 2 * torch.arange(203.0).unsqueeze(1)
    frame = make_poses(*torch.tensor([12, -7, math.pi / 2, math.log(size)])).view(1, 1, 5)
    view = Pyramid(ramp[None, None], 12).views(frame, (8, 8), 8)[0, 0, 0]
    assert view.mean().item() == pytest.approx(150 + 12 + 2 * (101 - 7), abs=0.01)
    assert (view[0, 1] - view[0, 0]).item() == pytest.approx(-2 * size / 8, rel=1e-3)  # its right is the image's up


def test_only_ink_looks_the_same_in_either_tone():
    view = torch.zeros(1, 1, 16, 16)
    view[..., 4:12, 7:9] = 0.8
    torch.testing.assert_close(with_even_contrast(view, True), with_even_contrast(1 - view, True))
    torch.testing.assert_close(with_even_contrast(view, False), -with_even_contrast(1 - view, False))


def test_ink_stands_out_from_a_background_that_is_nearly_as_light():
    view = torch.zeros(1, 1, 32, 32)
    view[..., 12:20], view[..., 14:17] = 0.85, 1.0
    dark, light, ink = with_even_contrast(view, True)[0, 1, 16, [0, 12, 15]]
    assert ink - light > (light - dark) / 2


def kept_of(*candidates):
    """Each is x, size and score."""
    x, size, score = torch.tensor(candidates).T[:, None]
    frames, one = make_poses(x, 0 * x, 0 * x, size.log()), torch.ones(*x.shape, 1)
    objects = Candidates(frames, torch.full((*x.shape, 2), -0.3), score, one, one, one, score > 0)
    return explained_away(objects).kept[0].tolist()


def test_a_whole_explains_away_its_strokes_and_not_its_neighbours():
    assert kept_of((0, 90, 0.9), (20, 28, 0.99), (70, 28, 0.6)) == [True, False, True]
    assert kept_of((0, 90, 0.2), (20, 28, 0.99)) == [False, True]


def test_of_equals_one_stays_and_one_that_has_lost_explains_nothing():
    assert kept_of((0, 28, 0.9), (0, 28, 0.9)) == [True, False]
    assert kept_of((0, 28, 0.9), (8, 28, 0.8), (16, 28, 0.7)) == [True, False, True]


@pytest.mark.parametrize(("right", "margin", "is_centred"), [(0, 0, True), (4, 0, False), (0, 14, False)])
def test_only_an_object_that_fills_its_image_is_glimpsed_from_the_images_centre(right, margin, is_centred):
    model, frames = capsnet.load("pretrained:mnist-pose").model, []
    glimpse, x = model.glimpse, np.pad(np.roll(digit(4), right, 1), margin) / 255
    model.glimpse = lambda pyramid, at, *rest: frames.append(at) or glimpse(pyramid, at, *rest)
    model(torch.tensor(x, dtype=torch.float32)[None, None])
    assert [bool((at[..., :2] == 0).all(-1).any()) for at in frames] == [is_centred] * (5 if margin else 2)


@pytest.mark.parametrize(("side", "expected"), [(28, 0), (56, 0), (112, -math.log(2)), (896, -1.5)])
def test_an_object_that_is_small_for_its_image_needs_more_evidence_up_to_a_limit(side, expected):
    frame = torch.tensor([0, 0, 1, 0, math.log(28)])
    assert _log_prior(frame, (side, side)).item() == pytest.approx(expected, abs=1e-6)


def test_a_pyramid_samples_each_view_from_its_own_level_and_is_plain_beyond_its_edges():
    pyramid, steps = Pyramid(torch.rand(2, 3, 37, 50), 6), torch.tensor([1.0, 2.0, 5.0, 50.0])
    frames = make_poses(*(30 * torch.randn(3, 2, 4)), (8 * steps).log())
    points = view_points(frames, (8, 8), 8, pyramid.size)
    each = [sampled(pyramid.levels[level], points, (8, 8))[:, k] for k, level in enumerate((0, 1, 2, 2))]
    expected = torch.stack(each, 1) + pyramid.canvas.unsqueeze(1)
    torch.testing.assert_close(pyramid.views(frames, (8, 8), 8), expected, atol=1e-4, rtol=0)
