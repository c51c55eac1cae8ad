import sys

import pytest

from support.launching import CCL_RUN, unused_port

pytestmark = pytest.mark.timeout(300)


def test_calls(run_job):
    run_job("calls", *CCL_RUN, "-n", 3)


def test_data_parallel_training(run_job):
    torchrun = (sys.executable, "-P", "-m", "torch.distributed.run", "--nproc-per-node=2")
    run_job("data_parallel", *torchrun, "--master-addr=127.0.0.1", f"--master-port={unused_port()}")


def test_sharded_training(run_job):
    run_job("sharded", *CCL_RUN, "-n", 4)


def test_failures_and_lifetime(run_job):
    run_job("failures", sys.executable)


def test_random_calls_give_gloos_results(run_job):
    run_job("like_gloo", *CCL_RUN, "-n", 3)


def test_compiled_functions_and_models(run_job):
    run_job("compiled", *CCL_RUN, "-n", 2)


@pytest.mark.slow
def test_inductor(run_job, monkeypatch):
    monkeypatch.setenv("COMPILER", "inductor")
    run_job("compiled", *CCL_RUN, "-n", 2)


def test_torchs_tools(run_job):
    run_job("torchs_tools", *CCL_RUN, "-n", 2)
