"""Predictions as a CSV file."""

import csv
import io
from collections.abc import Sequence

from capsnet.inference.predictor import Label, Prediction

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001


def prediction_csv(prediction: Prediction, classes: Sequence[Label], several: bool) -> str:
    """A row for each input: its name, its label or labels, and each class's length."""
    separator = next((mark for mark in ";|" if not any(mark in str(name) for name in classes)), "\n")
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["input", "labels" if several else "label", *(f"score_{name}" for name in classes)])
    for name, label, lengths in zip(prediction.names, prediction.labels, prediction.scores.tolist(), strict=True):
        answer = separator.join(map(str, label)) if several else label
        writer.writerow([_inert(name), _inert(answer), *(f"{length:.6f}" for length in lengths)])
    content = text.getvalue()
    return content if content.isascii() else f"\ufeff{content}"  # Excel reads UTF-8 only after this mark


def _inert(cell: Label) -> Label:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    risky = isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r")))
    return f"'{cell}" if risky else cell
