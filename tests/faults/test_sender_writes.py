"""A sender that writes its message, or a part of it, into the reader's own array."""

import ctypes
import mmap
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
from ccl.segment import Segment
from support import faults
from support.cbuild import compile_and_run
from support.processes import state, wait_until
from support.ranks import JOB_DEADLINE_S, values
from support.seccomp import forbid

N_ELEMS = 1_000_003
KINDS = {
    "private": (np.empty, native.WAY_PULLED | native.WRITE_PART),
    "private, whole": (np.empty, native.WAY_PULLED | native.WRITE_ALL),
    "shareable": (ccl.empty, native.WAY_MAPPED | native.WRITE_PART),
    "shareable, whole": (ccl.empty, native.WAY_MAPPED | native.WRITE_ALL),
}
COPIES = {"loop": 0, "memcpy": native.USE_MEMCPY, "streaming": native.BYPASS_CACHE}
BY_THE_KERNEL = {"GLIBC_TUNABLES": "glibc.pthread.rseq=0"}
"""With no restartable sequences, a sender writes even a mapped target by a system call."""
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


@pytest.fixture(scope="module")
def restartable(tmp_path_factory):
    sources = ["tests/c/test_restartable.c", "src/ccl/transports/c/restartable.c"]
    printed = compile_and_run(sources, tmp_path_factory.mktemp("restartable"), flags=["-flto"])
    if printed == "unavailable\n":
        pytest.skip("needs x86-64 with AVX2, and glibc 2.35")
    return printed


def run(function, env):
    return ccl.spawn(function, 2, env=env, timeout=JOB_DEADLINE_S)


def forcing(comm, kind, copy="loop"):
    make, method = KINDS[kind]
    methods.Autotuner = lambda _, *rest: native.Autotuner((method | COPIES[copy],), *rest[:2])
    return comm.split(0), make(N_ELEMS, np.float32)


def move_a_part(comm, whole, step):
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


def test_a_restartable_copy_goes_on_or_ends_as_it_is_told(restartable):
    assert restartable == "checked\n"


def test_a_mapped_target_is_written_with_no_system_call(env, tmp_path, restartable):
    def work(world):
        for kind in "shareable", "shareable, whole":
            for copy in COPIES:
                comm, whole = forcing(world, kind, copy)
                for step in range(3):
                    move_a_part(comm, whole, step)
                whole[:] = values(comm.rank, N_ELEMS)
                assert np.array_equal(
                    comm.all_reduce(whole), sum(values(r, N_ELEMS) for r in (0, 1))
                )
                comm.close()

    run(work, env)
    assert not any(tmp_path.glob("entered-*"))


@pytest.mark.parametrize("is_refused", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_element_arrives(env, tmp_path, kind, is_refused):
    def work(world):
        comm, whole = forcing(world, kind)
        if is_refused:
            forbid("process_vm_writev")
        step, has_tried = 0, False
        while step < 12 or not has_tried:
            step += 1
            move_a_part(comm, whole, step)
            has_tried = comm.all_reduce((tmp_path / f"left-{1 - is_refused}").exists(), "max")

    run(work, env | BY_THE_KERNEL)


@pytest.mark.parametrize("kind", ["private, whole", "shareable, whole"])
def test_three_ranks_write_to_each_other(env, tmp_path, kind):
    def work(world):
        comm, whole = forcing(world, kind)
        everybody = [values(rank, N_ELEMS // 3) for rank in range(3)]
        joined = whole[: N_ELEMS // 3 * 3]
        joined[:] = np.tile(everybody[comm.rank], 3)
        assert np.array_equal(comm.all_reduce(joined), np.tile(sum(everybody), 3))
        comm.all_gather(everybody[comm.rank], out=joined)
        assert np.array_equal(joined, np.concatenate(everybody))

    ccl.spawn(work, 3, env=env | BY_THE_KERNEL, timeout=JOB_DEADLINE_S)
    assert [path.name for path in tmp_path.glob("left-*")] == ["left-1"]


@pytest.mark.parametrize("step", ["on_free", "dup"])
def test_a_target_that_is_freed_while_it_is_shown_to_the_sender_is_not_kept(step):
    """A reader does not wait for a sender that has yet to map its target."""

    def job(me):
        comm, segment, later = me.join(), Segment(1 << 20), Segment(1 << 20)
        segments, owner = comm._core.parts.segments, os if step == "dup" else Segment
        original = getattr(owner, step)

        def free_afterwards(*args):
            setattr(owner, step, original)
            result = original(*args)
            segment.free()
            me.post("freed")
            return result

        if me.rank:
            setattr(owner, step, free_afterwards)
        freed_id, later_id = me.meet((segment.id, later.id))[1]
        if not me.rank:
            segments.map(1, native.P2P_CHANNEL, freed_id)
            segments.map(1, native.P2P_CHANNEL, later_id)
            faults.wait_until(lambda: (1, later_id) in segments._mapped)  # Answers come in order.
            assert (me.folder / "freed").exists()
        me.meet()
        return list(segments._mapped_by if me.rank else segments._mapped), later_id

    (mapped, later_id), (shown, _) = faults.run(job, 2)
    assert mapped == [(1, later_id)] and shown == [later_id]


def fail_while_the_sender_writes(comm, x, notes, is_stopped, set_trap=lambda: None):
    x[:], sender = 1, comm.broadcast(os.getpid())

    def abort():
        wait_until((notes / "entered-0").exists)
        wait_until(lambda: not is_stopped or state(sender) == "T")
        comm.abort()

    if comm.rank:
        # Unable to read its own part, the reader cannot take over that of a sender that is late.
        comm._core.parts.segments.map = lambda *_: None
        threading.Thread(target=abort).start()
    else:
        set_trap()
    with pytest.raises(ccl.AbortedError):
        while True:
            comm.broadcast(x)
    if comm.rank:
        x[:] = -1
        os.kill(sender, signal.SIGCONT)
        wait_until((notes / "sender has failed").exists)
        assert (x == -1).all()
    else:
        (notes / "sender has failed").touch()


@pytest.mark.parametrize("delay", ["stopped before the call", "slow in the call"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_kernel_writes_no_output_after_a_failure(env, tmp_path, kind, delay):
    def work(world):
        fail_while_the_sender_writes(*forcing(world, kind), tmp_path, "stopped" in delay)

    run(work, env | BY_THE_KERNEL | {"DELAY": delay})


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("kind", ["shareable", "shareable, whole"])
def test_a_sender_that_was_stopped_in_its_copy_writes_no_more(
    env, tmp_path, restartable, kind, copy
):
    def work(world):
        comm, whole = forcing(world, kind, copy)
        x = whole[:30_000]  # One tile.
        page = ctypes.c_void_p(x[-5000:].ctypes.data & -mmap.PAGESIZE)
        fail_while_the_sender_writes(
            comm, x, tmp_path, True, lambda: ctypes.CDLL(None).stop_at(page)
        )

    run(work, env)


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
