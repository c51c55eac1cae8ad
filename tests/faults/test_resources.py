"""What a communicator holds, and that all of it comes back."""

import gc
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ccl
from ccl.bootstrap.unique_id import derive_id
from ccl.settings import MAX_RANKS
from support.faults import KILLED, caught, check, die, holdings, once_stalled, run, settle_at
from support.processes import wait_until
from support.ranks import JOB_DEADLINE_S, PLACEMENTS

everywhere = pytest.mark.parametrize("placement", PLACEMENTS)


def use(comm):
    other = 1 - comm.rank
    assert comm.all_reduce(np.ones(1 << 15), async_op=True).wait()[-1] == 2
    comm.sendrecv(np.ones(1), other, np.ones(1), other)


@everywhere
@pytest.mark.parametrize(
    "n_cycles", [15, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])]
)
def test_cycles_give_everything_back(placement, n_cycles):
    def job(me):
        job_id = me.new_id()

        def cycle(number):
            comm = ccl.comm_init_rank(2, derive_id(job_id, str(number)), me.rank)
            use(comm)
            if number % 3 == 0:
                comm.close()
            elif number % 3 == 1:  # And the third kind is dropped.
                me.meet()
                comm.abort()
                comm.close()

        gc.disable()  # Nothing may depend on the collector.
        cycle(-3)
        me.meet()
        before = holdings()
        for number in range(n_cycles):
            cycle(number)
        me.meet()
        settle_at(before)
        return me.warnings

    assert run(job, 2, placement=placement, deadline_s=JOB_DEADLINE_S + n_cycles) == [[], []]


@pytest.mark.parametrize("placement", ["shm", pytest.param("tcp", marks=pytest.mark.slow)])
def test_a_hundred_communicators_fit_1024_descriptors(placement):
    def job(me):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        job_id = me.new_id()
        comms = [ccl.comm_init_rank(4, derive_id(job_id, str(n)), me.rank) for n in range(100)]
        assert [comm.all_reduce(n + me.rank) for n, comm in enumerate(comms)] == [
            4 * n + 6 for n in range(100)
        ]
        for comm in comms:
            comm.close()

    run(job, 4, placement=placement)


@everywhere
def test_a_waiting_rank_sleeps_and_lets_threads_run(placement):
    """The benchmark has the figure. This catches a wait that spins."""

    def job(me):
        comm, shares = me.join(), []
        if me.rank:
            me.expect("measured")
            return comm.barrier()

        def measure():
            began, used_s = time.monotonic(), time.process_time()
            time.sleep(0.5)
            shares.append((time.process_time() - used_s) / (time.monotonic() - began))
            me.post("measured")

        once_stalled(comm, measure)
        comm.barrier()
        return shares[0]

    assert run(job, 2, placement=placement)[0] < 0.1


def test_a_job_that_is_killed_leaves_nothing(tmp_path):
    home, notes = tmp_path / "home", tmp_path / "notes"

    def open_files():
        return {os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.is_symlink()}

    def job(me):
        before = open_files()
        for name in ("HOME", "TMPDIR", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"):
            os.environ[name] = str(home)
        os.chdir(home)
        comm = me.join()
        comm.all_reduce(np.ones(1 << 18))
        mapped = re.findall(r" rw-s .* (/\S+)", Path("/proc/self/maps").read_text())
        assert mapped or me.rank == 1
        assert all(path.startswith("/memfd:") for path in mapped)  # These have no name to leave.
        assert not "".join(p.read_text() for p in Path("/proc/self/task").glob("*/children"))
        (notes / str(me.rank)).write_text(" ".join(open_files() - before))
        me.meet()
        die()

    home.mkdir(), notes.mkdir()
    assert run(job, 3, placement="mixed") == [KILLED] * 3
    assert not list(home.iterdir())
    held = " ".join(path.read_text() for path in notes.iterdir()).split()
    assert not [name for name in held if name.startswith("/") and not name.startswith("/memfd:")]
    inodes = set(re.findall(r"socket:\[(\d+)\]", " ".join(held)))
    assert inodes
    for table, column in [("unix", 6), ("tcp", 9)]:
        rows = Path("/proc/net", table).read_text().splitlines()
        assert not inodes & {row.split()[column] for row in rows}


def test_limits_are_refused_at_once():
    def job(me):
        error = caught(ccl.comm_init_rank, MAX_RANKS + 1, ccl.get_unique_id(), 0)
        check(error, ccl.ArgumentError, None, str(MAX_RANKS))
        comm = me.join()
        error = caught(comm._core.parts.peers.send, 1 - me.rank, "ask", padding=bytes(1 << 20))
        check(error, ccl.ArgumentError, None, "limit")
        comm.barrier()
        me.meet()  # Or the abort might find rank 1 still in the barrier.
        if me.rank == 0:  # A reason of any length and encoding still reaches the others.
            comm.abort("\udcff" + "é" * (2 << 20))
        return wait_until(lambda: comm.error).ranks

    assert run(job, 2) == [(0,), (0,)]


def test_chaos():
    script = Path(__file__).with_name("chaos.py")
    command = [sys.executable, script, "--calls", "3000", "--kills", "5"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert "5 kills: no wrong element, no hang" in done.stdout, done.stderr
