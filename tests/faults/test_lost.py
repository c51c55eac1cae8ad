"""Ranks that are killed, and ranks that leave."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ccl
from ccl.bootstrap import checkin
from ccl.comm.diagnosis import unfinishable
from ccl.comm.membership import init_job
from ccl.engine._engine import P2P_CHANNEL
from support.every_call import COLLECTIVES, MESSAGES, share_of, then_barrier
from support.faults import KILLED, caught, check, die, once_stalled, run, socket_to
from support.processes import state, wait_until
from support.ranks import PLACEMENTS, values

everywhere = pytest.mark.parametrize("placement", PLACEMENTS)


def check_survivors(outcomes, victim, *fragments):
    assert outcomes.pop(victim) == KILLED
    for error in outcomes:
        check(error, ccl.RankLostError, [victim], f"rank {victim}", *fragments)


@everywhere
@pytest.mark.parametrize("victim", [0, 2])
def test_killed_while_idle(placement, victim):
    def job(me):
        comm = me.join()
        comm.barrier()
        me.meet()
        if me.rank == victim:
            die()
        wait_until(lambda: comm.state == "failed")  # With no call at all.
        return caught(comm.barrier)

    check_survivors(run(job, 4, placement=placement), victim, "was lost", "shrink()")


@everywhere
def test_killed_in_the_middle_of_a_transfer(placement):
    def job(me):
        comm, x = me.join(), values(me.rank, 1 << 20)
        expected = sum(values(rank, 1 << 20) for rank in range(me.size))

        def reduce_for_ever():
            while True:
                assert np.array_equal(comm.all_reduce(x, out=np.empty_like(x)), expected)

        if me.rank == 1:
            works = [comm.all_reduce(x, out=np.empty_like(x), async_op=True) for _ in range(20)]
            works[0].wait()
            die()
        error = caught(reduce_for_ever)
        assert np.array_equal(x, values(me.rank, 1 << 20))
        return error

    check_survivors(run(job, 4, placement=placement), 1)


@everywhere
def test_a_kill_ends_every_kind_of_wait(placement):
    calls = share_of(COLLECTIVES | MESSAGES, placement)

    def job(me):
        comms = [me.join() for _ in calls]
        if me.rank == 2:
            me.expect("waiting-0"), me.expect("waiting-1")
            die()
        with ThreadPoolExecutor(len(calls)) as pool:
            errors = pool.map(caught, [then_barrier] * len(calls), calls.values(), comms)
            wait_until(lambda: all(comm._core.parts.monitor.stalls.live() for comm in comms))
            me.post(f"waiting-{me.rank}")
            return list(errors)

    *survivors, victim = run(job, 3, placement=placement)
    for errors in zip(*survivors, strict=True):
        check_survivors([*errors, victim], 2)


@everywhere
@pytest.mark.parametrize("victim", [0, 1])
def test_killed_after_checking_in(placement, victim):
    def job(me):
        unique_id = me.new_id()
        if me.rank == 3:  # Keeps init from ending.
            return me.expect("over")

        def note(visit, name, value):  # The root answers a check-in with whose process it is in.
            vars(visit)[name] = value
            if (name, value) == ("_host_rank", 0):
                me.post(f"answered-{me.rank}")

        checkin._Visit.__setattr__ = note
        comm = ccl.comm_init_rank(4, unique_id, me.rank, ccl.Config(blocking=False))
        if me.rank == 0:
            for rank in range(3):
                me.expect(f"answered-{rank}")
            me.signal(victim, signal.SIGKILL)
        error = caught(comm.wait_ready)
        me.post("over")
        return error

    check_survivors(run(job, 4, placement=placement)[:3], victim, "init")


@everywhere
def test_killed_between_the_table_and_the_links(placement):
    def job(me):
        if me.rank == 1:
            init_job._build = lambda *_: die()
        return caught(lambda: ccl.comm_init_rank(4, me.new_id(), me.rank).barrier())

    check_survivors(run(job, 4, placement=placement), 1)


@everywhere
@pytest.mark.parametrize("forked_by", ["python", "c"])
def test_killed_with_a_forked_child_alive(placement, forked_by):
    def job(me):
        comm = me.join()
        comm.barrier()
        me.meet()
        if me.rank == 1:
            if (os.fork if forked_by == "python" else ctypes.PyDLL(None).fork)() == 0:
                try:
                    me.post("child", os.getpid())
                    me.expect("over")
                finally:
                    os._exit(0)
            me.expect("child")
            die()
        error = caught(comm.barrier)
        me.post(f"failed-{me.rank}")
        if me.rank == 0:
            me.expect("failed-2")
            child = me.expect("child")
            assert state(child) != "Z"
            me.post("over")
            wait_until(lambda: state(child) == "Z")
        return error

    check_survivors(run(job, 3, placement=placement), 1)


def test_word_of_a_death_reaches_ranks_that_were_not_watching():
    def job(me):
        comm = me.join()
        if me.rank == 0:
            die()
        return caught(comm.recv, np.zeros(1), me.rank % 13 + 1)

    check_survivors(run(job, 14), 0)


def test_a_stranger_that_left_in_good_order_is_missed_only_when_needed():
    def job(me):
        comm = me.join()
        if me.rank == 0:
            assert 7 not in comm._core.parts.peers.watched
            me.outlive(7)
            work = comm.recv(x := np.zeros(1), ccl.ANY, async_op=True)
            wait_until(lambda: 7 in comm._core.parts.peers.left or comm.error)
            me.post("noticed")
            assert (work.wait(), x[0]) == (1, 1)
            return caught(comm.recv, x, 7)
        if me.rank == 1:
            me.expect("noticed")
            comm.send(np.ones(1), 0)
        return None if me.rank == 7 else wait_until(lambda: comm.error)

    outcomes = run(job, 14)
    assert outcomes.pop(7) is None
    for error in outcomes:
        check(error, ccl.RankLostError, [7], "left some time ago")


@everywhere
def test_leaving_one_call_early(placement):
    calls = share_of(COLLECTIVES | MESSAGES, placement)
    calls.pop("recv from any", None)  # Another rank may yet send.

    def job(me):
        errors = []
        for call in calls.values():
            comm = me.join()
            comm.all_reduce(np.zeros(7))
            me.meet()
            errors.append(None if me.rank == 2 else caught(then_barrier, call, comm))
            comm.close()
        return errors

    *others, _ = run(job, 3, placement=placement)
    for error in others[0] + others[1]:
        check(error, ccl.RankLostError, [2], " after all_reduce(float64[7]", "test_lost.py:")


@everywhere
@pytest.mark.parametrize("closes", [True, False])
def test_leaving_after_the_last_call_fails_nobody(placement, closes):
    """These ranks are children of multiprocessing, which skip `atexit`."""

    def job(me):
        me.comm = comm = me.join()
        assert comm.all_reduce(1) == 3
        if me.rank == 0:
            comm.send(values(0, 100), 1)
            return comm.close() if closes else None
        me.outlive(0)
        wait_until(lambda: 0 in comm._core.parts.peers.left or comm.error)
        x = np.zeros(100, "f4")
        if me.rank == 1:
            comm.recv(x, 0)
        comm.sendrecv(x, 3 - me.rank, y := np.zeros_like(x), 3 - me.rank)
        assert np.array_equal(x + y, values(0, 100))
        return comm.close()

    assert run(job, 3, placement=placement) == [None] * 3


@everywhere
def test_a_receive_from_any_rank_when_all_have_left(placement):
    def job(me):
        with me.join() as comm:
            if me.rank:
                return comm.send(np.ones(1), 0)
            assert {comm.recv(np.zeros(1), ccl.ANY) for _ in range(2)} == {1, 2}
            return caught(comm.recv, np.zeros(1), ccl.ANY)

    check(run(job, 3, placement=placement)[0], ccl.RankLostError, [1, 2], "no rank is left")


@everywhere
def test_ranks_that_close_on_sends_that_nobody_receives(placement):
    def job(me):
        comm = me.join()
        comm.send(np.zeros(1 << 17), 1 - me.rank, async_op=True)
        return caught(comm.close)

    for error in run(job, 2, placement=placement):
        check(error, ccl.RankLostError, None, "waited in send(")


@pytest.mark.parametrize(
    ("ending", "remark", "remedy"),
    [
        ("pass", ", while", "must make the same calls"),
        ("1 / 0", ", on an uncaught ZeroDivisionError: division by zero,", "rank 1's output"),
        (
            "with contextlib.closing(comm): raise OSError('no \\udc80 file\\nat all')",
            ", handling OSError: no ? file, while",
            "rank 1's output",
        ),
    ],
)
def test_a_program_that_ends_early(ending, remark, remedy):
    program = f"""if True:
        import ccl, contextlib, sys
        comm = ccl.comm_init_rank(2, ccl.UniqueId(sys.stdin.read()), 1)
        comm.barrier()
        {ending}"""

    def job(me):
        unique_id, command = ccl.get_unique_id(), [sys.executable, "-P", "-c", program]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as other:
            other.stdin.write(str(unique_id).encode())
            other.stdin.close()
            comm = ccl.comm_init_rank(2, unique_id, 0)
            comm.barrier()
            return caught(comm.barrier)

    (error,) = run(job, 1)
    check(error, ccl.RankLostError, [1], f"barrier(), call #1, at <string>:4{remark}", remedy)


def test_a_slow_reader_gets_all_that_a_departed_rank_wrote_over_tcp():
    """The messages fit the sender's credit, but not the reader's socket."""
    n_messages, n_elems = 4, 16_000

    def job(me):
        comm = me.join()
        comm.sendrecv(np.zeros(1), 1 - me.rank, np.zeros(1), 1 - me.rank)
        sock = socket_to(comm, 1 - me.rank, P2P_CHANNEL)
        sock.setsockopt(
            socket.SOL_SOCKET, *[(socket.SO_SNDBUF, 1 << 20), (socket.SO_RCVBUF, 1 << 15)][me.rank]
        )
        me.meet()
        if me.rank == 0:
            for number in range(n_messages):
                comm.send(values(number, n_elems), 1)
            me.post("closing")
            return comm.close()
        me.expect("closing")
        wait_until(lambda: 0 in comm._core.parts.peers.left)
        time.sleep(0.2)
        comm.send(np.zeros(1), 0)  # Bytes for a closed socket would reset the connection.
        for number in range(n_messages):
            comm.recv(x := np.zeros(n_elems, "f4"), 0)
            assert np.array_equal(x, values(number, n_elems))
        return comm.close()

    assert run(job, 2, placement="tcp") == [None, None]


def test_a_data_link_that_is_cut_while_both_ranks_live():
    def job(me):
        comm, unfinishable._BROKEN_GRACE_S = me.join(), 0.2
        if me.rank == 0:
            once_stalled(comm, lambda: socket_to(comm, 1, 0).shutdown(socket.SHUT_RDWR))
            return caught(comm.barrier)
        return wait_until(lambda: comm.error)

    for error in run(job, 2, placement="tcp"):
        check(error, ccl.TransportError, [1], "link to rank 1", "broke in barrier()")
