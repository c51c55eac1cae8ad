"""Asynchronous calls, and threads."""

import asyncio
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ccl
from support import oracle, ranks
from support.oracle import assert_same, expected, refused
from support.processes import wait_until
from support.threads import as_ranks, config, each, once_inside


@pytest.fixture
def pair():
    """Two ranks, for the test's own thread to drive."""
    comms = ccl.comm_init_all(2, config())
    yield comms
    each(lambda comm: comm.close(), comms)


@as_ranks(1, 3)
def test_every_call_may_be_asynchronous_and_be_waited_for_in_any_order(comm):
    issued = []
    for length in 6, 6, 150_000:
        inputs = [ranks.values(rank, length, seed=len(issued)) for rank in range(comm.size)]
        for name in oracle.COLLECTIVES:
            work = getattr(comm, name)(inputs[comm.rank].copy(), async_op=True)
            issued.append((work, expected(name, inputs, comm.rank)))
    for work, wanted in issued[:: 1 if comm.rank else -1]:
        assert isinstance(work, ccl.Work)
        assert work.wait() is work.wait()
        assert work.done()
        assert work.wait() is None if wanted is None else np.array_equal(work.wait(), wanted)


@as_ranks(3)
def test_collectives_run_in_the_order_issued(comm):
    x = np.array([1, 2, 3])
    comm.all_reduce(x, async_op=True)
    comm.all_reduce(x, out=x[::-1], async_op=True)  # Its copy of x must wait for its turn.
    gathered = comm.all_gather(x[:1], counts="auto", async_op=True)
    assert comm.all_reduce(x, out=np.zeros(3, int)).tolist() == [81, 54, 27]
    assert gathered.done()
    assert gathered.wait().tolist() == [27] * 3


def test_work_progresses_while_nobody_waits(pair):
    inputs = [ranks.values(rank, 1 << 20) for rank in range(2)]
    wanted = sum(inputs)
    works = [comm.all_reduce(x, async_op=True) for comm, x in zip(pair, inputs, strict=True)]
    wait_until(lambda: all(np.array_equal(x, wanted) for x in inputs))
    wait_until(lambda: all(work.done() for work in works))


def test_buffers_live_until_the_work_is_done_and_no_longer(pair):
    x = ranks.values(0, 1 << 20)
    alive = weakref.ref(x)
    pair[0].all_reduce(x, async_op=True)
    del x
    gc.collect()
    assert alive() is not None
    assert_same(pair[1].all_reduce(np.zeros(1 << 20, np.float32)), ranks.values(0, 1 << 20))
    wait_until(lambda: alive() is None)


def test_a_wait_that_times_out_leaves_the_call_going(pair):
    work = pair[0].all_reduce(5, async_op=True)
    for wait in work.wait, lambda timeout: ccl.wait_any([work], timeout):
        for timeout in 0, 0.02:
            with pytest.raises(ccl.WaitTimeoutError, match="all_reduce") as caught:
                wait(timeout)
            assert set(caught.value.ranks) <= {1}
        for timeout in -1, "1", float("nan"):
            refused("timeout", wait, timeout)
    assert (work.done(), pair[0].state, "pending" in repr(work)) == (False, "ready", True)
    assert pair[1].all_reduce(2) == work.wait() == 7


def test_a_calls_own_timeout_fails_the_communicator(pair):
    work = pair[0].barrier(timeout=0.1, async_op=True)
    wait_until(work.done)
    with pytest.raises(ccl.WaitTimeoutError) as caught:
        work.wait()
    assert (caught.value.ranks, pair[0].state) == ((1,), "failed")
    wait_until(lambda: pair[1].error)


def test_wait_any_gives_the_index_of_one_that_is_done(pair):
    outs = np.zeros((3, 1))
    works = [pair[n % 2].recv(outs[n], 1 - n % 2, tag=n, async_op=True) for n in range(3)]
    for n in 2, 1, 0:
        once_inside(ccl.wait_any, functools.partial(pair[1 - n % 2].send, n + 1.0, n % 2, tag=n))
        assert ccl.wait_any(iter(works)) == n
        assert (works.pop().wait(), outs[n]) == (1 - n % 2, n + 1)
    for bad in [], [1], None, pair[0].send(None, ccl.NOBODY, async_op=True):
        refused("works=", ccl.wait_any, bad)


def test_awaiting_blocks_no_other_task(pair):
    async def rank(comm):
        return [await comm.all_reduce(step + comm.rank, async_op=True) for step in range(20)]

    async def main():
        assert await asyncio.gather(*map(rank, pair)) == [list(range(1, 40, 2))] * 2
        work = pair[0].recv(np.zeros(1), 1, async_op=True)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(work, 0.01)
        pair[1].send(1.0, 0)
        assert [await work, await work] == [1, 1]
        doomed = pair[0].barrier(async_op=True)
        asyncio.get_running_loop().call_later(0.01, pair[0].abort, "enough")
        with pytest.raises(ccl.AbortedError, match="enough"):
            await doomed

    asyncio.run(main())
    wait_until(lambda: pair[1].error)


def test_close_finishes_queued_work_and_cancels_unmatched_receives(pair):
    def finish(comm):
        queued = [comm.all_reduce(np.full(100_000, n), async_op=True) for n in range(5)]
        unmatched = comm.recv(np.zeros(1), ccl.ANY, async_op=True)
        comm.close()
        return [work.wait()[-1] for work in queued], unmatched.wait(), comm.state

    assert each(finish, pair) == [([0, 2, 4, 6, 8], None, "closed")] * 2
    for call in pair[0].barrier, lambda: pair[0].all_reduce(np.ones(100_000, int)):
        with pytest.raises(ccl.UsageError, match="closed"):
            call()


@as_ranks(2)
def test_several_threads_may_call_one_communicator(comm):
    def chatter(tag):
        out, totals = np.zeros(3000 * tag + 1, int), []
        for step in range(40):
            comm.sendrecv(np.full_like(out, step + tag), 1 - comm.rank, out, 1 - comm.rank, tag=tag)
            assert (out == step + tag).all()
            # Any thread's call may meet any other's, so they are all alike.
            totals.append(comm.all_gather(np.ones(comm.rank + 1), counts="auto").sum())
        return totals

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(chatter, range(4))) == [[3] * 40] * 4


@as_ranks(2)
def test_different_communicators_work_from_different_threads_at_once(comm):
    def compute(child, length):
        with child:
            for step in range(20):
                inputs = [ranks.values(rank, length, seed=step) for rank in range(2)]
                oracle.check(child, "all_reduce", inputs)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(compute, [comm.split(0) for _ in range(3)], [5, 5000, 100_000]))


def test_an_await_that_is_given_up_holds_on_to_nothing(pair):
    work = pair[0].recv(np.empty(1), 1, async_op=True)

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(work, 0.01)
        return weakref.ref(asyncio.get_running_loop())

    loop = asyncio.run(give_up())
    wait_until(lambda: gc.collect() is not None and loop() is None)
    pair[1].send(np.ones(1), 0)
    assert work.wait() == 1
