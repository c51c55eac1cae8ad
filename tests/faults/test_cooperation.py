"""A lender that writes a part of its message into the reader's own array."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import ccl
from ccl.comm.plane import methods
from ccl.engine import _engine as native
from support.processes import state, wait_until
from support.ranks import JOB_DEADLINE_S, values
from support.seccomp import forbid

N_ELEMS = 1_000_003
KINDS = {"private": (np.empty, native.WAY_PULLED), "shareable": (ccl.empty, native.WAY_MAPPED)}

YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")

pytestmark = pytest.mark.skipif(
    len(os.sched_getaffinity(0)) < 2 or (YAMA.exists() and int(YAMA.read_text()) > 1),
    reason="needs two cores, and processes that may write to each other",
)


@pytest.fixture(scope="module")
def preload(tmp_path_factory):
    library = tmp_path_factory.mktemp("preload") / "watch_calls.so"
    source = Path(__file__).parents[1] / "c/watch_calls.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True, timeout=60)
    return f"{os.environ.get('LD_PRELOAD', '')} {library}"


@pytest.fixture
def env(preload, tmp_path):
    return {"LD_PRELOAD": preload, "CALLS": str(tmp_path)}


def run(function, env):
    return ccl.spawn(function, 2, env=env, timeout=JOB_DEADLINE_S)


def cooperating(comm, kind):
    make, way = KINDS[kind]
    methods.Trial = lambda _, *rest: native.Trial((way | native.COOPERATE,), *rest)
    return comm.split(0), make(N_ELEMS, np.float32)


@pytest.mark.parametrize("is_refused", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_element_arrives(env, tmp_path, kind, is_refused):
    def work(world):
        comm, whole = cooperating(world, kind)
        if is_refused:
            forbid("process_vm_writev")
        step, has_tried = 0, False
        while step < 12 or not has_tried:
            step += 1
            part, root = slice(step % 50, N_ELEMS - 999 * (step % 50)), step % 2
            x = whole[part]
            for move in "broadcast", "send":
                whole[:] = expected = values(comm.rank, N_ELEMS, seed=step)
                expected[part] = values(root, N_ELEMS, seed=step)[part]
                if move == "broadcast":
                    comm.broadcast(x, root)
                else:
                    (comm.send if comm.rank == root else comm.recv)(x, 1 - comm.rank)
                assert np.array_equal(whole, expected)
            has_tried = comm.all_reduce((tmp_path / f"left-{1 - is_refused}").exists(), "max")

    run(work, env)


@pytest.mark.parametrize("delay", ["stopped before the call", "slow in the call"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_output_is_never_written_after_a_failure(env, tmp_path, kind, delay):
    def work(world):
        comm, x = cooperating(world, kind)
        x[:], lender = 1, comm.broadcast(os.getpid())

        def abort():
            wait_until((tmp_path / "entered-0").exists)
            wait_until(lambda: delay.startswith("slow") or state(lender) == "T")
            comm.abort()

        if comm.rank:
            threading.Thread(target=abort).start()
        with pytest.raises(ccl.AbortedError):
            while True:
                comm.broadcast(x)
        if comm.rank:
            x[:] = -1
            os.kill(lender, signal.SIGCONT)
            wait_until(lambda: any(tmp_path.glob("left-*")))
            assert (x == -1).all()

    run(work, env | {"DELAY": delay})


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; exit', "sh"]])
def test_ranks_let_in_their_launcher_and_nobody_else(env, tmp_path, wrapper):
    program = [*wrapper, sys.executable, "-P", "-c", "import ccl; ccl.init().barrier()"]
    command = [sys.executable, "-P", "-m", "ccl", "run", "-n", "2", "--no-python", *program]
    with subprocess.Popen(command, env=os.environ | env) as launcher:
        assert launcher.wait(60) == 0
    assert [path.name for path in tmp_path.iterdir()] == [f"ptracer-{launcher.pid}"]


def test_the_parent_of_a_rank_that_inherited_torchruns_variables_is_not_let_in(env, tmp_path):
    run(ccl.Communicator.barrier, env | {"CCL_LAUNCHER_PID": None, "TORCHELASTIC_RUN_ID": "job"})
    assert not any(tmp_path.iterdir())


def test_a_launcher_that_is_no_ancestor_is_not_let_in(env, tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        run(ccl.Communicator.barrier, env | {"CCL_LAUNCHER_PID": str(stranger.pid)})
    assert not any(tmp_path.iterdir())
