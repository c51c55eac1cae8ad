"""Hosts that fall silent, packets that are lost, and strays at the job's own ports."""

import contextlib
import ctypes
import os
import resource
import socket

import numpy as np
import pytest

import ccl
from ccl.bootstrap.control import handshake, reception, sockets
from ccl.bootstrap.unique_id import fields_of
from support.faults import caught, check, run
from support.namespaces import Network, need_nftables
from support.ranks import PLACEMENTS, values


def move_to(me, hosts):
    """Ranks 0 and 1 share the first host."""
    host = hosts[max(0, me.rank - 1)]
    with open(f"/run/netns/{host.name}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ["CCL_HOSTID"], me.address = host.name, hosts[0].ip


def test_a_host_that_falls_silent():
    def job(me, hosts):
        move_to(me, hosts)
        sockets.SILENCE_LIMIT_S = 2
        over_tcp, mixed = me.join(transport="tcp"), me.join()
        work = over_tcp.all_reduce(np.zeros(1 << 22), async_op=True) if me.rank < 2 else None
        if me.rank == 0:
            for host in hosts:
                host.drop_incoming()
        me.meet()
        return caught(mixed.barrier), caught(work.wait if work else over_tcp.barrier)

    need_nftables()
    with Network(2) as network:
        *together, alone = run(job, 3, network.hosts)
    for errors in together:
        for error in errors:
            check(error, ccl.RankLostError, [2], "silent")
    assert {type(error) for error in alone} == {ccl.RankLostError}


def test_lost_packets_only_slow_things():
    def job(me, hosts):
        move_to(me, hosts)
        with me.join() as comm:
            for step, n_elems in enumerate([1, 100, 10_000, 300_000] * 3):
                total = comm.all_reduce(values(me.rank, n_elems, seed=step))
                assert np.array_equal(total, sum(values(r, n_elems, seed=step) for r in range(3)))

    with Network(2) as network:
        network.lose_packets(2)
        run(job, 3, network.hosts)


def strays_for(contact=None):
    """What each stray says before it falls silent."""
    zeromq_greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")
    sayings = [b"", b"\xff\0", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4096]
    sayings.append(zeromq_greeting + b"\x06" + (1 << 40).to_bytes(8) + bytes(1 << 16))
    if contact:
        opening = handshake.CallerHandshake(
            handshake.Purpose.LINK, bytes(16), contact.process_id, bytes(32)
        ).opening
        sayings += [opening[:9], opening + bytes(32) + b"\xff" * 64]  # Cut short; a wrong secret.
    return sayings


def pester(stack, family, address, sayings, n_silent):
    for saying in [None, *sayings, *[b""] * n_silent]:
        stray = stack.enter_context(socket.socket(family))
        stray.settimeout(10)
        stray.connect(address)
        with contextlib.suppress(ConnectionError):
            stray.close() if saying is None else stray.sendall(saying)


def footprint():
    """Descriptors, and the most bytes that were ever resident."""
    return len(os.listdir("/proc/self/fd")), resource.getrusage(
        resource.RUSAGE_SELF
    ).ru_maxrss << 10


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_strays_at_our_own_ports(placement):
    def job(me):
        first = me.join()
        unique_id, contact = me.new_id(), first._core.membership.members[0].contact
        before = footprint()
        with contextlib.ExitStack() as stack:
            if me.rank == 1:
                root = fields_of(unique_id)
                pester(stack, socket.AF_INET, (root.host, root.port), strays_for(), 10)
                pester(stack, socket.AF_UNIX, contact.socket_name, strays_for(contact), 0)
                pester(stack, socket.AF_INET, (contact.ip, contact.port), strays_for(contact), 300)
            me.meet()
            with ccl.comm_init_rank(3, unique_id, me.rank) as second:
                totals = [comm.all_reduce(values(me.rank, 1000)) for comm in (first, second)]
                growth = np.subtract(footprint(), before)
                me.meet()
        return totals, growth

    outcomes = run(job, 3, placement=placement)
    for totals, _ in outcomes:
        assert np.array_equal(totals, [sum(values(rank, 1000) for rank in range(3))] * 2)
    n_descriptors, nbytes = outcomes[0][1]
    assert n_descriptors < reception.MAX_CALLERS + 40
    assert nbytes < 64 << 20
