import dataclasses
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from ccl.bootstrap.control import MAX_MESSAGE_BYTES, Contact, Mailbox, holding, peer
from ccl.errors import ArgumentError, TransportError, UsageError
from support.control import SECRET, count_descriptors, greet, start_all
from support.processes import wait_until


def test_messages_of_all_sizes_cross_in_order(pair):
    sizes = [0, 1, 8100, 32768, 70000, MAX_MESSAGE_BYTES - 16, *range(300)]
    messages = [{index: os.urandom(size)} for index, size in enumerate(sizes)]
    for rank, side in enumerate(pair):
        side.begin("for m in messages: me.send(to, m)", messages=messages, to=1 - rank)
    for rank, side in enumerate(pair):
        side.finish()
        assert side.take(len(sizes)) == [("message", 1 - rank, m, []) for m in messages]


def test_processes_that_dial_at_once_keep_one_connection_per_pair(remote):
    ranks = [remote(rank) for rank in range(5)]
    for _ in range(10):
        start_all(*ranks)
        before = [count_descriptors(rank.pid) for rank in ranks]
        for rank in ranks:
            rank.begin("for n in range(3): [me.send(to, {'n': n}) for to in range(5)]")
        for rank in ranks:
            rank.finish()
            events = sorted(rank.take(15), key=lambda event: event[1])
            assert events == [("message", s, {"n": n}, []) for s in range(5) for n in range(3)]
        most = [count + 2 * 4 for count in before]  # A socket and a pidfd for each peer.
        for rank, limit in zip(ranks, most, strict=True):
            wait_until(lambda pid=rank.pid, limit=limit: count_descriptors(pid) <= limit)
        for rank in ranks:
            rank.begin("me.close()")
        for rank in ranks:
            rank.finish()
            assert rank.run("result = {e[0] for e in iter(lambda: me.next(0), None)}") <= {
                "farewell"
            }
            rank.renew()


def test_threads_are_ranks_and_keep_their_own_order(local):
    first, second = start_all(local(0), local(1))
    assert first.contact == second.contact
    with ThreadPoolExecutor(4) as pool:
        pool.map(lambda t: [first.send(1, {"t": t, "n": n}) for n in range(200)], range(4))
    messages = sorted((event[2] for event in second.take(800)), key=lambda m: m["t"])
    assert messages == [{"t": t, "n": n} for t in range(4) for n in range(200)]
    first.close()
    assert second.next() == ("farewell", 0, {"bye": 0})


def test_a_signal_handler_may_send_in_the_middle_of_a_send(local, remote):
    here, there = start_all(local(0), remote(1))
    there.run(
        "signal.signal(signal.SIGALRM, lambda *_: me.send(0, {'alarm': 1}))\n"
        "signal.setitimer(signal.ITIMER_REAL, 0.0001, 0.0005)\n"
        "for n in range(3000): me.send(0, {'n': n})\n"
        "signal.setitimer(signal.ITIMER_REAL, 0); me.close()"
    )
    messages = [event[2] for event in iter(here.next, ("farewell", 1, {"bye": 1}))]
    assert [m["n"] for m in messages if "n" in m] == list(range(3000))
    assert {"alarm": 1} in messages


def test_descriptors_stay_with_their_messages(local, remote):
    here, there = start_all(local(0), remote(1))
    there.run(
        "for n in range(40):\n"
        "    pipes = [os.pipe() for _ in range(n % 3)]\n"
        "    [os.write(w, bytes([n, i])) for i, (_, w) in enumerate(pipes)]\n"
        "    me.send(0, {'n': n, 'pad': bytes(n * 9000)}, [r for r, _ in pipes])\n"
        "    [os.close(fd) for pipe in pipes for fd in pipe]"
    )
    for n, (_, _, message, fds) in enumerate(here.take(40)):
        assert message["n"] == n
        assert [os.read(fd, 9) for fd in fds] == [bytes([n, i]) for i in range(n % 3)]
        for fd in fds:
            assert not os.get_inheritable(fd)
            os.close(fd)


