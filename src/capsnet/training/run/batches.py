"""The batch of any step, as a function of the seed and the step alone.

No order and no random state is carried from step to step. That makes a resumed run exact, and gives every split of a
batch, between processes or for accumulation, the same samples with the same augmentation. Hard example
mining adds one thing that an epoch depends on, the losses at its start, which the checkpoint holds.
"""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from capsnet.data import Samples
from capsnet.models.base import Batch, to_device
from capsnet.tasks.base import Sampler, Task
from capsnet.tasks.forward import targets_of
from capsnet.training.config.plan import Plan
from capsnet.training.run.distributed import Processes

ORDER, AUGMENTATION, DROPOUT, WEIGHTS, MIRRORS = range(5)

_HARDNESS_POWER, _LEAST_ODDS = 6, 0.05  # the worst sample is 21 times as likely to be drawn as an easy one


def derived_seed(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class Batches:
    def __init__(
        self, task: Task, samples: Samples, plan: Plan, processes: Processes, sampler: Sampler | None = None
    ) -> None:
        self.samples, self.plan, self.device = samples, plan, processes.device
        self.sampler, self.drawer, self.drawn = sampler, ThreadPoolExecutor(1), dict[int, Future[list[Batch]]]()
        self.draws_ahead = sampler is not None and task.has_slow_sampler
        self.annotations = {name: t.to(self.device) for name, t in samples.annotations.items()}
        self.held = _held_on_gpu(samples, self.device)
        self.generator = torch.Generator(self.device)
        parts = processes.size * (plan.accumulate or 1)
        edges = [plan.batch_size * part // parts for part in range(parts + 1)]
        self.parts = [slice(*edges[part : part + 2]) for part in range(parts)][processes.rank :: processes.size]
        self._epoch, self._order = -1, torch.empty(0)
        self.losses = torch.empty(0)  # of each sample as this epoch began, if hard examples are mined

    @cached_property
    def targets(self) -> Tensor:
        return targets_of(self.samples).to(self.device)

    @cached_property
    def mirrored_first(self) -> Tensor:
        """The samples that even epochs mirror. Odd ones mirror the rest, which beats chance (Jordan 2024)."""
        generator = torch.Generator().manual_seed(derived_seed(self.plan.seed, MIRRORS))
        return (torch.rand(len(self.samples), generator=generator) < 0.5).to(self.device)

    def of_step(self, step: int) -> Iterator[Batch]:
        """This process's parts of the batch."""
        if self.sampler is not None:
            drawn = self.drawn.pop(step, None)
            pairs = zip(drawn.result() if drawn else self._draw(step), self.parts, strict=True)
            return (self._finished(batch, step, part, self.plan.batch_size) for batch, part in pairs)
        epoch, place = divmod(step, self.plan.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self.order(epoch).to("cpu" if self.held is None else self.device)
        return (self._batch(self._order[place, part], step, part, self.plan.batch_size) for part in self.parts)

    def prefetch(self, step: int) -> None:
        """Have the sampler start on a step's batch. A backward pass is the time for it, as that leaves Python idle."""
        if self.draws_ahead and step not in self.drawn:
            self.drawn[step] = self.drawer.submit(self._draw, step)

    def drop_prefetched(self) -> None:
        """Before the sampler changes."""
        wait(self.drawn.values())
        self.drawn.clear()

    @contextmanager
    def sharing_cores(self) -> Iterator[None]:
        """Leave a core to the sampler. PyTorch's threads wait for each other, so one too many slows them all."""
        threads = torch.get_num_threads()
        if self.draws_ahead and self.device.type == "cpu":
            torch.set_num_threads(max(1, threads - 1))
        try:
            yield
        finally:
            self.drawer.shutdown()
            torch.set_num_threads(threads)

    def example(self, size: int) -> Batch:
        """A batch of any size, for checks before the first step."""
        if self.sampler is not None:
            return self._finished(self.sampler(0, size), 0, slice(None), size)
        return self._batch(torch.arange(size) % len(self.samples), 0, slice(None), size)

    def order(self, epoch: int) -> Tensor:
        """The samples of each step, (steps, batch size). The last batch is filled up from the first."""
        generator = torch.Generator().manual_seed(derived_seed(self.plan.seed, ORDER, epoch))
        draw = partial(_shuffled, self.samples, self.plan, generator)
        if self.plan.hard_mining and len(self.losses):
            count = math.ceil(self.plan.hard_mining * len(self.samples))
            odds = _LEAST_ODDS + (self.losses.argsort(stable=True).argsort() / len(self.losses)) ** _HARDNESS_POWER
            order = torch.cat([_some_of(draw(), odds, count, generator) for _ in range(0, self.plan.epoch_size, count)])
        else:
            order = torch.cat([draw() for _ in range(0, self.plan.epoch_size, len(self.samples))])
        places = torch.arange(self.plan.steps_per_epoch * self.plan.batch_size)
        return order[places % len(order)].view(-1, self.plan.batch_size)

    def _batch(self, indices: Tensor, step: int, part: slice, of: int) -> Batch:
        augmentation, truth = self.plan.augmentation, self.samples.ground_truth

        def seeded() -> torch.Generator:
            return self.generator.manual_seed(derived_seed(self.plan.seed, AUGMENTATION, step))

        is_odd = step // self.plan.steps_per_epoch % 2 == 1
        mirrored = self.mirrored_first[indices] ^ is_odd if augmentation.mirror else None
        if truth is not None and truth.geometric:
            clean, moved = augmentation.apply(self._inputs(indices), truth.take(indices.tolist()), seeded(), part, of)
            target = moved.tensor().to(self.device)
        else:
            clean, target = augmentation(self._inputs(indices), seeded(), part, of, mirrored), self.targets[indices]
        x, sources = augmentation.noisy(clean, self.generator, part, of), None
        if self.samples.has_sources:  # as channels of one image, they get the very changes that their overlap got
            images, classes = (one.to(self.device) for one in self.samples.sources(indices))
            sources = augmentation(images.flatten(1, 2), seeded(), part, of, mirrored).view_as(images), classes
        known = {name: values[indices] for name, values in self.annotations.items()}
        return Batch(
            x=x,
            target=target,
            clean=clean,
            sources=sources,
            annotations=known,
            progress=step / self.plan.total_steps,
            rows=indices.to(self.device),
            lookup=self._lookup,
        )

    def _lookup(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self._inputs(rows.cpu() if self.held is None else rows), self.targets[rows]

    def _draw(self, step: int) -> list[Batch]:
        assert self.sampler is not None
        seed = derived_seed(self.plan.seed, AUGMENTATION, step)
        return [self.sampler(seed, self.plan.batch_size, part) for part in self.parts]

    def _finished(self, drawn: Batch, step: int, part: slice, of: int) -> Batch:
        batch = drawn.to(self.device)
        self.generator.manual_seed(derived_seed(self.plan.seed, AUGMENTATION, step))
        x = self.plan.augmentation.noisy(batch.clean, self.generator, part, of)
        return replace(batch, x=x, progress=step / self.plan.total_steps)

    def _inputs(self, indices: Tensor) -> Tensor:
        if self.held is None:
            return to_device(self.samples.take(indices), self.device)
        return self.held[indices] / (255 if self.held.dtype == torch.uint8 else 1)


def _shuffled(samples: Samples, plan: Plan, generator: torch.Generator) -> Tensor:
    """A class counts by how often it is drawn, which suits any loss. It is used up before a sample repeats."""
    order, weights = torch.randperm(len(samples), generator=generator), plan.class_weights
    if not (plan.balance or weights):
        return order
    assert samples.ground_truth is not None
    classes, names = targets_of(samples)[order], samples.ground_truth.classes
    members = {label: order[classes == label] for label in classes.unique().tolist()}
    shares = [1 if plan.balance else len(same) * weights.get(str(names[label]), 1) for label, same in members.items()]
    counts = [math.ceil(len(order) * share / sum(shares)) for share in shares]
    drawn = torch.cat([same[torch.arange(n) % len(same)] for same, n in zip(members.values(), counts, strict=True)])
    return drawn[torch.randperm(len(drawn), generator=generator)]


def _some_of(rows: Tensor, odds: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`count` of the rows, drawn by their odds and without replacement, in the order that they have."""
    waits = torch.empty(len(rows)).exponential_(generator=generator) / odds[rows]
    return rows[waits.topk(count, largest=False).indices.sort().values]


def _held_on_gpu(samples: Samples, device: torch.device) -> Tensor | None:
    """All the inputs on the GPU, as they are stored, if they leave most of its memory free."""
    if device.type != "cuda" or not samples.in_memory:
        return None
    fits = samples.inputs.nbytes < torch.cuda.mem_get_info(device)[0] / 4
    return samples.inputs.to(device) if fits else None
