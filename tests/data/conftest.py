import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache and no network for every test."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CAPSNET_CACHE", str(folder))
    monkeypatch.setenv("CAPSNET_OFFLINE", "1")
    monkeypatch.delenv("CAPSNET_MIRROR", raising=False)
    return folder


@pytest.fixture
def real():
    """The path of a real data set under $CAPSNET_DATA; the test is skipped without it."""

    def find(name):
        path = Path(os.environ.get("CAPSNET_DATA", "")) / name
        if "CAPSNET_DATA" not in os.environ or not path.exists():
            pytest.skip(f"$CAPSNET_DATA has no {name}")
        return path

    return find
