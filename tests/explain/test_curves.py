import base64
import math
from xml.etree import ElementTree

import pytest

from capsnet.explain.templating import curve_image


def drawn(values):
    """The chart's texts, and the height of each point from the top."""
    history = [{"epoch": epoch, "loss": value} for epoch, value in enumerate(values, 1)]
    svg = ElementTree.fromstring(base64.b64decode(curve_image(history, {"loss": "a <b>"}, 1).partition(",")[2]))
    texts = {text.text: float(text.get("y")) - 4 for text in svg.iterfind("{*}text")}
    return texts, [float(point.get("cy")) for point in svg.iterfind("{*}circle")]


def test_points_lie_level_with_their_values_on_the_axis():
    texts, heights = drawn([0.8, 0.2, 0.6])
    assert heights == pytest.approx([texts["0.8"], texts["0.2"], texts["0.6"]])
    assert "a <b>" in texts


@pytest.mark.parametrize(("values", "count"), [([0], 1), ([1, 1], 2), ([None, 2e9, math.nan, -1e-9], 2), ([None], 0)])
def test_flat_and_missing_values_are_drawn_within_the_chart(values, count):
    heights = drawn(values)[1]
    assert len(heights) == count
    assert all(22 < height < 222 for height in heights)
