"""The stubs give calls their real types, and agree with the declarations beside them."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import ccl
from ccl.comm import api


def test_a_checker_gives_the_expected_types(pytestconfig):
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "tests/typing/cases.py"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("stub", sorted(Path(*api.__path__).glob("*.pyi")), ids=lambda p: p.stem)
def test_the_last_overload_of_each_call_has_its_parameters(stub):
    (stubbed,) = (node for node in ast.parse(stub.read_text()).body if hasattr(node, "bases"))
    (declared,) = (
        base
        for base in (*ccl.Communicator.__bases__, *ccl.Window.__bases__)
        if base.__name__ == stubbed.name
    )
    found = {
        overload.name: [arg.arg for arg in (*overload.args.args, *overload.args.kwonlyargs)]
        for overload in stubbed.body
    }
    assert {name: [*names, "timeout", "async_op"] for name, names in found.items()} == {
        name: list(inspect.signature(getattr(declared, name)).parameters)
        for name in vars(declared)
        if not name.startswith("_")
    }
