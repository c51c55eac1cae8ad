"""Ctrl-C, abort, other signals and fork."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from functools import partial

import numpy as np
import pytest

import ccl
from ccl import threads
from ccl.bootstrap import checkin
from ccl.comm import communicator, create, lifetime
from ccl.comm.core import live_cores
from ccl.comm.membership import grow, init_job, shrink, split, start, subgroup
from support.every_call import COLLECTIVES, MESSAGES, share_of, then_barrier
from support.faults import caught, check, once_stalled, run
from support.processes import wait_until
from support.ranks import PLACEMENTS, values

everywhere = pytest.mark.parametrize("placement", PLACEMENTS)
CALLS = COLLECTIVES | MESSAGES


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@everywhere
@pytest.mark.parametrize("way", ["ctrl-c", "abort"])
def test_every_kind_of_wait_can_be_ended(placement, way):
    """Rank 0 is interrupted while rank 1 makes the same call, and rank 2 none."""
    calls = share_of(CALLS, placement).values()

    def job(me):
        errors = []
        for call in calls:
            comm = me.join()
            if me.rank == 0:
                once_stalled(
                    comm, press_ctrl_c if way == "ctrl-c" else lambda c=comm: c.abort("why")
                )
            if me.rank < 2:
                errors.append(caught(then_barrier, call, comm))
                assert comm.state == "failed"
                comm.close()
            else:
                comm._core.life.abort.wait(60)
                errors.append(caught(comm.close))
        return errors

    own, *others = run(job, 3, placement=placement)
    assert {type(error) for error in own} == {
        KeyboardInterrupt if way == "ctrl-c" else ccl.AbortedError
    }
    for error in others[0] + others[1]:
        cause = "rank 0 was interrupted by KeyboardInterrupt" if way == "ctrl-c" else ": why"
        check(error, ccl.AbortedError, [0], cause)


@everywhere
def test_an_exception_that_leaves_with(placement):
    def job(me):
        def body():
            with me.join() as comm:
                if me.rank == 1:
                    raise KeyError("no such batch")
                comm.barrier()

        if me.rank != 1:
            return caught(body)
        with pytest.raises(KeyError):
            body()
        return None

    for error in run(job, 3, placement=placement)[0::2]:
        check(error, ccl.AbortedError, [1], "rank 1 aborted", "KeyError: 'no such batch'")


@everywhere
@pytest.mark.parametrize("way", ["ctrl-c", "abort"])
def test_a_close_that_waits_for_queued_work_can_be_ended(placement, way):
    def job(me):
        comm = me.join()
        if me.rank:
            return wait_until(lambda: comm.error)
        comm.barrier(async_op=True)
        end = press_ctrl_c if way == "ctrl-c" else comm.abort
        once_stalled(comm, lambda: wait_until(lambda: comm.state == "closed") and end())
        return caught(comm.close), comm._core in live_cores()

    (error, is_live), theirs = run(job, 2, placement=placement)
    assert type(error) is (KeyboardInterrupt if way == "ctrl-c" else type(None))
    assert not is_live
    check(theirs, ccl.AbortedError, [0])


@everywhere
def test_closing_does_not_wait_for_a_stopped_rank(placement):
    def job(me):
        comm = me.join()
        comm.barrier()
        me.meet()
        if me.rank:
            return me.expect("closed")
        me.signal(1, signal.SIGSTOP)
        comm.all_reduce(np.zeros(1 << 22), async_op=True)
        wait_until(comm._core.parts.monitor.stalls.live)
        comm.abort()
        comm.close()
        me.signal(1, signal.SIGCONT)
        return me.post("closed")

    run(job, 2, placement=placement)


@pytest.mark.parametrize(
    "way", ["ctrl-c", "before its thread", "after its thread", "abort", "close"]
)
def test_ending_init(way):
    def job(me):
        unique_id = me.new_id()
        if me.rank == 2:  # Comes when it is all over.
            me.expect("over")
        if me.rank != 1:
            error = caught(ccl.comm_init_rank, 3, unique_id, me.rank)
            me.post("over")
            me.meet()
            return error
        # Long enough for a handshake with a root that is short of CPU.
        checkin._GOODBYE_S = checkin.WITHDRAW_S = 30
        if way == "ctrl-c":
            make_request = checkin._Visit._request
            checkin._Visit._request = lambda *args: (press_ctrl_c(), make_request(*args))[1]
        elif way.endswith("its thread"):

            def start_interrupted(*args):
                if way == "after its thread":
                    threads.start_thread(*args)
                raise KeyboardInterrupt

            init_job.start_thread = start_interrupted
        if way not in ("abort", "close"):
            assert type(caught(ccl.comm_init_rank, 3, unique_id, 1)) is KeyboardInterrupt
        else:
            comm = ccl.comm_init_rank(3, unique_id, 1, ccl.Config(blocking=False))
            getattr(comm, way)()
        me.meet()
        return None

    for error in run(job, 3)[0::2]:
        check(error, ccl.AbortedError, [1], "rank 1 aborted", "during init")


def interrupt_at_line(number):
    """Raise KeyboardInterrupt at this thread's nth line among those that make a communicator."""
    modules = create, communicator, start, init_job, split, subgroup, grow, shrink
    files = {module.__file__ for module in modules}
    lines = itertools.count(1)

    def on_line(frame, event, _):
        if event == "line" and next(lines) == number:
            raise KeyboardInterrupt
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename in files else None)


