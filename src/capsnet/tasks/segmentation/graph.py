"""A segmenter as an ONNX graph, from a raw image or volume to the mask of `predict`, and the check that it is that."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from capsnet.data.dataset.originals import read_whole
from capsnet.data.io.raw import RawSample, UnreadableError
from capsnet.errors import CapsnetError
from capsnet.tasks import raw
from capsnet.tasks.base import Checked, Graph, Session, smooth_noise
from capsnet.tasks.forward import TrainedModel
from capsnet.tasks.segmentation import cases
from capsnet.tasks.segmentation.result import mask_pixels

_OFF_SCORE = 2e-3
_OFF_PIXELS = 0.005  # the share that may differ, at ties and where the tiles of `predict` meet


def segmenter_graph(trained: TrainedModel, image: Any = None, size: Any = None) -> Graph:
    """The arguments are those of `capsnet.export_onnx`."""
    model, made, pixels = trained.model.eval(), trained.preprocessing, mask_pixels(trained)
    size, values = raw.fixed_size(size, made), torch.from_numpy(pixels.astype(np.int32))
    example, axes = raw.traced_input(made, size)
    noise = made.low + (made.high - made.low) * smooth_noise(1, made.shape)[0].numpy()
    name, case = next(raw.real_inputs(trained, image), ("a random input", RawSample(noise.astype(made.dtype))))
    try:
        own = read_whole(case, made).values
    except UnreadableError as error:
        raise CapsnetError(f"Cannot use {name}: {error}. Give another --image.") from None
    case = case if "channels" in axes.values() else RawSample(own.astype(made.dtype), case.spacing)
    # Scans differ in their spacing, so it is an input. Static shapes fix it at that of the scan that is checked.
    fixed, scales = cases.spacing_of(model, case, made), cases.scales_of(model, case, made)
    takes_spacing = bool(not size and model.options.spacing and (made.spacing or case.spacing))
    inputs = {"image": example} | ({"spacing": torch.tensor(fixed, dtype=torch.float64)} if takes_spacing else {})

    def outputs(image: Tensor, spacing: Tensor | None = None) -> dict[str, Tensor]:
        x = raw.grey(image[0].float(), (1.0, 1.0, 1.0)) if model.channels == 1 else image[0]
        factors = scales.tolist() if spacing is None else (spacing / spacing.new_tensor(model.options.spacing)).unbind()
        sides = list(x.shape[:-1])
        if spacing is not None or (scales != 1).any():
            x = raw.resampled(x, list(map(raw.scaled_side, sides, factors)))
        else:
            x = x.float().movedim(-1, 0)
        x = raw.repeated(x, model.channels)
        scores = model(cases.in_unit_range(x, made).unsqueeze(0))[0]
        places = [along - 0.5 for along in cases.places_among(image.shape[1:-1], x.shape[1:], torch.float32)]
        mask = values[torch.stack([cases.interpolated(one, places) for one in scores.unbind()]).argmax(0)]
        return {"mask": mask, "scores": scores}

    def check(session: Session) -> Checked:
        """At any size, on no more than one tile, since the graph holds all of its maps and votes at once."""
        whole = np.minimum(case.values.shape[1:], np.maximum(1, cases.largest_tile(model) // scales)).astype(int)
        largest = share = 0.0
        for sides in [size] if size else [whole, whole * 3 // 4 | 1]:
            part = raw.window(case.values, sides, np.divide(case.values.shape[1:], 2))
            x = cases.prepared(model, read_whole(RawSample(part, case.spacing), made), made, name)
            found = session({key: value.numpy() for key, value in inputs.items()} | {"image": raw.as_input(part)})
            differs = found["mask"] != pixels[cases.segment(model, x, part.shape[1:])]
            gaps = abs(found["scores"] - model.padded_logits(x[None]).softmax(1)[0].numpy())
            largest, share = (
                float(gaps.max(initial=largest)),
                max(share, differs.reshape(part[0].size, -1).any(1).mean()),
            )
        if not (largest <= _OFF_SCORE and share <= _OFF_PIXELS):
            raise CapsnetError(
                f"In {name}, onnxruntime differs from predict at {share:.2%} of the pixels, and by {largest:.1e} in "
                "the scores, so the file was not written. Check any model of your own for randomness, or for branches "
                "on a tensor's values."
            )
        words = f"In onnxruntime it gives the mask of predict for {name}, at {1 - share:.2%} of the pixels."
        if size and made.spacing:
            words += f" It takes scans at a spacing of {'×'.join(f'{step:g}' for step in fixed)} mm only."
        return Checked(largest, words)

    metadata = {"spacing": model.options.spacing, "mask_values": cases.legend_of(trained).values}
    return Graph(outputs, axes, metadata, inputs, check)
