"""Fuzz what a rank reads from the root and its peers: links, the rendezvous, control messages.

    python tests/fuzz/fuzz_peers.py link|root|messages -max_total_time=30

Needs `pip install atheris`. Any exception is a finding. The C has no coverage counters, so `link`
builds its frames field by field; run it on a sanitized build, with
`.ci/sanitize address -m slow tests/fuzz -k link`. Its input is then random, with no guidance.
"""

import contextlib
import functools
import os
import socket
import struct
import sys

import atheris
import numpy as np

with atheris.instrument_imports(include=["ccl"]):
    import ccl
    from ccl.algorithms.selection import Selector
    from ccl.algorithms.topology import Topology
    from ccl.bootstrap import protocol
    from ccl.bootstrap.control import frames
    from ccl.bootstrap.protocol import Kind
    from ccl.bootstrap.registry import Registry
    from ccl.comm.diagnosis import deadlock, mismatch, overdue, unfinishable
    from ccl.comm.diagnosis.reports import own_report
    from ccl.comm.diagnosis.stalls import Stall
    from ccl.comm.plane.planner import Planner, Plans
    from ccl.engine import _engine as native
    from ccl.errors import pack_error, unpack_error
    from ccl.transports import _links


def mutated(value, source):
    """Plain data, with a few of its parts replaced."""
    if source.ConsumeIntInRange(0, 15) == 15:
        odd = [None, -1, 0, 1, 2, 1 << 63, True, 0.5, float("nan"), "", b"", [], {}, [value]]
        choice = source.ConsumeIntInRange(0, len(odd))
        return odd[choice] if choice < len(odd) else protocol.unpack(source.ConsumeBytes(8))
    if isinstance(value, list | tuple):
        return [mutated(item, source) for item in value]
    if isinstance(value, dict):
        return {key: mutated(item, source) for key, item in value.items()}
    return value


# ---- Frames on a stream link, into the engine ----

HEADER, GRAIN_BYTES = struct.Struct("QQII"), 64
FRAME, DATA_FRAME = struct.Struct("QQII40x"), 1
LENGTHS = [0, 4, 16, 100, 8192, 8196, 65536, 65540, 70000]
N_GUARD_BYTES, GUARD = 64, 0xA5
SELECTOR = Selector(TOPOLOGY := Topology(["a", "b"], 1.0, True), 0)
DOORBELL = os.eventfd(0, os.EFD_NONBLOCK)


class BareRank(ccl.Communicator):
    """Rank 0 of two: a communicator's calls on an engine, and that engine's handler."""

    def __init__(self):
        self._engine = engine = native.Engine()
        engine.join(DOORBELL, 0, 2, 0, False, float("inf"), 0)
        engine.handler = self
        engine.use_planner(Planner(Plans(SELECTOR, TOPOLOGY, 0, False)), {})
        engine.is_open = True
        self.on_mismatch = self.on_no_memory = self.on_late_refusal = lambda *_: engine.abort()
        self.on_tick = self.on_link_needed = self.on_interrupt = self.check_usable = lambda *_: None


def guarded(nbytes, buffers):
    buffers.append(np.full(nbytes + 2 * N_GUARD_BYTES, GUARD, np.uint8))
    return buffers[-1][N_GUARD_BYTES:-N_GUARD_BYTES].view(np.int32)


def post_call(rank, channel, source, buffers):
    x = guarded(source.PickValueInList(LENGTHS), buffers)[:: source.PickValueInList([1, 1, -1])]
    tag, peer = source.ConsumeIntInRange(0, 1), source.PickValueInList([1, ccl.ANY])
    if channel != native.P2P_CHANNEL:
        if source.ConsumeBool():
            return rank.all_gather(x, counts="auto", async_op=True)
        return rank.all_reduce(x, async_op=True)
    if source.ConsumeBool():
        return rank.send(x, 1, tag=tag, async_op=True)
    return rank.recv(x, peer, tag=tag, partial=source.ConsumeBool(), async_op=True)


def forged_frame(source, runs, position):
    signature = source.PickValueInList([0, *(run.hash for run in runs)])
    nbytes = source.PickValueInList([*LENGTHS, 0, 0, 16, 16, 3, (1 << 32) - 1])
    header = HEADER.pack(
        signature, source.ConsumeIntInRange(0, 2), nbytes, source.ConsumeUInt(1) % 7
    )
    offer = struct.pack("QQ", source.PickValueInList([*LENGTHS, 1 << 62]), source.ConsumeUInt(1))
    padding = bytes(-(position + HEADER.size) % GRAIN_BYTES)
    return padding + header + offer.ljust(min(nbytes, max(LENGTHS)), b"\1")[:nbytes]


def mutated_fields(fields, source):
    if source.ConsumeIntInRange(0, 7) == 7:
        fields[source.ConsumeIntInRange(0, 3)] = source.PickValueInList([0, 1, 2, 3, 4, 1 << 31])
    return fields


