"""The rendezvous among threads of one process."""

import contextlib
import math
import os
import socket
import time

import pytest

from ccl import (
    AbortedError,
    ArgumentError,
    MismatchError,
    TransportError,
    UsageError,
    WaitTimeoutError,
    get_unique_id,
)
from ccl.bootstrap import checkin, protocol
from ccl.bootstrap.address import Address
from ccl.bootstrap.checkin import withdraw
from ccl.bootstrap.connection import Connection
from ccl.bootstrap.ids import computed_id, id_from_comm_id
from ccl.bootstrap.root import Root
from ccl.bootstrap.unique_id import Hosting, derive_id, fields_of
from support.launching import unused_port
from support.rendezvous import DEADLINE_S, ThreadRank, meet


@pytest.fixture
def root():
    with Root() as root:
        yield root


@pytest.mark.parametrize("nranks", [1, 2, 7, 33])
def test_all_get_the_entries_in_rank_order(root, nranks):
    uid = root.new_id()
    entries = [{"key": os.urandom(32), "ports": [r, None], 7: 0.5} for r in range(nranks)]
    ranks = [
        ThreadRank(uid, r, nranks, make_entry=lambda ip, r=r: entries[r], timeout_s=math.inf)
        for r in reversed(range(nranks))
    ]
    assert [rank.table() for rank in ranks] == [entries] * nranks


def test_ids_are_independent_and_single_use(root):
    uid = root.new_id()
    waiting = ThreadRank(uid, 0, 2)
    meet(derive_id(uid, "child"), 3)
    assert ThreadRank(uid, 1, 2).table() == waiting.table()
    for spent in (uid, derive_id(uid, "child")):
        assert "spent" in str(ThreadRank(spent, 0, 2).failure(ArgumentError))


@pytest.mark.parametrize(
    ("rank", "nranks", "agreed", "words"),
    [
        (0, 4, {"algorithm": "ring"}, ["two ranks claim to be rank 0", f"pid {os.getpid()}"]),
        (1, 5, {"algorithm": "ring"}, ["world size", "passed 4", "passed 5"]),
        (1, 4, {"algorithm": "tree"}, ["algorithm", "passed 'ring'", "passed 'tree'", "rank 1"]),
        (1, 4, {}, ["algorithm", "passed None"]),
    ],
)
def test_a_mismatch_fails_all_and_late_comers(root, rank, nranks, agreed, words):
    uid = root.new_id()
    ranks = [ThreadRank(uid, 0, 4, agreed={"algorithm": "ring"})]
    ranks.append(ThreadRank(uid, rank, nranks, agreed=agreed))
    messages = {str(each.failure(MismatchError)) for each in ranks}
    messages.add(str(ThreadRank(uid, 3, 4).failure(MismatchError)))
    (message,) = messages
    assert all(word in message for word in words), message


def test_missing_ranks_are_named_in_a_warning_and_at_the_timeout(root, await_warning):
    uid = root.new_id()
    patient = ThreadRank(uid, 0, 6)
    await_warning("ranks 1-5 of 6")
    hasty = ThreadRank(uid, 2, 6, timeout_s=0.1)
    for rank in (hasty, patient):
        error = rank.failure(WaitTimeoutError)
        assert error.ranks == (1, 3, 4, 5)
        assert "ranks 1, 3-5" in str(error)


def test_a_root_that_is_slow_to_welcome_is_not_blamed_for_a_short_timeout(root, monkeypatch):
    send = root.send

    def send_late(peer, message):
        time.sleep(0.2)
        send(peer, message)

    monkeypatch.setattr(root, "send", send_late)
    assert ThreadRank(root.new_id(), 0, 2, timeout_s=0.01).failure(WaitTimeoutError).ranks == (1,)


def test_an_abort_reaches_the_others(root, await_warning, patient_goodbye):
    uid = root.new_id()
    other = ThreadRank(uid, 0, 3)
    quitter = ThreadRank(uid, 1, 3)
    await_warning("for rank 2 of 3")
    quitter.abort.set(AbortedError("rank 1 aborted: bored", [1]))
    for rank in (quitter, other):
        error = rank.failure(AbortedError)
        assert (str(error), error.ranks) == ("rank 1 aborted: bored", (1,))


def test_an_abort_ends_the_wait_for_a_late_root(await_warning):
    rank = ThreadRank(id_from_comm_id(f"127.0.0.1:{unused_port()}"), 1, 2)
    await_warning("rank 0's root")
    rank.abort.set(AbortedError("enough"))
    rank.failure(AbortedError)


