import runpy
from pathlib import Path

import pytest

from capsnet.routing.registry import RULES


@pytest.mark.parametrize("example", sorted(Path(__file__).parents[1].glob("examples/*.py")), ids=lambda path: path.name)
def test_the_example_runs_and_learns(example, monkeypatch):
    monkeypatch.setattr(RULES, "_entries", dict(RULES._entries))
    assert runpy.run_path(str(example))["accuracy"] > 0.8
