"""`capsnet predict`."""

from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from capsnet.cli.arguments import Device, Invert, Json, Reading, is_run, open_runs, output_file, output_folder
from capsnet.cli.output import remark, show, show_json
from capsnet.errors import CapsnetError, unknown_name
from capsnet.formatting import counted
from capsnet.settings import given


def predict(
    run: str,
    /,
    *inputs: Annotated[str, Parameter(required=True)],
    out: Path | None = None,
    format: str | None = None,
    overwrite: bool = False,
    min_score: float | None = None,
    top: int | None = None,
    invert: Invert = False,
    upright: bool = False,
    device: Device = "auto",
    as_json: Json = False,
    reading: Reading = None,
) -> None:
    """Answer for new inputs, prepared exactly as the training data was.

    Args:
        run: A run's folder, its model.safetensors, or pretrained:mnist. Several runs answer as an ensemble.
        inputs: Files, folders, tables or arrays. A detector takes videos too.
        out: Write the answers here. For a classifier it is a CSV file with each input's label and every class's length.
            For a detector it is a .csv, .jsonl or .json (COCO) file, or a folder for the images with objects drawn.
            For segmentation it is a folder for the masks.
        format: What to write to --out: for a detector csv, json, coco, yolo or images, by default as the name says;
            for segmentation masks (the default) or overlays.
        overwrite: Replace what --out names if it exists.
        min_score: Keep the objects that score this or more. Default: the model's own threshold.
        top: Name this many classes for each input, the longest capsule first.
        upright: For a pose model: no object is turned, so that a 6 cannot be a 9.
    """
    from capsnet.inference.predictor import predict_in_parts
    from capsnet.tasks.registry import get_task
    from capsnet.training.display import Display

    runs = [run, *takewhile(is_run, inputs)]
    paths = list(inputs[len(runs) - 1 :])
    if not paths:
        raise CapsnetError("predict needs a run and then the inputs: capsnet predict RUN INPUT...")
    if format is not None and out is None:
        raise CapsnetError("--format says what to write to --out. Pass --out too.")
    predictor = open_runs(runs, device)
    task, trained, count = get_task(predictor.task), predictor.members[0], 0
    options = (given(reading) if reading else {}) | {"top": top, "invert": invert, "min_score": min_score}
    options["upright"] = upright
    with ExitStack() as stack:
        if out is not None:
            format = format or task.format_of(out)
            if format not in task.formats:
                raise unknown_name("format", format, task.formats)
            out = (output_folder if task.formats[format] else output_file)(out, overwrite, [run, *inputs])
            write = stack.enter_context(task.writer(trained, out, format))
        display = stack.enter_context(Display())
        for found in predict_in_parts(predictor, paths, display.progress, **options):
            display.warn(*found.warnings)
            count += len(found.names)
            if out is not None:
                write(found)
            with display.paused():
                if as_json:
                    for record in task.records(trained, found):
                        show_json(record)
                elif out is None:
                    show(*task.prediction_lines(trained, found))
            display.say(*task.prediction_remarks(found))
    if out is not None:
        remark(f"Wrote the answers for {counted(count, 'input')} to {out}.")
