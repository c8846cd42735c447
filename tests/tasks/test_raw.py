import numpy as np
import pytest
import torch
from PIL import Image

from capsnet.data.preprocess.resampling import resample
from capsnet.tasks import raw
from capsnet.tasks.detection.scale import model_input

SIZES = [(61, 90), (30, 45), (20, 60), (41, 13), (100, 203), (1, 2)]
PIXELS = np.random.default_rng(0).integers(0, 256, (61, 90, 3), np.uint8)


@pytest.mark.parametrize("size", SIZES)
def test_a_graph_and_predict_resize_bytes_as_pillow_does(size):
    """A sum that lies within a rounding error of a half may go either way."""
    expected, pixels = (
        np.array(Image.fromarray(PIXELS).resize(size[::-1], Image.Resampling.BILINEAR)),
        torch.tensor(PIXELS),
    )
    for resized in (raw.resampled(pixels, size, rounded=True), (255 * model_input(pixels, size[::-1])).round()):
        errors = abs(resized.movedim(0, 2).numpy() - expected)
        assert errors.max() <= 1
        assert errors.mean() < 0.02


def test_a_box_of_a_resized_image_is_worked_out_alone():
    whole, part = (model_input(torch.tensor(PIXELS), (45, 30), box) for box in (None, (7, 3, 44, 20)))
    assert torch.equal(part, whole[:, 3:20, 7:44])


@pytest.mark.parametrize("size", [(3, 30, 45), (7, 61, 31), (1, 100, 203)])
def test_a_graph_resamples_a_volume_as_predict_does(size):
    values = np.moveaxis(PIXELS, 2, 0)[None].astype(np.float32)
    np.testing.assert_allclose(
        raw.resampled(torch.tensor(values).movedim(0, -1), size), resample(values, size), atol=1e-3
    )


def test_a_window_keeps_within_the_values_or_repeats_their_edges():
    values = np.arange(6)[None]
    assert raw.window(values, [3], [5.5]).tolist() == [[3, 4, 5]]
    assert raw.window(values, [8], [3]).tolist() == [[0, 0, 1, 2, 3, 4, 5, 5]]