def fuzz_link(source):
    rank, (ours, theirs) = BareRank(), socket.socketpair()
    engine, connection = rank._engine, _links.over_socket(ours.fileno(), DOORBELL)
    link = connection.open_link(0, 0, 0, 0)

    def send(data):
        """In a frame, which is now and then for another link, or of another kind or length."""
        fields = mutated_fields([0, 0, DATA_FRAME, len(data)], source)
        return theirs.send(FRAME.pack(*fields) + data) - FRAME.size

    channel = source.PickValueInList([0, native.P2P_CHANNEL, native.P2P_CHANNEL])
    engine.attach(1, channel, link.capsule)
    runs, buffers, position = [], [], 0
    theirs.setblocking(False)
    with ours, theirs:
        while source.remaining_bytes() and len(runs) < 16:
            with contextlib.suppress(BlockingIOError, ConnectionError):
                match source.ConsumeIntInRange(0, 5):
                    case 0 | 1:
                        runs += post_call(rank, channel, source, buffers)._runs
                    case 2 | 3:
                        position += send(forged_frame(source, runs, position))
                    case 4:  # A peer in the same calls would say just what the engine says.
                        echo = bytearray(theirs.recv(1 << source.ConsumeIntInRange(0, 17)) or b"?")
                        echo[source.ConsumeUInt(1) % len(echo)] ^= source.ConsumeUInt(1) >> 7
                        position += send(echo[FRAME.size :])
                    case 5:
                        position += send(source.ConsumeBytes(source.ConsumeUInt(1) % 40))
            native.wait(runs, 0)
        engine.close()
        connection.clean_up({1: None})
        connection.close()
    for buffer in buffers:
        assert (buffer[:N_GUARD_BYTES] == GUARD).all() and (buffer[-N_GUARD_BYTES:] == GUARD).all()


# ---- Requests to the root ----


def fuzz_root(source):
    def send(_, message):
        if (answer := protocol.unpack(message))[0] == Kind.VERDICT:
            assert type(unpack_error(answer[1])).__name__ == answer[1][0]

    registry, now = Registry(send, ["root", "here"], lambda _: True), 0.0
    while source.remaining_bytes():
        peer, name = (bytes([source.ConsumeIntInRange(0, most)]) for most in (5, 1))
        rank, process = source.ConsumeIntInRange(0, 2), source.PickValueInList(["root", "rank"])
        place = ["10.0.0.1", "", "10.0.0.1", "net", "", "kernel", b"\1", None, 0]
        rest = place, source.PickValueInList([None, ["10.0.0.1", 1, b"\0"]]), False, 1
        request = source.PickValueInList(
            [
                [
                    Kind.CHECK_IN,
                    name,
                    False,
                    rank,
                    3,
                    [process, "here"],
                    {"setting": 1},
                    b"entry",
                    *rest,
                ],
                [Kind.FETCH],
                [Kind.ASK, 2.0],
                [Kind.WITHDRAW, name, rank, 3, [process, "here"], "why", False],
                "raw",
                "lose",
            ]
        )
        if request == "lose":
            registry.lose(peer, now)
        else:
            raw = source.ConsumeBytes(30) if request == "raw" else None
            registry.receive(
                peer, protocol.unpack(raw or protocol.pack(mutated(request, source))), now
            )
        registry.deliver(now := now + 0.3)


# ---- Control messages to a communicator ----


@functools.cache
def waiting_rank():
    """A real rank in a collective, which says nothing more and never fails; and sound messages."""
    comms = ccl.comm_init_all(2)
    work, core = comms[0].barrier(async_op=True, timeout=float("inf")), comms[0]._core
    evidence = core.parts.monitor.evidence
    report, error = own_report(evidence, 1, 1), pack_error(ccl.AbortedError("why", [1]))
    chain = [("key", "line", "thread", ["other"], False)] * 2
    report = report._replace(waits_for=[0], chain=chain, sends=report.collectives)
    core.parts.monitor.watchdog.tick = lambda *_: None
    evidence.links._in_thread = lambda *_: False
    core.mailbox.send = lambda _, message, fds: frames.pack_message(message)
    core.life.abort.set = lambda error: unpack_error(pack_error(error))
    evidence.peers.wait_until = lambda condition, _: condition()
    evidence.reports.survey_call = evidence.reports.survey
    messages = [
        {"kind": "report", "report": report},
        {"kind": "farewell", "report": report, "error": None},
        {"kind": "farewell", "report": None, "error": error},
        {"kind": "failed", "error": error},
        {"kind": "ask", "number": 1},
        {"kind": "dial", "channel": 0},
        {"kind": "knock"},
        {"kind": "grow", "number": 1, "error": error},
        {"kind": "shrink", "word": None},
        *({"kind": kind, "channel": 0, "segment": 1} for kind in ("map", "segment", "freed")),
    ]
    return comms, evidence, work._runs[0], messages


def fuzz_messages(source):
    _, evidence, run, messages = waiting_rank()
    evidence.peers.left = {}
    message = frames.unpack_message(
        frames.pack_message(
            {k: mutated(v, source) for k, v in source.PickValueInList(messages).items()}
        )
    )
    if message["kind"] == "farewell":
        evidence.peers.on_farewell(1, message)
    else:
        evidence.peers.on_message(1, message, [])
    stall = Stall(run, 0, 0.0, [1])  # Whatever was kept must be fit for use.
    unfinishable.find(evidence, stall, {})
    overdue.explain(evidence, stall, "")
    deadlock.chain_for(evidence, 1)
    mismatch.explain_collective(evidence, 1, 1)
    mismatch.explain_message(evidence, run, 1, 0)


if __name__ == "__main__":
    target = {"link": fuzz_link, "root": fuzz_root, "messages": fuzz_messages}[sys.argv.pop(1)]
    atheris.Setup(sys.argv, lambda data: target(atheris.FuzzedDataProvider(data)))
    atheris.Fuzz()
