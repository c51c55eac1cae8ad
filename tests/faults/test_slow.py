"""Ranks that are late, stopped or in each other's way. Slow is not lost."""

import ctypes
import math
import signal
import sys
import threading

import numpy as np
import pytest

import ccl
from ccl.comm.diagnosis import watchdog
from ccl.comm.diagnosis.position import position_of
from ccl.comm.plane import methods
from ccl.engine import _engine as native
from support.faults import (
    WatchdogClock,
    await_every_answer,
    caught,
    check,
    find_deadlocks_soon,
    once_stalled,
    run,
)
from support.processes import wait_until
from support.ranks import PLACEMENTS, values

everywhere = pytest.mark.parametrize("placement", PLACEMENTS)


@everywhere
def test_a_rank_that_is_stopped_or_busy_for_a_while(placement):
    n_elems = 1 << 21  # More than the links hold.

    def job(me):
        comm = me.join()
        expected = sum(values(rank, n_elems) for rank in range(3))
        x, y = values(me.rank, n_elems), values(me.rank, n_elems)
        me.meet()
        if me.rank == 0:
            me.signal(1, signal.SIGSTOP)
            once_stalled(comm, lambda: me.signal(1, signal.SIGCONT), 2 * watchdog._ASK_AFTER_S)
        assert np.array_equal(comm.all_reduce(x), expected)
        if me.rank == 2:
            ctypes.PyDLL(None).usleep(400_000)  # Holds the GIL, so no question is answered.
        assert np.array_equal(comm.all_reduce(y), expected)
        comm.close()
        return me.warnings

    assert run(job, 3, placement=placement) == [[]] * 3


@everywhere
@pytest.mark.parametrize(
    ("late", "whereabouts"), [("stopped", "does not answer"), ("busy", "outside any call")]
)
def test_past_the_timeout_the_late_rank_is_named_with_its_last_call(placement, late, whereabouts):
    def job(me):
        comm = me.join()
        comm.all_reduce(np.zeros(7))
        me.meet()
        if me.rank == 2:
            wait_until(lambda: comm.error)  # Else it might finish on what the others had sent.
            return caught(comm.barrier)
        if late == "stopped":
            me.signal(2, signal.SIGSTOP)
        else:
            await_every_answer()
        error = caught(comm.barrier, timeout=0.5 if me.rank == 0 else None)
        comm.close()
        me.post(f"failed-{me.rank}")
        if me.rank == 0 and late == "stopped":
            me.expect("failed-1")
            me.signal(2, signal.SIGCONT)
        return error

    for error in run(job, 3, placement=placement):
        check(error, ccl.WaitTimeoutError, None, "in barrier(), call #2", "timeout= (now 0.5 s)")
        (line,) = [line for line in str(error).splitlines() if line.startswith("  rank 2 (pid")]
        assert 2 in error.ranks
        assert "all_reduce(float64[7], op=sum), call #1" in line
        assert whereabouts in line


def test_a_root_whose_multicast_buffer_is_full_does_not_blame_the_rank_that_keeps_up():
    def job(me):
        comm, n_elems = me.join(algorithm="direct"), 1 << 19
        # Always staged.
        methods.Autotuner = lambda ways, *rest: native.Autotuner(ways[:1], *rest[:2])
        comm.barrier()
        if me.rank == 0:  # Rank 3 is stuck too, until it has a header from rank 2.
            waits_for = comm._core.parts.monitor.stalls.waits_for
            once_stalled(comm, lambda: (wait_until(lambda: waits_for() == [2, 3]), me.post("seen")))
        if me.rank == 2:
            me.expect("seen")
        assert np.array_equal(comm.broadcast(values(me.rank, n_elems)), values(0, n_elems))
        comm.close()

    run(job, 4)


def test_a_busy_rank_says_which_line_it_is_on():
    def job(me):
        comm, woken = me.join(), threading.Event()
        if me.rank == 0:
            await_every_answer()
            me.expect("asleep")
            error = caught(comm.barrier, timeout=0.1)  # Before any routine question.
            me.post("failed")
            return error

        def watch(thread):
            wait_until(lambda: position_of(thread).startswith("in wait()"))
            me.post("asleep")
            me.expect("failed")
            woken.set()

        threading.Thread(target=watch, args=[threading.get_ident()]).start()
        return woken.wait() and sys._getframe().f_lineno

    error, line = run(job, 2)
    check(error, ccl.WaitTimeoutError, [1], f"it is now in wait() at {__file__}:{line}")


