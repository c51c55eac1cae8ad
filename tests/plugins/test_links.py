"""Channels really stripe, and links open only when they are used."""

import signal
import socket
import struct

import numpy as np
import pytest

import ccl
from ccl.comm.diagnosis import unfinishable
from ccl.comm.plane.meetings import Meetings
from ccl.engine._engine import P2P_CHANNEL
from support import faults
from support.faults import caught, check, socket_to
from support.ranks import values
from support.threads import on_threads


def bytes_received(comm):
    """By the kernel's count, for each open connection."""

    def count(key):
        info = socket_to(comm, *key).getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
        return struct.unpack_from("Q", info, 128)[0]

    return {key: count(key) for key in list(comm._core.links.open)}


@pytest.mark.parametrize(
    ("limits", "n_channels"),
    [({}, 1), ({"min_channels": 4}, 4), ({"min_channels": 16}, 16), ({"max_channels": 2}, 1)],
)
def test_a_large_call_is_spread_evenly_over_the_channels(limits, n_channels):
    def job(comm):
        comm.all_reduce(np.ones(1000))
        n_small = len(bytes_received(comm))
        comm.barrier()
        x = values(comm.rank, 1 << 20)
        assert (comm.all_reduce(x) == values(0, 1 << 20) + values(1, 1 << 20)).all()
        return n_small, list(bytes_received(comm).values())

    for n_small, counts in on_threads(job, 2, transport="tcp", algorithm="ring", **limits):
        assert n_small == 1
        assert counts == pytest.approx([(4 << 20) / n_channels] * n_channels, rel=0.05)


def test_stripes_of_strided_widened_and_ragged_buffers():
    def job(comm):
        rank, n_elems = comm.rank, 300_007
        halves = (values(0, (3, n_elems)) % 500).astype(np.float16)
        strided = np.repeat(halves[rank], 2)[::2]
        expected = (halves.sum(axis=0, dtype=np.float32) / 3).astype(np.float16)
        assert (comm.all_reduce(strided, "avg") == expected).all()

        def part(source, target):
            return values(source, [0, 5, n_elems][(source + target) % 3], seed=target)

        parts = [part(rank, peer) for peer in range(3)]
        result = comm.all_to_all(np.concatenate(parts), send_counts=list(map(len, parts)))
        assert (result == np.concatenate([part(peer, rank) for peer in range(3)])).all()
        return len(bytes_received(comm))

    assert on_threads(job, 3, transport="tcp", min_channels=5) == [2 * 5] * 3


N_STRIPED = 700_001


@pytest.mark.parametrize("n_channels", [1, 3, 16])
def test_a_long_send_is_spread_evenly_over_the_channels(n_channels):
    def job(comm):
        rank, peer, x = comm.rank, 1 - comm.rank, np.empty(N_STRIPED, np.float32)
        comm.sendrecv(np.ones(1000), peer, np.ones(1000), peer)
        n_links = len(bytes_received(comm))
        comm.barrier()
        comm.sendrecv(values(rank, N_STRIPED), peer, x, peer)
        assert (x == values(peer, N_STRIPED)).all()
        return n_links, [count for count in bytes_received(comm).values() if count > 20_000]

    for n_links, counts in on_threads(job, 2, transport="tcp", min_channels=n_channels):
        assert n_links == 2
        assert counts == pytest.approx([4 * N_STRIPED / n_channels] * n_channels, rel=0.06)


def test_striped_sends_of_every_kind_arrive_whole_in_any_order():
    def job(comm):
        rank, peer = comm.rank, 1 - comm.rank
        lengths = [N_STRIPED, 3, 1 << 19, 100_000, 3 * N_STRIPED]

        def message(sender, tag):
            return values(sender, lengths[tag], seed=tag)

        sends = [
            comm.send(np.repeat(message(rank, tag), 2)[::2], peer, tag=tag, async_op=True)
            for tag in range(5)
        ]
        room = np.zeros((5, 3 * max(lengths) + 3), np.float32)
        targets = [room[tag, :: 1 + 2 * (tag % 2 == rank)] for tag in range(5)]
        ccl.wait_all(
            [
                comm.recv(targets[tag], peer, tag=tag, partial=True, async_op=True)
                for tag in (4, 0, 3, 2, 1)
            ]
        )
        ccl.wait_all(sends)
        for tag, target in enumerate(targets):
            assert (target[: lengths[tag]] == message(peer, tag)).all()
            assert not target[lengths[tag] :].any()
        arrays = comm.sendrecv_object([message(rank, tag) for tag in range(5)], peer, peer)
        assert all((arrays[tag] == message(peer, tag)).all() for tag in range(5))

    on_threads(job, 2, transport="tcp", min_channels=3)


