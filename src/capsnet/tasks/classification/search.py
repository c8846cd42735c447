"""How new inputs are shown to a classifier. Most see each once, at their own size; a pose model searches further."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsnet.data import Samples
from capsnet.data.preprocess.preprocessing import Preprocessing
from capsnet.data.store import Array
from capsnet.nn import CapsuleOutput
from capsnet.tasks.classification.hints import draw_classes, inverted, mean_squared_error, present_classes
from capsnet.tasks.forward import Inputs, TrainedModel, batch_size, evaluating, input_batches
from capsnet.tasks.results import Record

_FAMILIAR_SHARE = 0.99  # of the validation samples lie at or under the threshold
_MOST_SAMPLES = 2000


class Viewing(NamedTuple):
    """Neighbouring inputs as the model was shown them, and its answer."""

    rows: list[int]
    x: Tensor
    output: CapsuleOutput
    candidates: Any = None  # from a model that lists objects


class Search:
    """The inputs, read for a trained model. With `invert`, dark and light are swapped."""

    def __init__(self, trained: TrainedModel, inputs: Inputs, invert: bool = False) -> None:
        self.trained, self.model, self.inputs = trained, evaluating(trained.model), inputs
        self.edit = self._inverted if invert else None
        self.samples = inputs.read(self._preprocessing(), self.edit)

    def batches(self) -> Iterator[Viewing]:
        """All inputs, in order."""
        for rows in self._batch_rows():
            yield self.view(rows)
            if self.inputs.progress:
                self.inputs.progress("Scoring", rows[-1] + 1, len(self.samples))

    @torch.no_grad()
    def view(self, rows: list[int]) -> Viewing:
        """One input, or the rows of one batch."""
        x = self.samples.take(rows).to(self.model.input_mean)
        return Viewing(rows, x, self.model(x))

    def capsules(self, viewing: Viewing) -> Tensor:
        """The class capsules, as they lie in the model's input shape."""
        return viewing.output.poses

    def placements(self, capsules: Tensor) -> dict[str, Tensor] | None:
        """The angle, x, y and scale, each (N, J), that the `capsules` of all inputs hold, if they hold any."""
        return None

    def objects(self, viewing: Viewing) -> list[list[Record]]:
        """Each input's objects, as `predict --json` prints them, if the model lists any."""
        return []

    def compared(self, viewing: Viewing) -> tuple[Tensor, Tensor]:
        """What is to be reconstructed, and its reconstruction."""
        return self.reconstructed(self.trained, viewing.x, viewing.output)

    @staticmethod
    @torch.no_grad()
    def reconstructed(trained: TrainedModel, x: Tensor, output: CapsuleOutput) -> tuple[Tensor, Tensor]:
        """The same for any batch, and the model's output for it."""
        if trained.thresholds is None:
            return x, trained.model.decode(output.poses, output.lengths.argmax(1))
        return x, draw_classes(trained.model, x, output.poses, present_classes(output.lengths, trained.thresholds))

    @classmethod
    @torch.no_grad()
    def error_threshold(cls, trained: TrainedModel, val: Samples) -> float | None:
        """The reconstruction error that nearly all validation samples stay within; None without those or a decoder."""
        if trained.model.decoder is None or not val:
            return None
        chosen = val.subset(np.linspace(0, len(val) - 1, min(len(val), _MOST_SAMPLES)).astype(np.int64))
        pairs = (cls.reconstructed(trained, x, trained.model(x)) for x in input_batches(trained.model, chosen))
        errors = torch.cat([mean_squared_error(*pair).cpu() for pair in pairs])
        threshold = float(errors.quantile(_FAMILIAR_SHARE, interpolation="higher"))
        return threshold if math.isfinite(threshold) else None

    def _preprocessing(self) -> Preprocessing:
        return self.trained.preprocessing

    def _batch_rows(self) -> Iterator[list[int]]:
        return (rows.tolist() for rows in torch.arange(len(self.samples)).split(batch_size(self.model)))

    def _inverted(self, batch: Array) -> Array:
        return inverted(self.model, torch.from_numpy(batch)).numpy()
