"""The pages' templates, in which users' text is always escaped, and the images that go into them."""

import base64
import hashlib
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from capsnet import formatting as text
from capsnet.explain.view import BLUE, GREY, MOST_LINES, ORANGE, PURPLE, flat_image

_LARGEST_SIDE = 256  # of a sample
_LOADER = jinja2.PackageLoader("capsnet.explain")
_TEMPLATES = jinja2.Environment(
    loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters["sha256"] = lambda text: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(text=text, **values)


def template_at(path: Path) -> jinja2.Template:
    """A template from elsewhere, for a page to include."""
    return _TEMPLATES.from_string(path.read_text("utf-8"))


def render_with_scripts(template: str, scripts: Sequence[str], **values: object) -> str:
    """A page that lets these scripts run, by their hash, and no other. Browsers hash a script with plain line ends."""
    script = "\n".join(_LOADER.get_source(_TEMPLATES, f"scripts/{name}.js")[0] for name in scripts)
    return render(template, script=script.replace("\r\n", "\n"), **values)


def data_address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def photo_image(image: Image.Image, format: str = "jpeg") -> str:
    buffer = io.BytesIO()
    image.save(buffer, format, quality=88)
    return data_address(f"image/{format}", buffer.getvalue())


def sample_image(sample: ArrayLike) -> str:
    """A signal as lines, an image as itself, a volume as its middle slice. Values lie in 0..1."""
    values = np.asarray(sample)
    if values.ndim == 2:
        return _signal_image(values)
    image = Image.fromarray((flat_image(values) * 255).round().astype(np.uint8))
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    return photo_image(image, "png")


def confusion_image(confusion: ArrayLike) -> str:
    """One pixel a cell, the more opaque the larger its share of the row."""
    shares = np.divide(confusion, np.sum(confusion, 1, keepdims=True).clip(min=1))
    image = Image.new("RGBA", shares.shape, BLUE)
    image.putalpha(Image.fromarray((np.sqrt(shares) * 255).astype(np.uint8)))
    return photo_image(image, "png")


def curve_image(history: list[dict[str, Any]], lines: dict[str, str], kept: int) -> str:
    """The entries of `history` that `lines` names, by epoch. Importing Matplotlib would take a tenth of a short run."""
    epochs = [record["epoch"] for record in history]
    values = np.array([[record[key] for record in history] for key in lines], float)
    known = values[np.isfinite(values)].tolist() or [0]
    slack = 0 if min(known) < max(known) else 0.01 * (abs(known[0]) or 1)  # a flat line goes in the middle
    heights = _ticks(min(known) - slack, max(known) + slack)

    def across(epoch: float) -> float:
        return round(float(np.interp(epoch, (epochs[0], epochs[-1]), (76, 440))), 1)

    def down(value: float) -> float:
        return round(float(np.interp(value, (heights[0], heights[-1]), (216, 28))), 1)

    points = [[(across(x), down(y)) for x, y in zip(epochs, own, strict=True) if np.isfinite(y)] for own in values]
    svg = render(
        "curve.svg",
        grey=GREY,
        heights=[(f"{value:.6g}", down(value)) for value in heights],
        epochs=[(f"{epoch:.0f}", across(epoch)) for epoch in _ticks(epochs[0], epochs[-1]) if epoch in epochs],
        kept=across(kept),
        lines=zip(lines.values(), (ORANGE, BLUE)[-len(lines) :], points, strict=True),
    )
    return data_address("image/svg+xml", svg.encode())


def _ticks(low: float, high: float) -> list[float]:
    """A few round values, from `low` or less to `high` or more."""
    least = max(high - low, 1e-4 * max(abs(high), 1e-3)) / 5
    unit = 10 ** math.floor(math.log10(least))
    step = next(unit * times for times in (1, 2, 5, 10) if unit * times >= least)
    return [round(number * step, 12) for number in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _signal_image(channels: np.ndarray) -> str:
    lines = []
    for values, colour in zip(channels[:MOST_LINES], (BLUE, ORANGE, GREY, PURPLE), strict=False):
        heights = 95 - 90 * values[:: max(1, len(values) // 500)].clip(-0.05, 1.05)
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(np.linspace(0, 100, len(heights)), heights, strict=True))
        lines.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 100 100">{"".join(lines)}</svg>'
    return data_address("image/svg+xml", svg.encode())