@pytest.mark.parametrize(
    "call", ["comm_init_rank", "split", "grouped split", "subgroup", "grow", "shrink"]
)
@pytest.mark.parametrize(
    "shrinks_on", [0, pytest.param(1, marks=pytest.mark.slow)], ids=["even", "odd"]
)
def test_ctrl_c_at_any_line_of_an_init_leaves_nothing_running(call, shrinks_on):
    """After every other line the parent shrinks before it closes."""

    def make(parent, children):
        unique_id = ccl.get_unique_id("127.0.0.1")  # Its second rank never comes.
        init = {
            "comm_init_rank": partial(ccl.comm_init_rank, 2, unique_id, 0),
            "grow": partial(parent.grow, 2, unique_id),
            "shrink": parent.shrink,
            "subgroup": partial(parent.subgroup, [0]),
        }.get(call, partial(parent.split, 0))
        with ccl.group() if call == "grouped split" else contextlib.nullcontext():
            children.append(init(config=ccl.Config(blocking=False)))

    def job(me):
        was_interrupted, line = True, 0
        while was_interrupted:
            parent, children = ccl.init(), []
            interrupt_at_line(line := line + 1)
            with contextlib.suppress(KeyboardInterrupt):
                make(parent, children)
                was_interrupted = False
            sys.settrace(None)
            for child in children:
                assert not was_interrupted or child.state != "initializing"
                child.close()
            wait_until(lambda: all(thread.name != "ccl-init" for thread in threading.enumerate()))
            if line % 2 == shrinks_on:
                parent.shrink().close()
            parent.close()
            lifetime._close_all(None)  # As at exit.
            assert not live_cores()
        return line

    assert run(job, 1)[0] > 30


def test_an_init_job_that_is_interrupted_in_its_caller_runs_again(monkeypatch):
    monkeypatch.setattr(init_job, "start", lambda core: None)
    builds = [init_job._build, lambda *_: signal.raise_signal(signal.SIGINT)]
    monkeypatch.setattr(init_job, "_build", lambda *args: builds.pop()(*args))
    comm = ccl.init(ccl.Config(blocking=False))
    with pytest.raises(KeyboardInterrupt):
        comm.close()
    assert not builds and comm._core not in live_cores()


def test_an_abort_that_crosses_the_table():
    def job(me):
        unique_id, comms = me.new_id(), []
        if me.rank == 0:
            return caught(lambda: ccl.comm_init_rank(2, unique_id, 0).barrier()), me.post("over")
        send = checkin.Connection.send

        def abort_after_check_in(connection, kind, *fields):
            send(connection, kind, *fields)
            if kind == checkin.Kind.CHECK_IN:
                wait_until(lambda: comms)[0].abort("too late")

        checkin.Connection.send, checkin._GOODBYE_S = abort_after_check_in, 30
        comms.append(ccl.comm_init_rank(2, unique_id, 1, ccl.Config(blocking=False)))
        return me.expect("over")  # Without closing.

    check(run(job, 2)[0][0], ccl.AbortedError, [1], "too late")


