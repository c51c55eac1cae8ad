"""Communicators share their process's connections, and still fail and wait on their own."""

import concurrent.futures
import contextlib
import gc
import os
import resource
import socket
import threading
import time

import numpy as np
import pytest

import ccl
from ccl.comm.diagnosis import unfinishable
from ccl.engine._engine import P2P_CHANNEL
from support.faults import KILLED, caught, check, die, holdings, run, socket_to
from support.processes import wait_until
from support.ranks import PLACEMENTS, values

everywhere = pytest.mark.parametrize("placement", PLACEMENTS)
LARGE = 6_000_001  # More than a window, a socket or a queue holds.


def check_whole(comm, n_elems=300_001, seed=0):
    def of(rank):
        return values(rank, n_elems, seed=seed)

    rank, size = comm.rank, comm.size
    assert np.array_equal(comm.all_reduce(of(rank)), sum(map(of, range(size))))
    assert np.array_equal(comm.broadcast(of(rank), seed % size), of(seed % size))
    comm.sendrecv(of(rank), (rank + 1) % size, x := of(rank), (rank - 1) % size)
    assert np.array_equal(x, of((rank - 1) % size))


def shared_bytes():
    """What the files of this process's connections hold, mapped here or not."""
    total = 0
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if "ccl-link" in os.readlink(path := f"/proc/self/fd/{fd}"):
                total += os.stat(path).st_blocks * 512
    return total


@everywhere
def test_children_add_no_thread_and_no_descriptor(placement):
    def use(child):
        assert child.all_reduce(child.rank + 1.0) == 6
        child.sendrecv(np.ones(1), (child.rank + 1) % 3, np.ones(1), (child.rank - 1) % 3)
        child.barrier(async_op=True).wait()
        return child

    def job(me):
        comm = use(me.join())
        wait_until(lambda: all(thread.name != "ccl-link" for thread in threading.enumerate()))
        held = holdings()[:2]
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        children = [use(comm.split(0) if n % 2 else comm.subgroup(range(3))) for n in range(100)]
        assert all(np.less_equal(holdings()[:2], held))
        assert [child.all_reduce(n) for n, child in enumerate(children)] == [*range(0, 300, 3)]

    run(job, 3, placement=placement)


@everywhere
def test_children_that_are_closed_leave_nothing(placement):
    def job(me):
        comm = me.join()

        def cycle(n_children):
            for n in range(n_children):
                with comm.split(0) as child:
                    assert child.all_reduce(np.ones(1 + n % 3 * 9000))[-1] == 2
            del child
            comm.barrier()
            comm._core.mailbox.call_later(0, lambda: me.post(f"idle-{me.rank}-{n_children}"))
            me.expect(f"idle-{me.rank}-{n_children}")
            gc.collect()
            return sum(isinstance(each, type(comm._core)) for each in gc.get_objects())

        cycle(50)
        held = holdings()
        assert cycle(1000) == 1
        assert all(np.less_equal(holdings()[:2], held[:2]))
        wait_until(lambda: shared_bytes() < 200 << 10)
        me.meet()

    run(job, 2, placement=placement)


def test_what_was_sent_to_a_closed_child_is_freed():
    def job(me):
        comm = me.join()
        for _ in range(40):
            child = comm.split(0)
            if me.rank == 0:
                child.broadcast(np.ones(50_000), async_op=True)
                child.abort()
            comm.barrier()
            caught(child.close)
        wait_until(lambda: comm.subgroup([me.rank]).close() or shared_bytes() < 400 << 10)
        me.meet()

    run(job, 2)


@everywhere
@pytest.mark.parametrize("call", ["all_reduce", "broadcast", "sendrecv"])
def test_an_abort_in_a_large_transfer_leaves_parent_and_siblings_whole(placement, call):
    def job(me):
        comm, x = me.join(), values(me.rank, LARGE)
        sibling = comm.split(0)
        expected = np.concatenate([values(rank, 500_000) for rank in range(3)])
        for attempt in range(3):
            child, y = comm.split(0), x.copy()
            arguments = ((me.rank + 1) % 3, y, (me.rank - 1) % 3) if call == "sendrecv" else ()
            beside = sibling.all_gather(x[:500_000], async_op=True)
            work = getattr(child, call)(x if arguments else y, *arguments, async_op=True)
            for _ in range(1 + 2 * attempt):
                comm.barrier()
            if me.rank == attempt:
                child.abort("enough")
                caught(work.wait)
                y[:] = -1  # It is ours again, and must not be in anybody's result.
            error = caught(work.wait)
            assert error or me.rank == attempt or y.min() >= 0
            assert type(error or caught(child.barrier)) is ccl.AbortedError
            child.close()
            assert np.array_equal(beside.wait(), expected)
            check_whole(comm, seed=attempt)

    run(job, 3, placement=placement)


