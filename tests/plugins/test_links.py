"""Channels really stripe, and links open only when they are used."""

import socket
import struct

import numpy as np
import pytest

from ccl.engine._engine import MESSAGE_LANE
from support.faults import socket_to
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
        across = {(4 - rank, MESSAGE_LANE)} if rank in (0, 4) else set()
        assert seen == [ring, ring, ring | across]

    on_threads(job, 8, algorithm="ring")