def test_a_failure_before_check_in_reaches_the_others(root, patient_goodbye):
    uid = root.new_id()
    withdraw(uid, 1, 2, ArgumentError("no such tuner"))
    error = ThreadRank(uid, 0, 2).failure(AbortedError)
    assert error.ranks == (1,)
    assert "ArgumentError: no such tuner" in str(error)


def test_an_oversize_entry_is_refused_and_the_others_learn_why(root, patient_goodbye):
    uid = root.new_id()
    other = ThreadRank(uid, 0, 2)
    entry = {"pad": bytes(protocol.MAX_ENTRY_BYTES)}
    ThreadRank(uid, 1, 2, make_entry=lambda ip: entry).failure(ArgumentError)
    assert "the limit is" in str(other.failure(AbortedError))


def test_a_closed_root(root, await_warning):
    uid = root.new_id()
    waiting = ThreadRank(uid, 0, 2)
    await_warning("rank 1 of 2")
    root.close()
    assert "was closed" in str(waiting.failure(TransportError))
    assert "nothing listens" in str(ThreadRank(uid, 1, 2).failure(TransportError))
    withdraw(uid, 1, 2, ValueError())
    with pytest.raises(UsageError):
        root.new_id()


def test_comm_id_gives_a_new_id_for_each_call_and_rank_0_may_be_late(monkeypatch, await_warning):
    monkeypatch.setenv("CCL_COMM_ID", f"localhost:{unused_port()}")
    first, second = get_unique_id(), get_unique_id()
    early = ThreadRank(first, 1, 2)
    await_warning("rank 0's root")
    assert ThreadRank(first, 0, 2).table() == early.table()
    meet(second, 3)


def test_a_rank_0_that_never_comes_is_named():
    uid = id_from_comm_id(f"127.0.0.1:{unused_port()}")
    assert ThreadRank(uid, 1, 2, timeout_s=0.1).failure(WaitTimeoutError).ranks == (0,)


def test_a_launcher_may_host_a_computed_id_but_the_token_must_match(monkeypatch):
    address = Address("127.0.0.1", unused_port())
    uid = computed_id(address, "job", Hosting.LAUNCHER)
    early = ThreadRank(uid, 0, 2)
    with Root.serving(uid):
        assert ThreadRank(uid, 1, 2).table() == early.table()
        monkeypatch.setenv("CCL_TOKEN", "another")
        wrong = computed_id(address, "job")
        assert "same CCL_TOKEN" in str(ThreadRank(wrong, 1, 2).failure(TransportError))
        assert "has that port" in str(ThreadRank(wrong, 0, 2).failure(TransportError))


def test_rank_0_finds_its_port_taken_by_a_silent_program(monkeypatch):
    monkeypatch.setattr(checkin, "ANSWER_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as other:
        uid = id_from_comm_id(f"127.0.0.1:{other.getsockname()[1]}")
        assert "has that port" in str(ThreadRank(uid, 0, 2).failure(TransportError))


def test_stray_connections_harm_nobody(root):
    uid = root.new_id()
    waiting = ThreadRank(uid, 0, 2)
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")
    huge_length = greeting + b"\x06" + (1 << 40).to_bytes(8, "big")
    with contextlib.ExitStack() as held:
        for data in [None, b"", greeting[:20], b"GET / HTTP/1.1\r\n\r\n", huge_length] * 20:
            stray = held.enter_context(socket.create_connection(root.address, DEADLINE_S))
            stray.close() if data is None else stray.sendall(data)
        with contextlib.suppress(ConnectionResetError):
            while stray.recv(4096):  # The root hangs up on the huge length.
                pass
        with Connection(root.address, fields_of(uid).root_key) as confused:
            assert confused.greet(time.monotonic() + DEADLINE_S)
            for request in ([], [99], [protocol.Kind.CHECK_IN, 1], [protocol.Kind.ASK, 0.0]):
                confused.send(*request)
            assert ThreadRank(uid, 1, 2).table() == waiting.table()


def test_reused_descriptor_numbers_kill_no_rank(root):
    for _ in range(30):
        uid = root.new_id()
        ranks = []
        for rank in range(3):
            socket.create_connection(root.address).close()
            ranks.append(ThreadRank(uid, rank, 3))
        assert [len(rank.table()) for rank in ranks] == [3, 3, 3]
