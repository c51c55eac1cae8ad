"""Two endpoints that dial each other, with their loops turned by hand in every order."""

import itertools
import os

import pytest

from ccl.bootstrap.control import sockets
from ccl.bootstrap.control.connection import Parcel
from ccl.bootstrap.control.contact import socket_name
from ccl.bootstrap.control.endpoint import Endpoint
from ccl.bootstrap.control.frames import Kind, Letter
from support.control import SECRET
from support.processes import wait_until


class Side:
    def __init__(self):
        self.endpoint = endpoint = Endpoint()
        endpoint._listen(socket_name(os.geteuid(), endpoint.pid, endpoint.process_id))
        self.contact = endpoint._contact_at("127.0.0.1")
        self.received = []
        endpoint.router.on_frame = lambda _, frame, fds: self.received.append(frame.letter.body)

    def write_to(self, other):
        self.peer = self.endpoint.router.peer_for(other.contact.process_id)
        self.peer.connect(other.contact)
        for body in b"one", b"two":
            self.peer.send(Parcel(Letter(Kind.MESSAGE, bytes(16), 0, 0, body), SECRET))

    def turn(self):
        self.endpoint.loop.post(lambda: None)  # So that the turn does not sleep.
        self.endpoint.loop._turn()
        assert self.peer.loss is None
        return len(self.received) >= 2


@pytest.mark.parametrize("is_local", [True, False], ids=["unix", "tcp"])
def test_crossed_calls_settle_on_one_connection_without_calling_again(monkeypatch, is_local):
    connect = sockets.start_connecting
    monkeypatch.setattr(sockets, "start_connecting", lambda to, local: connect(to, local=is_local))
    monkeypatch.setattr(sockets, "retry_delays_s", lambda: itertools.repeat(3600))
    for order in itertools.product([0, 1], repeat=8):
        sides = low, high = sorted([Side(), Side()], key=lambda side: side.contact.process_id)
        try:
            low.write_to(high)
            high.write_to(low)
            for index in order:
                sides[index].turn()
            wait_until(lambda sides=sides: all([side.turn() for side in sides * 8][-2:]))
            assert low.received == high.received == [b"one", b"two"]
        finally:
            for side in sides:
                side.endpoint._close()
