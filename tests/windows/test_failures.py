"""Every wait of a window ends, and says why."""

import contextlib
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import ccl
from ccl.comm.membership import exposure
from support.faults import (
    KILLED,
    await_every_answer,
    caught,
    check,
    die,
    find_deadlocks_soon,
    holdings,
    once_stalled,
    run,
    settle_at,
)
from support.processes import wait_until
from support.ranks import PLACEMENTS

everywhere = pytest.mark.parametrize("placement", PLACEMENTS)
WAITS = {"wait_signal": lambda win: win.wait_signal(1), "fence": ccl.Window.fence}


@everywhere
@pytest.mark.parametrize("wait", [*WAITS.values(), ccl.Window.close], ids=[*WAITS, "close"])
def test_a_kill_ends_the_wait_and_leaves_nothing(placement, wait):
    def job(me):
        me.join().close()
        before, comm = holdings(), me.join()
        win = comm.window(1 << 20, float)
        assert "/dev/shm" not in Path("/proc/self/maps").read_text()  # A name would be left.
        if me.rank == 1:
            me.expect("waits")
            die()
        watcher = once_stalled(win, lambda: me.post("waits"))
        error = caught(wait, win)
        watcher.join()
        win.close()
        with comm.shrink() as survivors, survivors.window(1, int) as again:
            assert again.fetch_add(1, 0) in (0, 1)
        comm.close()
        settle_at(before)
        return error

    first, victim, last = run(job, 3, placement=placement)
    assert victim == KILLED
    for error in first, last:
        check(error, ccl.RankLostError, [1], "was lost")


@pytest.mark.parametrize("access", ["get", "flush", "fetch_add", "put"])
def test_a_stopped_target_is_named(access):
    def job(me):
        win = me.join().window(1 << 23, np.int64)
        me.meet()
        if me.rank == 1:
            return me.expect("done")
        me.signal(1, signal.SIGSTOP)
        win.signal(1)
        operands = {"flush": (), "fetch_add": (1,)}.get(access, (np.zeros(1 << 23, np.int64),))
        error = caught(getattr(win, access), *operands, 1, timeout=0.1)
        me.signal(1, signal.SIGCONT)
        me.post("done")
        return error

    error, _ = run(job, 2, placement="tcp")
    check(error, ccl.WaitTimeoutError, [1], f"in {access}(", "does not answer")


@pytest.mark.parametrize("placement", ["shm", "tcp"])
@pytest.mark.parametrize("how", ["abort", "Ctrl-C"])
def test_an_abort_or_ctrl_c_ends_every_wait(placement, how):
    def job(me):
        comm = me.join()
        win = comm.window(1, int)
        if me.rank == 0:
            stop = comm.abort if how == "abort" else lambda: os.kill(os.getpid(), signal.SIGINT)
            once_stalled(win, stop)
        error = caught(win.wait_signal, 1 - me.rank)
        win.close()
        assert comm.state == "failed"
        return error

    own, other = run(job, 2, placement=placement)
    assert type(own) is (ccl.AbortedError if how == "abort" else KeyboardInterrupt)
    check(other, ccl.AbortedError, [0])


@pytest.mark.parametrize("placement", ["shm", "tcp"])
def test_a_signal_that_never_comes(placement):
    def job(me):
        win = me.join().window(1, int)
        if me.rank == 1:
            win.put(5, 0, signal=True)
            me.post("signalled")
            return me.expect("done")
        me.expect("signalled")
        await_every_answer()
        error = caught(win.wait_signal, 1, 2, timeout=0.5)
        me.post("done")
        return error

    error, _ = run(job, 2, placement=placement)
    fragments = "for rank 1 in wait_signal(src=1, count=2)", "put(int64[1], dst=0, offset=0)"
    check(error, ccl.WaitTimeoutError, [1], *fragments, "it is now", "test_failures.py")


@pytest.mark.parametrize("placement", ["shm", "tcp"])
def test_a_deadlock_through_a_window_is_shown(placement):
    def job(me):
        comm = me.join()
        win = comm.window(1, int)
        find_deadlocks_soon()
        win.signal(1 - me.rank)
        win.wait_signal(1 - me.rank)
        if me.rank == 0:
            once_stalled(win, lambda: (wait_until(lambda: me.warnings), comm.abort()))
        caught(comm.barrier if me.rank else lambda: win.wait_signal(1))
        return me.warnings

    warning = run(job, 2, placement=placement)[0][0]
    assert "deadlock" in warning and "wait_signal(src=1" in warning and "barrier()" in warning


@pytest.mark.parametrize("placement", ["shm", "tcp"])
def test_a_rank_that_leaves_delivers_its_signals_first(placement):
    def job(me):
        comm = me.join()
        win = comm.window(1, int)
        if me.rank == 1:
            win.put(7, 0, signal=True)
            return comm.close()
        me.outlive(1)
        win.wait_signal(1)
        assert win.local[0] == 7
        return caught(win.wait_signal, 1)

    error, _ = run(job, 2, placement=placement)
    check(error, ccl.RankLostError, [1], "left after put(", "waited in wait_signal(src=1")


def test_close_raises_a_failure_once():
    def job(me):
        comm = me.join()
        win = comm.window(1, int)
        me.meet()
        if me.rank == 1:
            comm.abort("enough")
        wait_until(lambda: comm._core.life.abort.error)
        return [type(caught(each.close)) for each in (win, win, comm)]

    none = type(None)
    assert run(job, 2) == [[ccl.AbortedError, none, none], [none] * 3]


def test_ranks_that_disagree():
    def job(me):
        return caught(me.join().window, (me.rank, 2 + me.rank // 2), "f4")

    for error in run(job, 3):
        check(error, ccl.MismatchError, None, "ranks 0, 1: float32[*, 2]", "rank 2: float32[*, 3]")


@pytest.mark.parametrize("access", ["put", "get", "fetch_add"])
def test_the_target_checks_every_request(access):
    def job(me):
        if me.rank == 0:  # It believes that every part is longer than it is.
            share = exposure._share_memory
            exposure._share_memory = lambda core, forms, *rest: share(
                core, [form._replace(nbytes=1 << 20) for form in forms], *rest
            )
        comm = me.join()
        win = comm.window(2, np.int64)
        me.meet()
        if me.rank == 0:
            operand, offset = (1, 2) if access == "fetch_add" else (np.ones(2, np.int64), 1)
            caught(getattr(win, access), operand, 1, offset)
        error = wait_until(lambda: comm.error)
        assert not np.frombuffer(win.local.base, np.uint8)[128:].any()  # Past the counters.
        return error

    for error in run(job, 2, placement="tcp"):
        check(error, ccl.TransportError, [0], "rank 1 refused a request from rank 0")


@pytest.mark.parametrize("placement", ["shm", "tcp"])
def test_polling_a_rank_that_has_left_ends(placement):
    def job(me):
        comm = me.join()
        with contextlib.suppress(KeyError), comm.window(1, int) as win:
            if me.rank == 1:
                raise KeyError("no such key")
            return caught(wait_until, lambda: win.fetch_add(0, 1))
        return me.outlive(0)

    error, _ = run(job, 2, placement=placement)
    check(error, ccl.RankLostError, [1], "KeyError", "waited in fetch_add(")
