import contextlib
import itertools
import os
import pathlib

import pytest

from ccl import ArgumentError, get_unique_id
from ccl.bootstrap import environment
from ccl.bootstrap.environment import JOB_PORTS, discover, first_host
from ccl.bootstrap.unique_id import fields_of
from support.launching import started
from support.processes import wait_until
from support.rendezvous import ProcessRank, meet

TORCHRUN = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=node0 MASTER_PORT=29500"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4"
MPICH = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALNRANKS=4"
SRUN = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n1"


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    prefixes = ("RANK", "WORLD_", "LOCAL_", "MASTER_", "TORCHEL", "OMPI_", "PMI", "MPI_", "SLURM_")
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        monkeypatch.delenv(name)


def first_call(*settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(environment, "_calls", itertools.count())
        patch.setenv("CCL_RANK_HOLDER", "")  # So that it is put back.
        for setting in " ".join(settings).split():
            patch.setenv(*setting.split("="))
        return discover()


def root_of(*settings):
    return fields_of(first_call(*settings).unique_id)[:2]


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "RANK= WORLD_SIZE=",
        "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1",
        "MASTER_ADDR=node0 MASTER_PORT=1",
        "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7",
        f"{SRUN} SLURM_STEP_ID=4294967290",
        f"{TORCHRUN} CCL_ALONE=Yes",
    ],
)
def test_no_launcher(settings):
    assert first_call(settings) is None


def test_the_innermost_family_wins():
    families = [TORCHRUN, OPEN_MPI, MPICH, SRUN]
    assert [first_call(*families[i:])[:2] for i in range(4)] == [(1, 4), (2, 4), (3, 4), (0, 4)]
    job = get_unique_id()
    assert root_of(f"CCL_JOB_ID={job}", *families) == fields_of(job)[:2]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("RANK=0", "WORLD_SIZE missing beside RANK"),
        ("WORLD_SIZE=2", "RANK missing"),
        (f"WORLD_SIZE=2 {SRUN}", "WORLD_SIZE=2 is set without RANK.* make them agree"),
        ("PMIX_RANK=1", "PMIX_RANK=1 shows that a launcher.* Export WORLD_SIZE"),
        ("PMI_ID=1", "PMI_ID=1 shows that a launcher"),
        ("PALS_RANKID=1", "PALS_RANKID=1 shows that a launcher"),
        ("ALPS_APP_PE=1", "ALPS_APP_PE=1 shows that a launcher"),
        ("CCL_ALONE=perhaps", "CCL_ALONE='perhaps'"),
        ("LOCAL_RANK=1", "RANK and WORLD_SIZE missing beside LOCAL_RANK"),
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", "missing beside LOCAL_WORLD_SIZE"),
        ("PMI_SIZE=2", "PMI_RANK missing"),
        ("CCL_JOB_ID=x", "RANK and WORLD_SIZE missing"),
        (f"CCL_JOB_ID=x {TORCHRUN}", "CCL_JOB_ID is not"),
        ("SLURM_STEP_ID=0 SLURM_PROCID=1", "SLURM_STEP_NUM_TASKS missing"),
        ("RANK=0 WORLD_SIZE=2", "set CCL_COMM_ID"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=node0", "MASTER_PORT missing"),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=2", "set CCL_COMM_ID"),
        (f"{MPICH} MPI_LOCALNRANKS=2", "set CCL_COMM_ID"),
        (f"{TORCHRUN} RANK=4", "RANK=4: expected 0 to 3"),
        (f"{TORCHRUN} RANK=one", "RANK='one'"),
        (f"{TORCHRUN} WORLD_SIZE=9999999", "WORLD_SIZE=9999999"),
        (f"{TORCHRUN} MASTER_PORT=70000", "MASTER_PORT=70000"),
    ],
)
def test_half_set_or_bad_variables(settings, words):
    with pytest.raises(ArgumentError, match=words):
        first_call(settings)


