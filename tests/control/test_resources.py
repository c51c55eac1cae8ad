import contextlib
import os
import socket
from pathlib import Path

import pytest

from ccl.bootstrap.control import ProcessStatus, query_local_processes, reception
from ccl.bootstrap.control.frames import Kind, Letter
from ccl.bootstrap.control.handshake import CallerHandshake, Purpose, call
from ccl.bootstrap.control.sockets import advance
from ccl.errors import TransportError
from support.control import count_descriptors, greet, start_all
from support.processes import wait_until

USE_UP_DESCRIPTORS = """
import contextlib, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
hoard = []
with contextlib.suppress(OSError):
    while True: hoard.append(os.dup(0))
"""
FREE_DESCRIPTORS = "[os.close(fd) for fd in hoard]"
CPU_WHILE_ASLEEP = """
import time
t = time.process_time(); time.sleep(0.3); result = time.process_time() - t
"""


def connect(contact, is_local):
    sock = socket.socket(socket.AF_UNIX if is_local else socket.AF_INET)
    sock.settimeout(30)
    sock.connect(contact.socket_name if is_local else (contact.ip, contact.port))
    return sock


def read_to_end(sock):
    with contextlib.suppress(ConnectionResetError), sock.makefile("rb") as stream:
        return stream.read()
    return b""


@pytest.mark.parametrize("is_local", [True, False], ids=["unix", "tcp"])
def test_strays_are_dropped(local, monkeypatch, is_local):
    monkeypatch.setattr(reception, "CALLER_TIMEOUT_S", 0.2)
    (rank,) = start_all(local(0))
    before = count_descriptors()
    opening = call(Purpose.CONTROL, bytes(16))
    connect(rank.contact, is_local).close()
    sayings = [b"", opening[:9], opening, opening + bytes(32), b"GET / HTTP/1.1\r\n", b"\xff" * 999]
    strays = [connect(rank.contact, is_local) for _ in sayings]
    for stray, saying in zip(strays, sayings, strict=True):
        with contextlib.suppress(ConnectionError):  # Its time may be up already.
            stray.sendall(saying)
    for stray in strays:
        with stray:
            assert len(read_to_end(stray)) in (0, 69)  # At most the challenge: never admitted.
    wait_until(lambda: count_descriptors() <= before)
    greet(rank, 0, rank, 0)


def test_a_huge_length_ends_even_a_connection_with_the_key(local):
    contact = local(0).contact
    with connect(contact, False) as sock:
        handshake = CallerHandshake(Purpose.LINK, bytes(16), contact.process_id, contact.key)
        sock.sendall(handshake.opening)
        advance(handshake, sock)
        sock.sendall(Letter(Kind.LINK, bytes(16), 0, 0).header()[:-4] + b"\xff" * 4)
        sock.settimeout(reception.CALLER_TIMEOUT_S / 2)
        assert read_to_end(sock) == b""


@pytest.mark.parametrize("saying", [b"", call(Purpose.CONTROL, bytes(16))], ids=["mute", "stall"])
def test_hundreds_of_strays_keep_no_peer_out(local, remote, saying):
    prelude = "from ccl.bootstrap.control import reception; reception.CALLER_TIMEOUT_S = 999"
    here, there = start_all(local(0), remote(1, prelude=prelude))
    before = count_descriptors(there.pid)
    with contextlib.ExitStack() as strays:
        for n in range(400):
            strays.enter_context(connect(there.contact, n % 2)).sendall(saying)
        greet(here, 0, there, 1)
        here.dial(1, local=False).close()
        assert count_descriptors(there.pid) <= before + reception.MAX_CALLERS + 3


def test_no_descriptor_to_dial_with_is_trouble_that_passes(local, remote):
    here, there = start_all(local(0), remote(1))
    there.run(USE_UP_DESCRIPTORS)
    there.send(0, {"kept": 1})
    kind, _, error = there.next()
    assert kind == "trouble"
    assert "ulimit -n" in str(error)
    with pytest.raises(TransportError, match="ulimit -n"):
        there.dial(0)
    with pytest.raises(TransportError, match="ulimit -n"):
        there.send(0, {}, [0])
    there.run(FREE_DESCRIPTORS)
    assert here.next() == ("message", 1, {"kept": 1}, [])
    assert there.next(0) is None


def test_no_descriptor_to_accept_or_receive_with_neither_spins_nor_loses(local, remote):
    here, there = start_all(local(0), remote(1))
    there.run(USE_UP_DESCRIPTORS)
    with open(os.devnull) as file:
        here.send(1, {"n": 0}, [file.fileno()])
        assert there.run(CPU_WHILE_ASLEEP) < 0.1
        there.run("os.close(hoard.pop())")
        assert there.next() == ("message", 0, {"n": 0}, [])
        there.run(FREE_DESCRIPTORS)
        here.send(1, {"n": 1}, [file.fileno()])
    assert len(there.next()[3]) == 1
    assert here.next(0) is None


