"""The training loop: gradients in parts and over all processes, validation, the best model, and checkpoints."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from capsnet.data import Samples
from capsnet.data.limits import memory_budget
from capsnet.data.preprocess.augmentation import Augmentation
from capsnet.data.store import new_store
from capsnet.errors import CapsnetError
from capsnet.files import write_atomically
from capsnet.formatting import counted
from capsnet.inference.model_file import write_in_run
from capsnet.models import Batch, Model
from capsnet.models.base import OWN
from capsnet.ops.checks import without_autocast
from capsnet.tasks.base import Reviser
from capsnet.tasks.forward import input_batches
from capsnet.tasks.scores import Evaluation
from capsnet.training.callbacks import RunInfo, Stopped, stop_requests
from capsnet.training.run.batches import DROPOUT, Batches, derived_seed, seed_generators
from capsnet.training.run.optimizers import MuonAdam, param_groups, with_muon
from capsnet.training.run.replay import ReplayedStep, is_replayable, training_on
from capsnet.training.run.results import shared_evaluation
from capsnet.training.run.setup import Run

_CHECKPOINT_MINUTES = 3
_STEPS_BETWEEN_READS_ON_GPU = 25  # reading the loss makes the host wait for the device
_STEPS_BETWEEN_SPARES = 25


class Diverged(CapsnetError):
    """The loss stopped being finite. The folder holds the last sound model, if there was one."""


class Objective(torch.nn.Module):
    """A batch's loss: the task's, or the user's. As a module, all of it runs within DistributedDataParallel."""

    def __init__(self, model: Model, run: Run) -> None:
        super().__init__()
        self.model, self.task, self.reconstruction_weight = model, run.task, run.plan.reconstruction_weight
        # Wrapped, or a loss that is a module would become a submodule.
        self.loss = None if run.context.loss is None else partial(run.context.loss)

    def forward(self, batch: Batch) -> Tensor:
        if self.loss is None:
            return self.task.loss(self.model, batch, self.reconstruction_weight)
        output = self.task.loss_input(self.model, batch)
        with without_autocast(batch.x.device):
            return self.loss(output, batch.clean, batch.target)


