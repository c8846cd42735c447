"""The weights that a new detector starts from, fitted to its channels, symmetry and heads.

One network is stored: `voting`, in colour and with outlines, trained on generated shapes by benchmarks/pretrain.py.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from capsnet.models.detection.base import PRETRAINED_WIDTH, Detector
from capsnet.models.detection.voting import Voting, VotingOptions
from capsnet.nn.geometric.cells import CellVoter
from capsnet.nn.geometric.detector import QuarterTurnConvolution
from capsnet.nn.geometric.poses import POSE_DIM
from capsnet.nn.geometric.refiner import PartDecoder, PoseRefiner
from capsnet.nn.geometric.trunk import COARSEST, Stage

FILE = Path(__file__).with_name("shapes.safetensors")
_COLOURS = 3
_OF_ANY_OBJECT = POSE_DIM + 4  # a glimpse's pose, presence, front and sides, which come before its classes


def network() -> Voting:
    """The stored network, without its weights. Its classes are shapes whose ends are alike, and tapered ones."""
    options = VotingOptions(width=PRETRAINED_WIDTH, symmetries=(2, 1), outlines="overlapping")
    return Voting((_COLOURS, 80, 80), 2, options)


@torch.no_grad()
def load_pretrained(model: Detector) -> None:
    """What has no counterpart, such as the classes and the keypoints, keeps its random weights."""
    model.recipe = type(model).recipe
    stored = network()
    stored.load_state_dict(load_file(FILE))
    sources = dict(stored.named_modules())
    for name, layer in model.named_modules():
        match layer, sources.get(name):
            case Stage(), Stage() as source:
                _copy_stage(layer, source)
            case CellVoter(), CellVoter() as source:
                _copy_voter(layer, source)
            case PoseRefiner(), PoseRefiner() as source:
                _copy_votes(layer, source)
            case PartDecoder(), PartDecoder() as source:
                _copy_masks(layer, source)


def _copy_stage(stage: Stage, source: Stage) -> None:
    """Plain filters become the four rotations, and a filter of grey images the sum over the colours."""
    layer, copies = source.convolution, source.turns // stage.turns
    weight: Tensor = layer.turned_weight() if copies > 1 and isinstance(layer, QuarterTurnConvolution) else layer.weight
    if weight.shape[1] > stage.convolution.in_channels:
        weight = torch.cat([weight[:, :_COLOURS].sum(1, keepdim=True), weight[:, _COLOURS:]], 1)
    stage.convolution.weight.copy_(weight)
    for name in ("weight", "bias", "running_mean", "running_var"):
        getattr(stage.norm, name).copy_(getattr(source.norm, name).repeat(copies))


def _copy_voter(voter: CellVoter, source: CellVoter) -> None:
    """The votes for a place, a size and a share suit any object. Those for an angle suit one symmetry."""
    rows = list(range(8)) if voter.symmetry == source.symmetry else [0, 1, 4, 7]
    voter.gains.copy_(source.gains)
    voter.offsets.copy_(source.offsets)
    weight = source.weight
    if voter.frames == 1:
        weight = source.carried() / voter.row_gains()[..., None, None]
    voter.weight[rows] = weight[rows]


def _copy_votes(refiner: PoseRefiner, source: PoseRefiner) -> None:
    """A slender window has the middle rows of the parts."""
    skipped = (source.window[0] - refiner.window[0]) // 2 * source.window[1] // COARSEST**2
    parts = slice(skipped, skipped + len(refiner.weight))
    refiner.weight[..., :_OF_ANY_OBJECT] = source.weight[parts, :, :_OF_ANY_OBJECT]
    refiner.bias[:_OF_ANY_OBJECT] = source.bias[:_OF_ANY_OBJECT, parts]


def _copy_masks(decoder: PartDecoder, source: PartDecoder) -> None:
    places = functional.interpolate(source.embedding.movedim(-1, 1), decoder.embedding.shape[1:3], mode="bilinear")
    decoder.embedding.copy_(places.movedim(1, -1))
    masks = source.head.out_features
    decoder.head.weight[:masks], decoder.head.bias[:masks] = source.head.weight, source.head.bias
