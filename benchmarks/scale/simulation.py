"""The real protocol code of init and shrink, for many ranks in one process, on a simulated network.

    python benchmarks/scale/simulation.py [--ranks 100000] [--roots 100] [--lost-hosts 1]

Every process has a core of its own, and a clock. The real code runs for each message, and the time
that it takes here is added to that clock. A message takes a fixed latency, and the ranks of a host
share its bandwidth. What is not run is charged at a cost that is measured first: a handshake under
CURVE, a control connection, and a control message.
"""

import argparse
import gc
import heapq
import itertools
import os
import time
import tracemalloc
from collections import defaultdict

import root as real_root
from rows import AGREED, RANKS_PER_HOST, check_in_of

import ccl
from ccl.algorithms.selection import Selector
from ccl.bootstrap import protocol, relay
from ccl.bootstrap.control import Mailbox
from ccl.bootstrap.protocol import Kind
from ccl.bootstrap.server import FirstRoot, Server
from ccl.bootstrap.table import Table
from ccl.comm.control.agreement import Agreement
from ccl.comm.control.attempt import Limits
from ccl.comm.control.masks import ranks_in
from ccl.comm.control.notes import ShrinkRequest, pack_word, unpack_word
from ccl.comm.control.peers import neighbours_of
from ccl.comm.plane.planner import Plans
from ccl.comm.table import Members, Reader
from ccl.threads import Flag

LATENCY_S, BYTES_PER_S = 50e-6, 3e9
CURVE_BYTES_PER_S = 0.4e9


def timed(function, *args):
    began = time.thread_time()
    result = function(*args)
    return time.thread_time() - began, result


class Network:
    """Events in the order of time. A process is anything hashable."""

    def __init__(self):
        self._events, self._order = [], itertools.count()
        self.clocks, self._ports = defaultdict(float), defaultdict(float)
        self.process = None  # The one that is running.
        self._began = 0.0

    def now(self):
        return self.clocks[self.process] + time.thread_time() - self._began

    def spend(self, seconds):
        self.clocks[self.process] += seconds

    def at(self, when_s, process, action, *args):
        heapq.heappush(self._events, (when_s, next(self._order), process, action, args))

    def send(self, host, nbytes, process, action, *args):
        self._ports[host] = max(self._ports[host], self.now()) + nbytes / BYTES_PER_S
        self.at(self._ports[host] + LATENCY_S, process, action, *args)

    def run(self):
        while self._events:
            when_s, _, self.process, action, args = heapq.heappop(self._events)
            self.clocks[self.process] = max(self.clocks[self.process], when_s)
            self._began = time.thread_time()
            action(*args)
            self.clocks[self.process] = self.now()


class SimulatedRoot:
    """The wires of a real `Server`."""

    def __init__(self, init, index):
        self._init, self._network, self._name = init, init.network, f"root {index}"
        self.server = Server(self, [self._name, ""], lambda _: True)
        self._is_flush_due = False

    def deliver(self, sender, peer, data):
        self._network.send(sender, len(data or b""), self._name, self._take, peer, data)

    def _take(self, peer, data):
        network = self._network
        network.spend(len(data or b"") / CURVE_BYTES_PER_S)
        if data is None:
            self.server.lose(peer, network.now())
        elif peer is None:
            self.server.receive_from_above(protocol.unpack(data))
        elif data == b"":
            network.spend(self._init.handshake_s)
        else:
            self.server.receive(peer, data, network.now())
        if not self._is_flush_due:  # As a real root does, once it has read all that has come.
            self._is_flush_due = True
            network.at(network.now(), self._name, self._flush)

    def _flush(self):
        self._is_flush_due = False
        self.server.flush(self._network.now())

    def send(self, peer, message):
        self._network.spend(len(message) / CURVE_BYTES_PER_S)
        if peer.startswith(b"root"):
            self._init.roots[int(peer[5:])].deliver(self._name, None, message)
        else:
            self._network.send(self._name, len(message), int(peer), self._init.hear, message)

    def send_up(self, _, message):
        self._init.roots[0].deliver(self._name, self._name.encode(), message)

    def hang_up_on(self, _):
        self._init.roots[0].deliver(self._name, self._name.encode(), None)


