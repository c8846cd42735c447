"""Videos as a player shows them: every frame in turn, or the one that a name such as clip.mp4[57] gives."""

import os
import re
import threading
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from capsnet.data.io.raw import RawSample, SampleInfo, UnreadableError, check_pixels
from capsnet.errors import needs_extra

_ENDINGS = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")
FRAME = re.compile(rf"(?:{'|'.join(map(re.escape, _ENDINGS))})\[(\d{{1,12}})\]", re.IGNORECASE)
"""The ending of a frame's name. Frames count from 0."""

_cursor = threading.local()  # where the last frame was read, so that its neighbours need no seek


class _Index(NamedTuple):
    length: int
    starts: dict[int, int]  # by number, the time stamps of the frames that decoding can start from
    is_whole: bool
    times: np.ndarray  # of each frame, in seconds from the first


def is_video(item: object) -> bool:
    return isinstance(item, Path) and item.suffix.lower() in _ENDINGS


def frame_named(path: Path) -> tuple[Path, int] | None:
    """The video and the number of the frame, if the path names one."""
    match = FRAME.fullmatch(path.suffix)
    return (path.with_name(path.name.rpartition("[")[0]), int(match[1])) if match else None


def file_of(path: Path) -> Path:
    """The file that holds a sample, which for a frame is its video."""
    return (frame_named(path) or [path])[0]


def count_frames(path: Path) -> int | None:
    """None if the file does not say."""
    with suppress(UnreadableError), _opened(path) as container:
        return container.streams.video[0].frames or None
    return None


def frame_times(path: Path) -> tuple[np.ndarray, bool]:
    """When each frame is shown, in seconds from the first, and whether the video is whole."""
    index = _index(path, _version(path))
    return index.times, index.is_whole


def frames(path: Path) -> Iterator[RawSample]:
    """A fault is raised after the good frames that come before it."""
    count = 0
    for frame, stretch in _decoded(path):
        yield _shown(frame, stretch)
        count += 1
    if not (count and _index(path, _version(path)).is_whole):
        raise UnreadableError(f"a video that is cut short after {count:,} frames; copy it again")


def probe(path: Path) -> SampleInfo:
    file, _, _ = _located(path)
    return _header(file, _version(file))


def read(path: Path) -> RawSample:
    file, number, index = _located(path)
    start = max((start for start in index.starts if start <= number), default=0)
    identity = (file.absolute(), _version(file), os.getpid())
    last, at, decoded = vars(_cursor).pop("state", (None, 0, None))
    if last != identity or not start <= at <= number:
        at, decoded = start, _decoded(file, index.starts[start] if start else None)
    if not (found := next(islice(decoded, number - at, None), None)):
        raise UnreadableError("a frame that cannot be decoded; convert the video again")
    _cursor.state = identity, number + 1, decoded
    return _shown(*found)


def _located(path: Path) -> tuple[Path, int, _Index]:
    file, number = frame_named(path) or (path, 0)
    index = _index(file, _version(file))
    if number >= index.length:
        state = "has" if index.is_whole else "is cut short after"
        raise UnreadableError(f"past the end of {file.name}, which {state} {index.length:,} frames, counted from 0")
    return file, number, index


def _version(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@lru_cache(256)
def _header(file: Path, version: object) -> SampleInfo:
    return read(file).header


@lru_cache(256)
def _index(file: Path, version: object) -> _Index:
    """From the packets alone, which is far quicker than decoding them."""
    with _opened(file) as container:
        stream, kind = container.streams.video[0], container.format.name.partition(",")[0]
        stamps, keys, end, is_damaged = [], [], 0.0, False
        for packet in container.demux():
            stamp = packet.dts if kind == "avi" or packet.pts is None else packet.pts
            is_damaged |= packet.is_corrupt
            if packet.size and not packet.is_corrupt:
                end = max(end, ((stamp or 0) + (packet.duration or 0)) * float(packet.time_base))
                if packet.stream_index == stream.index and not packet.is_discard:
                    stamps.append(stamp or 0)
                    keys += [stamp or 0] if packet.is_keyframe else []
        stamps.sort()
        tick, step = float(stream.time_base), np.diff(stamps).max(initial=1)
        # Other containers only estimate their length. FFmpeg shortens an AVI's duration to fit the file.
        stated = {"avi": stream.frames * tick, **dict.fromkeys(["mov", "matroska"], (container.duration or 0) / 1e6)}
        end = max(end, (max(stamps, default=0) + step) * tick)
        is_whole = not is_damaged and end + 0.5 * step * tick >= stated.get(kind, 0)
        # An AVI stamps its frames in the order of decoding, which is the order of showing only without B-frames.
        can_seek = kind in stated and not (kind == "avi" and stream.codec_context.has_b_frames)
        can_seek = can_seek and len(set(stamps)) == len(stamps) and (kind == "mov" or keys[:1] == stamps[:1])
        starts, times = {bisect_left(stamps, key): key for key in keys if can_seek}, np.multiply(stamps, tick)
        if len(set(stamps)) < len(stamps):  # a bare stream has none
            times = np.arange(len(stamps)) / float(stream.guessed_rate or 1)
        return _Index(len(stamps), starts, is_whole, times - times[:1])


def _decoded(path: Path, start: int | None = None) -> Iterator[tuple[Any, float]]:
    """The frames from a time stamp on, each with the width of its pixels over their height."""
    with _opened(path) as container:
        stream = container.streams.video[0]
        stretch = float(stream.sample_aspect_ratio or 1)
        check_pixels(round(stream.width * max(stretch, 1)), stream.height)
        if start is not None:
            container.seek(start, stream=stream)
        for packet in container.demux(stream):
            decoded = () if packet.is_corrupt else packet.decode()
            yield from ((frame, stretch) for frame in decoded if start is None or frame.pts >= start)


def _shown(frame: Any, stretch: float) -> RawSample:
    check_pixels(round(frame.width * max(stretch, 1)), frame.height)
    pixels = frame.to_ndarray(format="rgb24", width=max(1, round(frame.width * stretch)))
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        from PIL import Image

        is_mirrored = np.linalg.det(np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]) < 0
        image = Image.fromarray(pixels[::-1] if is_mirrored else pixels)
        pixels = np.asarray(image.rotate(frame.rotation, expand=True))
    values = pixels.transpose(2, 0, 1)
    return RawSample(np.broadcast_to(values[1].copy(), values.shape) if _is_grey(frame) else values, is_image_file=True)


def _is_grey(frame: Any) -> bool:
    """Whether its planes of colour are neutral. Such a frame's three channels share their memory."""
    if frame.format.name not in ("yuv420p", "yuvj420p"):
        return False
    planes = [
        np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[:, : plane.width] for plane in frame.planes[1:]
    ]
    return all((plane == 128).all() for plane in planes)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import av
    except ModuleNotFoundError as error:
        raise needs_extra("Reading a video", error, "video") from error
    faults = av.FFmpegError, OSError  # named now, since a reader that is left open closes after av is unloaded
    try:
        # A file of another kind under this name, such as a playlist, must not make FFmpeg open anything else.
        options = {"protocol_whitelist": "none"}
        with path.open("rb") as file, av.open(file, container_options=options, metadata_errors="ignore") as container:
            if not container.streams.video:
                raise UnreadableError("a file with no moving images")
            yield container
    except faults as error:
        raise UnreadableError(f"not a video, or one that is cut short or damaged ({error.strerror})") from error