@pytest.mark.parametrize(
    ("launcher", "rank"),
    [
        (SRUN, 0),
        (OPEN_MPI, 2),
        (MPICH, 3),
        ("PMIX_RANK=1", 1),
        ("PMI_ID=2", 2),
        ("MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4", 3),
        ("MPI_RANKID=1 MPI_NRANKS=4", 1),
        (f"{SRUN} SLURM_PROCID=2 PMIX_RANK=2 PMIX_NAMESPACE=slurm.pmix.7.0", 2),
    ],
)
def test_a_batch_script_that_exports_all_but_rank(launcher, rank):
    assert first_call(TORCHRUN, "RANK=", launcher)[:2] == (rank, 4)


def test_rank_0_of_an_unknown_number_may_be_alone(caplog):
    assert first_call("PMIX_RANK=0")[:2] == (0, 1)
    assert "goes on as a world of one" in caplog.text


def test_a_terminal_under_slurm():
    terminal, its_end = os.openpty()
    with contextlib.ExitStack() as held:
        for descriptor in terminal, its_end:
            held.callback(os.close, descriptor)

        def placement_under(*task):
            process = held.enter_context(started(*task, stdin=its_end))
            held.callback(process.kill)
            wait_until(pathlib.Path(f"/proc/{process.pid}/cmdline").read_bytes)
            return first_call(SRUN, f"SLURM_PTY_PORT=1 SLURM_TASK_PID={process.pid}")

        assert placement_under("sh", "-s") is None
        for task in ("sh", "-c", "read line"), ("cat",):
            placement = placement_under(*task)
            assert placement.nranks == 4 and "may be an interactive shell" in placement.doubt.text


def test_jobs_on_one_host_get_sockets_of_their_own():
    local = f"{TORCHRUN} LOCAL_WORLD_SIZE=4"
    jobs = [local, f"{local} MASTER_PORT=29501", f"{local} TORCHELASTIC_RESTART_COUNT=1"]
    jobs += [f"{OPEN_MPI} PMIX_NAMESPACE=a", f"{OPEN_MPI} PMIX_NAMESPACE=b", MPICH]
    jobs += [SRUN, f"{SRUN} SLURM_STEP_ID=1", f"{SRUN} SLURM_JOB_ID=8"]
    jobs += [f"{TORCHRUN} MASTER_ADDR=0.0.0.0 MASTER_PORT=1"]
    hosts = {root_of(job)[0] for job in jobs}
    assert len(hosts) == len(jobs)
    assert all(host.startswith("@") for host in hosts)


def test_jobs_on_several_nodes_meet_at_the_first():
    assert root_of(TORCHRUN) == ("node0", 25500)
    restarted = "RANK=3 TORCHELASTIC_RESTART_COUNT=2"
    assert first_call(TORCHRUN, restarted).unique_id == first_call(TORCHRUN).unique_id
    spread = f"{SRUN} SLURM_STEP_NODELIST=gpu[07-08]"
    host, port = root_of(spread)
    assert host == "gpu07"
    assert port in JOB_PORTS
    assert root_of(spread, "PMI_RANK=0 PMI_SIZE=4") == (host, port)
    for family in (TORCHRUN, OPEN_MPI, MPICH, SRUN):
        assert root_of(family, "CCL_COMM_ID=chosen:9") == ("chosen", 9)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b[1-2]", "a"), ("g[07-09,12],x", "g07"), ("r[1,3]n[08-10]-ib", "r1n08-ib")],
)
def test_slurm_node_lists(nodes, first):
    assert first_host(nodes) == first


def test_a_launched_world_of_one_needs_nothing_else():
    meet(first_call("RANK=0 WORLD_SIZE=1").unique_id, 1)


def test_ranks_that_run_one_program_after_another(tmp_path):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
    job["TORCHELASTIC_RUN_ID"] = str(tmp_path)
    table = [[0, "127.0.0.1"], [1, "127.0.0.1"]]
    with contextlib.ExitStack() as held:

        def start(rank, **options):
            return held.enter_context(ProcessRank(job | {"RANK": str(rank)}, **options))

        # The first rank 0 waits in a second init, so its root outlasts the first program.
        old_zero, old_one = start(0, rounds=2), start(1)
        assert old_zero.report() == old_one.report() == table
        new_one = start(1, announce=True)
        assert new_one.report() == "waiting"
        old_zero.kill()
        old_zero.wait()
        assert start(0).report() == new_one.report() == table
