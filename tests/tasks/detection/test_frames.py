"""A video's frames are searched only where they change, and must give what each gives by itself."""

import numpy as np
import pytest
import torch

import capsnet
from capsnet.data.catalogue.generated.keys import draw_scene, draw_video
from capsnet.tasks.detection import frames
from capsnet.tasks.detection.search import find_objects

SIZE = (240, 320)


@pytest.fixture(scope="module")
def model(run):
    return capsnet.load(run).model


@pytest.fixture(scope="module")
def clip():
    """Two keys that move."""
    return np.stack([scene.pixels for scene in draw_video(3, frames=24, size=SIZE, objects=2, length=32)])[::3]


def searched(model, pixels, monkeypatch, min_score=0.4):
    """The objects in each frame, checked against a whole search, and how many frames were searched whole."""
    images, whole, in_tiles = pixels.clip(0, 255).astype(np.uint8).transpose(0, 3, 1, 2), [], frames.in_tiles
    monkeypatch.setattr(frames, "in_tiles", lambda *given: whole.append(given[3] == min_score) or in_tiles(*given))
    monkeypatch.setattr(frames, "find_objects", lambda *given: whole.append(True) or find_objects(*given))
    each = frames.find_in_frames(model, images, min_score)
    for image, found in zip(images, each, strict=True):
        expected = find_objects(model, image, min_score).rows
        for first, second in ((expected, found.rows), (found.rows, expected)):
            for row in first[first[:, 6] > min_score + 0.1]:
                partner = second[np.abs(second[:, :2] - row[:2]).sum(1).argmin()]
                np.testing.assert_allclose(np.delete(partner, [2, 6]), np.delete(row, [2, 6]), atol=1)
                assert partner[6] == pytest.approx(row[6], abs=0.05)
    return [len(found.rows) for found in each], sum(whole)


def test_moving_objects_are_found_without_a_whole_search_in_flickering_light(model, clip, monkeypatch):
    counts, whole = searched(model, clip + np.arange(8)[:, None, None, None] % 3 * 9, monkeypatch)
    assert (min(counts), whole) == (2, 0)


def test_objects_that_never_move_or_show_in_one_frame_only_are_found(model, monkeypatch):
    empty, full = (draw_scene(5, size=SIZE, objects=count, length=32).pixels for count in (0, 2))
    assert searched(model, np.stack([full] * 6), monkeypatch) == ([2] * 6, 0)
    assert searched(model, np.stack([empty, empty, full, empty, empty, empty]), monkeypatch) == ([0, 0, 2, 0, 0, 0], 0)


def test_an_object_that_fades_is_found_for_as_long_as_in_a_whole_search(model, monkeypatch):
    empty, full = (draw_scene(5, size=SIZE, objects=count, length=32).pixels.astype(float) for count in (0, 2))
    shares = np.array([0, 1, 0.7, 0.5, 0, 0.4, 0.3, 0.25, 0, 0.2, 0.15, 0.1, 0, 0.05, 0.02, 0, 0])
    counts, whole = searched(model, empty + shares[:, None, None, None] * (full - empty), monkeypatch)
    assert (counts[1], counts[-1], whole) == (2, 0, 0)


def test_a_camera_that_moves_and_a_low_threshold_get_whole_searches(model, clip, monkeypatch):
    assert searched(model, np.stack([np.roll(x, 31 * n, 1) for n, x in enumerate(clip)]), monkeypatch)[1] == len(clip)
    assert searched(model, clip, monkeypatch, min_score=0.05)[1] == len(clip)


def test_an_object_whose_glimpse_leaves_its_part_gets_a_whole_search(model, clip, monkeypatch):
    monkeypatch.setattr(frames, "OBJECT_SIZE", 4)  # which the margins follow
    assert searched(model, clip, monkeypatch)[1] > 0


def test_the_median_of_five():
    values = torch.randint(256, (5, 300), dtype=torch.uint8)
    assert torch.equal(frames._median_of_five(*values), values.median(0).values)
