"""A model by its name: new, or with the weights that come with the package."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import msgspec

from capsnet.errors import CapsnetError, format_shape
from capsnet.models import CapsuleModel, Detector, Model, Segmenter, registry
from capsnet.models.detection.pretrained import load_pretrained
from capsnet.models.pose import PoseModel
from capsnet.settings import field_names

ClassifierName = Literal[
    "small", "sabour", "efficient", "fast", "deep", "context", "backbone", "linear", "matrix", "cnn", "cnn-sabour"
]

_PRETRAINED = {"small": "pretrained:mnist", "pose": "pretrained:mnist-pose"}


@overload
def create_model(name: Literal["pose", "framed-pose"], **options: Any) -> PoseModel: ...
@overload
def create_model(name: ClassifierName, **options: Any) -> CapsuleModel: ...
@overload
def create_model(name: Literal["voting", "centernet"], **options: Any) -> Detector: ...
@overload
def create_model(name: Literal["caps-unet", "segcaps", "ucaps", "unet"], **options: Any) -> Segmenter: ...
@overload
def create_model(name: str, **options: Any) -> Model: ...
def create_model(
    name: str,
    *,
    input_shape: Sequence[int] | None = None,
    num_classes: int | None = None,
    pretrained: bool = False,
    backend: str = "auto",
    **options: Any,
) -> Model:
    """Create a model by its name.

    Args:
        name: One of `list_models()`.
        input_shape: The shape of one input: (C, L), (C, H, W) or (C, Z, H, W). A pretrained model has its own.
        num_classes: The number of classes. If a pretrained model has another, the layers that depend on it start anew.
        pretrained: Give it the weights that come with the package. `small` and `pose` have them, from MNIST.
            `voting` and `centernet` have a start for training, from generated shapes, which suits any sizes.
        backend: The routing's back end. "reference" also makes every convolution direct.
        **options: The fields of the model's `Options`, such as `routing` and `iterations`. The `backbone` model's
            `backbone` is a pretrained model's name, or any module that returns features.

    Returns:
        The model, a `torch.nn.Module` in training mode. A classifier maps a batch in 0..1 to a
        `capsnet.nn.CapsuleOutput`.
    """
    is_detector = issubclass(registry.MODELS.get(name), Detector)
    if pretrained and not is_detector:
        return _pretrained(name, input_shape, num_classes, backend, options)
    if input_shape is None or num_classes is None:
        raise CapsnetError(
            f"A new model needs its sizes, as in create_model({name!r}, input_shape=(1, 28, 28), num_classes=10)."
            + ("" if is_detector else " For trained weights, pass pretrained=True.")
        )
    model = registry.create_model(name, input_shape=input_shape, num_classes=num_classes, backend=backend, **options)
    if pretrained and isinstance(model, Detector):
        if not model.has_stored_start:
            raise CapsnetError("Only voting and centernet have a pretrained start. Leave their width and start out.")
        load_pretrained(model)
    return model


def _pretrained(
    name: str, input_shape: Sequence[int] | None, num_classes: int | None, backend: str, options: dict[str, Any]
) -> Model:
    from capsnet.inference.predictor import load  # a new model needs nothing of data

    if name not in _PRETRAINED:
        others = ", ".join([*_PRETRAINED, "voting", "centernet"])
        raise CapsnetError(f"The {name} model comes without weights. These have them: {others}.")
    source = load(_PRETRAINED[name]).model
    if input_shape is not None and tuple(input_shape) != source.input_shape:
        raise CapsnetError(
            f"The pretrained {name} model takes inputs of {format_shape(source.input_shape)}, not "
            f"{format_shape(input_shape)}. Leave input_shape out, and resize the inputs."
        )
    if fixed := options.keys() & set(field_names(source.Options)) - {*source.free_options}:
        raise CapsnetError(
            f"The weights of the pretrained {name} model fix its {min(fixed)}. Leave it out. "
            f"The options that can change are: {', '.join(source.free_options)}."
        )
    stored = msgspec.to_builtins(source.options)
    classes = source.num_classes if num_classes is None else num_classes
    model = registry.create_model(
        name, input_shape=source.input_shape, num_classes=classes, backend=backend, **stored | options
    )
    new, trained = model.state_dict(), source.state_dict()
    model.load_state_dict(new | {key: value for key, value in trained.items() if value.shape == new[key].shape})
    return model