class Trainer:
    """Takes a run from its checkpoint to its last step."""

    def __init__(self, run: Run) -> None:
        self.run, self.task, self.plan, self.processes = run, run.task, run.plan, run.context.processes
        self.model, self.state = run.predictor.model, run.checkpoint.header.state
        self.learner, self.train, self.val = _what_learns(run)
        self.objective: Any = Objective(self.learner, run)
        self.batches = Batches(run.task, self.train, self.plan, self.processes, run.sampler)
        self.scaler = torch.amp.GradScaler(self.processes.device.type, enabled=run.precision == torch.float16)
        self.batches.losses = run.checkpoint.losses
        self.reviser = run.sampler if isinstance(run.sampler, Reviser) else None
        if self.reviser and len(run.checkpoint.revision):
            self.reviser.revise(run.checkpoint.revision)
        groups = param_groups(self.model, self.plan.learning_rate, self.plan.weight_decay)
        if self.plan.optimizer == "muon":
            groups = with_muon(groups, self.model, self.plan.learning_rate)
        self.optimizer = MuonAdam(groups, in_bfloat16=run.precision == torch.bfloat16)
        self.optimizer.load_tensors(self.model, run.checkpoint.optimizer)
        if self.state.scaler:
            self.scaler.load_state_dict(self.state.scaler)
        self.spare: dict[str, Tensor] = {}  # weights with a finite loss, until the first epoch gives a best model
        self.replayed: ReplayedStep | None = None
        self.stop = Event()
        self.saved_at = self.counted_at = time.monotonic()

    def fit(self) -> Evaluation:
        """Train, and leave the best weights in the model and in its file. Return their validation."""
        run, plan = self.run, self.plan
        with self.batches.sharing_cores(), stop_requests() as self.stop, ExitStack() as endings:
            endings.enter_context(training_on(self.processes.device))
            if self.processes.size > 1:
                # A user's module may leave parameters out at some steps only, which no probe would show.
                unused = self.learner.name == OWN or self._leaves_parameters_unused()
                self.objective = DistributedDataParallel(self.objective, find_unused_parameters=unused)
                endings.callback(delattr, self, "objective")  # or a traceback would keep the other processes
            # A kill may have left the history behind the checkpoint.
            self.processes.on_main(lambda: run.folder.write_history(self.state.history))
            info = RunInfo(run.folder.path, self.model, self.state.step, plan.total_steps, plan.total_epochs)
            for callback in run.callbacks:
                callback.on_start(info)
                endings.callback(callback.on_end)
            if self._can_replay():
                self.replayed = ReplayedStep(self.learner, self._gradients, self.optimizer)
                endings.callback(self.replayed.close)
            for epoch in range(len(self.state.history), plan.total_epochs):
                if self._is_out_of_patience():
                    run.context.display.say(f"Stopping early: no gain in {counted(plan.patience or 0, 'epoch')}.")
                    break
                first = epoch * plan.steps_per_epoch
                self._steps_until(min(first + plan.steps_per_epoch, plan.total_steps))
                self._finish_epoch(self.state.step - first)
            self._leave_if_asked()
        self.model.load_state_dict(self.model.state_dict() | run.checkpoint.best_weights)
        validation = self._validate()
        self._keep_model(validation, is_final=True)
        run.context.display.say(*(self.reviser.summary() if self.reviser else ()))
        return replace(validation, samples=run.data.val)

    def _steps_until(self, end: int) -> None:
        self.learner.train()
        between_reads = 1 if self.processes.device.type == "cpu" else _STEPS_BETWEEN_READS_ON_GPU
        while self.state.step < end:
            steps = range(self.state.step, min(self.state.step + between_reads, end))
            losses = []
            for step in steps[:-1]:
                losses.append(self._backward(step))
                self._update(step)
            losses.append(self._backward(steps[-1]))
            # Reading the loss before the update shows that the present weights are sound.
            loss, stop, due = self._agree(torch.stack(losses).sum())
            if not math.isfinite(loss):
                self._give_up()
            if self.state.best_epoch is None and steps.start % _STEPS_BETWEEN_SPARES < between_reads:
                self.spare = self._weights()
            self._update(steps[-1])
            self.state.step, self.state.loss_sum = steps.stop, self.state.loss_sum + loss
            for callback in self.run.callbacks:
                callback.on_step(steps.stop, loss / len(steps))
            if stop:
                self._leave()
            if due:
                self._save()

    def _backward(self, step: int) -> Tensor:
        """Leave the whole batch's gradient in the parameters. Return this process's share of its loss."""
        device = self.processes.device
        if self.reviser and self.reviser.is_due(step, self.plan.total_steps):
            self._revise(self.reviser, step)
        seed_generators(derived_seed(self.plan.seed, DROPOUT, step, self.processes.rank), device)
        total = torch.zeros((), device=device)
        for done, batch in enumerate(self.batches.of_step(step), 1):
            if self.run.context.alter:
                batch = self.run.context.alter(batch)
            waits = self.processes.size > 1 and done < len(self.batches.parts)
            with self.objective.no_sync() if waits else nullcontext():
                then = partial(self.batches.prefetch, step + 1)
                total += self.replayed.gradients(batch, then) if self.replayed else self._gradients(batch, then)
        return total

    def _gradients(self, batch: Batch, before_backward: Callable[[], object] = lambda: None) -> Tensor:
        with self._autocast():
            share = self.objective(batch) * (len(batch.x) / self.plan.batch_size)
        before_backward()
        # The processes' gradients are averaged, and these shares must add up.
        self.scaler.scale(share * self.processes.size).backward()
        return share.detach()

    def _can_replay(self) -> bool:
        """A module that was made elsewhere may be part of a graph on another stream, which would spoil a capture."""
        context = self.run.context
        is_own = context.loss is None and context.module is None and context.backbone is None
        on_one_card = self.processes.device.type == "cuda" and self.processes.size == 1
        return on_one_card and is_own and not self.scaler.is_enabled() and is_replayable(self.learner)

    def _revise(self, reviser: Reviser, step: int) -> None:
        self.batches.drop_prefetched()
        found = self.processes.on_main(
            lambda: reviser.revision(self.model.eval(), step, self.plan.total_steps).numpy().tobytes()
        )
        self.run.checkpoint.revision = torch.frombuffer(bytearray(found), dtype=torch.float64)
        reviser.revise(self.run.checkpoint.revision)
        self.model.train()

    def _autocast(self) -> AbstractContextManager[object]:
        precision = self.run.precision
        return nullcontext() if precision == torch.float32 else torch.autocast(self.processes.device.type, precision)

    def _leaves_parameters_unused(self) -> bool:
        weights = [weight for weight in self.learner.eval().parameters() if weight.requires_grad]
        loss = self.objective(next(self.batches.of_step(0)))
        return any(gradient is None for gradient in torch.autograd.grad(loss, weights, allow_unused=True))

    def _update(self, step: int) -> None:
        if self.replayed:
            self.replayed.update(self.plan.rate_share(step))
            return
        self.scaler.step(self.optimizer, self.plan.rate_share(step))
        self.scaler.update()
        for group in self.optimizer.param_groups:
            for weight in group["params"]:
                weight.grad = None

    def _finish_epoch(self, steps: int) -> None:
        validation, state, key = self._validate(), self.state, f"val_{self.task.headline}"
        record: dict[str, Any] = {"epoch": len(state.history) + 1, "step": state.step}
        record["train_loss"] = state.loss_sum / steps
        record["best"] = True  # with nothing to judge by, the latest is kept
        if self.val:
            record |= {f"val_{name}": value for name, value in validation.epoch_scores().items()}
            record["best"] = validation.is_best(record[key], [earlier[key] for earlier in state.history])
        if self.plan.hard_mining and state.step < self.plan.total_steps:
            with self._autocast():  # only their order counts
                answered = shared_evaluation(self.run, self.learner, self.train, self.stop)
            self._leave_if_asked()
            self.batches.losses = self.run.checkpoint.losses = answered.sample_losses()
        record["seconds"] = round(self._count_time(), 2)
        state.history.append(record)
        state.loss_sum = 0.0
        if record["best"]:
            state.best_epoch, self.run.checkpoint.best_weights, self.spare = record["epoch"], self._weights(), {}
            self._keep_model(validation)
        self._save()
        for callback in self.run.callbacks:
            callback.on_epoch(record)

    def _is_out_of_patience(self) -> bool:
        """A tie is no gain, though the later of two such epochs may be the one that is kept."""
        patience, sign = self.plan.patience, -1 if self.task.lower_is_better else 1
        if not patience or len(self.state.history) <= patience:
            return False
        scores = [sign * record[f"val_{self.task.headline}"] for record in self.state.history]
        return max(scores[-patience:]) <= max(scores[:-patience])

    def _validate(self) -> Evaluation:
        self.processes.copy_from_main(self.model.buffers())
        validation = shared_evaluation(self.run, self.learner, self.val, self.stop)
        self._leave_if_asked()
        if not validation.outputs.isfinite().all():
            self._give_up()
        return validation

    def _agree(self, loss: Tensor) -> tuple[float, bool, bool]:
        """The loss over all processes, whether any was told to stop, and whether a checkpoint is due."""
        minutes = _CHECKPOINT_MINUTES if self.plan.checkpoint_minutes is None else self.plan.checkpoint_minutes
        due = time.monotonic() - self.saved_at >= 60 * minutes
        total, stop, any_due = self.processes.sum(torch.tensor([float(loss), self.stop.is_set(), due])).tolist()
        return total, stop > 0, any_due > 0

    def _weights(self) -> dict[str, Tensor]:
        """A copy of all that training changes."""
        frozen = {name for name, weight in self.model.named_parameters() if not weight.requires_grad}
        return {name: value.clone() for name, value in self.model.state_dict().items() if name not in frozen}

    def _count_time(self) -> float:
        before, self.counted_at = self.counted_at, time.monotonic()
        self.state.seconds += self.counted_at - before
        return self.state.seconds

    def _keep_model(self, validation: Evaluation, is_final: bool = False) -> None:
        predictor = self.run.predictor
        predictor.thresholds = validation.thresholds()
        if is_final:
            self.task.calibrate(predictor, self.run.data.val)
        self.processes.on_main(lambda: write_in_run(predictor, self.run.folder.path))

    def _save(self) -> None:
        if not all(weight.isfinite().all() for weight in self.model.parameters()):
            self._give_up()
        self._count_time()
        self.state.scaler = self.scaler.state_dict()

        def write() -> None:
            weights, optimizer = self.model.state_dict(), self.optimizer.tensors(self.model)
            now = replace(self.run.checkpoint, weights=weights, optimizer=optimizer)
            write_atomically(self.run.folder.checkpoint, now.to_bytes())
            self.run.folder.write_history(self.state.history)

        self.processes.on_main(write)
        self.saved_at = time.monotonic()

    def _leave_if_asked(self) -> None:
        if self._agree(torch.zeros(()))[1]:
            self._leave()

    def _leave(self) -> NoReturn:
        self._save()
        raise Stopped(f"Stopped and saved at step {self.state.step:,} of {self.plan.total_steps:,}.")

    def _give_up(self) -> NoReturn:
        cause, kept = _why_not_finite(self.run), "No model was good enough to keep."
        if self.state.best_epoch is not None:
            kept = f"The model of epoch {self.state.best_epoch} is kept in {self.run.folder.model}."
        elif self.spare:
            self.model.load_state_dict(self.model.state_dict() | self.spare)
            validation = shared_evaluation(self.run, self.learner, self.val)
            self._keep_model(replace(validation, outputs=validation.outputs.nan_to_num()))
            kept = f"The last model with a finite loss is kept in {self.run.folder.model}."
        raise Diverged(f"The loss stopped being finite at step {self.state.step + 1:,}. {cause} {kept}")


