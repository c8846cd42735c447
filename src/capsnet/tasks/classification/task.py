"""The two classification tasks. A model's outputs are its class capsules' lengths, (N, J)."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from capsnet.data import Samples
from capsnet.data.preprocess.augmentation import Augmentation
from capsnet.data.targets.labels import MultiLabels, SingleLabels
from capsnet.data.targets.transform import FIELDS
from capsnet.errors import CapsnetError, unknown_name
from capsnet.formatting import table_lines
from capsnet.models import Batch, CapsuleModel, TrainingDefaults
from capsnet.models.backbone import OnBackbone
from capsnet.models.classifier import OwnClassifier
from capsnet.models.pose import VotingPose
from capsnet.nn import CapsuleOutput, margin_loss
from capsnet.nn.checks import multi_hot
from capsnet.nn.geometric.poses import Placed, to_placements
from capsnet.tasks.base import Curve, Schedule, Scores, Task, TrainedModel
from capsnet.tasks.bootstrap import Weighted
from capsnet.tasks.classification import curves
from capsnet.tasks.classification import prediction as predicting
from capsnet.tasks.classification.diagnostics import chance_warnings, difficulty_of
from capsnet.tasks.classification.metrics import best_thresholds
from capsnet.tasks.classification.mistakes import answers_to, weakest_class, worst_mistakes
from capsnet.tasks.classification.out_of_distribution import CAVEAT, error_threshold
from capsnet.tasks.classification.prediction import Prediction
from capsnet.tasks.classification.scores import PERCENTAGES, SCORE_NAMES, compared_scores, group_means, headline, score
from capsnet.tasks.forward import Inputs, spread, targets_of

if TYPE_CHECKING:
    from capsnet.data import LabelledData

_EPOCHS_THAT_MEMORISE = 15
_SCENES_PER_ROOT_SAMPLE, _FEWEST_STEPS = 3300, 3000
_UNEVEN = 1.5
_TIED_SAMPLES = 2  # on a small split an early epoch often leads by that many through luck, and is the worse model
_EXAMPLES = 12
_MOST_CLASS_ROWS = 30


class Classification(Task):
    """What the two share."""

    model_type = CapsuleModel
    default_model = "small"
    predict_options = ("top", "invert", "min_score", "upright")
    ensembles = True
    loss_curves: ClassVar[Mapping[str, str]] = {
        "train_loss": "training, with reconstruction",
        "val_loss": "validation, margin only",
    }
    report_template = Path(__file__).with_name("report.html")

    def wrap(self, module: torch.nn.Module, input_shape: tuple[int, ...], num_classes: int) -> CapsuleModel:
        return OwnClassifier(module, input_shape, num_classes, self.has_thresholds)

    def model_for(self, train: Samples) -> str:
        return "backbone" if _is_text(train) else self.default_model

    def model_options(self, family: type[CapsuleModel], train: Samples) -> dict[str, object]:
        options = family.options_for_labels(self.has_thresholds)
        if not _is_text(train):
            return options
        if not issubclass(family, OnBackbone):
            raise CapsnetError("Sentences need a pretrained text encoder. Use --model backbone or --model linear.")
        return options | family.options_for_text()

    def adapt(self, model: CapsuleModel, train: Samples) -> None:
        if isinstance(model, OnBackbone) and _is_text(train):
            model.make_room_for(train.take(rows) for rows in torch.arange(len(train)).split(1024))
        else:
            super().adapt(model, train)

    def difficulty(self, train: Samples) -> float:
        return super().difficulty(train) if _is_text(train) else difficulty_of(train)

    def schedule(self, train: Samples, defaults: TrainingDefaults, difficulty: float) -> Schedule:
        usual = super().schedule(train, defaults, difficulty)
        if not defaults.least_epoch:
            return usual
        # Such a model cannot learn its samples by heart, so a small set needs no limit on its passes.
        epoch_size, seen = max(len(train), defaults.least_epoch), _SCENES_PER_ROOT_SAMPLE * math.sqrt(len(train))
        batch_size = min(defaults.batch_size, max(32, 2 ** int(math.log2(seen / _FEWEST_STEPS))))
        return Schedule(epoch_size, max(2, round(seen / epoch_size)), batch_size)

    def augmentation(self, data: "LabelledData", epochs: float, difficulty: float) -> Augmentation:
        """Strong changes slow learning down, so they are for runs long enough to learn the samples by heart."""
        if epochs < _EPOCHS_THAT_MEMORISE:
            return Augmentation(shift=0.04 if difficulty else 0.07, mirror=data.mirror)
        if data.kind == "signal":
            return Augmentation(shift=0.03, zoom=0.05, contrast=0.1, erase=0.1)
        return Augmentation(shift=0.1, rotate=10, zoom=0.15, mirror=data.mirror, contrast=0.2, erase=0.3)

    def sample_losses(self, outputs: Tensor, samples: Samples) -> Tensor:
        """By how much the longest wrong capsule leads the shortest right one."""
        present = multi_hot(targets_of(samples), outputs) > 0.5
        return outputs.where(~present, 0).amax(1) - outputs.where(present, 1).amin(1)

    def loss_input(self, model: CapsuleModel, batch: Batch) -> CapsuleOutput:
        poses, lengths, drawn = model(batch.x, batch.target)
        return CapsuleOutput(poses.float(), lengths.float(), drawn if drawn is None else drawn.float())

    def forward(self, model: CapsuleModel, x: Tensor) -> Tensor:
        return model(x).lengths

    def score(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> Scores:
        return score(outputs.numpy(), targets_of(samples).numpy(), trained.classes, trained.thresholds, samples.groups)

    def validate(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> dict[str, float]:
        targets = targets_of(samples)
        return {"loss": float(margin_loss(outputs, targets)), self.headline: headline(outputs.numpy(), targets.numpy())}

    def is_best(self, latest: float, earlier: Sequence[float], samples: Samples) -> bool:
        """A lead of two samples or fewer is a tie, which the later epoch wins."""
        return latest >= max(earlier, default=0.0) - (_TIED_SAMPLES + 1e-6) / len(samples)

    def calibrate(self, trained: TrainedModel, val: Samples) -> None:
        trained.error_threshold = error_threshold(trained.model, val, trained.thresholds)

    def diagnose(self, model: Any, train: Samples, val: Scores, steps: int, learning_rate: float) -> list[str]:
        return chance_warnings(self, model, train, val, steps, learning_rate)

    def weighted_scores(
        self, trained: TrainedModel, outputs: Tensor, samples: Samples, weights: np.ndarray
    ) -> dict[str, Weighted]:
        return compared_scores(outputs.numpy(), targets_of(samples).numpy(), trained.thresholds, weights)

    def group_outputs(self, outputs: Tensor, samples: Samples) -> tuple[Tensor, Samples] | None:
        pooled = group_means(outputs.numpy(), targets_of(samples).numpy(), np.asarray(samples.groups))
        return pooled and (torch.from_numpy(pooled[0]), samples.subset(pooled[1]))

    def sample_rows(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> Iterator[dict[str, Any]]:
        return curves.sample_rows(trained, outputs.numpy(), targets_of(samples).numpy())

    def curves(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> dict[str, Curve]:
        return curves.curves_of(trained, outputs.numpy(), targets_of(samples).numpy())

    def predict(self, trained: TrainedModel, inputs: Inputs, **options: Any) -> Prediction:
        return predicting.classify(trained, inputs, **options)

    def finds_objects(self, model: Any) -> bool:
        return isinstance(model, VotingPose)

    def combine(self, trained: TrainedModel, each: Sequence[Prediction], **options: Any) -> Prediction:
        scores = torch.stack([prediction.scores for prediction in each]).mean(0)
        labels = predicting.labels_of(trained, scores, options.get("top"))
        return Prediction(labels, scores, each[0].names, None, each[0].warnings)

    def records(self, trained: TrainedModel, prediction: Prediction) -> Iterator[dict[str, Any]]:
        return predicting.prediction_records(prediction, trained.classes)

    def prediction_lines(self, trained: TrainedModel, prediction: Prediction) -> list[str]:
        return table_lines(list(predicting.prediction_rows(prediction, trained.classes)), indent="")

    def prediction_remarks(self, prediction: Prediction) -> list[str]:
        count, total = (prediction.familiar or []).count(False), len(prediction.labels)
        return (
            [f"Unfamiliar: {count:,} of {total:,}, which are blank or which the decoder draws poorly. {CAVEAT}"]
            if count
            else []
        )

    def prediction_table(self, trained: TrainedModel, prediction: Prediction) -> str:
        return predicting.prediction_csv(prediction, trained.classes)

    def onnx_outputs(self, model: CapsuleModel, x: Tensor) -> dict[str, Tensor]:
        output = model(x)
        named = {"lengths": output.lengths, "poses": output.poses}
        if model.geometric:
            placements = to_placements(Placed.from_capsules(output.poses).poses, x.shape[2:])
            named |= dict(zip(FIELDS, placements.unbind(-1), strict=True))
        return named

    def for_export(self, model: CapsuleModel) -> None:
        if isinstance(model, OnBackbone) and model.options.tokens:
            raise CapsnetError("An ONNX graph cannot hold the tokenizer of a model of text. Use capsnet.load instead.")
        model.decoder = None

    def score_name(self, name: str) -> str:
        return SCORE_NAMES[name]

    def score_value(self, name: str, value: float | None) -> str:
        return f"{value:.2%}" if value is not None and name in PERCENTAGES else super().score_value(name, value)

    def score_details(self, scores: Scores, by_class: bool) -> list[str]:
        lines = []
        if by_class:
            classes = list(scores["per_class"].items())
            columns = list(classes[0][1]["intervals"])
            rows = [
                (label, row["samples"], *(self.score_value(name, row[name]) for name in columns))
                for label, row in classes[:_MOST_CLASS_ROWS]
            ]
            lines += ["", *table_lines([("class", "samples", *map(self.score_name, columns)), *rows])]
            if len(classes) > len(rows):
                lines.append(f"  and {len(classes) - len(rows)} more classes, which --json gives")
        if groups := scores.get("by_group"):
            weakest, row = min(groups["each"].items(), key=lambda item: item[1]["accuracy"])
            lines.append(
                f"By group: mean accuracy {groups['mean_accuracy']:.2%} over {groups['groups']:,} groups; "
                f"the lowest is {row['accuracy']:.2%}, in {weakest}."
            )
            if "pooled" in groups:
                lines += self.score_lines("One answer for each group", groups["pooled"])
        return lines

    def report_values(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> dict[str, Any]:
        wrong, worst = worst_mistakes(trained, samples, outputs)
        examples = [] if trained.model.decoder is None else answers_to(trained, spread(samples, _EXAMPLES))
        found = {"examples": examples, "wrong": wrong, "mistakes": worst}
        return found | {"is_text": _is_text(samples), "weakest_class": weakest_class}


class SingleLabel(Classification):
    """Classification with one class for each sample: the longest capsule's."""

    targets = SingleLabels
    headline = "balanced_accuracy"

    def balances(self, train: Samples, asked: bool | None) -> bool:
        counts = targets_of(train).unique(return_counts=True)[1]
        return bool(counts.max() > _UNEVEN * counts.min()) if asked is None else asked

    def check_class_weights(self, data: "LabelledData", weights: Mapping[str, float]) -> None:
        names = list(map(str, data.classes))
        if unknown := [name for name in weights if name not in names]:
            raise unknown_name("class", unknown[0], names)

    def epoch_order(
        self, train: Samples, balance: bool, weights: Mapping[str, float], generator: torch.Generator
    ) -> Tensor:
        """A class counts by how often it is drawn, which suits any loss. It is used up before a sample repeats."""
        order = super().epoch_order(train, balance, weights, generator)
        if not (balance or weights):
            return order
        assert train.ground_truth is not None
        classes, names = targets_of(train)[order], train.ground_truth.classes
        members = {label: order[classes == label] for label in classes.unique().tolist()}
        shares = [1 if balance else len(same) * weights.get(str(names[label]), 1) for label, same in members.items()]
        counts = [math.ceil(len(order) * share / sum(shares)) for share in shares]
        drawn = torch.cat([same[torch.arange(n) % len(same)] for same, n in zip(members.values(), counts, strict=True)])
        return drawn[torch.randperm(len(drawn), generator=generator)]

    def validate(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> dict[str, float]:
        accuracy = float((outputs.argmax(1) == targets_of(samples)).double().mean())
        return super().validate(trained, outputs, samples) | {"accuracy": accuracy}

    def is_best(self, latest: float, earlier: Sequence[float], samples: Samples) -> bool:
        one_class = len(targets_of(samples).unique()) < 2  # would favour a model that always names it
        return one_class or super().is_best(latest, earlier, samples)

    def score_rows(self, scores: Scores) -> list[tuple[str, str, str]]:
        words = {name: SCORE_NAMES[name] for name in SCORE_NAMES if name in scores}
        if "positive_class" in scores:
            for name in ("sensitivity", "specificity", "f1"):
                words[name] += f" for {scores['positive_class']}"
        else:
            del words["sensitivity"]  # its mean over the classes is the balanced accuracy
        return [self._score_row(scores, *entry) for entry in words.items()]


class MultiLabel(Classification):
    """Classification with any number of classes for each sample: those whose capsules reach their thresholds."""

    targets = MultiLabels
    headline = "map"
    has_thresholds = True

    def thresholds(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> tuple[float, ...]:
        return best_thresholds(outputs.numpy(), targets_of(samples).numpy() > 0.5)

    def score_rows(self, scores: Scores) -> list[tuple[str, str, str]]:
        words = {name: SCORE_NAMES[name] for name in SCORE_NAMES if name in scores and name != "accuracy"}
        return [self._score_row(scores, *entry) for entry in (words | {"accuracy": "all labels right"}).items()]


def _is_text(samples: Samples) -> bool:
    return samples.preprocessing.kind == "sentence"
