import pytest

pytestmark = pytest.mark.timeout(400)


def test_calls(run_job):
    run_job("calls", nranks=3)


def test_data_parallel_training(run_job):
    run_job("data_parallel", nranks=2)


def test_sharded_training(run_job):
    run_job("sharded", nranks=4)


def test_failures_and_lifetime(run_job):
    run_job("failures")


def test_random_calls_give_gloos_results(run_job):
    run_job("like_gloo", nranks=3)


def test_compiled_functions_and_models(run_job):
    run_job("compiled", nranks=2)


@pytest.mark.slow
def test_inductor(run_job, monkeypatch):
    monkeypatch.setenv("COMPILER", "inductor")
    run_job("compiled", nranks=2)


def test_torchs_tools(run_job):
    run_job("torchs_tools", nranks=2)
