"""These tests run against the installed wheel; `scripts/wheel-test` builds and installs it."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TINY = {"layers": 1, "heads": 2, "width": 32, "context": 16, "batch": 4, "steps": 6, "warmup": 2, "threads": 1}


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("MANTISSA_BUILD_TREE", ROOT / "build"))


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """The flags of a run that takes milliseconds, in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("text.txt").write_text("".join(f"{n} and {n + 1} make {2 * n + 1}. " for n in range(400)))
    return {"data": Path("text.txt"), **TINY}
