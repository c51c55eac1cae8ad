"""Any tag, probes, envelopes, synchronous sends, and the promise about short ones."""

import random
import threading

import ml_dtypes
import numpy as np
import pytest

import ccl
from support import ranks
from support.oracle import assert_same
from support.processes import wait_until
from support.threads import on_threads

over_each_transport = pytest.mark.parametrize("transport", ["shm", "tcp"])

RECORD = np.dtype([("id", "<i2"), ("at", ">f8", (2,))])
ARRAYS = [
    np.arange(5, dtype=np.float32),
    np.arange(7, dtype=np.float32),
    np.arange(24).reshape(2, 3, 4).T,
    np.arange(24).reshape(4, 6),
    np.array(2.5),
    np.empty((0, 3), np.int8),
    np.arange(6, dtype=ml_dtypes.bfloat16),
    np.array([(1, (2, 3)), (4, (5, 6))], RECORD),
    np.arange(300_000, dtype=np.int32).reshape(-1, 3)[:, 1:],
]


@over_each_transport
@pytest.mark.parametrize("is_early", [False, True])
def test_a_receiver_learns_the_shape_and_dtype_of_each_array(transport, is_early):
    def exchange(comm):
        expected = [ccl.Envelope(0, n, x.nbytes, x.dtype, x.shape) for n, x in enumerate(ARRAYS)]
        if comm.rank == 0:
            comm.barrier()
            ccl.wait_all([comm.send(x, 1, tag=n, async_op=True) for n, x in enumerate(ARRAYS)])
            return
        order = list(reversed(range(len(ARRAYS))))
        if is_early:
            comm.barrier()
            assert [comm.probe(tag=n) for n in order] == expected[::-1]
        works = [comm.recv_array(0, tag=n, return_envelope=True, async_op=True) for n in order]
        if not is_early:
            comm.barrier()
        for n, (array, envelope) in zip(order, ccl.wait_all(works), strict=True):
            assert envelope == expected[n] and array.flags.writeable and array.flags.aligned
            assert array.tobytes() == ARRAYS[n].tobytes() and array.shape == ARRAYS[n].shape

    on_threads(exchange, 2, transport=transport)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("is_early", [False, True])
def test_wildcards_match_as_a_search_in_order_would(seed, is_early):
    generator = random.Random(seed)
    tags = [generator.randrange(3) for _ in range(60)]
    wanted = [(generator.choice([0, ccl.ANY]), generator.choice([0, 1, 2, ccl.ANY])) for _ in tags]
    expected, left = {}, list(range(len(tags)))
    for receive, (_, tag) in enumerate(wanted):
        if found := [message for message in left if tag in (ccl.ANY, tags[message])]:
            expected[receive] = found[0]
            left.remove(found[0])

    def send_all():
        for number, tag in enumerate(tags):
            comm.send(number, 0, tag=tag)

    with ccl.init() as comm:
        if is_early:
            send_all()
            comm.sendrecv_object(None, 0, 0, tag=9)
        works = [comm.recv_array(src, tag=tag, async_op=True) for src, tag in wanted]
        if not is_early:
            send_all()
        assert {n: works[n].wait(10).item() for n in expected} == expected
        assert all(work.cancel() for n, work in enumerate(works) if n not in expected)
        assert [comm.recv_array(ccl.ANY, tag=ccl.ANY).item() for _ in left] == left


@over_each_transport
def test_a_probe_leaves_the_message_and_may_time_out(transport):
    def exchange(comm):
        if comm.rank == 0:
            comm.barrier()
            comm.send_object({"answer": 42}, 1, tag=7)
            comm.send(ranks.values(0, 3), 1, tag=8)
            return
        assert comm.probe(timeout=0) is None and comm.probe(0, tag=7, timeout=0.01) is None
        comm.barrier()
        assert comm.probe(0, tag=8).shape == (3,)
        envelope = comm.probe(timeout=0)
        assert envelope == comm.probe() and envelope[:2] + envelope[3:] == (0, 7, None, None)
        assert comm.recv_object(0, tag=7, return_envelope=True) == ({"answer": 42}, envelope)
        out = np.zeros(5, np.float32)
        envelope = comm.recv(out, ccl.ANY, tag=ccl.ANY, partial=True, return_envelope=True)
        assert envelope == (0, 8, 12, np.float32, (3,)) and comm.probe(timeout=0) is None
        assert_same(out[:3], ranks.values(0, 3))

    on_threads(exchange, 2, transport=transport)