@everywhere
def test_a_signal_handler_may_return_or_abort_but_makes_no_call(placement):
    def job(me):
        comm, refusals = me.join(), []
        comm.barrier()
        if me.rank:
            me.expect("handled")
            total = comm.all_reduce(values(1, 1000))
            me.meet()
            return total, caught(comm.recv, np.zeros(1), 0)

        def try_calls(*_):
            refusals.extend([caught(comm.barrier), caught(comm.all_reduce, 1), caught(comm.close)])
            me.post("handled")

        signal.signal(signal.SIGUSR1, try_calls)
        signal.signal(signal.SIGUSR2, lambda *_: comm.abort("told to stop"))
        once_stalled(comm, lambda: me.signal(0, signal.SIGUSR1))
        total = comm.all_reduce(values(0, 1000))
        assert len(refusals) == 3
        for error in refusals:
            check(error, ccl.UsageError, [], "signal handler")
        me.meet()  # Or the abort might find rank 1 still in the all_reduce.
        once_stalled(comm, lambda: me.signal(0, signal.SIGUSR2))
        return total, caught(comm.barrier)

    for total, error in run(job, 2, placement=placement):
        assert np.array_equal(total, values(0, 1000) + values(1, 1000))
        check(error, ccl.AbortedError, [0], "told to stop")


@everywhere
def test_a_forked_child_is_refused_and_harms_nobody(placement):
    def in_child(comm, work):
        calls = [*CALLS.values(), lambda _: work.wait(), lambda _: comm.abort()]
        for call in calls:
            check(caught(call, comm), ccl.UsageError, [], "forked child")
        comm.close()
        with ccl.init() as own:
            assert own.all_reduce(5) == 5

    def job(me):
        comm = me.join()
        for call in COLLECTIVES.values():  # So that the engine has them in its cache.
            call(comm)
        work = comm.recv(x := np.zeros(1), (me.rank - 1) % 3, tag=1, async_op=True)
        child = multiprocessing.get_context("fork").Process(target=in_child, args=(comm, work))
        child.start()
        child.join()
        assert child.exitcode == 0
        comm.send(np.ones(1), (me.rank + 1) % 3, tag=1)
        work.wait()
        total = comm.all_reduce(values(me.rank, 1 << 17) * x[0].astype("f4"))
        comm.close()
        return total

    for total in run(job, 3, placement=placement):
        assert np.array_equal(total, sum(values(rank, 1 << 17) for rank in range(3)))


def test_a_split_that_is_dropped_or_closed_inside_its_group():
    def job(me):
        comm = me.join()
        with ccl.group():
            comm.split(0)
            kept = comm.split(0)
            check(caught(kept.close), ccl.UsageError, [], "when the group ends")
        assert kept.all_reduce(1) == 2
        wait_until(lambda: "ccl-close" not in [thread.name for thread in threading.enumerate()])
        return len(live_cores()), me.meet()

    assert [n_live for n_live, _ in run(job, 2)] == [2, 2]


def test_a_dropped_communicator_logs_a_failure_that_nobody_saw():
    def job(me):
        comm = me.join()
        if me.rank == 0:
            return comm.abort("two\nlines")
        core = comm._core
        wait_until(lambda: core.life.abort.error)
        del comm
        return wait_until(lambda: me.warnings)

    (warning,) = run(job, 2)[1]
    assert "had failed with AbortedError: rank 1: rank 0 aborted" in warning
    assert warning.endswith(r"two\nlines")


def test_a_finalizer_may_use_the_communicator_during_a_repeated_call():
    def job(me):
        comm, x, finalized = me.join(), np.ones(2), []

        class Garbage:
            def __del__(self):
                finalized.append(caught(comm.barrier))

        comm.scan(x)
        for n_allocations in range(1, 12):  # So that the collector runs at each point of the call.
            gc.collect()
            garbage = Garbage()
            garbage.cycle = garbage
            del garbage
            gc.set_threshold(gc.get_count()[0] + n_allocations - 1)
            comm.scan(x)
            gc.set_threshold(700)
        gc.collect()
        comm.close()
        return finalized

    assert run(job, 1) == [[None] * 11]
