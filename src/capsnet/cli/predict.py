"""`capsnet predict`."""

from itertools import takewhile
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from capsnet.cli.arguments import Device, Json, Reading, is_run, open_runs
from capsnet.cli.output import remark, show_json, show_table
from capsnet.errors import CapsnetError
from capsnet.training.config import given


def predict(
    run: str,
    /,
    *inputs: Annotated[str, Parameter(required=True)],
    out: Path | None = None,
    overwrite: bool = False,
    device: Device = "auto",
    as_json: Json = False,
    reading: Reading = None,
) -> None:
    """Classify new inputs, prepared exactly as the training data was.

    Args:
        run: A run's folder, or its model.safetensors. Several runs answer as an ensemble.
        inputs: Files, folders, tables or arrays.
        out: Write a CSV file with each input's label and every class's length.
        overwrite: Replace that file if it exists.
    """
    from capsnet.files import check_output, write_atomically
    from capsnet.inference.table import prediction_csv
    from capsnet.training.display import Display

    runs = [run, *takewhile(is_run, inputs)]
    paths = list(inputs[len(runs) - 1 :])
    if not paths:
        raise CapsnetError("predict needs a run and then the inputs: capsnet predict RUN INPUT...")
    if out is not None:
        check_output(out, overwrite)
    predictor = open_runs(runs, device)
    with Display() as display:
        found = predictor.predict(paths, progress=display.progress, **(given(reading) if reading else {}))
        display.warn(*found.warnings)
    several, classes = predictor.task == "multi-label", [str(name) for name in predictor.classes]
    if out is not None:
        write_atomically(out, prediction_csv(found, predictor.classes, several))
        remark(f"Wrote {len(found.labels):,} rows to {out}.")
    answers = zip(found.names, found.labels, found.scores.tolist(), strict=True)
    if as_json:
        for name, label, lengths in answers:
            scores = dict(zip(classes, lengths, strict=True))
            show_json({"input": name, "labels" if several else "label": label, "scores": scores})
    elif out is None:
        rows = [
            (
                name,
                ", ".join(f"{one} {lengths[classes.index(str(one))]:.3f}" for one in (label if several else [label])),
            )
            for name, label, lengths in answers
        ]
        show_table([(name, answer or "(none)") for name, answer in rows], indent="")
