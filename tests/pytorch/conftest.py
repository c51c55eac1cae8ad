"""Importing torch takes seconds, so the cases are in the scripts of jobs/, many to a job.

Where the way in which a script starts is beside the point, its ranks are forked by jobs/server.py.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.launching import Result, finish, launchers_environments, started

JOBS = Path(__file__).parent / "jobs"


@pytest.fixture(autouse=True, scope="session")
def needs_torch():
    if not importlib.util.find_spec("torch"):
        pytest.skip('needs PyTorch: pip install ".[torch]"')


@pytest.fixture(autouse=True)
def torch_environment(monkeypatch, clean_environment, pytestconfig):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CCL_CACHE_DIR", str(pytestconfig.rootpath / ".pytest_cache" / "ccl"))


@pytest.fixture(scope="session")
def server():
    """It starts before any test has changed the environment."""
    env = {"OMP_NUM_THREADS": "1", "CCL_REPLACE": ""}
    options = {"stdin": subprocess.PIPE, "stderr": None, "env": env}
    with started(sys.executable, "-u", JOBS / "server.py", **options) as process:
        yield process


@pytest.fixture
def run_script(server, tmp_path):
    """Runs a script as `ccl run -n nranks` would, but for the labels. By default it runs alone."""

    def run(*argv, nranks=None, env=None):
        outputs = tmp_path / "stdout", tmp_path / "stderr"
        for path in outputs:
            path.write_text("")
        with launchers_environments(nranks or 1) as launched:
            added = {"TMPDIR": tmp_path} | (env or {})
            job = {"argv": [*map(str, argv)], "folder": tmp_path, "outputs": outputs}
            job["environments"] = [each | added for each in (launched if nranks else [os.environ])]
            print(json.dumps(job, default=str), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
        return Result(status, *(path.read_text() for path in outputs))

    return run


@pytest.fixture
def run_job(run_script, tmp_path):
    """Runs a script of jobs/, under the launcher if there is one, and checks that it passed."""

    def run(name, *launcher, nranks=None):
        script = JOBS / f"{name}.py"
        if launcher:
            with started(*launcher, script, cwd=tmp_path, env={"TMPDIR": str(tmp_path)}) as process:
                result = finish(process, 280)
        else:
            result = run_script(script, nranks=nranks)
        print(result.out)
        assert result.status == 0, result.err
        assert f"all {script.read_text().count('@case')} cases passed" in result.out

    return run
