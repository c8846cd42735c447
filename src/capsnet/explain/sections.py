"""What the page's scripts are given for one input: a section for each view, or the reason that it has none.

Images and weights are packed as compact text, which scripts/unpack.js reads back.
"""

import base64
import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from capsnet.explain.example import Example
from capsnet.explain.view import MOST_LINES, UnavailableError
from capsnet.explain.views.reconstructions import PRESENT, directions_of, familiarity_of, separation_of
from capsnet.explain.views.routing import iterations_of, strongest_edges, tree_of
from capsnet.formatting import printable
from capsnet.models import CapsuleModel
from capsnet.nn import MaskedDecoder
from capsnet.tasks.explainer import ListedObject

Section = dict[str, Any]

# The most bytes for one input's images. With the numbers beside them, eight inputs stay under 5 MB as text.
_INPUT, _REGIONS, _FRAMES, _OBJECTS, _RECONSTRUCTION = 60_000, 40_000, 180_000, 60_000, 30_000
_NUMBER_LIMIT = 0.25  # as in the 2017 paper's figure 4
_MOST_NUMBERS = 32
_STOPS = torch.linspace(-1, 1, 9)
_FAINT_HEAT = 0.03  # a map of less is drawn faintly, and not blown up to look like evidence
_LEAST_FIT = 0.25  # a slider that draws less of its change would not do what its name says
_BLUR = 1 / 36  # the blur of the regions, as a share of each side
_MOST_VALUES = 2**17  # in one sample
_LONGEST_SIDE = {1: 2048, 2: 256, 3: 64}
_MOST_WEIGHTS = 600_000


def sections_of(example: Example, top: int | None, *, frames: bool) -> Section:
    """`frames` adds reconstructions for the pose sliders, for a page that cannot run the decoder itself."""
    answer, present = (example.answer(count, example.trained.thresholds) for count in (top, None))
    named = [ListedObject(index, example.output.poses[0], example.end_chances.get(index, 1.0)) for index in answer]
    unsure = example.trained.thresholds is None and bool(example.lengths.max() < PRESENT)
    if example.objects is not None and top is None and example.trained.thresholds is None:
        named, unsure = example.objects or named, not example.objects
    rival = next((index for index in example.ranking if index not in [one.label for one in named]), None)
    views: dict[str, Callable[[Example], Section]] = {
        "heat": _heat,
        "tree": _tree,
        "routing": partial(_routing, rival=rival),
        "pose": partial(_pose, frames=frames),
        "objects": partial(_objects, top=top),
        "ood": _out_of_distribution,
    }
    sections: Section = {
        "name": printable(example.name),
        "size": example.x.shape[2:],
        "side": min(example.model.input_shape[1:]),
        "sample": pack(example.sample.unsqueeze(0), _INPUT),
        "answer": [_object(example, one) for one in named],
        "asked": answer != present,
        "unsure": unsure,
        "notes": example.notes,
        "next": None if rival is None else _class(example, rival),
    }
    for name, view in views.items():
        try:
            sections[name] = view(example)
        except UnavailableError as reason:
            sections[name] = {"reason": str(reason)}
    return sections


def _heat(example: Example) -> Section:
    heat, lengths, winner = example.occlusion(), example.lengths, example.ranking[0]
    largest = heat.abs().max().clamp(min=_FAINT_HEAT)
    competes = example.trained.thresholds is None and len(lengths) > 1
    lead = round(float(lengths[winner] - lengths[example.ranking[1]]), 6) if competes else None
    section = _class(example, winner) | {"most": round(float(heat.max()), 6), "lead": lead}
    return section | {"regions": pack((128 + 127 * (heat / largest)[None, None]) / 255, _REGIONS)}


def _tree(example: Example) -> Section:
    tree, parts, size = tree_of(example), example.parts, torch.tensor(example.x.shape[2:])
    section = {
        "classes": [_class(example, index) for index in example.shown],
        "given": rounded(tree.flows[0].sum(2)),
        "hidden": [flow.shape[1] for flow in tree.flows[1:]],
        "edges": [
            [[(start, end, round(amount, 4)) for start, end, amount in strongest_edges(one)] for one in flow]
            for flow in tree.flows
        ],
    }
    if parts.places is not None and parts.reach is not None:
        section |= {"places": rounded(parts.places / size), "reach": rounded(parts.reach / size)}
    if tree.regions is not None:
        from scipy.ndimage import gaussian_filter

        blur = (size.min() * _BLUR * size.clamp(max=1)).tolist() if len(size) > 1 else [float(size) * _BLUR / 3]
        heat = torch.from_numpy(gaussian_filter(tree.regions.numpy(), [0, *blur]))
        heat = heat / heat.abs().max().clamp(min=1e-20)
        section["regions"] = pack((128 + 127 * heat.unsqueeze(1)) / 255, _REGIONS)
    return section


def _routing(example: Example, rival: int | None) -> Section:
    view = iterations_of(example, rival)

    def candidate(index: int) -> Section:
        votes, couplings, sums = view._projected_votes(index) if view.places is None else view._arrows(index)
        about = {"name": _class(example, index)["name"], "lengths": rounded(view.lengths[:, index], 6)}
        if view.places is None:
            weighted = view.couplings[-1, :, index, None] * view.votes[:, index]
            about |= {"received": rounded(weighted.norm(dim=1).sum()), "agreed": rounded(weighted.sum(0).norm())}
        elif example.placement:
            about["scales"] = [round(example.placement(whole)[3], 4) for whole in view.parents[:, index]]
        return about | {"votes": rounded(votes), "couplings": rounded(couplings), "sums": rounded(sums)}

    return {
        "children": len(view.votes),
        "placed": view.places is not None,
        "glimpses": example.objects is not None,
        "iterations": view.passes,
        "bars": rounded(view._bars()),
        "pair": [candidate(view.winner), candidate(view.rival)],
    }


