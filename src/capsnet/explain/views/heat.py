"""Heat maps for any model: where in an input its answer comes from."""

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from capsnet.data import Samples
from capsnet.data.dataset.originals import read_whole
from capsnet.data.io.raw import UnreadableError
from capsnet.errors import CapsnetError
from capsnet.explain.example import Run, open_run
from capsnet.explain.occlusion import object_occlusion, occlusion_map, word_weights
from capsnet.explain.view import View, flat_picture, literal, show_sample
from capsnet.formatting import counted
from capsnet.inference.predictor import Predictor, task_options
from capsnet.models import CapsuleModel, Detector, Segmenter
from capsnet.tasks.classification.finding import search_for
from capsnet.tasks.classification.polarity import inversion_warnings, looks_inverted
from capsnet.tasks.detection.prediction import detect_each
from capsnet.tasks.detection.scale import as_tensor
from capsnet.tasks.forward import Inputs
from capsnet.tasks.registry import get_task
from capsnet.tasks.segmentation.cases import in_unit_range, prepared
from capsnet.tasks.segmentation.prediction import segment_each
from capsnet.tasks.segmentation.tiles import foreground

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS, _OPACITY = "coolwarm", 0.75
_DPI, _SHORTEST_SIDE, _KEY_WIDTH, _TITLE_HEIGHT = 100, 400, 130, 36  # the last three in pixels
_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}
_MOST_WORDS = 40


