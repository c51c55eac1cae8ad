"""`--replace gloo`, and `CCL_REPLACE`."""

import importlib.util
import json
import re
import sys
from pathlib import Path

import pytest

from support.launching import CCL_RUN, finish, run, started, write_script
from support.tools import calls_in, read_records

JOBS = Path(__file__).parent / "jobs"

pytestmark = pytest.mark.timeout(600)

# Those of torch's own cases that Gloo passes and ccl does not, with the reason.
DIFFERENT = {
    "test_barrier_timeout_full_group": "looks for Gloo's words in the timeout",
    "test_barrier_timeout_group": "likewise",
    "test_monitored_barrier_failure_order": "likewise; we name all late ranks, and on every rank",
    "test_monitored_barrier_gloo": "likewise",
    "test_monitored_barrier_gloo_rank_0_timeout": "likewise",
    "test_ddp_logging_data_cpu": "DDP's log would have to name Gloo, and it then casts to Gloo",
}


def test_groups_in_gloos_place(run_job):
    run_job("in_gloos_place", *CCL_RUN, "-n", 2, "--replace", " Gloo, ")


def test_the_variable_is_enough_with_no_launcher():
    program = """if True:
        import torch.distributed as dist
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        import ccl.torch
        print(ccl.torch.communicator().size)
    """
    env = {"CCL_REPLACE": "gloo", "CCL_DEBUG": "INFO"}
    result = run(sys.executable, "-P", "-c", program, env=env)
    assert result.out == "1\n", result
    assert result.err.count("uses ccl in place of gloo") == 1


@pytest.mark.slow
def test_the_variable_is_enough_for_torchs_test_harness(tmp_path):
    script = """
        import torch, torch.distributed as dist, unittest
        from torch.testing._internal.common_distributed import MultiProcessTestCase

        class Test(MultiProcessTestCase):
            world_size = 2

            def setUp(self):
                super().setUp()
                self._spawn_processes()

            def test_sum(self):
                store = dist.FileStore(self.file_name, 2)
                dist.init_process_group(store=store, rank=self.rank, world_size=2)
                dist.all_reduce(x := torch.arange(3) * (1 + self.rank))
                self.assertEqual(x.tolist(), [0, 3, 6])

        if __name__ == "__main__":
            unittest.main()
    """
    needs("expecttest")
    env = {"CCL_REPLACE": "gloo", "CCL_DEBUG": "INFO", "CCL_TRACE": str(tmp_path / "trace")}
    result = run(sys.executable, write_script(tmp_path, script), env=env)
    assert result.status == 0, result.err
    assert result.err.count("uses ccl in place of gloo") == 3  # Once in each process.
    assert all("all_reduce" in names for names in carried(tmp_path / "trace"))


def test_an_unknown_name_in_the_variable_is_an_error():
    result = run(sys.executable, "-P", "-c", "import torch", env={"CCL_REPLACE": "glue"})
    assert result.status and "cannot replace 'glue'; it knows gloo" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("packages", "program"),
    [
        ("accelerate", "accelerate"),
        ("transformers accelerate", "trainer"),
        ("transformers accelerate", "tensor_parallel"),
        ("lightning", "fabric"),
        ("torchmetrics", "torchmetrics"),
        ("lightning", "lightning"),
        ("deepspeed", "deepspeed"),
    ],
)
def test_frameworks_give_gloos_results(tmp_path, packages, program):
    def results(replaced):
        (folder := tmp_path / f"replacing-{replaced}").mkdir()
        command = *CCL_RUN, "-n", 2, f"--replace={replaced}", JOBS / "frameworks.py"
        with started(*command, program, cwd=folder, env={"CCL_TRACE": "trace"}) as job:
            result = finish(job, 280)
        assert result.status == 0, result.out + result.err
        return [json.loads(path.read_text()) for path in sorted(folder.glob("results*.json"))]

    needs(*packages.split())
    gloos, ours = results(""), results("gloo")
    assert len(ours) == 2 and ours == gloos  # A sum of two has only one order.
    assert not (tmp_path / "replacing-" / "trace").exists()
    for names in carried(tmp_path / "replacing-gloo" / "trace"):
        assert sum(name not in ("barrier", "init", "close") for name in names) >= 3


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("nranks", [4, 8])  # Some cases need the one, and some the other.
def test_torchs_own_cases(tmp_path, nranks):
    def failures(replaced, *cases):
        env = {"TMPDIR": str(tmp_path), "CCL_REPLACE": replaced, "WORLD_SIZE": str(nranks)}
        with started(sys.executable, JOBS / "torchs_own.py", *cases, cwd=tmp_path, env=env) as job:
            report = finish(job, 1780).err
        print(f"replacing {replaced!r}:", *report.splitlines()[-3:])
        assert int(re.search(r"^Ran (\d+) test", report, re.M)[1]) >= (len(cases) or 250)
        return set(re.findall(r"^(?:FAIL|ERROR): (test\w+)", report, re.M))

    needs("expecttest")
    if unexplained := failures("gloo") - set(DIFFERENT):
        assert unexplained == failures("", *(f"Cases.{name}" for name in unexplained))


def needs(*packages):
    for package in packages:
        if not importlib.util.find_spec(package):
            pytest.skip(f'needs {package}: pip install ".[test-all,test-frameworks]"')


def carried(folder):
    """For each of the 2 ranks, the names of its calls."""
    names = [[call["name"] for call in calls_in(records)] for records in read_records(folder)]
    assert len(names) == 2
    return names
