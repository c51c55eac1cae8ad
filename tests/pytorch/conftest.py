"""Importing torch takes seconds, so the cases are in the scripts of jobs/, many to a job."""

import importlib.util
from pathlib import Path

import pytest

from support.launching import finish, started

JOBS = Path(__file__).parent / "jobs"


@pytest.fixture(autouse=True)
def needs_torch(monkeypatch, clean_environment, pytestconfig):
    if not importlib.util.find_spec("torch"):
        pytest.skip('needs PyTorch: pip install ".[torch]"')
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CCL_CACHE_DIR", str(pytestconfig.rootpath / ".pytest_cache" / "ccl"))


@pytest.fixture
def run_job(tmp_path):
    """Runs a script of jobs/ under a launcher, and checks that each of its cases passed."""

    def run(name, *launcher):
        script = JOBS / f"{name}.py"
        with started(*launcher, script, cwd=tmp_path, env={"TMPDIR": str(tmp_path)}) as process:
            result = finish(process, 280)
        assert result.status == 0, result.out + result.err
        assert f"all {script.read_text().count('@case')} cases passed" in result.out

    return run