@dataclass(frozen=True, eq=False, repr=False)
class HeatMap(View):
    """An input with the evidence for the model's answer laid over it.

    Attributes:
        name: The input's file, row or number.
        answer: The class, the number of objects, or "foreground".
        input: (C, *size) in 0..1; an image has its original size.
        heat: (*size): above 0 where the input speaks for the answer, and below 0 where it speaks against it.
        measure: What the values of `heat` are.
        words: Of a sentence; `heat` then has a value for each.
    """

    name: str
    answer: str
    input: Tensor
    heat: Tensor
    measure: str = "lead lost when covered"
    words: tuple[str, ...] | None = None

    def image(self) -> Image.Image:
        """The figure as pixels, in which an image has its own size, or a whole multiple of it if it is small."""
        with io.BytesIO() as buffer:
            self.figure().savefig(buffer, format="png", dpi="figure")
            return Image.open(buffer).convert("RGB")

    def _draw(self, figure: "Figure") -> None:
        if self.words is None:
            self._draw_overlay(figure)
        else:
            self._draw_words(figure, self.words[:_MOST_WORDS])

    def _draw_overlay(self, figure: "Figure") -> None:
        height, width = self.input.shape[-2:] if self.input.ndim > 2 else (300, 700)
        zoom = max(1, -(-_SHORTEST_SIDE // max(height, width)))
        height, width, scale = height * zoom, width * zoom, max(1, max(height, width) / 900)
        across, down = width + round(_KEY_WIDTH * scale), max(height, 200) + round(_TITLE_HEIGHT * scale)
        figure.set(layout_engine="none", dpi=_DPI * scale, size_inches=(np.array([across, down]) + 0.01) / _DPI / scale)
        axes = figure.add_axes((0, 0, width / across, height / down))
        shown = show_heat(axes, self.input, self.heat)
        axes.set_box_aspect(height / width)
        axes.set_axis_off()
        axes.set_title(f"Evidence for {literal(self.answer)}{shown}", fontsize=11, loc="left")
        key = figure.add_axes(((width + 14 * scale) / across, 0.08, 16 * scale / across, 0.76))
        add_colour_key(key, float(self.heat.abs().max()), self.measure)
        if self.heat.min() >= 0:
            key.set_ylim(50, -0.5)

    def _draw_words(self, figure: "Figure", words: tuple[str, ...]) -> None:
        from matplotlib import colormaps

        figure.set_size_inches(6, 1.2 + 0.25 * len(words))
        axes, weights = figure.add_subplot(), self.heat[: len(words)].numpy()
        colours = colormaps[_COLOURS](np.where(weights > 0, 1.0, 0.0))
        axes.barh(range(len(words)), weights, color=colours, tick_label=list(map(literal, words)))
        axes.invert_yaxis()
        axes.set(title=f"Evidence for {literal(self.answer)}", xlabel=self.measure)


def show_heat(axes: "Axes", sample: Tensor, heat: Tensor) -> str:
    """Draw a sample under a heat map of any size. Of a volume it draws the hottest slice, and says which."""
    from matplotlib import colormaps

    heat, shown = _resized(heat / heat.abs().max().clamp(min=1e-12), sample.shape[1:]), ""
    if heat.ndim == 3:
        at = int(heat.flatten(1).sum(1).argmax())
        sample, heat, shown = sample[:, at], heat[at], f", slice {at + 1} of {len(heat)}"
    colours = colormaps[_COLOURS](0.5 + torch.atleast_2d(heat).sign().numpy() / 2, bytes=True)[..., :3] / np.float32(
        255
    )
    opacity = _OPACITY * torch.atleast_2d(heat).abs().numpy()[..., None]
    if sample.ndim == 2:
        show_sample(axes, sample)
        axes.imshow(np.dstack([colours, opacity]), extent=(0, 1, 1, 0), aspect="auto")
    else:
        picture = np.atleast_3d(flat_picture(sample.numpy()))
        axes.imshow((picture + opacity * (colours - picture)).clip(0, 1), interpolation="nearest")
        axes.set(xticks=[], yticks=[])
    return shown


def add_colour_key(axes: "Axes", largest: float | None = None, measure: str = "") -> None:
    """The tints of `show_heat` over grey. Without `largest`, it serves maps that each have their own scale."""
    show_heat(axes, torch.full((1, 101, 1), 0.6), torch.linspace(1, -1, 101).unsqueeze(1))
    ends = ("", "") if largest is None else (f"\n+{largest:.2g}", f"\n−{largest:.2g}")
    axes.set_aspect("auto")
    axes.yaxis.tick_right()
    axes.yaxis.set_label_position("right")
    axes.set_yticks([0, 50, 100], [f"for{ends[0]}", "0", f"against{ends[1]}"], fontsize=8)
    axes.set_ylabel(measure, fontsize=8)


def heat_map(
    run: Run, sample: Any, *, invert: bool = False, min_score: float | None = None, **reading: object
) -> HeatMap:
    """Show which regions of an input, or which words of a sentence, the answer of any model rests on.

    A classifier's or a detector's map is found by covering each region in turn (occlusion). A segmenter's is its
    probability that a pixel is not background.

    Args:
        run: A predictor, or what `capsnet.load` takes.
        sample: One input, as for `predict`.
        invert: Swap dark and light first.
        min_score: For a detector, the score from which an object counts.
        **reading: The fields of `capsnet.data.ReadingOptions`.

    Returns:
        The map. Its `image()` is the overlay with a colour key, and `figure()` gives the same for saving as PDF.
    """
    found = list(islice(heat_maps(run, Inputs(sample, reading), [], invert=invert, min_score=min_score), 2))
    if len(found) != 1:
        raise CapsnetError("A heat map is of one input, and got several or none. Give one.")
    return found[0]


def heat_maps(
    run: Run, inputs: Inputs, warnings: list[str], *, invert: bool = False, min_score: float | None = None
) -> Iterator[HeatMap]:
    """A map for each input in turn. What there is to say about the inputs is added to `warnings` on the way."""

    def noted(parts: Iterator[Any]) -> Iterator[Any]:
        for part in parts:
            warnings.extend(part.warnings)
            yield part

    predictor = open_run(run, (CapsuleModel, Detector, Segmenter))
    task_options(get_task(predictor.task), {}, invert=invert, min_score=min_score)
    if isinstance(predictor.model, Detector):
        for found in (found for part in noted(detect_each(predictor, inputs, min_score)) for found in part.pictures):
            x, heat = as_tensor(found.picture), object_occlusion(predictor.model, found.picture, found.rows)
            answer = counted(len(found.rows), "object")
            yield HeatMap(found.name, answer, x, _resized(heat, x.shape[1:]), "score lost when covered")
    elif isinstance(predictor.model, Segmenter):
        for given, case, _ in (case for part in noted(segment_each(predictor, inputs)) for case in part.cases):
            model, x = predictor.model, torch.from_numpy(np.array(case.values, np.float32))
            heat = torch.from_numpy(foreground(model, prepared(model, case, predictor.preprocessing), x.shape[1:]))
            x = (x - x.min()) / (x.max() - x.min()).clamp(min=1e-30)
            yield HeatMap(given.name, "foreground", x, heat / 255, "probability")
    else:
        yield from _of_classifier(predictor, inputs, invert, warnings)


def _of_classifier(predictor: Predictor, inputs: Inputs, invert: bool, warnings: list[str]) -> Iterator[HeatMap]:
    model, made, multi_label = predictor.model, predictor.preprocessing, predictor.thresholds is not None
    search = search_for(predictor, inputs, invert)
    warnings.extend(search.samples.warnings)
    for index, name in enumerate(search.samples.names):
        x = search.best_look(index)[0]
        warnings.extend(inversion_warnings(model, [name], looks_inverted(model, x), invert))
        if made.kind == "sentence":
            words, weights, winner = word_weights(model, x, multi_label)
            yield HeatMap(
                name, str(predictor.classes[winner]), x[0].cpu(), weights, "lead lost without it", tuple(words)
            )
            continue
        heat, winner = occlusion_map(model, x, multi_label)
        shown = _original(search.samples, index) if made.kind == "picture" else x[0].float().cpu()
        yield HeatMap(name, str(predictor.classes[winner]), shown, _resized(heat, shown.shape[1:]))


def _original(samples: Samples, index: int) -> Tensor:
    """An image at its own size and in its own colours. A row of a table, or a file in an archive, is shown as read."""
    made = samples.preprocessing
    with suppress(UnreadableError):
        values = read_whole(samples.item(index), replace(made, shape=(3, *made.shape[1:]))).values
        if values.shape[1:] == tuple(samples.original_sizes[index]) and not made.pads(values.shape[1:]):
            return in_unit_range(values, made).clamp(0, 1)
    return samples.take([index])[0]


def _resized(heat: Tensor, size: tuple[int, ...]) -> Tensor:
    return functional.interpolate(heat[None, None], tuple(size), mode=_MODES[heat.ndim])[0, 0]