class Init:
    """All ranks call at time 0. Passing the table on is charged as the real functions take once."""

    def __init__(self, nranks, n_roots, handshake_s):
        self.network, self.handshake_s, self._nranks = Network(), handshake_s, nranks
        self.roots = [SimulatedRoot(self, index) for index in range(n_roots)]
        self.routes, self.takers, self.tabled_at = {}, defaultdict(list), {}
        self.packed = None
        for rank in range(nranks):
            self.network.at(0, rank, self._check_in, check_in_of(b"id", rank, nranks, n_roots))
        self.network.run()

    def _tell_root(self, data):
        rank = self.network.process
        root = self.roots[rank * len(self.roots) // self._nranks]
        root.deliver(rank // RANKS_PER_HOST, b"%d" % rank, data)

    def _check_in(self, request):
        self.network.spend(self.handshake_s + 8 * LATENCY_S)  # TCP, ZeroMQ, CURVE and HELLO.
        self._tell_root(b"")
        if self.network.process * len(self.roots) >= self._nranks:
            self._tell_root(protocol.pack([Kind.VIA, FirstRoot("first", 1, b"", False), 0]))
        self._tell_root(request)

    def hear(self, message):
        rank, (kind, content) = self.network.process, protocol.unpack(message)
        assert kind in (Kind.ROUTE, Kind.TABLE), content
        if kind == Kind.TABLE:
            self.packed, route = content, self.routes[rank]
            self.cipher_s = timed(relay.cipher, content, route.key)[0]
            self.digest_s = timed(relay.is_genuine, content, route)[0]
            self.copy_s = 3 * timed(bytearray, content)[0]  # Into the file, and on fresh pages.
            self.network.spend(-self.cipher_s - self.digest_s)  # That was only to measure them.
            self._have_table(0)
        elif (route := self.routes.setdefault(rank, relay.Route(*content))).source is None:
            self._tell_root(protocol.pack([Kind.FETCH]))
        else:
            self.network.send(rank // RANKS_PER_HOST, 0, route.source, self._serve, rank)

    def _serve(self, taker):
        rank = self.network.process
        if rank not in self.tabled_at:
            self.takers[rank].append(taker)
        elif isinstance(self.routes[taker].address, bytes):
            self.network.at(self.network.now(), taker, self._have_table, self.digest_s)
        else:
            cost_s = self.cipher_s + self.digest_s
            self.network.send(
                rank // RANKS_PER_HOST, len(self.packed), taker, self._have_table, cost_s
            )

    def _have_table(self, cost_s):
        rank = self.network.process
        self.network.spend(
            cost_s + (self.copy_s + self.cipher_s) * bool(self.routes[rank].n_takers)
        )
        self.tabled_at[rank] = self.network.now()
        for taker in self.takers.pop(rank, ()):
            self._serve(taker)
        self._tell_root(None)


class Shrink:
    """The survivors all call at time 0. Each finds a lost rank out when its dial is refused."""

    def __init__(self, nranks, lost, connection_s, message_s):
        self.network, self._lost = Network(), lost
        self._connection_s, self._message_s = connection_s, message_s
        self.agreements = {r: Agreement(r, nranks) for r in range(nranks) if r not in lost}
        self.attempts, self.ended_at, self.neighbours = {}, {}, defaultdict(dict)
        self.n_messages = 0
        request = ShrinkRequest(None, tuple(AGREED.items()))
        for rank in self.agreements:
            self.network.at(0, rank, self._begin, request)
        self.network.run()

    def _begin(self, request):
        rank = self.network.process
        self.attempts[rank] = self.agreements[rank].begin(request, Limits(10, 600), True)
        self._flush()

    def _receive(self, sender, word, cost_s):
        rank = self.network.process
        self.network.spend(cost_s + self._connection_s * (sender not in self.neighbours[rank]))
        self.neighbours[rank].setdefault(sender, 0.0)
        self.agreements[rank].receive(sender, word)
        self._flush()

    def _lose(self, other):
        self.agreements[self.network.process].lose(other, is_dead=True)
        self._flush()

    def _flush(self):
        network, rank = self.network, self.network.process
        agreement, known = self.agreements[rank], self.neighbours[rank]
        outbox, agreement.outbox = agreement.outbox, []
        for other, word in outbox:
            if is_new := other not in known:
                network.spend(self._connection_s + 6 * LATENCY_S)
                known[other] = 0.0
            if other in self._lost:
                if is_new:
                    network.at(network.now() + 2 * LATENCY_S, rank, self._lose, other)
                continue
            # The receiver is charged for unpacking, and gets the word itself, to save memory.
            data = protocol.pack(pack_word(word))
            unpack_s = timed(lambda: unpack_word(protocol.unpack(data)))[0]  # noqa: B023
            cost_s = self._message_s + len(data) / 1e9
            network.spend(cost_s - unpack_s)
            arrival = self._receive, rank, word, cost_s + unpack_s
            network.send(rank // RANKS_PER_HOST, len(data), other, *arrival)
            self.n_messages += 1
        if self.attempts[rank].outcome:
            self.ended_at.setdefault(rank, network.now())


def control_costs():
    """CPU seconds at each end, for a connection with the links on it, and for a message."""

    class Echo:
        def on_message(self, rank, message, _):
            return mailbox.send(0, {"n": message["n"] - 1}) if message["n"] else done.set()

        def on_farewell(self, *_):
            pass

    mailbox, done, n_messages = Mailbox(os.urandom(32), 0, "127.0.0.1"), Flag(), 2000
    mailbox.start([mailbox.contact], Echo())
    began = time.process_time()
    mailbox.send(0, {"n": n_messages})
    done.wait()
    message_s = (time.process_time() - began) / n_messages
    mailbox.close({}, 0)
    return max(
        ccl.spawn(cost_of_a_connection, 10, env=[{"CCL_HOSTID": f"{n}"} for n in range(10)])
    ), message_s


def cost_of_a_connection(comm):
    comm.barrier()
    began = time.process_time()
    comm.transport_to((comm.rank + 5) % 10)  # These two have not met.
    comm.barrier()
    return time.process_time() - began


def after_the_table(packed, rows):
    """A rank's seconds to build its topology and to plan a first call, and its neighbours."""

    def build():
        members = Members(Reader(Table(packed), 0))
        members = members.select(tuple(ranks_in(rows))) if rows else members
        topology = members.topology(0, False)
        return topology, [members[rank] for rank in neighbours_of(topology, topology.size // 2)]

    build_s, (topology, neighbours) = timed(build)
    rank = topology.size // 2
    plan_s = timed(
        lambda: Plans(Selector(topology, rank), topology, rank, False).answer(0, 0, 0, 8)
    )[0]
    tracemalloc.start()
    _kept = build()
    own_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return build_s, plan_s, len(neighbours), own_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=100_000)
    parser.add_argument("--roots", type=int, default=100)
    parser.add_argument("--lost-hosts", type=int, default=1, help="the first ones, with the leader")
    args = parser.parse_args()
    handshake_s = real_root.measure(1024)[2] / 1024
    connection_s, message_s = control_costs()
    print(f"network: {LATENCY_S * 1e6:.0f} us, {BYTES_PER_S / 1e9:g} GB/s for each host")
    print(f"measured: {handshake_s * 1e6:.0f} us at the root for each rank, ", end="")
    print(f"{connection_s * 1e6:.0f} us for a connection, {message_s * 1e6:.0f} us for a message")
    gc.disable()  # A real process holds one rank's objects, and not those of all.

    init = Init(args.ranks, args.roots, handshake_s)
    assert len(init.tabled_at) == args.ranks
    packed, tabled_s = init.packed, max(init.tabled_at.values())
    first_s = init.tabled_at[0]
    del init
    build_s, plan_s, n_neighbours, own_bytes = after_the_table(packed, 0)
    rest_s = build_s + n_neighbours * connection_s + 20 * LATENCY_S
    print(f"init of {args.ranks} ranks at {args.roots} roots: {tabled_s + rest_s:.2f} s")
    print(f"  the first rank has the table at {first_s:.2f} s, and the last at {tabled_s:.2f} s")
    print(f"  then {build_s:.3f} s for the topology, and {n_neighbours} connections")
    print(
        f"  a host holds {len(packed) / 1e6:.1f} MB of table; a rank, {own_bytes / 1e6:.1f} MB more"
    )
    print(f"  a rank plans its first all_reduce in {plan_s:.3f} s", flush=True)

    shrink = Shrink(args.ranks, range(args.lost_hosts * RANKS_PER_HOST), connection_s, message_s)
    (members,) = {attempt.outcome.calls.ranks for attempt in shrink.attempts.values()}
    assert ranks_in(members) == list(shrink.agreements)
    build_s, _, n_neighbours, _ = after_the_table(packed, members)
    agreed_s, rest_s = max(shrink.ended_at.values()), build_s + n_neighbours * connection_s
    print(f"shrink without {args.lost_hosts} host(s): {agreed_s + rest_s:.2f} s")
    print(f"  all agree at {agreed_s:.2f} s, by {shrink.n_messages / args.ranks:.1f} messages each")
    print(f"  a rank talks to at most {max(map(len, shrink.neighbours.values()))} others")


if __name__ == "__main__":
    main()
