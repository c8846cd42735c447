"""What performance.py measures."""

from typing import NamedTuple

VERSIONS = {"textbook": "textbook", "plain": "best plain", "compiled": "`torch.compile`", "capsnet": "capsnet"}
ALLOCATORS = {"default": "0", "huge pages": "1"}  # the value of THP_MEM_ALLOC_ENABLE


class Case(NamedTuple):
    title: str
    job: str  # "routing", or for the 2017 model "step" or "infer"
    batch: int
    children: int = 1152
    parents: int = 10
    versions: tuple[str, ...] = tuple(VERSIONS)
    allocators: tuple[str, ...] = tuple(ALLOCATORS)


def _scaled(title: str, batch: int, children: int, parents: int, versions: tuple[str, ...] = ("plain",)) -> Case:
    return Case(title, "routing", batch, children, parents, (*versions, "capsnet"), ("huge pages",))


COMPARED = {
    "routing": Case("Routing layer, forward and backward", "routing", 128),
    "step": Case("Training step of the 2017 model", "step", 128),
    "infer": Case("Inference, batch 128", "infer", 128),
    "infer-one": Case("Inference, batch 1", "infer", 1),
}
SCALED = {
    "base": _scaled("base", 32, 1152, 10),
    "children": _scaled("ten times I", 32, 11520, 10),
    "parents": _scaled("ten times J", 32, 1152, 100),
    "batch": _scaled("ten times B", 320, 1152, 10),
    "large": _scaled("large", 128, 3872, 196, versions=()),
}
CASES = COMPARED | SCALED
