"""A trained model as an ONNX file."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.files import PathLike, user_path, write_atomically
from capsnet.inference.predictor import Predictor, load
from capsnet.tasks.registry import get_task

_TOLERANCE = 1e-4
_CHECKED_BATCHES = (1, 5)


class Deployed(torch.nn.Module):
    """Raw values in the model's shape, to the task's outputs. The intensity scaling is inside."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.task, self.model = get_task(predictor.task), deepcopy(predictor.model).float().cpu()
        self.task.for_export(self.model)
        taken = predictor.preprocessing
        self.low, self.span, self.clips = taken.low, taken.high - taken.low, taken.clip or taken.depth == "uint8"
        self.eval()

    def forward(self, values: Tensor) -> dict[str, Tensor]:
        x = (values - self.low) / self.span
        return self.task.onnx_outputs(self.model, x.clamp(0, 1) if self.clips else x)

    def example(self, batch: int) -> Tensor:
        """Smooth random inputs. Plain noise leaves every capsule short, which would make any check easy."""
        generator = torch.Generator().manual_seed(batch)
        channels, *size = self.model.input_shape
        # A free side is odd, or the exporter would take it to be a multiple of the network's strides for ever.
        size = [side + 5 * (axis in self.task.onnx_axes(self.model)) for axis, side in enumerate(size, 2)]
        coarse = torch.rand(batch, channels, *[6] * len(size), generator=generator)
        return self.low + self.span * torch.nn.functional.interpolate(coarse, size).square()


def export_onnx(run: Predictor | PathLike, path: PathLike) -> float:
    """Write a model as ONNX with a free batch size, once onnxruntime agrees with PyTorch.

    Args:
        run: A predictor, or what `capsnet.load` takes.
        path: The file to write.

    Returns:
        The largest difference between the outputs of the two.
    """
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise CapsnetError(f"Export needs {error.name}. Run: pip install onnx onnxscript onnxruntime") from None
    predictor = run if isinstance(run, Predictor) else load(run)
    deployed = Deployed(predictor)
    with torch.no_grad():
        outputs = deployed(deployed.example(_CHECKED_BATCHES[-1]))
    with _quiet_exporter():
        program: Any = torch.onnx.export(
            deployed,
            (deployed.example(2),),
            input_names=["input"],
            output_names=list(outputs),
            dynamic_shapes=(deployed.task.onnx_axes(deployed.model),),
            verbose=False,
        )
    graph = program.model_proto
    for node in graph.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
    about = {
        "classes": predictor.classes,
        "task": predictor.task,
        "thresholds": predictor.thresholds,
        "preprocessing": predictor.preprocessing.to_dict(),
    } | deployed.task.onnx_metadata(predictor.model)
    for key, value in about.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    content = graph.SerializeToString()
    differences = _differences(deployed, onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]))
    sizes = torch.stack([values.abs().max().float() for values in outputs.values()])
    sizes = sizes.clamp(min=sizes[0])
    # Further outputs in units of their own, such as degrees, count as shares of their size.
    difference = float((differences * sizes[0].clamp(min=1) / sizes.clamp(min=1)).max())
    # Small outputs must not make the check easy, nor large ones, such as pixels, impossible.
    if not (differences <= _TOLERANCE * sizes.maximum((10 * sizes + 1e-3).clamp(max=1))).all():
        raise CapsnetError(
            f"In onnxruntime the model's outputs differ from PyTorch's by {difference:.1e}, so {path} was not written. "
            "Check any rule or module of your own for randomness, or for branches on a tensor's values."
        )
    write_atomically(user_path(path, "The ONNX file"), content)
    return difference


@torch.no_grad()
def _differences(deployed: Deployed, session: Any) -> Tensor:
    """The largest in each output."""
    differences = [
        (torch.from_numpy(theirs) - ours).abs().max()
        for values in map(deployed.example, _CHECKED_BATCHES)
        for theirs, ours in zip(session.run(None, {"input": values.numpy()}), deployed(values).values(), strict=True)
    ]
    return torch.stack(differences).view(len(_CHECKED_BATCHES), -1).amax(0)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter warns of torchvision's absence and of its own deprecations, which no user can act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
