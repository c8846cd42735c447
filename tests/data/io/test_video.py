"""A video gives the frames that a player shows, in turn or by name, and says so if it is cut short."""

import numpy as np
import pytest

from capsnet.data.io import video
from capsnet.data.io.raw import UnreadableError
from tests.data.helpers import noise

av = pytest.importorskip("av")


def write_video(path, count=30, codec="mpeg4", prepare=lambda stream: None, **options):
    """Frame n has a bar whose left side is at n, and a mark at the top left."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 10, options, width=64, height=48, pix_fmt="yuv420p", gop_size=7)
        prepare(stream)
        for number in range(count):
            pixels = noise(48, 64, 3, seed=number) // 8
            pixels[24:, number : number + 8] = pixels[:8, :16] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


def frame(path, number):
    return video.read(path.with_name(f"{path.name}[{number}]")).values.transpose(1, 2, 0)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.MOV"])
@pytest.mark.parametrize("b_frames", ["0", "2"])
def test_a_named_frame_is_the_one_that_comes_in_turn(tmp_path, name, b_frames):
    path = write_video(tmp_path / name, bf=b_frames)
    in_turn = [one.values.transpose(1, 2, 0) for one in video.frames(path)]
    assert [(pixels[36, :, 0] > 128).argmax() for pixels in in_turn] == list(range(30))
    for number in (17, 18, 3, 29, 0, 14, 13, 7):
        np.testing.assert_array_equal(frame(path, number), in_turn[number])
    with pytest.raises(UnreadableError, match=f"past the end of {name}, which has 30 frames"):
        frame(path, 30)


@pytest.mark.parametrize("name", ["a.avi", "a.mkv"])
def test_a_video_that_is_cut_short_says_so_after_its_good_frames(tmp_path, name):
    whole, good = write_video(tmp_path / name, 200).read_bytes(), []
    (tmp_path / name).write_bytes(whole[: len(whole) * 2 // 3])
    with pytest.raises(UnreadableError, match="cut short"):
        good.extend(video.frames(tmp_path / name))
    assert 50 < len(good) < 150


def test_wide_pixels_are_stretched(tmp_path):
    path = write_video(tmp_path / "a.mp4", 2, prepare=lambda s: setattr(s.codec_context, "sample_aspect_ratio", 2))
    assert frame(path, 1).shape == (48, 128, 3)


@pytest.mark.parametrize(
    ("display", "expected"),
    [
        ({"degrees": 0, "hflip": True}, np.fliplr),
        ({"degrees": 0, "vflip": True}, np.flipud),
        ({"degrees": 90}, np.rot90),
        ({"degrees": 90, "hflip": True}, lambda pixels: np.fliplr(np.rot90(pixels))),
    ],
)
def test_mirrors_and_rotations_are_shown(tmp_path, display, expected):
    shown = write_video(tmp_path / "a.mp4", 1, prepare=lambda stream: stream.set_display_rotation(**display))
    np.testing.assert_array_equal(frame(shown, 0), expected(frame(write_video(tmp_path / "b.mp4", 1), 0)))


def test_a_frame_past_the_pixel_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("capsnet.data.io.raw.MAX_PIXELS", 3000)
    with pytest.raises(UnreadableError, match="64×48, larger than the limit of 3,000 pixels"):
        next(video.frames(write_video(tmp_path / "a.mp4", 1)))


def test_a_grey_video_has_the_decoders_own_values_in_one_plane(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("mpeg4", 10, width=66, height=48, pix_fmt="yuv420p")
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(noise(48, 66), "gray")), *stream.encode()])
    with av.open(tmp_path / "a.mp4") as container:
        expected = next(container.decode()).to_ndarray(format="rgb24")
    np.testing.assert_array_equal(frame(tmp_path / "a.mp4", 0), expected)
    assert frame(tmp_path / "a.mp4", 0).strides[2] == 0 != frame(write_video(tmp_path / "b.mp4"), 0).strides[2]
