"""Replaying a step's work from CUDA graphs.

A small model's step is a thousand short kernels, and Python takes ten times as long to launch them as a card does to
run them. A graph launches them all at once. It repeats the kernels and not the Python, so only work that is known to
depend on its tensors alone is replayed.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from capsnet.models import Batch
from capsnet.ops.internals import has_hooks
from capsnet.training.run.optimizers import MuonAdam

_EAGER_CALLS = 2  # the first may compile and check kernels, and the second shows what every later one does
_MOST_GRAPHS = 6  # one for each set of shapes


@dataclass
class _Graph:
    calls: int = 0
    graph: torch.cuda.CUDAGraph | None = None
    inputs: dict[str, Tensor] = field(default_factory=dict)
    output: Tensor | None = None


class Replayed:
    """Calls a function of named tensors, from a graph once it has run without the host's help.

    Args:
        function: It must write only into tensors that outlive it, and return one.
        changed: The tensors that it writes. A graph does not count their versions, which caches rely on.
    """

    def __init__(self, function: Callable[[dict[str, Tensor]], Tensor], changed: list[Tensor]) -> None:
        self.function, self.changed, self.graphs = function, changed, dict[object, _Graph]()
        self.needs_host, self.pool = False, torch.cuda.graph_pool_handle()

    def __call__(self, inputs: dict[str, Tensor]) -> Tensor:
        shapes = tuple((name, x.shape, x.stride()) for name, x in inputs.items())
        if self.needs_host or (shapes not in self.graphs and len(self.graphs) == _MOST_GRAPHS):
            return self.function(inputs)
        own = self.graphs.setdefault(shapes, _Graph())
        own.calls += 1
        if own.calls < _EAGER_CALLS:
            return self.function(inputs)
        if own.calls == _EAGER_CALLS:
            return self._watched(inputs)
        if own.graph is None:
            own.graph, own.inputs = torch.cuda.CUDAGraph(), {name: x.clone() for name, x in inputs.items()}
            with torch.cuda.graph(own.graph, self.pool, torch.cuda.current_stream(), "thread_local"):
                own.output = self.function(own.inputs)
        for name, x in inputs.items():
            own.inputs[name].copy_(x)
        own.graph.replay()
        torch.autograd.graph.increment_version(self.changed)
        assert own.output is not None
        return own.output.clone()

    def _watched(self, inputs: dict[str, Tensor]) -> Tensor:
        """A graph can neither wait for a number, nor draw from the CPU's generator."""
        generator, mode = torch.get_rng_state(), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self.function(inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        waits = any("called a synchronizing" in str(warning.message) for warning in caught)
        self.needs_host = waits or not torch.equal(generator, torch.get_rng_state())
        return output


class ReplayedStep:
    """The two halves of a step. Gradients stay in place between steps, since the graphs hold their addresses.

    Args:
        gradients: Adds a batch's gradient to the weights', and returns its loss.
    """

    def __init__(self, model: torch.nn.Module, gradients: Callable[[Batch], Tensor], optimizer: MuonAdam) -> None:
        self.model, self.optimizer = model, optimizer
        self.weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self._gradients = Replayed(lambda tensors: gradients(_with(self._batch, tensors)), list(model.buffers()))
        self._update = Replayed(self._step, self.weights)

    def gradients(self, batch: Batch, meanwhile: Callable[[], object]) -> Tensor:
        meanwhile()
        self._batch = batch
        return self._gradients(_tensors(batch))

    def update(self, rate_share: float) -> None:
        self._update({"share": torch.full((), rate_share, device=self.weights[0].device)})

    def close(self) -> None:
        self.model.zero_grad()
        self._gradients.graphs.clear()
        self._update.graphs.clear()

    def _step(self, tensors: dict[str, Tensor]) -> Tensor:
        self.optimizer.step(tensors["share"])
        for weight in self.weights:
            if weight.grad is not None:
                weight.grad.zero_()
        return tensors["share"]


def _tensors(batch: Batch) -> dict[str, Tensor]:
    """All that differs from batch to batch."""
    progress = torch.full((), batch.progress, device=batch.x.device)
    fields = {"x": batch.x, "target": batch.target, "clean": batch.clean, "rows": batch.rows, "progress": progress}
    fields |= dict(zip(("images", "classes"), batch.sources or (), strict=False))
    fields |= {f"known {name}": values for name, values in batch.annotations.items()}
    return {name: values for name, values in fields.items() if values is not None}


def _with(batch: Batch, tensors: dict[str, Tensor]) -> Batch:
    fields: dict[str, Any] = {name: tensors.get(name) for name in ("x", "target", "clean", "rows", "progress")}
    known = {name: tensors[f"known {name}"] for name in batch.annotations}
    return replace(
        batch, sources=batch.sources and (tensors["images"], tensors["classes"]), annotations=known, **fields
    )


def is_replayable(model: torch.nn.Module) -> bool:
    """Whether all its code is known. A user's module or hook may keep state in Python, which a graph would freeze."""
    known = ("capsnet.", "torch.nn.modules.")
    return all(type(layer).__module__.startswith(known) and not has_hooks(layer) for layer in model.modules())


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """On a card: a stream that can be captured, and kernels that repeat bit for bit, so that a resumed run is exact."""
    if device.type != "cuda":
        yield
        return
    from torch.utils import deterministic

    was_on, only_warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    was_filling, stream = deterministic.fill_uninitialized_memory, torch.cuda.Stream(device)  # type: ignore[attr-defined]
    stream.wait_stream(torch.cuda.current_stream(device))
    if not was_on:
        torch.use_deterministic_algorithms(True, warn_only=True)
        deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream), warnings.catch_warnings():
            if not was_on:
                warnings.filterwarnings("ignore", ".*does not have a deterministic implementation")
            yield
    finally:
        stream.synchronize()
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        deterministic.fill_uninitialized_memory = was_filling  # type: ignore[attr-defined]
