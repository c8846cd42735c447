import numpy as np
import pytest
from scipy import ndimage

from capsnet.tasks.mosaic import boxes_around, grown, packed


def coverage(boxes):
    counts = np.zeros((400, 400), int)
    for left, top, right, bottom in boxes:
        counts[top:bottom, left:right] += 1
    return counts


@pytest.mark.parametrize("seed", range(5))
def test_boxes_hold_every_cell_once_and_are_packed_without_overlap(seed):
    seeds = np.random.default_rng(seed).random((40, 60)) < 0.004
    cells = grown(seeds, 2)
    np.testing.assert_array_equal(cells, ndimage.maximum_filter(seeds, 5))
    boxes = boxes_around(cells)
    assert len(boxes) > 2
    assert coverage(boxes).max() == coverage(boxes)[:40, :60][cells].min() == 1
    sizes = boxes[:, 2:] - boxes[:, :2]
    laid = coverage(np.hstack([packed(sizes), packed(sizes) + sizes]))
    assert (laid.max(), laid.sum()) == (1, sizes.prod(1).sum())


def test_no_cell_gives_no_box():
    assert boxes_around(np.zeros((3, 4), bool)).shape == (0, 4)
