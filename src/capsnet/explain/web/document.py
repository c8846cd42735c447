"""One file that explains some inputs, and opens from disk with no server and no network."""

import html
from dataclasses import dataclass, field
from itertools import islice
from numbers import Integral
from typing import Any

import torch

from capsnet.errors import CapsnetError
from capsnet.explain.example import Run, examples_in, open_run
from capsnet.explain.templating import render_with_scripts
from capsnet.explain.view import MOST_LINES
from capsnet.explain.web.detection import detection_page
from capsnet.explain.web.heat import heat_page
from capsnet.explain.web.packing import pack_decoder
from capsnet.explain.web.sections import sections_of
from capsnet.files import PathLike, user_path, write_atomically
from capsnet.inference.predictor import Predictor, task_options
from capsnet.models import CapsuleModel, Detector, Segmenter
from capsnet.models.detection.voting import Voting
from capsnet.models.pose import VotingPose
from capsnet.tasks.classification.finding import for_finding, search_for
from capsnet.tasks.classification.out_of_distribution import CAVEAT
from capsnet.tasks.classification.polarity import inversion_warnings, looks_inverted
from capsnet.tasks.classification.prediction import check_top
from capsnet.tasks.classification.search import Search
from capsnet.tasks.forward import Inputs, Progress
from capsnet.tasks.registry import get_task

_SCRIPTS = (
    "elements",
    "unpack",
    "paint",
    "heat",
    "tree",
    "votes",
    "routing",
    "pose",
    "objects",
    "out_of_distribution",
    "main",
)


@dataclass(frozen=True)
class Page:
    """An interactive page. A notebook shows it in a frame.

    Attributes:
        html: The whole page.
        names: The inputs on it.
        warnings: The inputs that were left out, or that look inverted.
    """

    html: str = field(repr=False)
    names: list[str]
    warnings: list[str]

    def save(self, path: PathLike) -> None:
        write_atomically(user_path(path, "The page"), self.html)

    def _repr_html_(self) -> str:
        frame = 'title="What the capsules saw" sandbox="allow-scripts" style="width: 100%; height: 48rem; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html)}"></iframe>'


def page(
    run: Run,
    inputs: Any,
    *,
    top: int | None = None,
    invert: bool = False,
    limit: int = 16,
    min_score: float | None = None,
    upright: bool = False,
    progress: Progress | None = None,
    **reading: object,
) -> Page:
    """Make the page that `capsnet explain` writes.

    Args:
        run: A predictor, or what `capsnet.load` takes.
        inputs: Paths, PIL images or a batch as an array, as for `Predictor.predict`.
        top: Take this many classes to be present, and draw each by itself.
        invert: Swap dark and light first.
        limit: The most inputs to show.
        min_score: For a detector or a pose model, the score from which an object counts.
        upright: For a pose model: no object is turned.
        progress: It is called with a label, the amount done and the total.
        **reading: How to read the files: the fields of `capsnet.data.DataOptions` that `capsnet predict` takes.

    Returns:
        The page, which a notebook shows and `save` writes.
    """
    predictor = open_run(run, (CapsuleModel, Detector, Segmenter))
    if not isinstance(limit, Integral) or limit < 1:
        raise CapsnetError(f"--limit is {limit!r}, but must be a whole number, 1 or more.")
    task_options(get_task(predictor.task), {}, top=top, invert=invert, min_score=min_score, upright=upright)
    if isinstance(predictor.model, CapsuleModel):
        predictor = for_finding(predictor, min_score, upright)
    if isinstance(predictor.model, Voting):
        return Page(*detection_page(predictor, Inputs(inputs, reading, progress), limit, min_score))
    if not isinstance(predictor.model, CapsuleModel) or predictor.preprocessing.kind == "sentence":
        return Page(*heat_page(predictor, Inputs(inputs, reading, progress), limit, min_score))
    check_top(top, predictor.classes)
    search = search_for(predictor, Inputs(inputs, reading, progress), invert)
    return _classifier_page(predictor, search, top, invert, limit, min_score, progress)


def _classifier_page(
    predictor: Predictor,
    search: Search,
    top: int | None,
    invert: bool,
    limit: int,
    min_score: float | None,
    progress: Progress | None,
) -> Page:
    model, samples, decoder = predictor.model, search.samples, pack_decoder(predictor.model)
    count = min(limit, len(samples))
    inputs, inverted = [], []
    for done, example in enumerate(islice(examples_in(predictor, search, min_score), count), 1):
        inverted.append(looks_inverted(model, example.x))
        notes = inversion_warnings(model, [example.name], inverted[-1], invert)
        inputs.append(sections_of(example, top, frames=decoder is None) | {"notes": notes})
        if progress:
            progress("Explaining", done, count)
    names, left_out = list(samples.names[:count]), list(samples.warnings)
    if count < len(samples):
        left_out.append(f"The page shows the first {count:,} of {len(samples):,} inputs. Raise --limit for more.")
    has_routing = "reason" not in inputs[0]["tree"]
    content = render_with_scripts(
        "explain.html",
        _SCRIPTS,
        title="What the capsules saw" if has_routing else "What the model saw",
        has_routing=has_routing,
        about=_about(predictor, invert),
        warnings=left_out,
        kind=predictor.preprocessing.kind,
        noun=predictor.preprocessing.noun,
        caveat=CAVEAT,
        size=model.input_shape[1:],
        placed=model.geometric,
        finds=isinstance(model, VotingPose),
        data={"decoder": decoder, "inputs": inputs},
    )
    return Page(content, names, [*left_out, *inversion_warnings(model, names, torch.cat(inverted), invert)])


def _about(predictor: Predictor, invert: bool) -> str:
    model = predictor.model
    trained = f", trained on {predictor.trained_on}" * bool(predictor.trained_on)
    shown = f"Inputs are shown at the size that it gets{', and inverted' * invert}."
    return f"The {model.name} model{trained}. {shown}{_channels_shown(model.input_shape)}"


def _channels_shown(shape: tuple[int, ...]) -> str:
    channels = shape[0]
    if len(shape) == 2:
        return f" Only the first {MOST_LINES} of their {channels} channels are drawn." * (channels > MOST_LINES)
    return f" Their {channels} channels are averaged into grey." * (channels not in (1, 3))
