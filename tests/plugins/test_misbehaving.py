"""Plugins that raise or hang inside a communicator. Every rank gets an error that names them."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ccl
from ccl.algorithms import Tuner, algorithm, register_algorithm, register_tuner
from ccl.comm.diagnosis import unfinishable
from ccl.transports import register_transport
from ccl.transports.tcp import TcpTransport
from ccl.transports.zeromq import ZmqLink, ZmqTransport
from support.threads import config


@pytest.fixture
def hang():
    gate = threading.Event()
    yield lambda *_: gate.wait()
    gate.set()


def failures(**fields):
    """What each of two ranks gets from init and an all_reduce."""
    unique_id, both_know = ccl.get_unique_id(), threading.Barrier(2)

    def run_rank(rank):
        comm = ccl.comm_init_rank(2, unique_id, rank, config(blocking=False, **fields))
        with pytest.raises(ccl.Error) as caught:
            comm.all_reduce(np.ones(10))
        both_know.wait(60)
        comm.close()
        return caught.value

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run_rank, range(2)))


def assert_named(errors, kind, *words):
    for error in errors:
        assert isinstance(error, kind) and all(word in str(error) for word in words), error


@pytest.mark.parametrize("method", ["__init__", "choose"])
def test_a_tuner_that_hangs(hang, method):
    register_tuner("mine", type("Mine", (Tuner,), {method: hang}))
    assert_named(failures(tuner="mine", timeout=2), ccl.WaitTimeoutError, "'mine' has not returned")


def test_an_algorithm_that_hangs(hang):
    register_algorithm(algorithm("all_reduce", "mine")(hang))
    errors = failures(algorithm="mine", timeout=2)
    assert_named(errors, ccl.WaitTimeoutError, "'mine' has not returned")


def test_abort_ends_the_wait_for_a_tuner_which_is_still_closed(hang):
    events = []

    class Mine(Tuner):
        def choose(self, *_):
            comm.abort("enough")
            hang()

        def close(self):
            time.sleep(0.1)  # Longer than the supervisor goes without a look at the abort flag.
            events.append("closed")

    register_tuner("mine", Mine)
    comm = ccl.init(config(tuner="mine"))
    with pytest.raises(ccl.AbortedError, match="enough"):
        comm.all_reduce(1)
    comm.close()
    assert events == ["closed"]


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_transport_that_cannot_open_on_one_side(culprit):
    class Mine(ZmqTransport):
        def open(self, meeting):
            return 1 / 0 if meeting.rank == culprit else super().open(meeting)

    register_transport("mine", Mine)
    assert_named(failures(transport="mine"), ccl.TransportError, "'mine'", "ZeroDivisionError")


def test_a_transport_whose_open_hangs():
    class Mine(TcpTransport):
        def open(self, meeting):
            meeting.receive()  # Neither side sends.

    register_transport("mine", Mine)
    assert_named(failures(transport="mine", init_timeout=2), ccl.WaitTimeoutError, "'mine'")


def test_a_link_that_loses_bytes(monkeypatch):
    monkeypatch.setattr(ZmqLink, "write", lambda self, data: len(data))
    assert_named(failures(transport="zmq", timeout=0.5), ccl.WaitTimeoutError, "'zmq'")


def test_a_link_that_raises(monkeypatch):
    monkeypatch.setattr(unfinishable, "_BROKEN_GRACE_S", 0.2)
    monkeypatch.setattr(ZmqLink, "read_into", lambda self, buffer: 1 / 0)
    assert_named(failures(transport="zmq"), ccl.TransportError, "'zmq'", "ZeroDivisionError")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "answer", "cause"),
    [
        ("write", None, "TypeError"),
        ("write", -1, "returned -1"),
        ("read_into", 1 << 30, "returned 1073741824"),
        ("wait_for", "soon", "TypeError"),
    ],
)
def test_a_link_that_talks_nonsense(monkeypatch, method, answer, cause):
    monkeypatch.setattr(ZmqLink, "read_into", lambda *_: 0)
    monkeypatch.setattr(ZmqLink, method, lambda *_: answer)
    assert_named(failures(transport="zmq"), ccl.TransportError, "'zmq'", cause)


def test_ctrl_c_inside_a_link_is_not_put_down_to_it(monkeypatch):
    comms = ccl.comm_init_all(2, config(transport="zmq"))
    monkeypatch.setattr(ZmqLink, "read_into", lambda *_: os.kill(os.getpid(), 2) or time.sleep(60))
    with pytest.raises(KeyboardInterrupt):
        comms[0].all_reduce(np.ones(10))
    monkeypatch.undo()
    with pytest.raises(ccl.AbortedError, match="KeyboardInterrupt"):
        comms[1].barrier()
        comms[1].barrier()
    for comm in comms:
        comm.close()
