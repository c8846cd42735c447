"""Identities, on drawn videos with a simulated detector."""

import numpy as np
import pandas as pd
import pytest

from capsnet import CapsnetError
from capsnet.tasks import ImageObjects
from capsnet.tracking import job, score_tracks
from capsnet.tracking.motion import Linker, Motion
from capsnet.tracking.paths import _reversed
from capsnet.tracking.search import Frame, Search
from tests.tracking.simulated import Video


@pytest.fixture(scope="module")
def crowded():
    return Video(1, 400, objects=6, size=(150, 190), variety=0.25)


@pytest.mark.slow
def test_appearance_keeps_the_identities_that_motion_loses(crowded, tmp_path):
    by_motion = crowded.track(tmp_path / "motion", 6, by_appearance=False)
    assert by_motion.evaluate(crowded.truth)["idf1"] < 0.9
    assert len(by_motion.crossings) > 0
    assert crowded.track(tmp_path / "both", 6).evaluate(crowded.truth)["idf1"] > 0.98


@pytest.mark.slow
def test_identities_last_from_block_to_block(crowded, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "BLOCK_FRAMES", 150)
    tracks = crowded.track(tmp_path, 6)
    assert tracks.to_pandas().groupby("frame").size().tolist() == [6] * 400
    assert tracks.evaluate(crowded.truth)["idf1"] > 0.97


@pytest.mark.slow
def test_appearance_counts_for_nothing_where_all_look_the_same(tmp_path):
    video = Video(0, 400, objects=6, size=(150, 190), variety=0)
    by_motion, both = (video.track(tmp_path / str(use), 6, by_appearance=use).to_pandas() for use in (False, True))
    pd.testing.assert_frame_equal(both[["id", "x", "y"]], by_motion[["id", "x", "y"]])


def test_a_hidden_animal_is_carried_through_and_marked(tmp_path):
    video = Video(frames=60, objects=1)
    seen = video.detections
    video.detections = lambda frame: seen(frame)[: 0 if 20 <= frame < 26 else None]
    for count in (1, None):
        (path,) = video.track(tmp_path / str(count), count)
        assert path["frame"].tolist() == list(range(60))
        assert path["frame"][path["hidden"] == 1].tolist() == list(range(20, 26))
        assert (path["score"][20:26] == 0).all()
        assert np.abs(path[["x", "y"]] - video.truth[["x", "y"]]).max(axis=None) < 5


def test_without_a_count_objects_come_and_go(tmp_path):
    video = Video(frames=160, objects=2, size=(300, 300))
    video.rows = [
        rows[:1] if frame < 40 else rows[1:] if frame >= 100 else rows for frame, rows in enumerate(video.rows)
    ]
    assert video.track(tmp_path).summary[["first", "last"]].to_numpy().tolist() == [[0, 99], [40, 159]]


def test_a_weak_detection_that_is_always_there_takes_no_animal_s_place(tmp_path):
    video = Video(frames=120, objects=3)
    seen = video.detections
    video.detections = lambda frame: np.vstack([seen(frame), [5, 5, 0, 30, 13, 0, 0.55]])
    assert video.track(tmp_path, 3).evaluate(video.truth)["idf1"] > 0.97


def test_a_reflection_that_makes_up_the_count_does_not_end_the_search_for_an_animal():
    video = Video(frames=1, objects=1, size=(600, 600))
    animal, reflection = [100, 100, 0, 30, 13, 0, 0.9], [400, 400, 0, 30, 13, 0, 0.6]
    video.detections = lambda frame: np.array([animal, reflection])
    search, image = Search(video, 1, None, for_tracklets=True), video.footage.image(0)
    search.step(Frame(0, image, ""))
    search._around = lambda *_: ImageObjects(np.array([reflection]))
    assert search.step(Frame(1, image, ""))[0].rows.tolist() == [animal, reflection]


