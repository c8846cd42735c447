"""The optimiser of a run, its parameter groups, and its state as plain tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from capsnet.models import Model
from capsnet.nn import CapsuleLinear, CapsuleTypeConv, Convolution

Group = dict[str, Any]

_MUON_RATE = 5.0  # its step, as a share of the weights' size, over Adam's learning rate
_MOMENTUM = 0.9
_FEWEST_FOR_BFLOAT16 = 2**15  # weights in a bank; a smaller product takes longer to start in it than to do
_CONVOLUTIONS = (Convolution, CapsuleTypeConv, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def param_groups(model: torch.nn.Module, lr: float, weight_decay: float = 0.0) -> list[Group]:
    """The parameter groups that `capsnet.train` gives Adam, for a loop of your own: `AdamW(param_groups(model, 1e-3))`.

    Capsule layers' matrices learn faster than other weights, and a pretrained backbone more slowly. Biases and the
    weights of normalisation do not decay, and frozen weights are left out.

    Args:
        model: Any module.
        lr: The learning rate of an ordinary weight.
        weight_decay: Decoupled weight decay.

    Returns:
        Dicts of "params", "lr" and "weight_decay", which any optimiser of `torch.optim` takes.
    """
    factors, groups = _rate_factors(model), dict[tuple[float, float], list[Tensor]]()
    for weight in model.parameters():
        if weight.requires_grad:
            factor = factors.get(weight, 1.0)
            decay = weight_decay / max(1.0, factor) if weight.ndim > 1 else 0.0
            groups.setdefault((lr * factor, decay), []).append(weight)
    return [{"params": same, "lr": rate, "weight_decay": decay} for (rate, decay), same in groups.items()]


def with_muon(groups: list[Group], model: Model, lr: float) -> list[Group]:
    """The groups, with the convolutions' filters moved to one for Muon."""
    banks = {layer.weight for layer in model.modules() if isinstance(layer, _CONVOLUTIONS)}
    banks -= model.rate_factors().keys()
    filters = [weight for group in groups for weight in group["params"] if weight in banks]
    rest = [group | {"params": [weight for weight in group["params"] if weight not in banks]} for group in groups]
    return [*rest, {"params": filters, "lr": lr * _MUON_RATE, "muon": True}]


def orthogonalise(matrix: Tensor, precision: torch.dtype | None = None) -> Tensor:
    """Bring every singular value near 1, by the Newton-Schulz polynomial of Jordan et al. (2024)."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = (x / (x.norm() + 1e-12)).to(precision or matrix.dtype)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.T if tall else x).to(matrix.dtype)


class MuonAdam(torch.optim.Optimizer):
    """Muon for the groups that ask for it, and for the rest AdamW, whose second moment forgets soon for short runs.

    `torch.optim.Muon` takes matrices only, and always computes in bfloat16, which most CPUs emulate.
    """

    def __init__(self, groups: list[Group], in_bfloat16: bool = False) -> None:
        super().__init__(groups, {"muon": False})
        self.in_bfloat16 = in_bfloat16

    def add_param_group(self, param_group: Group) -> None:
        # The inherited method imports PyTorch's compiler, which takes over a second. So does torch.optim.AdamW.
        self.param_groups.append(self.defaults | param_group)

    @torch.no_grad()
    def step(self, rate_share: float | Tensor = 1.0) -> None:  # type: ignore[override]
        for group in self.param_groups:
            gradients = {weight: weight.grad for weight in group["params"] if weight.grad is not None}
            if group["muon"]:
                self._muon(gradients, group["lr"] * rate_share)
            elif gradients:
                self._adam(gradients, group["lr"] * rate_share, group["weight_decay"])

    def tensors(self, model: Model) -> dict[str, Tensor]:
        """The state, by the weights' names."""
        named = model.named_parameters()
        return {f"{name}.{part}": value for name, weight in named for part, value in self.state[weight].items()}

    def load_tensors(self, model: Model, stored: dict[str, Tensor]) -> None:
        for key, value in stored.items():
            name, _, part = key.rpartition(".")
            weight = model.get_parameter(name)
            # Fused Adam needs its state in the weight's own memory layout.
            placed = value.to(weight.device, copy=True) if part == "step" else torch.empty_like(weight).copy_(value)
            self.state[weight][part] = placed

    def _adam(self, gradients: dict[Tensor, Tensor], rate: float | Tensor, weight_decay: float) -> None:
        fused = next(iter(gradients)).device.type in ("cpu", "cuda")
        for weight in gradients:
            if not self.state[weight]:
                self.state[weight] = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.state[weight]["step"] = torch.zeros((), device=weight.device if fused else "cpu")
        means, squares, steps = ([self.state[w][name] for w in gradients] for name in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            list(gradients), list(gradients.values()), means, squares, [], steps, fused=fused, lr=rate,
            beta1=0.9, beta2=0.99, weight_decay=weight_decay, eps=1e-8, amsgrad=False, maximize=False,
        )  # fmt: skip

    def _muon(self, gradients: dict[Tensor, Tensor], rate: float | Tensor) -> None:
        """Orthogonalised Nesterov momentum. Each filter bank is kept at its size, so that `rate` is a relative step."""
        for weight, gradient in gradients.items():
            if not self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocity = self.state[weight]["velocity"].mul_(_MOMENTUM).add_(gradient)
            precision = torch.bfloat16 if self.in_bfloat16 and weight.numel() >= _FEWEST_FOR_BFLOAT16 else None
            direction = orthogonalise(gradient.add(velocity, alpha=_MOMENTUM).flatten(1), precision)
            size = weight.norm().clamp(min=1e-3)  # a bank that starts at zero must be able to leave it
            weight.addcmul_(direction.reshape(weight.shape), size * rate, value=-(min(direction.shape) ** -0.5))
            weight.mul_(size / weight.norm().clamp(min=1e-12))


def _rate_factors(model: torch.nn.Module) -> dict[Tensor, float]:
    if isinstance(model, Model):
        return model.rate_factors()
    return {layer.weight: layer.rate_factor for layer in model.modules() if isinstance(layer, CapsuleLinear)}