def test_what_comes_early_is_held_and_a_death_after_it_is_reported(local, remote):
    parent, there = start_all(local(0), remote(1))
    table = [parent.contact, there.contact]
    there.run("child = Rank(1, secret=b'child'); child.start(table)", table=table)
    there.run("child.send(0, {'early': 1})")
    greet(there, 1, parent, 0)
    there.kill()
    assert parent.next()[:2] == ("lost", 1)
    child = local(0, secret=b"child")
    child.start(table)
    assert child.take(2) == [("message", 1, {"early": 1}, []), ("lost", 1, "its process ended")]


def test_a_mailbox_learns_that_early_messages_were_dropped(local, monkeypatch):
    monkeypatch.setattr(holding, "MAX_HELD_BYTES", 1000)
    early, late = local(0), local(1)
    early.start([early.contact] * 2)
    early.send(1, {"x": bytes(2000)})
    greet(early, 0, early, 0)
    settled = threading.Event()
    early.box.call_later(0, settled.set)
    settled.wait()
    late.start([early.contact] * 2)
    kind, rank, error = late.next()
    assert (kind, rank) == ("trouble", 0)
    assert "too early" in str(error)


def test_a_message_needs_the_secret_and_the_right_process(local, remote, caplog):
    here, there = local(0), remote(1)
    table = [here.contact, there.contact, here.contact]
    there.start(table)
    there.run(
        "forger = Rank(1); forger.box.secret = b'another'; impostor = Rank(2)\n"
        "for rank in forger, impostor: rank.start(table); rank.send(0, {'forged': 1})",
        table=table,
    )
    here.start(table)
    greet(there, 1, here, 0)
    assert "not signed" in caplog.text
    assert "another process" in caplog.text


def test_a_failing_handler_is_logged_and_the_thread_lives(local, caplog):
    first, second = start_all(local(0), local(1))
    first.on_message = lambda *_: 1 / 0
    second.send(0, {})
    greet(first, 0, second, 1)
    assert [r.exc_info[0] for r in caplog.records if r.levelno == logging.ERROR] == [
        ZeroDivisionError
    ]
    caplog.clear()


def test_the_backlog_for_a_peer_that_does_not_read_is_bounded(local, remote, monkeypatch):
    monkeypatch.setattr(peer, "MAX_BACKLOG_BYTES", 2 << 20)
    here, there = start_all(local(0), remote(1))
    there.stop()
    for _ in range(5):
        here.send(1, {"x": bytes(1_000_000)})
    kind, _, error = here.next()
    assert kind == "trouble"
    assert "2 MiB of control messages unread" in str(error)


def test_call_later_runs_on_the_control_thread_in_order_of_time(local):
    rank = local(0)
    all_are_set = threading.Event()
    rank.box.call_later(-60, lambda: (rank.events.put("held"), all_are_set.wait(30)))
    assert rank.next() == "held"
    rank.box.call_later(float("inf"), lambda: rank.events.put("never"))
    rank.box.call_later(0.05, lambda: rank.events.put(threading.current_thread().name))
    rank.box.call_later(-60, lambda: rank.events.put("first"))
    all_are_set.set()
    assert rank.take(2) == ["first", "ccl-control"]


def test_bad_calls_are_refused(local):
    rank = local(0)
    with pytest.raises(UsageError, match="not been started"):
        rank.watch(0)
    rank.start([rank.contact, dataclasses.replace(rank.contact, is_local=False)])
    for arguments, text in [
        ((2, {}), r"0\.\.1"),
        ((-1, {}), r"0\.\.1"),
        ((0, {"x": bytes(MAX_MESSAGE_BYTES)}), "past the limit"),
        ((0, {"x": object()}), "plain data"),
        ((0, [1]), "must be a dict"),
        ((1, {}, [0]), "another host"),
        ((0, {}, [0] * 254), "limit is 253"),
    ]:
        with pytest.raises(ArgumentError, match=text):
            rank.send(*arguments)
    for ip in "0.0.0.0", "::", "localhost", "":
        with pytest.raises(ArgumentError, match="IP address"):
            Mailbox(SECRET, 0, ip)
    greet(rank, 0, rank, 0)


def test_a_contact_survives_msgpack_and_hides_its_key(local):
    contact = local(0).contact
    assert Contact.unpack(msgpack.unpackb(msgpack.packb(contact.pack()))) == contact
    assert repr(contact.key) not in repr(contact)
    for bad in None, contact.pack()[:-1], dataclasses.replace(contact, ip="name").pack():
        with pytest.raises(TransportError):
            Contact.unpack(bad)
