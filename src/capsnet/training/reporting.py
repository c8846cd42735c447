"""What a run tells about itself."""

from pathlib import Path
from typing import Any

import torch

from capsnet.data.labelled import LabelledData
from capsnet.explain.run_report import Example, run_report
from capsnet.files import write_atomically
from capsnet.inference.predictor import Predictor
from capsnet.models import CapsuleModel
from capsnet.models.own import OWN
from capsnet.training.batches import targets_of
from capsnet.training.effort import spread
from capsnet.training.plan import Plan
from capsnet.training.world import World

_EXAMPLES = 12


def describe_run(model: CapsuleModel, plan: Plan, world: World, precision: torch.dtype) -> list[str]:
    options = model.options
    about = f"{sum(weight.numel() for weight in model.parameters()):,} parameters"
    if model.name != OWN:
        about += f", {options.routing} routing in {options.iterations} pass{'es' * (options.iterations != 1)}"
    length = f"{plan.epochs:,} epoch{'s' * (plan.epochs != 1)}, {plan.steps:,} steps of {plan.batch_size} samples"
    balance = ", every class drawn equally often" * plan.balance
    processes = f", {world.size} processes" * (world.size > 1)
    threads = f", {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}" * (world.device.type == "cpu")
    return [
        f"Model: {model.name}, {about}",
        f"Training: {length}{balance}; {plan.optimizer} at {plan.learning_rate:g}; seed {plan.seed}",
        f"Augmentation: {plan.augmentation}",
        f"Device: {world.device}, {str(precision).removeprefix('torch.')}{processes}{threads}",
    ]


def write_report(
    path: Path,
    predictor: Predictor,
    data: LabelledData,
    description: list[str],
    history: list[dict[str, Any]],
    results: dict[str, Any],
) -> None:
    page = run_report(
        f"{results['model']} on {predictor.trained_on}", description, history, results, _examples(predictor, data)
    )
    write_atomically(path, page)


@torch.no_grad()
def _examples(predictor: Predictor, data: LabelledData) -> list[Example]:
    """Held-out samples beside what the decoder draws from the capsules that the model itself finds."""
    model = predictor.model.eval()
    if model.decoder is None:
        return []
    samples = spread(data.test or data.val, _EXAMPLES)
    x, targets = samples.take(slice(None)), targets_of(samples)
    poses, lengths, _ = model(x.to(model.input_mean))
    if predictor.thresholds is None:
        truth, found = (torch.eye(model.num_classes)[y.cpu()] for y in (targets, lengths.argmax(1)))
    else:
        truth, found = targets, (lengths.cpu() >= torch.tensor(predictor.thresholds)).float()
    drawn = model.decode(poses, found).cpu()

    def names(present: torch.Tensor) -> str:
        return ", ".join(str(name) for name, there in zip(predictor.classes, present, strict=True) if there) or "none"

    return [Example(x[n].numpy(), drawn[n].numpy(), names(truth[n]), names(found[n])) for n in range(len(x))]
