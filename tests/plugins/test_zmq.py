"""What the ZeroMQ transport promises beyond the contract."""

import contextlib
import dataclasses
import os
import resource
import select
import socket
import threading

import numpy as np
import pytest
import zmq

import ccl
from ccl.bootstrap.address import Address
from ccl.transports import register_transport, zeromq
from support.ranks import run
from support.threads import config, each, on_threads

SECRET = np.frombuffer(b"attack at dawn! " * 1000, np.uint8)


def broadcast_the_secret(comm):
    assert (comm.broadcast(SECRET * (comm.rank == 0)) == SECRET).all()


@pytest.fixture
def wiretap(monkeypatch):
    """Routes every connection of the links through a relay, and gives the bytes that it saw."""
    seen, relays, greet = bytearray(), [], zeromq.ZmqLink._greet

    def relay(listener, address):
        with listener, listener.accept()[0] as near, socket.create_connection(address) as far:
            while True:
                for source in select.select([near, far], [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    seen.extend(data)
                    (far if source is near else near).sendall(data)

    def greet_by_relay(link, meeting, address):
        listener = socket.create_server(("127.0.0.1", 0))
        relays.append(threading.Thread(target=relay, args=(listener, address), daemon=True))
        relays[-1].start()
        greet(link, meeting, Address(*listener.getsockname()))

    monkeypatch.setattr(zeromq.ZmqLink, "_greet", greet_by_relay)
    yield seen
    for thread in relays:
        thread.join(60)


def test_the_wire_carries_no_plain_text(wiretap):
    on_threads(broadcast_the_secret, 2, transport="zmq")
    assert len(wiretap) > len(SECRET) and b"CURVE" in wiretap and b"attack" not in wiretap


def test_another_secret_opens_no_link():
    class Forgetful(zeromq.ZmqTransport):
        def open(self, meeting):
            return super().open(dataclasses.replace(meeting, secret=os.urandom(32)))

    register_transport("forgetful", Forgetful)
    with pytest.raises(ccl.TransportError, match="refused the connection or its key"):
        ccl.comm_init_all(2, config(transport="forgetful"))


def test_strays_that_come_first_do_not_take_the_peers_place(monkeypatch):
    greet = zeromq.ZmqLink._greet

    def greet_after_strays(link, meeting, address):
        with zmq.Context() as context, context.socket(zmq.PAIR) as keyless:
            keyless.linger = 0
            monitor = keyless.get_monitor_socket(zmq.EVENT_DISCONNECTED)
            keyless.connect(f"tcp://{address}")
            keyless.send(b"")
            with monitor, socket.create_connection(address) as silent:
                assert monitor.poll(60_000) and silent.recv(1)
                keyless.disable_monitor()
                greet(link, meeting, address)

    monkeypatch.setattr(zeromq.ZmqLink, "_greet", greet_after_strays)
    on_threads(broadcast_the_secret, 2, transport="zmq")


def test_ipv6():
    try:
        unique_id = ccl.get_unique_id("[::1]")
    except ccl.Error:
        pytest.skip("needs an IPv6 loopback address")
    with ccl.group():
        comms = [ccl.comm_init_rank(2, unique_id, r, config(transport="zmq")) for r in range(2)]
    each(broadcast_the_secret, comms)
    each(lambda comm: comm.close(), comms)


def test_a_lack_of_descriptors_is_an_error_and_no_crash():
    def job(world):
        import ccl.transports.zeromq

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        world.split(0, config=ccl.Config(transport="zmq")).close()
        with contextlib.ExitStack() as hoard:
            held = []
            with contextlib.suppress(OSError):
                while world.rank:
                    held.append(hoard.enter_context(open(os.devnull)))
            for file in held[:6]:
                file.close()
            with pytest.raises(ccl.TransportError) as caught:
                world.split(0, config=ccl.Config(transport="zmq"))
        return str(caught.value)

    assert all("'zmq'" in text and "ulimit -n" in text for text in run(job, 2))