def test_a_sender_may_leave_once_its_stripes_are_written():
    def job(me):
        for _ in range(5):
            with me.join(min_channels=4) as comm:
                if me.rank:
                    comm.send(values(1, N_STRIPED), 0)
                else:
                    assert (comm.recv_array(1) == values(1, N_STRIPED)).all()

    faults.run(job, 2, placement="tcp")


def test_a_short_send_does_not_wait_for_the_channels_of_a_receive():
    def job(me):
        comm, x = me.join(min_channels=2, timeout=10), values(me.rank, N_STRIPED)
        if me.rank:
            comm.send(x, 0)
            assert comm.recv_array(0).tolist() == [7]
            return
        comm.probe(1)
        me.signal(1, signal.SIGSTOP)
        receive = comm.recv(x, 1, async_op=True)
        comm.send(np.array([7]), 1)
        me.signal(1, signal.SIGCONT)
        receive.wait()
        assert (x == values(1, N_STRIPED)).all()

    faults.run(job, 2, placement="tcp")


def test_a_closing_rank_finishes_a_receive_whose_channels_are_slow_to_open():
    def job(me):
        comm, x = me.join(min_channels=2), values(me.rank, N_STRIPED)
        comm.sendrecv_object(None, 1 - me.rank, 1 - me.rank)
        meet, find = Meetings.meet, unfinishable.find

        def meet_late(*args):
            me.expect("judged")
            return meet(*args)

        def judge(evidence, stall, breaks):
            report = evidence.reports.of(0, stall.since)
            is_due = report and unfinishable._is_closing(stall, report)
            error = find(evidence, stall, breaks)
            if is_due:
                me.post("judged")
            return error

        Meetings.meet = meet_late
        me.meet()
        if me.rank:
            unfinishable.find = judge
            comm.send(x, 0)
        else:
            comm.probe(1)
            comm.recv(x, 1, async_op=True)
            comm.close()
            assert (x == values(1, N_STRIPED)).all()

    faults.run(job, 2, placement="tcp")


def test_a_broken_channel_fails_both_ends_of_a_send():
    def job(me):
        comm, x = me.join(min_channels=2), values(0, N_STRIPED)
        move = comm.send if me.rank else comm.recv
        move(x, 1 - me.rank)
        me.meet()
        if me.rank:
            socket_to(comm, 0, P2P_CHANNEL - 2).shutdown(socket.SHUT_RDWR)
        check(caught(lambda: [move(x, 1 - me.rank) for _ in range(2)]), ccl.TransportError)

    faults.run(job, 2, placement="tcp")


def test_a_failed_communicator_opens_no_link():
    def job(comm):
        comm.barrier()
        comm.abort()
        comm._core.links.request(comm.rank, P2P_CHANNEL)
        assert (comm.rank, P2P_CHANNEL) not in comm._core.links.open

    on_threads(job, 1)


def test_links_open_only_when_used():
    def job(comm):
        rank, seen = comm.rank, []

        def look():
            seen.append(set(comm._core.links.open))
            comm.all_reduce(0)  # Nobody opens another until all have looked.

        look()
        comm.all_reduce(np.ones(1 << 18))
        look()
        if rank in (0, 4):
            comm.sendrecv(np.ones(1), 4 - rank, np.ones(1), 4 - rank)
        look()
        ring = {((rank - 1) % 8, 0), ((rank + 1) % 8, 0)}
        across = {(4 - rank, P2P_CHANNEL)} if rank in (0, 4) else set()
        assert seen == [ring, ring, ring | across]

    on_threads(job, 8, algorithm="ring")
