"""Detection that knows where the animals were: it looks only around them, and tells the detector what to expect."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from capsnet.data.store import Array
from capsnet.data.targets import boxes
from capsnet.data.targets.boxes import ANGLE, KEYPOINTS, LENGTH, SCORE, WIDTH
from capsnet.tasks import ImageObjects, ObjectFinder
from capsnet.tasks.mosaic import boxes_around, grown, packed
from capsnet.tasks.workers import Workers
from capsnet.tracking.motion import Linker, Links, Motion, shifted, usual_size

_WEAKEST = 0.5  # of the model's threshold: such detections may continue a track
_CELLS = 4  # to an animal's size
_REACH, _MARGIN = 2, 3  # cells around an expected place in which its animal may be, and which the detector needs to see
_CROWDED = 0.5  # sizes between two animals, from which their votes may make one peak
_SWEEP = 16  # frames, after which the whole image is searched again
_EXPECTED_FOR = 5  # frames in which a hidden animal is still looked for at its place
_AHEAD = 2  # frames that are searched while an earlier one is linked


class Frame(NamedTuple):
    number: int
    image: Image.Image
    name: str


class Search:
    """Finds and links the animals of one frame after another.

    Args:
        finder: The detector.
        count: The number of animals, if it is known. The whole image is searched only when one is missing.
        motion: From earlier frames. Otherwise it is measured from the first animals that are seen.
        for_tracklets: Follow weak detections too, and only briefly, since the identities are decided later.
    """

    def __init__(self, finder: ObjectFinder, count: int | None, motion: Motion | None, for_tracklets: bool) -> None:
        self.finder, self.count, self.for_tracklets = finder, count, for_tracklets
        self.least, self.coming = _WEAKEST * finder.threshold, 0  # the frame that is linked next
        self.linker = self._linker(motion) if motion else None

    def step(self, frame: Frame) -> tuple[ImageObjects, Links]:
        found, is_whole = self._first_search(frame, self._places(frame.number))
        again = self._second_search(frame, found, is_whole)
        return self._linked(frame, again() if again else found)

    def steps(self, frames: Iterable[Frame]) -> Iterator[tuple[Frame, ImageObjects, Links]]:
        """The same on all cores. It reads a few frames ahead, whose places are thus expected from a little earlier."""
        with Workers(self.finder.device, _AHEAD) as workers:
            searches = ((frame, self._places(frame.number)) for frame in frames)
            for frame, found, is_whole in workers.map(lambda job: (job[0], *self._first_search(*job)), searches):
                again = self._second_search(frame, found, is_whole)
                yield frame, *self._linked(frame, workers.run(again) if again else found)

    def _places(self, frame: int) -> Array | None:
        """Where the animals are expected, if that is known of all."""
        expected = self._expected(frame)
        return expected if self.count and frame % _SWEEP and len(expected) >= self.count else None

    def _first_search(self, frame: Frame, places: Array | None) -> tuple[ImageObjects, bool]:
        """Around the places or else in the whole image, and whether it was the whole."""
        found = (
            None if places is None or not self.linker else self._around(places, frame.image, self.linker.motion.size)
        )
        in_all = found or self.finder.find(frame.image, self.least)
        return self.finder.in_region(in_all, frame.image, frame.name), found is None

    def _second_search(self, frame: Frame, found: ImageObjects, was_whole: bool) -> Callable[[], ImageObjects] | None:
        """If an animal is missing, and more might be found. Those that touch are then named to the detector."""
        expected = self._expected(frame.number)
        # A reflection can make up the count, so a search of parts must also find all that were being followed.
        wanted = (self.count or len(expected)) if was_whole else max(self.count or 0, len(expected))
        if not self.linker or (found.rows[:, SCORE] >= self.finder.threshold).sum() >= wanted:
            return None
        reach = _CROWDED * self.linker.motion.size
        crowded = expected[np.unique(KDTree(expected[:, :ANGLE]).query_pairs(reach, output_type="ndarray"))]
        return partial(self._with_help, frame, crowded, reach) if len(crowded) or not was_whole else None

    def _with_help(self, frame: Frame, crowded: Array, reach: float) -> ImageObjects:
        found = self.finder.find(frame.image, self.least, crowded if len(crowded) else None)
        found = found.take(~_are_repeats(found.rows, reach)) if len(crowded) else found
        return self.finder.in_region(found, frame.image, frame.name)

    def _linked(self, frame: Frame, found: ImageObjects) -> tuple[ImageObjects, Links]:
        self.coming = frame.number + 1
        if not self.linker:
            if not len(sure := found.rows[found.rows[:, SCORE] >= self.finder.threshold]):
                return found.take(slice(0)), Links(np.empty(0, int), np.empty(0, bool))
            self.linker = self._linker(Motion(self.finder.legend.symmetry, usual_size(sure), frame.image.size))
        return found, self.linker.link(found.rows, frame.number)

    def _linker(self, motion: Motion) -> Linker:
        if self.for_tracklets:
            return Linker(motion, self.least, patience=_EXPECTED_FOR)
        return Linker(motion, self.finder.threshold, self.count)

    def _expected(self, frame: int) -> Array:
        if not (self.linker and (ends := self.linker.ends)):
            return np.empty((0, KEYPOINTS))
        is_followed = (self.coming - ends.frames <= _EXPECTED_FOR) & (ends.rows[:, SCORE] >= self.finder.threshold)
        return ends.take(np.flatnonzero(is_followed)).expected(frame)[:, :KEYPOINTS]

    def _around(self, expected: Array, image: Image.Image, size: float) -> ImageObjects | None:
        """From a mosaic of the stretches around the expected places; None if that would save little.

        Weak detections are left out: they matter only when an animal is missing, which brings a second search.
        """
        cell = math.ceil(size / _CELLS)
        near = np.zeros((-(-image.height // cell), -(-image.width // cell)), bool)
        near[_cells_of(expected, cell, near)] = True
        near = grown(near, _REACH)
        crops = np.minimum(cell * boxes_around(grown(near, _MARGIN)), image.size * 2)
        places = packed(crops[:, 2:] - crops[:, :2])
        shifts = places - crops[:, :2]
        if math.prod(extent := (crops[:, 2:] + shifts).max(0).tolist()) > 0.6 * image.width * image.height:
            return None
        mosaic = Image.new(image.mode, extent, image.getpixel((0, 0)))
        for crop, place in zip(crops.tolist(), places.tolist(), strict=True):
            mosaic.paste(image.crop(crop), place)
        found = self.finder.find(mosaic)
        centres = found.rows[:, None, :ANGLE]
        within = ((centres >= places) & (centres < crops[:, 2:] + shifts)).all(-1)
        found = _moved(found, -shifts[within.argmax(1)])
        return found.take(within.any(1) & near[_cells_of(found.rows, cell, near)])


def _cells_of(rows: Array, cell: int, grid: Array) -> tuple[Array, ...]:
    return tuple((rows[:, ANGLE - 1 :: -1] // cell).astype(int).clip(0, np.subtract(grid.shape, 1)).T)


def _are_repeats(rows: Array, reach: float) -> Array:
    """Whether each lies along a better one, as when an expected animal is found without that help too."""
    better, worse = KDTree(rows[:, :ANGLE]).query_pairs(reach, output_type="ndarray").T
    axes = boxes.directions(rows)
    offsets = np.abs(np.einsum("kij,kj->ki", axes[better], rows[worse, :ANGLE] - rows[better, :ANGLE]))
    is_along = np.abs((axes[better, 0] * axes[worse, 0]).sum(1)) > 0.9
    is_near = (offsets < rows[better][:, [LENGTH, WIDTH]] * (0.25, 0.45)).all(1)
    return np.isin(np.arange(len(rows)), worse[is_along & is_near])


def _moved(found: ImageObjects, shifts: Array) -> ImageObjects:
    found = found._replace(rows=shifted(found.rows, shifts))
    if found.outlines is None:
        return found
    from shapely.affinity import translate

    outlines = found.outlines.copy()
    outlines[:] = [one and translate(one, *shift) for one, shift in zip(outlines, shifts, strict=True)]
    return found._replace(outlines=outlines)
