import copy
import importlib
import re
import sys
from pathlib import Path

import pytest

from ccl.algorithms import catalog, tuner


@pytest.fixture(autouse=True)
def no_plugins_left_behind(monkeypatch):
    monkeypatch.setattr(catalog, "_by_name", copy.deepcopy(catalog._by_name))
    monkeypatch.setattr(tuner, "_factories", {})


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a package with entry points on the path, as pip would, for child processes too."""

    def install(source, entry_points):
        metadata = tmp_path / "my_plugin-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my-plugin\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(entry_points)
        (tmp_path / "my_plugin.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
        importlib.invalidate_caches()

    yield install
    sys.modules.pop("my_plugin", None)


@pytest.fixture
def manuals_package():
    """The source and the entry points of the plugins that the manual shows."""
    manual = (Path(__file__).parents[2] / "docs" / "algorithms.md").read_text()
    source = "\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    entry_points = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)[0]
    return source, re.sub(r'project\.entry-points\.|"|#.*', "", entry_points)
