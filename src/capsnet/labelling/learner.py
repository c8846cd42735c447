"""A detector that goes on learning while its labels change."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from capsnet.data import DataOptions, Samples, load_data
from capsnet.data.dataset.loading import discover
from capsnet.data.dataset.originals import as_image, read_original
from capsnet.data.formats.manifest import Request
from capsnet.data.limits import memory_budget
from capsnet.data.targets import boxes, outlines
from capsnet.data.targets.objects import Legend, Objects
from capsnet.inference.devices import choose_device
from capsnet.inference.model_file import Architecture, write_in_run
from capsnet.inference.predictor import Predictor, load
from capsnet.models.registry import MODELS
from capsnet.tasks import ImageObjects, ObjectFinder, get_task
from capsnet.training import api

_STEPS, _STEPS_AFTER_A_CHANGE, _WARM_UP = 650, 300, 30
_FIRST_SEARCH, _BETWEEN_SEARCHES = 100, 50
_LEAST_SCORE = 0.1
_MARGIN = 2  # what is seen around a part of an image, in lengths of the longest mark
_KIND = ("symmetry", "keypoints", "outlines")  # the options that follow the kind of the labels
_KEPT = ("isotropic", "slender", "detail")  # they shape the weights, and one more mark must not cost what was learnt
_OPTIONS = DataOptions(task=Objects.task, test_fraction=0)


class Learner:
    """Call `read` first, and again whenever the table has changed. Only one thread may use it.

    Args:
        device: Where it learns.
        start: A run that it has saved, to go on from.
    """

    trained: Predictor

    def __init__(self, device: str = "auto", start: Path | None = None) -> None:
        self.device, self.task = choose_device(device), get_task(Objects.task)
        self.step = self.last_step = _STEPS if start else 0
        self._model: Any = start and load(start).model

    @property
    def legend(self) -> Legend:
        return ObjectFinder(self.trained).legend

    @property
    def threshold(self) -> float:
        return ObjectFinder(self.trained).threshold

    @property
    def settled(self) -> bool:
        """Whether more learning from these marks would add little."""
        return self.step >= self.last_step

    @property
    def progress(self) -> float:
        """The share that is done of the learning from these marks."""
        return (self.step - self._read_at) / (self.last_step - self._read_at)

    def read(self, table: Path, unlabelled: Sequence[Path] = ()) -> None:
        """Take the labels as `train` would, with some images that have none, and keep what was learnt."""
        with ExitStack() as stack:
            manifest = discover(table, Request(_OPTIONS), stack)[0]
        others = tuple(path for path in unlabelled if path.resolve() not in map(Path.resolve, manifest.paths()))
        assert isinstance(manifest.targets, Objects)
        objects = replace(manifest.targets, unlabelled=others)
        data = load_data(replace(manifest, targets=objects), _OPTIONS)
        train = data.train.join(data.val)  # a mark that was held out would seem to be forgotten
        model, is_new = self._model_for(train, len(data.classes))
        augmentation = self.task.augmentation(data, 1, 0)
        self._sampler: Any = self.task.sampler(model, train, augmentation, memory_budget(_OPTIONS))
        self._model, self.trained = model, api.predictor_for(self.task, model, data, _OPTIONS)
        self.trained.thresholds = (model.threshold,) * len(data.classes)
        self._margin = _MARGIN * objects.rows()[:, boxes.SIDES].max()
        rate = model.recipe.learning_rate
        self._optimizer = api.MuonAdam(api.with_muon(api.param_groups(model, rate), model, rate))
        self.step = self._read_at = 0 if is_new else self.step
        self.last_step = max(_STEPS, self.step + _STEPS_AFTER_A_CHANGE)

    def learn(self, seconds: float) -> None:
        """Take at least one step, and then more until the time is up or the learning has settled."""
        model, end = self._model, time.monotonic() + seconds
        precision = api.choose_precision(model.recipe.precision, self.device)
        while True:
            since = self.step - self._read_at
            if self.step >= _FIRST_SEARCH and since % _BETWEEN_SEARCHES == 0:
                self._sampler.revise(self._sampler.revision(model.eval(), self.step, _STEPS))
            batch = self._sampler(self.step, model.recipe.batch_size).to(self.device)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=precision == torch.bfloat16):
                loss = self.task.loss(model.train(), batch, 0.0)
            loss.backward()
            warmth = (self.step + 1) / _WARM_UP if self.step < _WARM_UP else (since + 1) / 5
            self._optimizer.step(min(warmth, max(self.last_step - self.step, 1) / _STEPS, 1.0))
            model.zero_grad()
            self.step += 1
            if self.settled or time.monotonic() >= end:
                return

    def propose(self, file: Path, within: Sequence[float] | None = None) -> ImageObjects:
        """All that may be objects, the best first. Their centres lie `within` a left, top, right and bottom."""
        image = as_image(read_original(file, self.trained.preprocessing))
        start, end = np.reshape(within or (0, 0, *image.size), (2, 2))
        low, high = np.clip([start - self._margin, end + self._margin], 0, image.size).astype(int)
        found = ObjectFinder(self.trained).find(image.crop((*low, *high)), _LEAST_SCORE)
        shift = np.array([[1, 0, low[0]], [0, 1, low[1]], [0, 0, 1]])
        moved = None if found.outlines is None else outlines.moved(found.outlines, shift)
        rows = boxes.moved(found.rows, shift)
        return found._replace(rows=rows, outlines=moved).take(((rows[:, :2] >= start) & (rows[:, :2] < end)).all(1))

    def save(self, folder: Path) -> None:
        """Write a run that `predict` opens."""
        folder.mkdir(parents=True, exist_ok=True)
        write_in_run(self.trained, folder)

    def _model_for(self, train: Samples, classes: int) -> tuple[Any, bool]:
        """A model for these labels with the weights that still fit it, and whether it has nearly all to learn."""
        name, before = self.task.default_model, self._model
        options = self.task.model_options(MODELS.get(name), train)
        is_new = before is None or before.input_shape != train.shape
        is_new = is_new or any(getattr(before.options, key) != options[key] for key in _KIND)
        if not is_new:
            options |= {key: getattr(before.options, key) for key in _KEPT}
        model = Architecture(name, train.shape, classes, options).create()
        self.task.initialise(model)
        model.to(self.device)
        fresh, learnt = model.state_dict(), {} if is_new else before.state_dict()
        model.load_state_dict({key: v for key, v in learnt.items() if v.shape == fresh[key].shape}, strict=False)
        return model, is_new
