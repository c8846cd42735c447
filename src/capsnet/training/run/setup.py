"""Making a run and its network: a new one, a saved one to fine-tune or to resume, or the user's own.

This checks everything and writes nothing, so a mistake costs no earlier run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tomli_w
import torch
from torch import Tensor

from capsnet.data import DataOptions, LabelledData, Samples
from capsnet.data.dataset.seen import Seen
from capsnet.data.limits import memory_budget
from capsnet.errors import CapsnetError, format_shape
from capsnet.files import write_atomically
from capsnet.formatting import counted
from capsnet.inference.model_file import Architecture
from capsnet.inference.predictor import Predictor
from capsnet.models import Batch, Model
from capsnet.models.backbone import OnBackbone
from capsnet.models.base import OWN
from capsnet.models.registry import MODELS, outline_only
from capsnet.ops.checks import describe
from capsnet.settings import given, part
from capsnet.tasks.base import Sampler, Task
from capsnet.tasks.registry import get_task
from capsnet.training.callbacks import Callback, TensorBoardLog
from capsnet.training.config.arguments import asked_model_options
from capsnet.training.config.options import MODEL_FLAGS, Options
from capsnet.training.config.plan import Plan, make_plan
from capsnet.training.display import Display, ProgressLog
from capsnet.training.run.batches import WEIGHTS, Batches, derived_seed, seed_generators
from capsnet.training.run.distributed import Processes
from capsnet.training.run.folder import UNSTORED_OPTIONS, Checkpoint, DataIdentity, RunFolder, RunRecord, State
from capsnet.training.run.machine import check_batch_fits, check_weights_fit, choose_precision, has_bfloat16

Loss = Callable[[Any, Tensor, Tensor], Tensor]

_COLUMN_OPTIONS = ("label_column", "label_separator", "split_column", "group_column", "text_column", "uncertain")


@dataclass
class RunContext:
    """What a run is given that no file of options can hold. Its folds share it."""

    processes: Processes
    display: Display = field(default_factory=lambda: Display(shown=False))
    module: torch.nn.Module | None = None
    backbone: torch.nn.Module | None = None
    parent: Predictor | None = None  # the model to fine-tune
    loss: Loss | None = None
    callbacks: Sequence[Callback] = ()
    difficulty: float | None = None  # in place of the data's own, so that runs on parts of one set get one model
    epoch_size: int | None = None  # the samples between two validations, in place of the task's choice
    alter: Callable[[Batch], Batch] | None = None  # a change to every batch, which may draw from torch's own generator


@dataclass
class Run:
    """A run at its checkpoint, which may be that of step 0."""

    task: Task
    data: LabelledData
    predictor: Predictor  # holds the model that is trained
    plan: Plan
    sampler: Sampler | None
    precision: torch.dtype
    checkpoint: Checkpoint
    folder: RunFolder
    context: RunContext
    callbacks: Sequence[Callback]

    def unseen(self, samples: Samples | None) -> np.ndarray:
        """The rows that may be scored: those that the model that this run started from never saw."""
        return np.flatnonzero(~self.checkpoint.seen_earlier.covers(samples)) if samples else np.arange(0)

    def save_start(self) -> None:
        """Record the settings, so that `--resume` alone can go on from here."""
        if not self.folder.checkpoint.exists():
            write_atomically(self.folder.checkpoint, self.checkpoint.to_bytes())
        title = (
            f"# The settings of this run, on {self.data.origin!r}. Pass this file to --config to train the same way."
        )
        write_atomically(self.folder.config, f"{title}\n{tomli_w.dumps(self.checkpoint.header.settings)}")

    def description(self) -> list[str]:
        model, plan, processes = self.predictor.model, self.plan, self.context.processes
        about = f"{model.count_parameters():,} parameters"
        if in_decoder := sum(weight.numel() for weight in model.parameters()) - model.count_parameters():
            about += f" and {in_decoder:,} in the decoder"
        if iterations := getattr(model.options, "iterations", None):
            about += f", {model.options.routing} routing in {counted(iterations, 'iteration')}"
        length = f"{counted(plan.total_epochs, 'epoch')}, {plan.total_steps:,} steps of {plan.batch_size} samples"
        if plan.balance:
            length += ", every class drawn equally often"
        if plan.class_weights:
            length += f", with the class weights {plan.class_weight}"
        if plan.hard_mining:
            length += f", mining the hardest {plan.hard_mining:.0%}"
        machine = f"{processes.device}, {str(self.precision).removeprefix('torch.')}"
        if processes.size > 1:
            machine += f", {processes.size} processes"
        if processes.device.type == "cpu":
            machine += f", {counted(torch.get_num_threads(), 'thread')}"
        return [
            f"Model: {model.name}, {about}",
            *self.task.describe(model, self.data.train),
            f"Training: {length}; {plan.optimizer}, learning rate {plan.learning_rate:g}; seed {plan.seed}",
            f"Augmentation: {plan.augmentation}",
            f"Device: {machine}",
        ]


def set_up(
    data: LabelledData, options: Options, folder: RunFolder, resumed: Checkpoint | None, context: RunContext
) -> Run:
    processes, identity = context.processes, DataIdentity.of(data)
    if processes.on_main(identity.digest.encode).decode() != identity.digest:
        raise CapsnetError(f"Process {processes.rank} read other data than process 0. Give each the same files.")
    seed_generators(derived_seed(options.seed or 0, WEIGHTS), processes.device)
    if resumed is None:
        task, model, plan = _start(data, options, context)
        processes.copy_from_main(model.to(processes.device).state_dict().values())
        settings = {name: value for name, value in given(part(Options, plan)).items() if name not in UNSTORED_OPTIONS}
        record = RunRecord(settings, Architecture.of(model), identity, State(), plan.epoch_size, plan.usual_length)
        checkpoint = Checkpoint(record, model.state_dict(), context.parent.seen if context.parent else Seen())
    else:
        folder.check_same_data(resumed, identity)
        if context.module is not None:
            model = as_model(context.module, data)
        elif resumed.header.model.name == OWN:
            raise CapsnetError("This run trains your own module. Resume it in Python: capsnet.train(model=module).")
        else:
            model = _create(resumed.header.model, options, context)
        folder.check_same_model(resumed, model)
        model.to(processes.device).load_state_dict(resumed.weights)  # the sampler reads the intensities' scale from it
        task = get_task(data.task).for_model(type(model))
        plan, checkpoint = make_plan(task, options, data, model.recipe, 0, resumed.header.epoch_size), resumed
    sampler = task.sampler(model, data.train, plan.augmentation, memory_budget(plan))
    _check_batches(task, model, Batches(task, data.train, plan, processes, sampler), context)

    precision = choose_precision(plan.precision or model.recipe.precision, processes.device)
    if precision == torch.bfloat16 and processes.device.type == "cpu" and not has_bfloat16(processes.device):
        context.display.warn("This CPU lacks avx512_bf16 and AMX, so bfloat16 may be slow. Try --precision mixed.")
    predictor = predictor_for(task, model, data, options)
    predictor.seen |= checkpoint.seen_earlier
    callbacks = [ProgressLog(context.display, task), *context.callbacks]
    if plan.tensorboard:
        callbacks.append(TensorBoardLog())
    callbacks = callbacks if processes.is_main else []
    return Run(task, data, predictor, plan, sampler, precision, checkpoint, folder, context, callbacks)


def predictor_for(task: Task, model: Model, data: LabelledData, options: DataOptions) -> Predictor:
    return Predictor(
        model=model,
        classes=data.classes,
        task=data.task,
        preprocessing=data.preprocessing,
        legend=task.legend(data.train),
        trained_on=Path(data.origin).name,
        origin=data.origin,
        columns={name: value for name in _COLUMN_OPTIONS if (value := getattr(options, name))},
        seen=Seen.of(data.train, data.val),
    )


def as_model(module: torch.nn.Module, data: LabelledData) -> Model:
    """The user's module with the interface of a model, if it suits the data."""
    if data.kind == "sentence" and not isinstance(module, OnBackbone):
        raise CapsnetError("A module of your own cannot read sentences. Give --backbone a text encoder's folder.")
    if not isinstance(module, Model):
        return get_task(data.task).wrap(module, data.train.shape, len(data.classes))
    if not hasattr(module, "name"):
        raise CapsnetError(
            f"A saved {type(module).__name__} could not be built again, since it has no name. "
            "Pass it to capsnet.register_model, and train it by that name."
        )
    for name, value in _needed_options(module, data, "Your model").items():
        if getattr(module.options, name) != value:
            raise CapsnetError(f"The data is {data.task}. Create the model with {name}={value}.")
    if module.num_classes != len(data.classes):
        raise CapsnetError(f"Your model has {module.num_classes} classes and the data has {len(data.classes)}.")
    return module