@everywhere
def test_transfers_that_wait_hold_up_no_other_communicator(placement):
    def job(me):
        comm = me.join()
        children = [comm.split(0) for _ in range(6)]  # Enough to hold every multicast cell.
        xs = [values(me.rank, LARGE // 2, seed=n) for n in range(6)]

        def start():
            return [c.broadcast(x, async_op=True) for c, x in zip(children, xs, strict=True)]

        works = start() if me.rank == 0 else []
        for seed in range(4):
            check_whole(comm, 40_000 * 4**seed, seed)
        assert not any(work.done() for work in works)
        comm.barrier()
        for n, work in reversed(list(enumerate(works or start()))):
            assert np.array_equal(work.wait(), values(0, LARGE // 2, seed=n))

    run(job, 3, placement=placement)


@everywhere
def test_threads_drive_siblings_at_once(placement):
    def job(me):
        comm = me.join()

        def work(child, n):
            for step in range(12):
                check_whole(child, [1, 700, 20_000, 600_000][(n + step) % 4], seed=n)

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(work, [comm.split(0) for _ in range(4)], range(4)))

    run(job, 3, placement=placement)


@everywhere
def test_a_death_fails_the_children_that_had_that_rank_and_no_other(placement):
    def job(me):
        comm = me.join()
        lists = [members for members in ([0, 1], [0, 2], [1, 2]) if me.rank in members]
        first, second = (comm.subgroup(members) for members in lists)
        comm.barrier()
        me.meet()
        if me.rank == 2:
            die()
        check(wait_until(lambda: second.error), ccl.RankLostError, [1])
        return check_whole(first), me.post(f"done-{me.rank}"), me.expect(f"done-{1 - me.rank}")

    assert run(job, 3, placement=placement)[2] == KILLED


def test_a_rank_that_leaves_a_new_child_is_named_with_its_last_call():
    def job(me):
        comm = me.join()
        comm.barrier()
        child = comm.split(0)
        child.all_reduce(np.ones(3))
        if me.rank:
            return child.close(), comm.close()
        me.outlive(1)
        assert not comm.error
        return caught(child.barrier)

    check(run(job, 2)[0], ccl.RankLostError, [1], "left after all_reduce(float64[3]")


def test_a_connection_that_was_cut_is_opened_anew_for_a_shrink():
    def job(me):
        comm, unfinishable._BROKEN_GRACE_S = me.join(), 0.2
        if me.rank == 0:
            socket_to(comm, 1, 0).shutdown(socket.SHUT_RDWR)
        me.meet()
        check(caught(comm.barrier), ccl.TransportError)
        with comm.shrink([]) as child:
            check_whole(child)

    run(job, 2, placement="tcp")


def test_an_abort_of_a_child_that_is_still_initializing_reaches_the_others():
    def job(me):
        comm = me.join()
        if me.rank == 0:
            child = comm.split(0, config=ccl.Config(blocking=False))
            child.abort("never mind")
        me.meet()
        error = caught(lambda: comm.split(0).barrier()) if me.rank else child.error
        check_whole(comm)
        return error

    for error in run(job, 3):
        check(error, ccl.AbortedError, [0], "never mind")


def test_a_socket_that_nobody_reads_holds_up_no_small_send():
    """Each child stays within its credit, and together they send more than the socket holds."""

    def job(me):
        comm, x = me.join(), values(0, 16_000)
        children = [comm.split(0) for _ in range(12)]
        comm.sendrecv(np.ones(1), 1 - me.rank, np.ones(1), 1 - me.rank)
        for option in socket.SO_SNDBUF, socket.SO_RCVBUF:
            socket_to(comm, 1 - me.rank, P2P_CHANNEL).setsockopt(socket.SOL_SOCKET, option, 1 << 19)
        if me.rank:
            me.expect("sent")
        for child in children * 6:
            if me.rank:
                child.recv(y := np.zeros_like(x), 0)
                assert np.array_equal(x, y)
            else:
                child.send(x, 1)
        me.post("sent")
        me.meet()

    run(job, 2, placement="tcp")


def test_what_a_closed_child_sent_outlives_the_failure_of_its_parent():
    def job(me):
        comm, x = me.join(), values(0, 16_000)
        child = comm.split(0)
        child.sendrecv(np.ones(1), 1 - me.rank, np.ones(1), 1 - me.rank)
        option, nbytes = [(socket.SO_SNDBUF, 1 << 20), (socket.SO_RCVBUF, 1 << 15)][me.rank]
        socket_to(child, 1 - me.rank, P2P_CHANNEL).setsockopt(socket.SOL_SOCKET, option, nbytes)
        me.meet()
        if me.rank == 0:
            for _ in range(7):
                child.send(x, 1)
            return child.close(), comm.abort(), comm.close()
        wait_until(lambda: 0 in comm._core.parts.peers.left)
        time.sleep(0.2)  # For a sender that would not wait to be gone.
        child.send(np.ones(1), 0)  # Bytes for a closed socket would reset the connection.
        for _ in range(7):
            child.recv(y := np.zeros_like(x), 0)
            assert np.array_equal(x, y)
        return caught(comm.close)

    run(job, 2, placement="tcp")