def test_heads_do_not_flip_and_keypoints_stay_at_their_end(tmp_path):
    video = Video(frames=60, objects=1)
    video.legend, seen = type(video.legend)(("key",), ("tip",), 1), video.detections

    def with_tips(frame):
        rows = seen(frame)
        rows[:, 2] += 180 * (frame in (10, 30, 31, 32))
        tips = rows[:, :2] + 15 * np.column_stack([np.cos(np.radians(rows[:, 2])), -np.sin(np.radians(rows[:, 2]))])
        return np.hstack([rows, tips])

    video.detections = with_tips
    (path,), angles = video.track(tmp_path, 1), np.radians([rows[0, 2] for rows in video.rows])
    assert np.cos(np.radians(path["angle"]) - angles).min() > 0.9
    assert ((path["tip_x"] - path["x"]) * np.cos(angles) - (path["tip_y"] - path["y"]) * np.sin(angles)).min() > 13


def test_an_animal_that_really_turns_round_is_left_as_it_is():
    angles = np.repeat([0.0, 170.0], 40)
    assert not _reversed(np.arange(80), angles).any()


def test_speed_and_distance_are_those_of_the_path(tmp_path):
    video = Video(frames=50, objects=1)
    video.detections = lambda frame: np.array([[10 + 1.2 * frame, 10 + 1.6 * frame, 307, 30, 13, 0, 0.9]])
    video.legend = type(video.legend)(("=key",), symmetry=1, pixel_size=(0.5, "mm"))
    tracks = video.track(tmp_path, 1)
    np.testing.assert_allclose(tracks[0][["speed", "speed_mm"]], [[50, 25]] * 50)
    assert tracks.summary.loc[0, ["label", "distance", "speed"]].tolist() == [
        "=key",
        pytest.approx(50),
        pytest.approx(25),
    ]
    assert ",'=key," in tracks.table.read_text()


def test_a_stopped_job_goes_on_from_its_last_block_to_the_same_table(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "BLOCK_FRAMES", 30)
    video = Video(frames=100, objects=3)
    whole = video.track(tmp_path / "whole", 3).table.read_text()

    def stop(label, done, total):
        if done == 75:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        video.track(tmp_path / "stopped", 3, progress=stop)
    with (tmp_path / "stopped/tracks.csv").open("a") as file:
        file.write("half a row")
    video.asked.clear()
    assert video.track(tmp_path / "stopped", 3).table.read_text() == whole
    assert 60 <= video.asked[0] < 75
    video.asked.clear()
    video.track(tmp_path / "stopped", 2)
    assert video.asked[0] == 0


def test_a_video_with_nothing_in_it_is_refused(tmp_path):
    video = Video(frames=5, objects=1)
    video.detections = lambda frame: video.rows[0][:0]
    with pytest.raises(CapsnetError, match="finds nothing to track"):
        video.track(tmp_path)


def test_the_live_linker_follows_a_crowd_of_a_hundred():
    random = np.random.default_rng(0)
    rows = np.column_stack([60.0 * np.argwhere(np.ones((10, 10))), np.tile([0, 30, 13, 0, 0.9], (100, 1))])
    linker, found, truth = Linker(Motion(1, 30, (600, 600)), 0.4, 100), [], []
    for frame in range(30):
        rows[:, :2] += random.normal([2, 0], 0.5, (100, 2))
        order = random.permutation(100)
        found.append(pd.DataFrame(rows[order, :5], columns=["x", "y", "angle", "length", "width"]))
        truth.append(found[-1][["x", "y"]].assign(frame=frame, id=order))
        found[-1] = found[-1].assign(frame=frame, id=linker.link(rows[order], frame).ids)
    assert score_tracks(pd.concat(found), pd.concat(truth))["idf1"] == 1


def test_a_leap_keeps_its_detections(tmp_path):
    video, places = Video(frames=60, objects=1), np.r_[[0] * 30, 10, 150, 200, 290, [300] * 26]
    video.detections = lambda frame: np.array([[places[frame], 9, 0, 30, 13, 0, 0.6 if 30 <= frame < 34 else 0.95]])
    assert video.track(tmp_path, 1)[0]["x"].tolist() == places.tolist()
