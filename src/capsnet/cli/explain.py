"""`capsnet explain`."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from capsnet.cli.arguments import Device, Invert, Json, Reading, is_run, output_file
from capsnet.cli.output import remark, show, show_json
from capsnet.errors import CapsnetError
from capsnet.files import replacing
from capsnet.settings import given

_PICTURES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".pdf": "pdf", ".svg": "svg"}
_ON_A_SHEET = 800  # pixels


def explain(
    run: str,
    /,
    *inputs: Annotated[str, Parameter(required=True)],
    out: Path = Path("explain.html"),
    overwrite: bool = False,
    top: int | None = None,
    invert: Invert = False,
    upright: bool = False,
    limit: int = 16,
    min_score: float | None = None,
    device: Device = "auto",
    as_json: Json = False,
    reading: Reading = None,
) -> None:
    """Show what a model saw: an interactive page of parts, votes and poses, or a heat map for any model.

    Args:
        run: A run's folder, its model.safetensors, or pretrained:mnist.
        inputs: Files, folders, tables or arrays.
        out: The page, which needs no server; or a .png, .jpg, .pdf or .svg file for a heat map. Default: explain.html.
        overwrite: Replace that file if it exists.
        top: Take this many classes to be present, and draw each by itself.
        upright: For a pose model: no object is turned.
        limit: The most inputs to show. Default: 16.
        min_score: Show the objects that score this or more. Default: the model's own threshold.
    """
    from capsnet.explain import page
    from capsnet.explain.views.heat import heat_maps
    from capsnet.inference.predictor import load
    from capsnet.tasks.classification.finding import for_finding
    from capsnet.tasks.forward import Inputs
    from capsnet.training.display import Display

    if not inputs or is_run(inputs[0]):
        raise CapsnetError("explain needs one run and then the inputs: capsnet explain RUN INPUT...")
    out = output_file(out, overwrite, [run, *inputs])
    predictor, options = load(run, device=device), given(reading) if reading else {}
    predictor = for_finding(predictor, upright=upright)
    if out.suffix.lower() in _PICTURES:
        if top is not None:
            raise CapsnetError(f"--top is for the page, and {out} is a heat map of one answer. Leave it out.")
        warnings: list[str] = []
        maps = heat_maps(predictor, Inputs(list(inputs), options), warnings, invert=invert, min_score=min_score)
        names = _write_heat_maps(maps, out, limit)
        with Display() as display:
            display.warn(*warnings)
        told = {"file": str(out), "inputs": names, "warnings": warnings}
        return show_json(told) if as_json else show(f"Wrote {out}.")
    with Display() as display:
        shown: dict[str, Any] = {"top": top, "invert": invert, "limit": limit, "min_score": min_score}
        made = page(predictor, list(inputs), progress=display.progress, **shown | options)
        display.warn(*made.warnings)
    made.save(out)
    if as_json:
        return show_json({"file": str(out), "inputs": made.names, "warnings": made.warnings})
    return show(f"Wrote {out}. Open it in a browser.")


def _write_heat_maps(maps: Iterator[Any], out: Path, limit: int) -> list[str]:
    """One map at its own size, or several on a sheet."""
    from capsnet.data.targets.drawing import contact_sheet

    first, second, kind = next(maps, None), next(maps, None) if limit > 1 else None, _PICTURES[out.suffix.lower()]
    if first is None or (second is not None and kind == "svg"):
        raise CapsnetError(f"{out} needs one input that can be read. For several, give --out a .png or a .pdf file.")
    with replacing(out) as file:
        if second is None:
            first.figure().savefig(file, format=kind, dpi="figure")
            return [first.name]
        names, tiles = [], []
        for found in islice(chain([first, second], maps), limit):
            names.append(found.name)
            tiles.append(image := found.image())
            image.thumbnail((_ON_A_SHEET, _ON_A_SHEET))
        contact_sheet(names, tiles).save(file, kind)
    if next(maps, None):
        remark(f"The sheet shows the first {limit:,} inputs. Raise --limit for more.")
    return names
