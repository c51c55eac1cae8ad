"""Our three transports keep the contract that we ask of others."""

import select

import pytest
import zmq

from ccl import testing
from ccl.transports.zeromq import ZmqLink


class TestShm(testing.TransportContract):
    transport = "shm"


class TestTcp(testing.TransportContract):
    transport = "tcp"


class TestZmq(testing.StreamContract):
    transport = "zmq"


def sleeps_on_the_edge(link, reading, writing):
    return link._epoll.fileno(), select.POLLIN


def take_news_and_write(link, data, write=ZmqLink.write):
    link._incoming.getsockopt(zmq.EVENTS)
    return write(link, data)


@pytest.mark.parametrize(
    ("flaws", "test"),
    [
        ({"wait_for": sleeps_on_the_edge, "write": take_news_and_write}, "no_waking_is_lost"),
        ({"wait_for": lambda link, *_: (link._incoming.fileno(), select.POLLOUT)}, "an_idle_link"),
        ({"write": lambda link, data: len(data)}, "a_writer_is_held_back"),
    ],
)
def test_the_contract_catches_a_flawed_link(monkeypatch, flaws, test):
    monkeypatch.setattr(testing, "_DEADLINE_S", 0.3)
    for method, flawed in flaws.items():
        monkeypatch.setattr(ZmqLink, method, flawed)
    (name,) = (name for name in dir(TestZmq) if name.startswith(f"test_{test}"))
    with pytest.raises(AssertionError):
        getattr(TestZmq(), name)()
