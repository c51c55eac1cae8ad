import importlib.util
import re
import sys
from pathlib import Path

import pytest

from support.launching import CCL_RUN, finish, started, unused_port

pytestmark = pytest.mark.timeout(300)


def test_calls(run_job):
    run_job("calls", *CCL_RUN, "-n", 3)


def test_data_parallel_training(run_job):
    if not importlib.util.find_spec("accelerate"):
        pytest.skip('needs accelerate: pip install ".[test-all]"')
    torchrun = (sys.executable, "-P", "-m", "torch.distributed.run", "--nproc-per-node=2")
    run_job("data_parallel", *torchrun, "--master-addr=127.0.0.1", f"--master-port={unused_port()}")


def test_sharded_training(run_job):
    run_job("sharded", *CCL_RUN, "-n", 4)


def test_failures_and_lifetime(run_job):
    run_job("failures", sys.executable)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_torchs_own_cases(tmp_path):
    if not importlib.util.find_spec("expecttest"):
        pytest.skip('needs expecttest: pip install ".[test-all]"')
    script = Path(__file__).parent / "jobs" / "torchs_own.py"
    with started(sys.executable, script, cwd=tmp_path, env={"TMPDIR": str(tmp_path)}) as process:
        result = finish(process, 1780)
    assert result.status == 0, result.err[-20_000:]
    n_cases, n_skipped = re.search(r"Ran (\d+) tests.*skipped=(\d+)", result.err, re.S).groups()
    print(f"{int(n_cases) - int(n_skipped)} of torch's cases passed, and {n_skipped} were skipped")
    assert int(n_cases) - int(n_skipped) >= 80