def _start(data: LabelledData, options: Options, context: RunContext) -> tuple[Task, Model, Plan]:
    task, asked = get_task(data.task), asked_model_options(options)
    difficulty = task.difficulty(data.train) if context.difficulty is None else context.difficulty
    if context.module is not None:
        if asked or options.start_from:
            raise CapsnetError(
                "A model that is already made takes no routing, iterations, model_options or start_from. "
                "Leave them out, or name the model instead."
            )
        if not any(weight.requires_grad for weight in context.module.parameters()):
            raise CapsnetError("Your model has no parameter that requires a gradient, so there is nothing to train.")
        model = as_model(context.module, data)
    elif context.parent is not None:
        model = _fine_tuned(context.parent, data, options, context)
    else:
        name = options.model or task.model_for(data.train)
        family = MODELS.get(name)
        chosen = family.options_for(difficulty)
        all_options = chosen | _task_for(family, name, data).model_options(family, data.train) | asked
        model = _create(Architecture(name, data.train.shape, len(data.classes), all_options), options, context)
        task.initialise(model)
        if isinstance(model, OnBackbone) and "config" in asked:
            context.display.warn("The model option config gives the backbone random weights. Leave it out.")
    task = task.for_model(type(model))
    if context.module is None:
        task.adapt(model, data.train)
    if context.module is None and context.parent is None:
        # Options that follow from the input's shape are left out, so that config.toml suits other data too.
        stored, flagged = Architecture.of(model).options, given(part(Options, options)).keys() & MODEL_FLAGS
        options = replace(options, model_options={key: stored[key] for key in chosen | asked if key not in flagged})
    if model.name != OWN:
        options = replace(options, model=model.name)
    return task, model, make_plan(task, options, data, model.recipe, difficulty, context.epoch_size)


