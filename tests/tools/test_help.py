"""The help of a command is its reference, so it must print and be complete."""

import re

import pytest

from ccl.tools.bench.workloads import WORKLOADS
from ccl.tools.main import SUBCOMMANDS, main


def help_of(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_the_help_fits_a_terminal(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = help_of(name, capsys).splitlines()
    assert f"ccl {name}" in lines[0]
    assert [line for line in lines if len(line) > 80] == []


def test_the_help_of_bench_has_every_collective(capsys):
    table = help_of("bench", capsys).partition("collectives:")[2].partition("checks:")[0]
    assert WORKLOADS.keys() <= set(re.findall(r"\w+", table))
