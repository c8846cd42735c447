"""The optimisers of a run, and their state as plain tensors.

They are no subclasses of `torch.optim.Optimizer`, whose constructor imports PyTorch's compiler: over a second.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from capsnet.models import Model
from capsnet.nn import CapsuleTypeConv, Convolution
from capsnet.training.config.plan import Plan

_MUON_RATE = 5.0  # its step, as a share of the weights' size, over Adam's learning rate
_FEWEST_FOR_BFLOAT16 = 2**15  # weights in a bank; a smaller product takes longer to start in it than to do
_CONVOLUTIONS = (Convolution, CapsuleTypeConv, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def orthogonalise(matrix: Tensor, precision: torch.dtype | None = None) -> Tensor:
    """Bring every singular value near 1, by the Newton-Schulz polynomial of Jordan et al. (2024)."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = (x / (x.norm() + 1e-12)).to(precision or matrix.dtype)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.T if tall else x).to(matrix.dtype)


class Optimizer:
    """Weights that share a learning rate, with what `GradScaler` asks of an optimiser."""

    def __init__(self, weights: Iterable[Tensor], lr: float) -> None:
        self.weights, self.lr = list(weights), lr
        self.param_groups = [{"params": self.weights}]
        self.state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)

    @torch.no_grad()
    def step(self, rate_share: float = 1.0) -> None:
        self.update({weight: weight.grad for weight in self.weights if weight.grad is not None}, self.lr * rate_share)

    def update(self, gradients: dict[Tensor, Tensor], rate: float) -> None:
        raise NotImplementedError


class Adam(Optimizer):
    """`torch.optim.AdamW`, with a second moment that forgets sooner, as suits short runs."""

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, lr)
        self.weight_decay = weight_decay
        self.fused = self.weights[0].device.type in ("cpu", "cuda")

    def update(self, gradients: dict[Tensor, Tensor], rate: float) -> None:
        for weight in gradients:
            if not self.state[weight]:
                self.state[weight] = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.state[weight]["step"] = torch.zeros((), device=weight.device if self.fused else "cpu")
        means, squares, steps = ([self.state[w][name] for w in gradients] for name in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            list(gradients), list(gradients.values()), means, squares, [], steps, fused=self.fused, lr=rate,
            beta1=0.9, beta2=0.99, weight_decay=self.weight_decay, eps=1e-8, amsgrad=False, maximize=False,
        )  # fmt: skip


class Muon(Optimizer):
    """Orthogonalised Nesterov momentum for filter banks, each kept at its size, so that `lr` is a relative step.

    `torch.optim.Muon` takes matrices only, and always computes in bfloat16, which most CPUs emulate.
    """

    def __init__(
        self, filters: Iterable[Tensor], lr: float, momentum: float = 0.9, precision: torch.dtype | None = None
    ) -> None:
        super().__init__(filters, lr)
        self.momentum, self.precision = momentum, precision

    def update(self, gradients: dict[Tensor, Tensor], rate: float) -> None:
        for weight, gradient in gradients.items():
            if not self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocity = self.state[weight]["velocity"].mul_(self.momentum).add_(gradient)
            precision = self.precision if weight.numel() >= _FEWEST_FOR_BFLOAT16 else None
            direction = orthogonalise(gradient.add(velocity, alpha=self.momentum).flatten(1), precision)
            size = weight.norm().clamp(min=1e-3)  # a bank that starts at zero must be able to leave it
            weight.sub_(direction.reshape(weight.shape) * size, alpha=rate / min(direction.shape) ** 0.5)
            weight.mul_(size / weight.norm().clamp(min=1e-12))


class Optimizers:
    """Adam, with Muon for the convolutions if the plan says so."""

    def __init__(self, model: Model, plan: Plan, scaler: torch.amp.GradScaler, precision: torch.dtype) -> None:
        self.plan = plan
        self.scaler = scaler
        self.names: dict[Tensor, str] = {
            weight: name for name, weight in model.named_parameters() if weight.requires_grad
        }
        factors = model.rate_factors()
        layers = model.modules() if plan.optimizer == "muon" else ()
        banks = [layer.weight for layer in layers if isinstance(layer, _CONVOLUTIONS)]
        filters = {weight: None for weight in banks if weight in self.names and weight not in factors}
        by_setting: dict[tuple[float, float], list[Tensor]] = {}
        for weight in self.names:
            if weight not in filters:
                factor = factors.get(weight, 1.0)
                decay = plan.weight_decay / max(1.0, factor) if weight.ndim > 1 else 0.0
                by_setting.setdefault((plan.learning_rate * factor, decay), []).append(weight)
        self.each: list[Any] = [Adam(same, rate, decay) for (rate, decay), same in by_setting.items()]
        if filters:
            narrow = precision if precision == torch.bfloat16 else None
            self.each.append(Muon(filters, plan.learning_rate * _MUON_RATE, precision=narrow))

    def step(self, step: int) -> None:
        for optimizer in self.each:
            if any(weight.grad is not None for weight in optimizer.weights):
                self.scaler.step(optimizer, self.plan.rate_share(step))
        for weight in self.names:
            weight.grad = None
        self.scaler.update()

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{self.names[weight]}.{part}": value
            for optimizer in self.each
            for weight, state in optimizer.state.items()
            for part, value in state.items()
        }

    def load_state_dict(self, stored: dict[str, Tensor]) -> None:
        owners = {weight: optimizer for optimizer in self.each for weight in optimizer.weights}
        weights = {name: weight for weight, name in self.names.items()}
        for key, value in stored.items():
            name, _, part = key.rpartition(".")
            weight = weights[name]
            # Fused Adam needs its state in the weight's own memory layout.
            placed = value.to(weight.device, copy=True) if part == "step" else torch.empty_like(weight).copy_(value)
            owners[weight].state[weight][part] = placed