def _fine_tuned(parent: Predictor, data: LabelledData, options: Options, context: RunContext) -> Model:
    """The parent's network. For other classes, the tensors whose size follows the number of classes start anew."""
    before, asked = Architecture.of(parent.model), asked_model_options(options)
    free = {name: asked.pop(name) for name in parent.model.free_options if name in asked}
    fixed, asked["model"] = before.options | {"model": before.name}, options.model or before.name
    if changed := [name for name, value in asked.items() if value != fixed.get(name)]:
        raise CapsnetError(
            f"--start-from keeps that run's model and its options. Leave out {', '.join(changed)}, "
            "or train from the start."
        )
    free |= _needed_options(parent.model, data, "The model to start from")
    after = msgspec.structs.replace(before, num_classes=len(data.classes), options=before.options | free)
    model, weights = after.create(options.backend or "auto", context.backbone), parent.model.state_dict()
    get_task(data.task).initialise(model)
    if data.classes != parent.classes:
        with outline_only():
            larger = msgspec.structs.replace(before, num_classes=before.num_classes + 1)
            shapes = larger.create(backbone=context.backbone).state_dict()
        weights = {name: value for name, value in weights.items() if value.shape == shapes[name].shape}
    model.load_state_dict(weights, strict=False)
    return model


def _task_for(family: type[Model], name: str, data: LabelledData) -> Task:
    task = get_task(data.task)
    if not issubclass(family, task.model_type):
        raise CapsnetError(f"The {name} model is not made for the task {task.name}. Use --model {task.default_model}.")
    return task.for_model(family)


def _needed_options(model: Model, data: LabelledData, whose: str) -> dict[str, object]:
    """Those of the task's options that a model with weights must follow too, once it is known to suit the data."""
    needed = _task_for(type(model), model.name, data).model_options(type(model), data.train)
    if model.input_shape != data.train.shape:
        raise CapsnetError(
            f"{whose} takes inputs of {format_shape(model.input_shape)}, and the data gives "
            f"{format_shape(data.train.shape)}. Set --size and --channels to match."
        )
    return {name: value for name, value in needed.items() if name in model.free_options}


def _create(architecture: Architecture, options: Options, context: RunContext) -> Model:
    try:
        with outline_only():
            outline = architecture.create(backbone=context.backbone)
    except RuntimeError as error:
        if "overflow" not in str(error):
            raise
        raise CapsnetError("The model's sizes are too large to count. Lower them in --model-options.") from None
    check_weights_fit(outline, context.processes.device)
    return architecture.create(options.backend or "auto", context.backbone)


def _check_batches(task: Task, model: Model, batches: Batches, context: RunContext) -> None:
    plan, processes, accumulate = batches.plan, context.processes.size, batches.plan.accumulate or 1
    if plan.batch_size < processes * accumulate:
        raise CapsnetError(
            f"A batch of {plan.batch_size} cannot be cut into {processes * accumulate} parts "
            "(processes × --accumulate). Raise --batch-size, or use fewer."
        )

    def loss_of(size: int) -> Tensor:
        batch = batches.example(size)
        return task.loss_input(model, batch) if context.loss else task.loss(model, batch, plan.reconstruction_weight)

    check_batch_fits(model.eval(), loss_of, plan.batch_size, processes, accumulate)
    if (loss := context.loss) is not None:
        batch = batches.example(2)
        with torch.no_grad():
            value = loss(task.loss_input(model, batch), batch.clean, batch.target) if callable(loss) else loss
        if not isinstance(value, Tensor) or value.ndim:
            raise CapsnetError(
                f"loss(output, x, target) must return one number, the batch's mean, not {describe(value)}."
            )
