"""A user's own network, given the interface that the trainer and the predictor expect."""

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.models.base import CapsuleModel, ModelOptions
from capsnet.nn import CapsuleOutput
from capsnet.ops.checks import describe

OWN = "own"


class OwnModel(CapsuleModel):
    """Wraps a module that maps a batch (B, *input_shape), with values in 0..1, to class capsules (B, J, E)."""

    name = OWN

    def __init__(self, network: torch.nn.Module, input_shape: tuple[int, ...], num_classes: int) -> None:
        super().__init__(input_shape, num_classes, ModelOptions(decoder=False))
        self.network = network

    def encode(self, x: Tensor) -> Tensor:
        output = self.network(x)
        poses = output.poses if isinstance(output, CapsuleOutput) else output
        if not isinstance(poses, Tensor) or poses.ndim != 3 or poses.shape[1] != self.num_classes:
            raise CapsnetError(
                f"Your model must return one capsule for each class, B×{self.num_classes}×E, "
                f"and returned {describe(poses)}. End it with a CapsuleLinear of {self.num_classes} capsules."
            )
        return poses
