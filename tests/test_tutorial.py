"""The tutorial's commands run its programs, and print what it shows.

A line of output must be printed somewhere, and `...` in it stands for any text. The commands of one
block run side by side.
"""

import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIAL = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
PROGRAMS = re.findall(r"^```python\n(# (\S+)\n.*?)^```", TUTORIAL, re.M | re.S)
SESSIONS = re.findall(r"^```console\n(.*?)^```", TUTORIAL, re.M | re.S)
COMMAND = re.compile(r"^\w*\$ (.*)\n((?:(?!\w*\$ ).*\n)*)", re.M)
STATUSES = {"mistake.py": 1, "survive.py": 137}


def start(command, folder, port):
    words = shlex.split(command.replace("alpha", f"localhost --master-port {port}"))
    python = [sys.executable, *(["-m", "ccl"] if words[0] == "ccl" else [])]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    env = os.environ | {"XDG_CONFIG_HOME": str(folder / "config")}
    return subprocess.Popen([*python, *words[1:]], cwd=folder, env=env, **streams)


def test_every_program_is_named_and_used():
    assert len(PROGRAMS) == TUTORIAL.count("```python")
    assert {name for _, name in PROGRAMS if name not in "".join(SESSIONS)} == {"model.py"}


@pytest.mark.parametrize("session", SESSIONS, ids=lambda text: text.partition("\n")[0])
def test_a_session(session, tmp_path):
    for code, name in PROGRAMS:
        (tmp_path / name).write_text(code)
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    jobs = {start(found[1], tmp_path, port): found[2] for found in COMMAND.finditer(session)}
    assert jobs
    try:
        for job, shown in jobs.items():
            printed = job.communicate(timeout=100)[0]
            assert job.returncode == STATUSES.get(job.args[-1], 0), printed
            for line in shown.splitlines():
                pattern = ".*".join(map(re.escape, line.split("...")))
                assert re.search(f"^{pattern}$", printed, re.M), printed
    finally:
        for job in jobs:
            job.kill()