def test_a_probe_does_not_see_what_a_receive_takes():
    with ccl.init() as comm:
        work = comm.recv_object(0, async_op=True)
        comm.send_object("taken", 0)
        assert comm.probe(timeout=0.05) is None and work.wait() == "taken"
        assert comm.probe(ccl.NOBODY) == (ccl.NOBODY, ccl.ANY, 0, None, None)
        assert comm.recv_array(ccl.NOBODY) is None
        with pytest.raises(ccl.UsageError, match="group"), ccl.group():
            comm.probe()
        with pytest.raises(ccl.ArgumentError, match=r"tag=ccl\.ANY"):
            comm.send(1, 0, tag=ccl.ANY)


@pytest.mark.parametrize("src", [0, ccl.ANY])
def test_a_probe_of_a_rank_that_left_raises_once_nothing_is_queued(src):
    def exchange(comm):
        if comm.rank == 0:
            comm.send_object("last words", 1)
            comm.close()
            has_left.set()
            return
        assert has_left.wait(30) and comm.probe(src).src == 0
        assert comm.recv_object(0) == "last words"
        with pytest.raises(ccl.RankLostError, match="probe"):
            wait_until(lambda: comm.probe(src, timeout=0))

    has_left = threading.Event()
    on_threads(exchange, 2)


@pytest.mark.parametrize("how", ["argument", "variable"])
@pytest.mark.parametrize("n_elems", [0, 3])
def test_a_synchronous_send_waits_for_its_receive(how, n_elems, monkeypatch):
    if how == "variable":
        monkeypatch.setenv("CCL_EAGER_BYTES", "0")
    with ccl.init() as comm:
        x = ranks.values(0, n_elems)
        work = comm.send(x, 0, synchronous=how == "argument", async_op=True)
        assert comm.probe().nbytes == x.nbytes
        with pytest.raises(ccl.WaitTimeoutError):
            ccl.wait_all([work], 0.05)
        assert_same(comm.recv_array(0), x)
        assert ccl.wait_all(iter([work, work])) == [None, None]


@over_each_transport
@pytest.mark.parametrize(("nbytes", "n_sends"), [(64 << 10, 8), (8, 1500)])
def test_short_sends_return_while_the_receiver_does_something_else(transport, nbytes, n_sends):
    def exchange(comm):
        comm.sendrecv_object(None, 1 - comm.rank, 1 - comm.rank)
        for n_received in 3, n_sends, n_sends:  # The first leaves some credit owed.
            for number in range(n_received) if comm.rank == 0 else ():
                comm.send(np.full(nbytes // 8, number), 1)
            meeting.wait(30)
            for number in range(n_received) if comm.rank else ():
                assert comm.recv_array(0)[0] == number
            meeting.wait(30)

    meeting = threading.Barrier(2)
    on_threads(exchange, 2, transport=transport)


def test_sendrecv_takes_a_tag_of_its_own():
    def exchange(comm):
        peer, out = 1 - comm.rank, np.zeros(2, int)
        for recv_tag in peer, ccl.ANY:
            x = np.array([comm.rank, 5])
            envelope = comm.sendrecv(
                x, peer, out, peer, tag=comm.rank, recv_tag=recv_tag, return_envelope=True
            )
            assert (envelope.tag, out.tolist()) == (peer, [peer, 5])

    on_threads(exchange, 2)


def test_an_object_is_no_array():
    with ccl.init() as comm:
        comm.send_object([1], 0, tag=4)
        with pytest.raises(ccl.MismatchError, match=r"(?s)send_object.*tag 4.*recv_array.*any tag"):
            comm.recv_array(0, tag=ccl.ANY)