def test_a_receive_with_the_wrong_tag_is_shown_the_send():
    def job(me):
        comm = me.join()
        if me.rank == 0:
            comm.send(np.zeros(2), 1, tag=4)
            comm.send(np.zeros(3), 1, tag=5)
            me.meet()
            return wait_until(lambda: comm.error)
        await_every_answer()
        comm.recv(np.zeros(2), 0, tag=4)
        me.meet()
        return caught(comm.recv, np.zeros(3), 0, tag=6, timeout=0.2)

    for error in run(job, 2):
        check(error, ccl.WaitTimeoutError, [0], "tags: rank 0 made send(float64[3], dst=1), tag 5")
        assert str(error).count("check the tags") == 1


def test_time_spent_suspended_does_not_count_towards_the_timeout():
    def job(me):
        comm, clock = me.join(), WatchdogClock()
        watchdog._LONGEST_GAP_S = 0.001
        if me.rank == 0:
            once_stalled(comm, lambda: (clock.advance(100, lambda: comm.error), me.post("resumed")))
        else:
            me.expect("resumed")
        comm.barrier(timeout=None if me.rank else 0.01)
        return me.warnings

    assert run(job, 2) == [[], []]


def test_a_warning_comes_halfway_to_a_short_timeout():
    def job(me):
        comm, clock, n_warnings = me.join(), WatchdogClock(), []
        await_every_answer()
        if me.rank:
            return wait_until(lambda: comm.error)

        def let_time_pass():
            for _ in range(5):
                clock.advance(0.021, unless=lambda: comm.error)
                n_warnings.append(len(me.warnings))

        thread = once_stalled(comm, let_time_pass)
        error = caught(comm.barrier, timeout=0.1)
        thread.join()
        return error, me.warnings, n_warnings

    error, (warning,), n_warnings = run(job, 2)[0]
    check(error, ccl.WaitTimeoutError, [1])
    assert n_warnings == [0, 0, 1, 1, 1]
    assert "for rank 1 in barrier(), call #1" in warning
    assert "gives up after 0.1 s" in warning


def test_a_warning_ends_nothing_and_an_infinite_timeout_has_none():
    def job(me):
        comm, patient = me.join(timeout=60), me.join(timeout=math.inf, name="patient")
        await_every_answer()
        watchdog._WARN_AFTER_S = 0.3
        if me.rank:
            me.expect("warned")
            return patient.barrier(), comm.barrier()
        works = [patient.barrier(async_op=True), comm.barrier(async_op=True)]
        wait_until(lambda: me.warnings)
        me.post("warned")
        return [work.wait() for work in works], me.warnings

    _, warnings = run(job, 2)[0]
    assert all("gives up after 60 s" in warning for warning in warnings)


@everywhere
def test_a_cycle_across_two_communicators(placement):
    def job(me):
        first, second = me.join(name="first", timeout=60), me.join(name="second", timeout=60)
        await_every_answer()
        find_deadlocks_soon()
        if me.rank == 1:
            return caught(second.all_reduce, np.zeros(3)), me.warnings
        once_stalled(
            first, lambda: wait_until(lambda: me.warnings) and me.post(f"warned-{me.rank}")
        )
        if me.rank == 0:
            return caught(first.barrier), me.warnings
        # A receive that is held up by the cycle, and times out once all have warned of it.
        work = first.barrier(async_op=True)
        me.expect("warned-0"), me.expect("warned-2")
        error = caught(first.barrier, timeout=0.1)
        assert type(caught(work.wait)) is ccl.WaitTimeoutError
        second.abort()
        return error, me.warnings

    outcomes = run(job, 3, placement=placement)
    cycle = [
        "This is a deadlock",
        "of communicator 'first' waits in barrier(), call #",
        "is held up elsewhere",
        "rank 1 of communicator 'second' waits in all_reduce(float64[3], op=sum), call #1, at ",
    ]
    for error, warnings in outcomes[0::2]:
        check(error, ccl.WaitTimeoutError, None, *cycle)
        assert all(fragment in warnings[0] for fragment in [*cycle, "gives up after 60 s"])
        assert "To wait longer" not in str(error)


def test_cycles_of_sends_and_with_oneself():
    def job(me):
        comm, own = me.join(), me.join()
        await_every_answer()
        find_deadlocks_soon()
        if me.rank == 3:
            return caught(own.recv, np.zeros(1), 3, timeout=0.2)
        once_stalled(comm, lambda: wait_until(lambda: me.warnings) and me.post(f"warned-{me.rank}"))
        if me.rank == 0:
            once_stalled(comm, lambda: ([me.expect(f"warned-{r}") for r in range(3)], comm.abort()))
        caught(comm.send, np.zeros(1 << 17), (me.rank + 1) % 3)
        return me.warnings[0]

    *warnings, error = run(job, 4)
    check(error, ccl.WaitTimeoutError, [3], "a message to itself needs async_op", "deadlock")
    for warning in warnings:
        assert warning.count("waits in send(float64[131072]") == 3
