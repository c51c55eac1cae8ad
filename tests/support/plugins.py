"""Plugin packages for tests. Import the fixtures into a conftest."""

import copy
import importlib
import re
import sys
from pathlib import Path

import pytest

from ccl.algorithms import catalog, tuner
from ccl.transports import registry


@pytest.fixture(autouse=True)
def no_plugins_left_behind(monkeypatch):
    monkeypatch.setattr(catalog, "_by_name", copy.deepcopy(catalog._by_name))
    monkeypatch.setattr(tuner, "_factories", {})
    monkeypatch.setattr(registry, "_by_name", dict(registry._by_name))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a package with entry points on the path, as pip would, for child processes too."""

    def install(source, entry_points, name="my_plugin"):
        metadata = tmp_path / f"{name}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(entry_points)
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
        importlib.invalidate_caches()

    yield install
    sys.modules.pop("my_plugin", None)


def manuals_blocks(language):
    """The examples of docs/guides/plugins.md in that language, joined."""
    manual = (Path(__file__).parents[2] / "docs/guides/plugins.md").read_text()
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", manual, re.DOTALL))


@pytest.fixture
def manuals_package():
    """The source and the entry points of the plugins that the manual shows."""
    return manuals_blocks("python"), re.sub(
        r'project\.entry-points\.|"|#.*', "", manuals_blocks("toml")
    )
