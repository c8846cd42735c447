"""The page of a model that has no interactive views: a heat map of each input, or its words marked by their weight."""

from itertools import islice

from capsnet.explain.templating import photo_image, render
from capsnet.explain.views.heat import HeatMap, heat_maps
from capsnet.inference.predictor import Predictor
from capsnet.tasks.forward import Inputs

_LARGEST_SIDE = 1200


def heat_page(
    predictor: Predictor, inputs: Inputs, limit: int, min_score: float | None
) -> tuple[str, list[str], list[str]]:
    """The page, the names of its inputs, and warnings."""
    warnings: list[str] = []
    entries = [_entry(one) for one in islice(heat_maps(predictor, inputs, warnings, min_score=min_score), limit + 1)]
    warnings += [f"The page shows the first {limit:,} inputs. Raise --limit for more."] * (len(entries) > limit)
    content = render("heat.html", predictor=predictor, entries=entries[:limit], warnings=warnings)
    return content, [str(entry["name"]) for entry in entries[:limit]], warnings


def _entry(found: HeatMap) -> dict[str, object]:
    entry: dict[str, object] = {"name": found.name, "answer": found.answer, "measure": found.measure}
    if found.words is not None:
        shares = found.heat / found.heat.abs().max().clamp(min=1e-12)
        return entry | {"words": list(zip(found.words, found.heat.tolist(), shares.tolist(), strict=True))}
    image = found.image()
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    return entry | {"image": photo_image(image)}