def _what_learns(run: Run) -> tuple[Model, Samples, Samples]:
    """The model with its training and validation samples, or a frozen backbone's head with their features."""
    model, data = run.predictor.model, run.data
    needs_inputs = run.context.loss is not None or run.plan.augmentation != Augmentation()
    if needs_inputs or (split := model.frozen_split()) is None:
        return model, data.train, data.val
    features, head = split
    return head, _computed_once(features, head, data.train, run), _computed_once(features, head, data.val, run)


@torch.no_grad()
def _computed_once(features: Callable[[Tensor], Tensor], head: Model, samples: Samples, run: Run) -> Samples:
    store, done = new_store((len(samples), *head.input_shape), np.float32, memory_budget(run.plan)), 0
    for x in input_batches(run.predictor.model, samples, run.context.display.progress, "Computing features"):
        store.write(done, features(x).float().cpu().numpy())
        done += len(x)
    return samples.with_values(store)


def _why_not_finite(run: Run) -> str:
    model, rate = run.predictor.model, run.plan.learning_rate
    largest = max(float(weight.detach().abs().max().nan_to_num(torch.inf)) for weight in model.parameters())
    if rate > 10 * model.recipe.learning_rate:
        return f"The likely cause is the learning rate, {rate:g}. Try --learning-rate {model.recipe.learning_rate:g}."
    if run.precision == torch.float16:
        return "The likely cause is an overflow of float16. Resume with --precision bfloat16 or float32."
    if run.plan.reconstruction_weight > 1e3:
        return "The likely cause is the size of --reconstruction-weight. Leave it out."
    if run.checkpoint.header.state.step == 0 or largest < 1e4:
        return (
            "The weights are of ordinary size, so the likely cause is a division by zero, or the root or logarithm "
            "of zero, in a model, rule or loss of your own."
        )
    return f"The weights have blown up. Try --learning-rate {rate / 10:g}, and check any loss of your own at zero."
