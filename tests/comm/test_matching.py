"""Which message meets which receive, when many of either wait, and receives with room to spare."""

import collections
import threading

import numpy as np
import pytest

import ccl
from support.ranks import PLACEMENTS, run, values
from support.threads import as_ranks, on_threads

N_MESSAGES, N_TAGS = 3000, 700


def tags_of(sender):
    return np.random.default_rng(sender).integers(N_TAGS, size=N_MESSAGES).tolist()


def receive_in_another_order(comm, receives_first):
    if comm.rank:
        if receives_first:
            comm.barrier()
        messages = enumerate(tags_of(comm.rank))
        works = [comm.send(np.array([comm.rank, i]), 0, tag=t, async_op=True) for i, t in messages]
        if not receives_first:
            comm.barrier()
        for work in works:
            work.wait()
        return

    unclaimed = collections.defaultdict(collections.deque)
    wanted = [(sender, tag) for sender in (1, 2) for tag in tags_of(sender)]
    for position, key in enumerate(wanted):
        unclaimed[key].append(position % N_MESSAGES)
    np.random.default_rng(0).shuffle(wanted)
    if not receives_first:
        comm.barrier()
    outs = np.zeros((len(wanted), 2), int)
    works = [
        comm.recv(out, sender if tag % 2 else ccl.ANY, tag=tag, async_op=True)
        for out, (sender, tag) in zip(outs, wanted, strict=True)
    ]
    if receives_first:
        comm.barrier()
    for work, out, (sender, tag) in zip(works, outs, wanted, strict=True):
        actual_sender = work.wait()
        assert actual_sender == sender or tag % 2 == 0
        assert out.tolist() == [actual_sender, unclaimed[actual_sender, tag].popleft()]


@pytest.mark.parametrize("receives_first", [False, True])
def test_messages_of_one_sender_and_tag_keep_their_order(receives_first):
    run(receive_in_another_order, 3, receives_first, placement="mixed")


@as_ranks(1)
def test_a_message_goes_to_the_receive_that_was_posted_first(comm):
    sources, outs = [0, ccl.ANY, ccl.ANY, 0, ccl.ANY, 0], np.zeros((6, 1), int)
    works = [comm.recv(out, src, async_op=True) for out, src in zip(outs, sources, strict=True)]
    for number in range(6):
        comm.send(np.array([number]), 0)
    assert [work.wait() for work in works] == [0] * 6
    assert outs.ravel().tolist() == list(range(6))


def receive_into_larger_buffers(comm):
    for length in 0, 1, 100, 5000, 300_000:
        for step in 1, 2:
            if comm.rank == 0:
                comm.send(values(0, length), 1)
                continue
            out = np.full((length + 7) * step, -1, np.float32)[::step]
            assert comm.recv(out, ccl.ANY, partial=True) == 0
            np.testing.assert_array_equal(out, np.r_[values(0, length), [-1] * 7])


@pytest.mark.parametrize("placement", PLACEMENTS[:2])
def test_a_partial_receive_leaves_the_rest_of_its_buffer_alone(placement):
    run(receive_into_larger_buffers, 2, placement=placement)


@pytest.mark.parametrize("sent", [np.ones(9, np.float32), np.ones(4, np.int32)])
def test_a_partial_receive_takes_no_longer_message_and_no_other_dtype(sent):
    def job(comm):
        if comm.rank == 0:
            comm.send(sent, 1)
        else:
            comm.recv(np.empty(8, np.float32), 0, partial=True)

    with pytest.raises(ccl.MismatchError, match=rf"send\({sent.dtype}\[{sent.size}\]"):
        on_threads(job, 2)


def swap_on_a_stream(comm):
    from ccl import npu

    x, peer = npu.tensor(values(comm.rank, 50_000), device=comm.device), 1 - comm.rank
    with npu.stream(stream := npu.Stream(comm.device)):
        comm.sendrecv(x, peer, x, peer)
    stream.synchronize()
    np.testing.assert_array_equal(x.numpy(), values(peer, 50_000))


def test_sendrecv_in_place_on_a_stream():
    run(swap_on_a_stream, 2)


def interrupt_the_report_of_a_mismatch(comm):
    memory, peer = np.zeros(4000), 1 - comm.rank
    comm.sendrecv(np.ones(1), peer, np.empty(1), peer)
    if comm.rank == 1:
        comm.recv(np.empty(1), 0)
        comm.send(np.ones(4000), 0)
        with pytest.raises(ccl.AbortedError):
            comm.barrier()
        return 0
    handler = comm._engine.handler
    other = comm.recv(np.empty(1), 1, tag=5, async_op=True)

    def on_interrupt(error):
        # Another driver gets a turn before the communicator fails.
        (thread := threading.Thread(target=other.done)).start()
        thread.join()
        comm.abort()

    def on_mismatch(*_):
        raise KeyboardInterrupt

    handler.on_mismatch, handler.on_interrupt = on_mismatch, on_interrupt
    with pytest.raises((KeyboardInterrupt, ccl.AbortedError)), ccl.group():
        comm.recv(memory[:4], 1)
        comm.send(np.ones(1), 1)
    return np.count_nonzero(memory)


def test_a_message_that_does_not_fit_is_never_read():
    assert run(interrupt_the_report_of_a_mismatch, 2) == [0, 0]
