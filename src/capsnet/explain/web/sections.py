"""What the page's scripts are given for one input: a section for each view, or the reason that it has none."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from capsnet.explain.example import Example
from capsnet.explain.occlusion import occlusion_map
from capsnet.explain.view import UnavailableError
from capsnet.explain.views.directions import directions_of
from capsnet.explain.views.passes import passes_of
from capsnet.explain.views.reconstructions import PRESENT, familiarity_of, separation_of
from capsnet.explain.views.tree import strongest_edges, tree_of
from capsnet.explain.web.packing import pack, rounded
from capsnet.formatting import printable

Section = dict[str, Any]

# The most bytes for one input's images. With the numbers beside them, eight inputs stay under 5 MB as text.
_INPUT, _REGIONS, _FRAMES, _OBJECTS, _RECONSTRUCTION = 60_000, 40_000, 180_000, 60_000, 30_000
_NUMBER_LIMIT = 0.25  # as in the 2017 paper's figure 4
_MOST_NUMBERS = 32
_STOPS = torch.linspace(-1, 1, 9)
_FAINT_HEAT = 0.03  # a map of less is drawn faintly, and not blown up to look like evidence
_LEAST_FIT = 0.25  # a slider that draws less of its change would not do what its name says
_BLUR = 1 / 36  # the blur of the regions, as a share of each side


def sections_of(example: Example, top: int | None, *, frames: bool) -> Section:
    """`frames` adds drawings for the pose sliders, for a page that cannot run the decoder itself."""
    answer, present = (example.answer(count, example.predictor.thresholds) for count in (top, None))
    named = [(index, example.output.poses[0]) for index in answer]
    unsure = example.predictor.thresholds is None and bool(example.lengths.max() < PRESENT)
    if example.objects is not None and top is None and example.predictor.thresholds is None:
        named, unsure = example.objects or named, not example.objects
    rival = next((index for index in example.ranking if index not in dict(named)), None)
    views: dict[str, Callable[[Example], Section]] = {
        "heat": _heat,
        "tree": _tree,
        "routing": partial(_routing, rival=rival),
        "pose": partial(_pose, frames=frames),
        "objects": partial(_objects, top=top),
        "ood": _out_of_distribution,
    }
    found: Section = {
        "name": printable(example.name),
        "size": example.x.shape[2:],
        "side": min(example.model.input_shape[1:]),
        "sample": pack(example.sample.unsqueeze(0), _INPUT),
        "answer": [_object(example, index, capsules[index]) for index, capsules in named],
        "asked": answer != present,
        "unsure": unsure,
        "next": None if rival is None else _class(example, rival),
    }
    for name, view in views.items():
        try:
            found[name] = view(example)
        except UnavailableError as reason:
            found[name] = {"reason": str(reason)}
    return found


def _heat(example: Example) -> Section:
    heat, winner = occlusion_map(example.model, example.x, example.predictor.thresholds is not None)
    largest = heat.abs().max().clamp(min=_FAINT_HEAT)
    section = _class(example, winner) | {"most": round(float(heat.max()), 6)}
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
        blur = (size.min() * _BLUR * size.clamp(max=1)).tolist() if len(size) > 1 else [float(size) * _BLUR / 3]
        heat = torch.from_numpy(gaussian_filter(tree.regions.numpy(), [0, *blur]))
        heat = heat / heat.abs().max().clamp(min=1e-20)
        section["regions"] = pack((128 + 127 * heat.unsqueeze(1)) / 255, _REGIONS)
    return section


def _routing(example: Example, rival: int | None) -> Section:
    passes = passes_of(example, rival)

    def candidate(index: int) -> Section:
        votes, couplings, sums = passes._projected_votes(index) if passes.places is None else passes._arrows(index)
        about = {"name": _class(example, index)["name"], "lengths": rounded(passes.lengths[:, index], 6)}
        if passes.places is not None:
            about["scales"] = [round(example.placement(whole)[3], 4) for whole in passes.parents[:, index]]
        return about | {"votes": rounded(votes), "couplings": rounded(couplings), "sums": rounded(sums)}

    return {
        "children": len(passes.votes),
        "placed": passes.places is not None,
        "passes": passes.passes,
        "bars": rounded(passes._bars()),
        "pair": [candidate(passes.winner), candidate(passes.rival)],
    }


def _pose(example: Example, frames: bool) -> Section:
    view, winner = directions_of(example), example.ranking[0]
    named = [
        {"name": name} | vars(direction) for name, direction in view.directions.items() if direction.fit >= _LEAST_FIT
    ]
    numbers = [
        {"name": str(number + 1), "unit": "", "limit": _NUMBER_LIMIT, "vector": vector}
        for number, vector in enumerate(torch.eye(len(view.pose))[:_MOST_NUMBERS])
    ]
    sliders: list[Section] = [*named, *numbers]
    section = _class(example, winner) | {"index": winner, "pose": rounded(view.pose, 6)}
    section["lacking"] = [name for name, direction in view.directions.items() if direction.fit < _LEAST_FIT]
    if frames:
        drawn = [view.draw(_STOPS.outer(slider["limit"] * slider["vector"])) for slider in sliders]
        section |= {"stops": len(_STOPS), "frames": pack(torch.cat(drawn), _FRAMES)}
    return section | {"sliders": [slider | {"vector": rounded(slider["vector"], 6)} for slider in sliders]}


def _objects(example: Example, top: int | None) -> Section:
    view = separation_of(example, top)
    tinted = view.input.ndim > 2 and len(view.input) != 3  # signals and colour images are shown as they are
    drawings = view._ink(view.drawings).unsqueeze(1) if tinted else view.drawings
    return {
        "classes": [
            {"name": printable(label), "length": round(float(length), 6)}
            for label, length in zip(view.labels, view.lengths, strict=True)
        ],
        "drawings": pack(drawings, _OBJECTS // 2),
        "masks": pack(view._masks().unsqueeze(1), _OBJECTS // 2),
    }


def _out_of_distribution(example: Example) -> Section:
    view = familiarity_of(example)
    cut_out = {"sample": pack(view.input.unsqueeze(0), _RECONSTRUCTION // 2), "size": view.input.shape[1:]}
    return {
        **(cut_out if example.objects is not None else {}),
        "drawing": pack(view.reconstruction.unsqueeze(0), _RECONSTRUCTION // 2),
        "missed": pack((view.input - view.reconstruction).abs().mean(0)[None, None], _RECONSTRUCTION // 2),
        "error": view.error,
        "threshold": view.threshold,
        "familiar": view.familiar,
    }


def _class(example: Example, index: int) -> Section:
    return {"name": printable(example.predictor.classes[index]), "length": round(float(example.lengths[index]), 6)}


def _object(example: Example, index: int, capsule: Tensor) -> Section:
    if not example.model.geometric:
        return _class(example, index)
    angle, _, _, scale = example.placement(capsule)
    return _class(example, index) | {"length": round(float(capsule.norm()), 6), "angle": round(angle), "scale": scale}