def test_an_endpoint_that_cannot_open_says_so_and_leaves_nothing(network, remote):
    rank = remote(0, network.hosts[0])
    assert rank.contact.ip == network.hosts[0].ip
    rank.close()
    before = count_descriptors(rank.pid)
    with pytest.raises(TransportError, match=f"cannot listen .* on {network.hosts[1].ip}"):
        rank.run("Rank(0, ip)", ip=network.hosts[1].ip)
    rank.run(USE_UP_DESCRIPTORS)
    for _ in range(4):
        with pytest.raises(TransportError, match="ulimit -n"):
            rank.renew()
        rank.run("os.close(hoard.pop())")
    rank.run(FREE_DESCRIPTORS)
    assert count_descriptors(rank.pid) == before


def test_a_thousand_cycles_leak_nothing(local, remote):
    cycles = """
import gc, threading
me.close(); gc.disable()
result = [count_descriptors()]
for n in range(1000):
    me = Rank(1, secret=n.to_bytes(2)); me.start([anchor, me.contact])
    me.send(1, {}); me.watch(0); me.next(); me.close()
    assert threading.active_count() == 1
result.append(count_descriptors())
"""
    here, there = local(0), remote(1)
    assert there.contact.is_local
    before = count_descriptors()
    first, last = there.run(cycles, anchor=here.contact)
    assert first == last
    wait_until(lambda: count_descriptors() <= before)


def test_an_idle_endpoint_never_wakes(local, remote):
    here, there = start_all(local(0), remote(1))
    greet(here, 0, there, 1)
    tid = there.run("result = me.box._loop.thread.native_id")
    status = Path(f"/proc/{there.pid}/task/{tid}/status")

    def sleeps_through_a_pause():  # The first may still see the end of the greeting.
        before = status.read_text().partition("voluntary_ctxt_switches")[2]
        assert there.run(CPU_WHILE_ASLEEP) < 0.1
        return status.read_text().partition("voluntary_ctxt_switches")[2] == before

    wait_until(sleeps_through_a_pause)


def test_a_forked_child_drops_everything_and_can_start_afresh(local, remote):
    fork = """
from ccl.errors import UsageError
link = me.dial(0)
if not (child := os.fork()):
    try:
        assert count_descriptors() == bare and link.fileno() == -1
        me.close(); me.box.call_later(0, print)
        try: me.send(0, {})
        except UsageError:
            own = Rank(0); assert own.contact.process_id != me.contact.process_id
            own.start([own.contact]); greet(own, 0, own, 0); own.dial(0); own.close()
            os._exit(0)
    finally: os._exit(1)
result = os.waitpid(child, 0)[1]; link.sendall(b"alive")
"""
    here, there = start_all(local(0), remote(1, prelude="bare = count_descriptors()"))
    greet(here, 0, there, 1)
    assert there.run(fork) == 0
    with here.next()[3] as link:
        assert link.recv(9) == b"alive"
    greet(there, 1, here, 0)


def test_status_lists_started_mailboxes_and_marks_a_stopped_process(remote):
    awake, stopped = start_all(remote(0), remote(1))
    awake.run(
        "unstarted, big = Rank(7), Rank(8); big.status = lambda: {1: bytes(2_000_000)}\n"
        "big.start([]); greet(me, 0, me, 0)"
    )
    expected = ProcessStatus(awake.pid, [{"rank": 0}, {1: bytes(2_000_000)}])
    assert query_local_processes(30, [awake.pid]) == [expected]
    stopped.stop()
    assert query_local_processes(0.1, [stopped.pid]) == [ProcessStatus(stopped.pid, None)]


def test_status_is_refused_over_tcp(local):
    (rank,) = start_all(local(0))
    with connect(rank.contact, False) as sock:
        sock.sendall(call(Purpose.STATUS, bytes(16)))
        assert read_to_end(sock) == b""


@pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
def test_status_is_refused_to_another_user(local, remote):
    ask = """
import socket; os.seteuid(uid)
with socket.socket(socket.AF_UNIX) as sock:
    sock.connect(name); sock.sendall(request); result = sock.recv(99)
"""
    here, there = start_all(local(0), remote(1))
    greet(there, 1, here, 0)  # Only then is it sure that the control thread has started it.
    names = {"name": here.contact.socket_name, "request": call(Purpose.STATUS, bytes(16))}
    assert b"rank" in there.run(ask, uid=0, **names)
    assert there.run(ask, uid=65534, **names) == b""
