"""A run's report.html: one page that needs no server and no network."""

from typing import Any, NamedTuple

import jinja2
import numpy as np

from capsnet import text

_MOST_CLASSES_IN_TABLE = 30


class Example(NamedTuple):
    sample: np.ndarray
    reconstruction: np.ndarray
    truth: str
    answer: str


def run_report(
    title: str, description: list[str], history: list[dict[str, Any]], results: dict[str, Any], examples: list[Example]
) -> str:
    from capsnet.explain.pictures import confusion_image, curve_image, sample_image  # Matplotlib is slow to import

    scores = results["test"] or results["val"]
    headline = "map" if "map" in scores else "balanced_accuracy"
    losses = {"train_loss": "training, with reconstruction", "val_loss": "validation, margin only"}
    confusion = np.array(scores.get("confusion", []))
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("capsnet.explain"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("run.html").render(
        title=title,
        description=description,
        results=results,
        scores=scores,
        split="test" if results["test"] else "validation",
        headline=headline,
        loss_curve=curve_image(history, losses, results["best_epoch"]),
        score_curve=curve_image(history, {f"val_{headline}": "validation"}, results["best_epoch"]),
        confusion_picture=confusion_image(confusion) if len(confusion) > _MOST_CLASSES_IN_TABLE else None,
        examples=examples,
        sample_image=sample_image,
        text=text,
    )
