"""One input and the model's answer to it, from which the views are made."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from capsnet.data.dataset.samples import Samples
from capsnet.errors import CapsnetError
from capsnet.explain.layers import Layer, trace_layers
from capsnet.explain.parts import Parts, find_parts, geometric_parts
from capsnet.explain.view import UnavailableError
from capsnet.files import PathLike
from capsnet.inference.predictor import Ensemble, Predictor, load
from capsnet.models import CapsuleModel
from capsnet.models.pose import VotingPose
from capsnet.models.pose.objects import Objects
from capsnet.nn.geometric.poses import Placed
from capsnet.tasks.base import Label
from capsnet.tasks.classification.finding import listed, search_for
from capsnet.tasks.classification.out_of_distribution import present_classes
from capsnet.tasks.classification.polarity import inversion_warnings, looks_inverted
from capsnet.tasks.classification.prediction import check_finite
from capsnet.tasks.classification.search import Search, picture_placements
from capsnet.tasks.forward import Inputs, batch_size

Run = Predictor | PathLike

_MOST_CLASSES = 10
_MOST_CLASSES_IF_LARGE, _LARGE_INPUT = 5, 2**15  # each class costs backward passes


@dataclass(eq=False)
class Example:
    predictor: Predictor
    name: str
    x: Tensor  # (1, C, *size), on the model's device. Only for the pose model can the size differ from the input shape
    fitted: Tensor  # x in the model's input shape
    find_parts: Callable[[], Parts]  # shared by a page's inputs, so that it is done once
    original_size: tuple[int, ...]
    min_score: float | None = None

    def __post_init__(self) -> None:
        with torch.no_grad():
            self.output = self.model.eval()(self.x)
        self.lengths = self.output.lengths[0].float().cpu()
        check_finite(self.lengths)
        self.ranking: list[int] = self.lengths.argsort(descending=True, stable=True).tolist()

    @property
    def model(self) -> CapsuleModel:
        return self.predictor.model

    @property
    def sample(self) -> Tensor:
        return self.x[0].float().cpu()

    @property
    def shown(self) -> list[int]:
        """The classes that the views compare: the longest few, in the model's order."""
        return sorted(self.ranking[: _MOST_CLASSES if self.x.numel() <= _LARGE_INPUT else _MOST_CLASSES_IF_LARGE])

    def answer(self, top: int | None, thresholds: Sequence[float] | None) -> list[int]:
        """The `top` longest classes, or else those that are present."""
        present = present_classes(self.lengths.unsqueeze(0), thresholds)[0]
        return self.ranking[:top] if top else [index for index in self.ranking if present[index]]

    @cached_property
    @torch.no_grad()
    def objects(self) -> list[tuple[int, Tensor]] | None:
        """What `predict` lists, each as its class and the class capsules (J, E) that it alone would give."""
        if not isinstance(model := self.model, VotingPose):
            return None
        found = model.search(self.x)[0]
        return [
            (index, model.capsules(Objects(*(part[:, candidate, None] for part in found)))[0])
            for _, candidate, index in listed(model, found, self.min_score).tolist()
        ]

    def placement(self, capsule: Tensor) -> list[float]:
        """The angle, x, y and scale that `predict` gives for a pose model's capsule (E,)."""
        poses = Placed.from_capsules(capsule[None, None]).poses
        return picture_placements(self.predictor, poses, self.x.shape[2:], np.array([self.original_size]))[
            0, 0
        ].tolist()

    def labels(self, classes: list[int]) -> tuple[Label, ...]:
        return tuple(self.predictor.classes[index] for index in classes)

    @cached_property
    def layers(self) -> list[Layer]:
        with torch.no_grad():
            layers = trace_layers(self.model, self.x)
        if layers[-1].output.shape[1] != self.model.num_classes or len(layers[-1].children) != 1:
            raise UnavailableError("This model's last routing layer does not give its class capsules.")
        return layers

    @cached_property
    def parts(self) -> Parts:
        return (
            geometric_parts(self.model, self.layers[0], self.x.shape[2:]) if self.model.geometric else self.find_parts()
        )

    def require_decoder(self) -> None:
        if self.model.decoder is None:
            raise UnavailableError(
                "This model has no decoder for its class capsules, so it cannot draw what one holds."
            )

    @torch.no_grad()
    def draw(self, poses: Tensor, classes: list[int]) -> Tensor:
        """One class capsule of each of poses (N, J, E), drawn by itself."""
        size = {"size": self.x.shape[2:]} if self.model.geometric else {}  # a user's own `decode` may take none
        return self.model.decode(poses.to(self.x), torch.tensor(classes, device=self.x.device), **size).float().cpu()


def open_run(run: Run, explainable: tuple[type, ...] = (CapsuleModel,)) -> Predictor:
    if isinstance(run, Ensemble | list | tuple):
        raise CapsnetError("An explanation is of one model, and this is several. Give one of the ensemble's members.")
    predictor = run if isinstance(run, Predictor) else load(run)
    if not isinstance(predictor.model, explainable):
        raise UnavailableError(f"The {predictor.model.name} model has no class capsules to explain. Use predict.")
    if predictor.preprocessing.kind == "sentence" and explainable == (CapsuleModel,):
        raise UnavailableError("This view draws its input, and the model reads text. Use explain.heat_map.")
    return predictor


def examples_in(predictor: Predictor, search: Search, min_score: float | None = None) -> Iterator[Example]:
    parts = cache(partial(find_parts, predictor.model))
    for index, name in enumerate(search.samples.names):
        x = search.best_look(index)[0]
        size = tuple(search.samples.original_sizes[index].tolist())
        yield Example(predictor, name, x, search.samples.take([index]).to(x), parts, size, min_score)


def load_example(run: Run, sample: Any, invert: bool, reading: dict[str, object]) -> Example:
    """The start of every public function that explains one input."""
    predictor = open_run(run)
    search = search_for(predictor, Inputs(sample, reading), invert)
    samples = search.samples
    if len(samples) != 1:
        raise CapsnetError(f"This view is of one input, and got {len(samples):,}. Give one, or use explain.page.")
    example = next(examples_in(predictor, search))
    warn_about_inputs(example.model, samples, invert, stacklevel=4)
    return example


def warn_about_inputs(model: CapsuleModel, samples: Samples, invert: bool, stacklevel: int) -> None:
    """A view has no field for the inputs that were left out or look inverted, so Python's warnings tell of them."""
    batches = torch.arange(len(samples)).split(batch_size(model))
    suspect = torch.cat([looks_inverted(model, samples.take(indices)) for indices in batches])
    for warning in [*samples.warnings, *inversion_warnings(model, samples.names, suspect, invert)]:
        warnings.warn(warning, stacklevel=stacklevel)
