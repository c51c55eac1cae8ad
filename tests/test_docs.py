"""The manual's code runs, and its tables agree with the code.

A python block is run if the line above it is `<!-- runs -->` or `<!-- runs on N ranks -->`.
One that cannot run alone is marked `<!-- fragment -->`. Those of plugins.md need no mark: they make
up one package, which tests/plugins runs. The tutorial has a test of its own.
"""

import ast
import dataclasses
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import ccl
from ccl import settings
from ccl.comm.membership.init_job import check_config

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^<!-- runs(?: on (\d+) ranks?)? -->\n```python\n(.*?)^```", re.M | re.S)
FRAGMENT = re.compile(r"^<!-- fragment -->\n```python\n", re.M)


def blocks():
    for page in PAGES:
        for number, match in enumerate(BLOCK.finditer(page.read_text()), 1):
            yield pytest.param(*match.groups(), id=f"{page.name}-{number}")


@pytest.mark.parametrize(("nranks", "code"), list(blocks()))
def test_a_marked_block_runs(nranks, code, tmp_path):
    if "import torch" in code and not find_spec("torch"):
        pytest.skip("needs torch")
    (tmp_path / "block.py").write_text(code)
    launcher = ["-P", "-m", "ccl", "run", "-n", nranks] if nranks else []
    launcher += ["--replace", "mpi4py"] * ("from mpi4py" in code)
    subprocess.run([sys.executable, *launcher, "block.py"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_runs_or_is_marked_as_a_fragment(page):
    rest = FRAGMENT.sub("", BLOCK.sub("", page.read_text()))
    assert not re.findall(r"^<!-- *(?:run|fragment).*", rest, re.M), "misspelt or misplaced"
    if page.name not in ("plugins.md", "tutorial.md"):
        assert not re.findall(r"^ *``` *py.*\n.*", rest, re.M | re.I), "these have no mark"


def test_the_table_of_settings_has_every_field_and_variable():
    table = (PROJECT / "docs/reference/settings.md").read_text().split("|---|---|---|---|\n")[1]
    rows = [line.replace("`", "").split("|")[1:4] for line in table.split("\n\n")[0].splitlines()]
    rows = [[cell.strip() for cell in row] for row in rows]
    variables = [*settings.VARIABLES, "ASCEND_RT_VISIBLE_DEVICES"]
    assert sorted(variable for _, variable, _ in rows if variable) == sorted(variables)
    defaults = {field.rstrip("*"): ast.literal_eval(default) for field, _, default in rows if field}
    assert defaults == dataclasses.asdict(ccl.Config())
    for field, variable, _ in rows:
        assert field in ("", "name") or variable == f"CCL_{field.rstrip('*').upper()}"
    must_agree = {field[:-1] for field, _, _ in rows if field.endswith("*")}
    assert must_agree == check_config(None).agreed.keys() & defaults.keys()


def test_the_reference_has_every_public_name():
    listed = re.findall(r":: ([\w.]+)", (PROJECT / "docs/reference/ccl.rst").read_text())
    names = [*ccl.__all__, *(f"Communicator.{name}" for name in dir(ccl.Communicator))]
    missing = {name for name in names if "._" not in name} - set(listed)
    assert missing == {"__version__", *ccl.Peer.__members__}  # Those are shown with their enum.
