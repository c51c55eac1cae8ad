"""Who moves asynchronous calls on, and that a queue of them is no stall."""

import asyncio
import contextlib
import ctypes
import gc
import math
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ccl
from ccl.comm.diagnosis import watchdog
from ccl.engine import _engine
from support import faults
from support.processes import DEADLINE_S, wait_until
from support.ranks import run, values
from support.threads import as_ranks, on_threads


def finish_while_rank_0_holds_the_gil(comm, fifo):
    length = 1 << 20
    comm.all_reduce(values(comm.rank, length))  # Opening a link does need the GIL.
    descriptor, x = os.open(fifo, os.O_RDWR), values(comm.rank, length)
    if comm.rank == 0:
        work = comm.all_reduce(x, async_op=True)
        # A function of PyDLL keeps the GIL, here until rank 1 has its result.
        assert ctypes.PyDLL(None).read(descriptor, ctypes.create_string_buffer(1), 1) == 1
        work.wait()
    else:
        comm.all_reduce(x, timeout=DEADLINE_S)
        os.write(descriptor, b"!")
    np.testing.assert_array_equal(x, values(0, length) + values(1, length))
    comm.barrier()


@pytest.mark.parametrize("placement", ["shm", "tcp"])
def test_async_calls_progress_without_the_gil(placement, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    run(finish_while_rank_0_holds_the_gil, 2, tmp_path / "fifo", placement=placement)


def count_background_threads(world):
    def own_threads():
        names = []
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
                names.append((task / "comm").read_text().strip())
        return sorted(name for name in names if name in ("ccl-progress", "ccl-events"))

    before, children = own_threads(), [world.split(0) for _ in range(3)]
    for child in children:
        work = child.recv(np.empty(1), 0, async_op=True)
        child.send(np.ones(1), 0)
        work.wait()
    during = own_threads()
    for comm in world, *children:
        comm.close()
    wait_until(lambda: not own_threads())  # A joined thread stays in /proc for a moment.
    return before, during


def test_all_communicators_share_two_background_threads_which_end_with_the_last():
    assert run(count_background_threads, 1) == [([], ["ccl-events", "ccl-progress"])]


def test_sends_that_wait_their_turn_do_not_time_out(monkeypatch):
    """The queue lasts several timeouts, but no gap between two receives comes near one."""
    x, n_sends, clock = values(0, 1 << 18), 8, faults.WatchdogClock(monkeypatch.setattr)

    def job(comm):
        if comm.rank == 0:
            ccl.wait_all([comm.send(x, 1, timeout=0.01, async_op=True) for _ in range(n_sends)])
            return
        for _ in range(n_sends):
            clock.advance(0.003, unless=lambda: comm.error)
            comm.recv(out := np.empty_like(x), 0)
            np.testing.assert_array_equal(out, x)

    on_threads(job, 2)


@as_ranks(2)
def test_receives_that_wait_their_turn_behind_a_listener_do_not_time_out(comm):
    """The engine's own clock decides this, so it takes real time: 40 receives to a timeout."""
    outs, timeout_s = np.zeros((80, 1)), 2.0
    if comm.rank == 1:
        for number in range(len(outs)):
            time.sleep(2 * timeout_s / len(outs))
            comm.send(np.array([float(number)]), 0)
        return
    listener = comm.recv(np.empty(1), 1, tag=1, timeout=math.inf, async_op=True)
    for work in [comm.recv(out, 1, timeout=timeout_s, async_op=True) for out in outs]:
        work.wait()
    assert listener.cancel() and outs.ravel().tolist() == list(range(len(outs)))


@as_ranks(2)
def test_heartbeats_do_not_keep_a_stalled_receive_from_timing_out(comm):
    peer, beat = 1 - comm.rank, np.zeros(1)
    if comm.rank == 0:
        comm.recv(np.empty(1), 1, tag=1, timeout=0.2, async_op=True)
    with pytest.raises(ccl.WaitTimeoutError, match="tag 1"):
        wait_until(lambda: comm.sendrecv(beat, peer, beat, peer) != peer)


@as_ranks(1)
def test_awaiting_a_finished_work_lets_other_tasks_run(comm):
    async def main():
        other = asyncio.create_task(asyncio.sleep(0))
        for _ in range(3):
            await comm.barrier(async_op=True)
        return other.done()

    assert asyncio.run(main())


@as_ranks(2)
def test_threads_that_wait_for_one_work_all_get_the_same_result(comm):
    with ThreadPoolExecutor(4) as pool:
        for length in range(1, 100):
            work = comm.all_gather(values(comm.rank, length), counts="auto", async_op=True)
            first, *others = pool.map(ccl.Work.wait, [work] * 4)
            assert all(result is first for result in others)
            np.testing.assert_array_equal(first, np.r_[values(0, length), values(1, length)])


@as_ranks(1)
def test_a_work_that_only_its_own_buffer_refers_to_is_collected(comm):
    class Gradient(np.ndarray):
        pass

    def abandon(x):
        x.work = comm.all_reduce(x, async_op=True)
        return weakref.ref(x)

    references = [abandon(Gradient(5)), abandon(np.ones(5).view(Gradient))]
    comm.barrier()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@as_ranks(1)
def test_a_wait_ends_when_its_group_is_discarded(comm):
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), ccl.group():
            waiting = pool.submit(comm.all_reduce(np.ones(2)).wait)
            wait_until(_engine.blocked_threads)
            raise KeyError
        with pytest.raises(ccl.UsageError, match="never ran"):
            waiting.result()


def reduce_with_a_loop_that_raises(world):
    from numpy._core._umath_tests import always_error

    comm, other, peer = world.split(0), world.split(0), 1 - world.rank
    other.all_reduce(np.ones(0), always_error)  # The same thread now drives both.
    pending = other.recv(np.empty(1), peer, async_op=True)
    work = comm.all_reduce(np.ones(4), always_error, async_op=True)
    wait_until(work.done)
    with pytest.raises(ccl.AbortedError, match="RuntimeError"):
        work.wait()
    other.send(np.ones(1), peer)
    pending.wait()
    other.barrier()


def test_a_loop_that_raises_in_the_background_fails_its_own_communicator_only():
    run(reduce_with_a_loop_that_raises, 2)


def receive_before_a_late_send(me, sender):
    """Each rank's receive waits for the other's, as in a deadlock, until a send that comes late."""
    faults.await_every_answer()
    faults.find_deadlocks_soon()
    watchdog._WARN_AFTER_S = 1.5 * watchdog._CYCLE_AFTER_S
    comm, peer, out = me.join(), 1 - me.rank, np.empty(3, np.float32)

    def send_once_both_have_warned(pause):
        while not any(sender == "caller" or "another thread" in text for text in me.warnings):
            pause(0.05)
        me.meet()
        comm.send(values(comm.rank, 3), peer)

    if sender == "thread":
        (thread := threading.Thread(target=send_once_both_have_warned, args=[time.sleep])).start()
        comm.recv(out, peer)
        thread.join()
    elif sender == "joiner":
        (thread := threading.Thread(target=comm.recv, args=[out, peer])).start()
        send_once_both_have_warned(thread.join)
        thread.join()
    else:
        work = comm.recv(out, peer, async_op=True)
        send_once_both_have_warned(time.sleep)
        work.wait()
    np.testing.assert_array_equal(out, values(peer, 3))
    return me.warnings


@pytest.mark.parametrize("sender", ["thread", "joiner", "caller"])
def test_a_job_that_will_go_on_is_not_called_a_deadlock(sender):
    for texts in faults.run(receive_before_a_late_send, 2, sender):
        assert not any("This is a deadlock" in text for text in texts)