def _pose(example: Example, frames: bool) -> Section:
    view, winner = directions_of(example), example.ranking[0]
    offered = {name: one for name, one in view.directions.items() if one.fit >= _LEAST_FIT and one.resembles == name}
    named = [{"name": name} | vars(direction) for name, direction in offered.items()]
    numbers = [
        {"name": str(number + 1), "unit": "", "limit": _NUMBER_LIMIT, "vector": vector}
        for number, vector in enumerate(torch.eye(len(view.pose))[:_MOST_NUMBERS])
    ]
    sliders: list[Section] = [*named, *numbers]
    section = _class(example, winner) | {"index": winner, "pose": rounded(view.pose, 6)}
    section["lacking"] = [name for name in view.directions if name not in offered]
    if frames:
        series = [view.draw(_STOPS.outer(slider["limit"] * slider["vector"])) for slider in sliders]
        section |= {"stops": len(_STOPS), "frames": pack(torch.cat(series), _FRAMES)}
    return section | {"sliders": [slider | {"vector": rounded(slider["vector"], 6)} for slider in sliders]}


def _objects(example: Example, top: int | None) -> Section:
    view = separation_of(example, top)
    tinted = view.input.ndim > 2 and len(view.input) != 3  # signals and colour images are shown as they are
    images = view._ink(view.drawings).unsqueeze(1) if tinted else view.drawings
    return {
        "classes": [
            {"name": printable(label), "length": round(float(length), 6)}
            for label, length in zip(view.labels, view.lengths, strict=True)
        ],
        "reconstructions": pack(images, _OBJECTS // 2),
        "masks": pack(view._masks().unsqueeze(1), _OBJECTS // 2),
    }


def _out_of_distribution(example: Example) -> Section:
    view = familiarity_of(example)
    cut_out = {"sample": pack(view.input.unsqueeze(0), _RECONSTRUCTION // 2), "size": view.input.shape[1:]}
    return {
        **(cut_out if example.objects is not None else {}),
        "reconstruction": pack(view.reconstruction.unsqueeze(0), _RECONSTRUCTION // 2),
        "missed": pack((view.input - view.reconstruction).abs().mean(0)[None, None], _RECONSTRUCTION // 2),
        "error": view.error,
        "threshold": view.threshold,
        "familiar": view.familiar,
    }


def _class(example: Example, index: int) -> Section:
    return {"name": printable(example.trained.classes[index]), "length": round(float(example.lengths[index]), 6)}


def _object(example: Example, listed: ListedObject) -> Section:
    section, capsule = _class(example, listed.label), listed.capsules[listed.label]
    if example.placement is None:
        return section
    angle, _, _, scale = example.placement(capsule)
    pose = {"angle": round(angle), "scale": scale, "endChance": round(listed.end_chance, 3)}
    return section | pose | {"length": round(float(capsule.norm()), 6)}


def pack(samples: Tensor, budget: int) -> dict[str, Any]:
    """Samples (N, C, *size) in 0..1, as deflated bytes. They are shrunk until they take at most `budget` bytes."""
    size = samples.shape[2:]
    if len(size) == 1:
        samples = samples[:, :MOST_LINES]
    elif samples.shape[1] != 3:
        samples = samples.mean(1, keepdim=True)
    zoom = min(1, _LONGEST_SIDE[len(size)] / max(size), (_MOST_VALUES / samples[0].numel()) ** (1 / len(size)))
    while True:
        shrunk = functional.interpolate(samples, [max(1, math.floor(side * zoom)) for side in size], mode="area")
        levels = (shrunk.nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8).numpy()
        content = zlib.compress(np.diff(levels, axis=0, prepend=np.uint8(0)).tobytes())  # neighbours differ little
        if len(content) <= budget or max(levels.shape[2:]) == 1:
            return {"shape": [*levels.shape[:2], *[1] * (3 - len(size)), *levels.shape[2:]], "bytes": _text(content)}
        zoom *= min(0.9, (budget / len(content)) ** (1 / len(size)))


def pack_decoder(model: CapsuleModel) -> dict[str, Any] | None:
    """A dense decoder that is small enough for the page to run by itself, with 16 bits a weight."""
    decoder = model.decoder
    if type(decoder) is not MaskedDecoder or type(model).decode is not CapsuleModel.decode:
        return None
    if sum(weight.numel() for weight in decoder.parameters()) > _MOST_WEIGHTS:
        return None
    layers = []
    for layer in (layer for layer in decoder.layers if isinstance(layer, torch.nn.Linear)):
        rows = torch.cat([layer.weight, layer.bias.unsqueeze(1)], 1).detach().float().cpu()
        step = float(rows.abs().max().clamp(min=1e-20)) / 32767
        layers.append({"step": step, "rows": _text((rows / step).round().numpy().astype("<i2").tobytes())})
    channels, *size = decoder.grid_shape
    shape = [1, channels, *[1] * (3 - len(size)), *size]
    return {"inputs": math.prod(decoder.capsule_shape), "layers": layers, "shape": shape}


def rounded(values: Tensor, digits: int = 4) -> Any:
    """Nested lists of short numbers."""
    return values.double().nan_to_num().round(decimals=digits).tolist()


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()
