"""Sends and receives."""

import numpy as np
import pytest

import ccl
from support import ranks
from support.oracle import assert_same
from support.threads import as_ranks, on_threads

EAGER_BYTES, CREDIT_BYTES = 64 << 10, 833 << 10
over_each_transport = pytest.mark.parametrize("transport", ["shm", "tcp"])


@over_each_transport
def test_messages_of_one_tag_arrive_in_order_whatever_their_sizes(transport):
    lengths = [1, 500_000, 0, EAGER_BYTES // 4, EAGER_BYTES // 4 + 1, 3] * 2
    messages = [ranks.values(index, length) for index, length in enumerate(lengths)]

    def exchange(comm):
        if comm.rank == 0:
            assert [comm.send(x, 1) for x in messages] == [None] * len(messages)
            sends = [comm.send(x, 1, async_op=True) for x in messages]
            assert [work.wait() for work in sends] == [None] * len(messages)
        else:
            for x in messages * 2:
                out = np.zeros_like(x)
                assert comm.recv(out, 0) == 0
                assert_same(out, x)

    on_threads(exchange, 2, transport=transport)


@over_each_transport
def test_an_unmatched_tag_blocks_no_other_even_past_the_credit(transport):
    tags = [*range(3 * CREDIT_BYTES // 16_000), (1 << 63) - 1]

    def exchange(comm):
        for _ in range(2):  # The credit must come back.
            if comm.rank == 0:
                sends = [comm.send(np.full(2000, tag), 1, tag=tag, async_op=True) for tag in tags]
                comm.barrier()
                # The receiver does not buffer without bound. Which sends get credit is a race.
                assert sum(work.done() for work in sends) < len(sends) / 2
                comm.barrier()
                for work in sends:
                    work.wait()
            else:
                comm.barrier()
                comm.barrier()
                for tag in reversed(tags):
                    comm.recv(out := np.zeros(2000, int), 0, tag=tag)
                    assert (out == tag).all()

    on_threads(exchange, 2, transport=transport)


@over_each_transport
def test_a_flood_of_tiny_messages(transport):
    def exchange(comm):
        out = np.zeros((), int)
        for number in range(10_000):  # More than the slots and the credit.
            if comm.rank == 0:
                comm.send(np.array(number), 1)
            else:
                assert (comm.recv(out, 0), out) == (0, number)

    on_threads(exchange, 2, transport=transport)


@over_each_transport
@pytest.mark.parametrize("nbytes", [8, 32 << 20])
def test_both_may_send_first_with_async_op_or_a_group(nbytes, transport):
    def exchange(comm):
        peer, base = 1 - comm.rank, np.arange(nbytes // 8)
        x, out = base + comm.rank, np.zeros_like(base)
        sending = comm.send(x, peer, async_op=True)
        assert (comm.recv(out, peer), sending.wait()) == (peer, None)
        assert_same(out, base + peer)
        with ccl.group():
            comm.send(out, peer)
            receiving = comm.recv(base, peer)
        assert receiving.wait() == peer
        assert_same(base, x)

    on_threads(exchange, 2, transport=transport)


@as_ranks(4)
def test_any_takes_each_sender_in_its_own_order(comm):
    for length in 2, 100_000:
        if comm.rank:
            for number in range(3):
                comm.send(np.full(length, 10 * comm.rank + number), 0, tag=length)
        else:
            out, seen = np.zeros(length, int), {1: [], 2: [], 3: []}
            for _ in range(9):
                sender = comm.recv(out, ccl.ANY, tag=length)
                seen[sender].append(out[-1])
            assert seen == {1: [10, 11, 12], 2: [20, 21, 22], 3: [30, 31, 32]}


@as_ranks(1, 3)
def test_nobody_makes_its_side_do_nothing(comm):
    before = comm.rank - 1 if comm.rank else ccl.NOBODY
    after = comm.rank + 1 if comm.rank + 1 < comm.size else ccl.NOBODY
    for _ in range(2):
        out = np.array([-1])
        assert comm.sendrecv(np.array([comm.rank]), after, out, before) == before
        assert out == comm.rank - 1
    assert comm.send(out, ccl.NOBODY) is None
    assert comm.recv(None, ccl.NOBODY, async_op=True).wait() is ccl.NOBODY


@as_ranks(1, 2)
def test_a_rank_may_send_to_itself(comm):
    for length in 3, 600_000:
        x, outs = ranks.values(comm.rank, length), np.zeros((3, length), np.float32)
        receiving = comm.recv(outs[0], ccl.ANY, async_op=True)
        comm.send(x, comm.rank)
        with ccl.group():
            comm.send(x, comm.rank)
            comm.recv(outs[1], comm.rank)
        assert comm.sendrecv(x, comm.rank, outs[2], comm.rank) == receiving.wait() == comm.rank
        assert (outs == x).all()


@as_ranks(3)
def test_sendrecv_may_replace_its_input(comm):
    for length in 4, 300_000:
        x = ranks.values(comm.rank, length)
        comm.sendrecv(x.copy(), (comm.rank + 1) % 3, x, (comm.rank - 1) % 3)
        comm.sendrecv(x, (comm.rank + 1) % 3, x, (comm.rank - 1) % 3)  # It looks like the last.
        assert_same(x, ranks.values((comm.rank - 2) % 3, length))


@as_ranks(2)
def test_a_receive_may_have_another_shape_and_a_send_may_be_a_number(comm):
    if comm.rank == 0:
        comm.send(np.arange(6).reshape(2, 3), 1)
        comm.send(2.5, 1)
    else:
        comm.recv(grid := np.zeros((3, 2), int), 0)
        comm.recv(number := np.zeros(1), 0)
        assert (grid.ravel().tolist(), number) == (list(range(6)), 2.5)


@as_ranks(2)
def test_cancel_withdraws_only_an_unmatched_receive(comm):
    peer, first, second = 1 - comm.rank, np.zeros(2), np.zeros(2)
    for source in peer, peer, ccl.ANY:
        withdrawn = comm.recv(first, source, async_op=True)
        assert (withdrawn.cancel(), withdrawn.done(), withdrawn.wait()) == (True, True, None)
        assert withdrawn.cancel()
    comm.barrier()
    matched, sending = (
        comm.recv(second, peer, async_op=True),
        comm.send(first + 1, peer, async_op=True),
    )
    assert not sending.cancel()
    assert (matched.wait(), matched.cancel()) == (peer, False)
    assert (first.tolist(), second.tolist()) == ([0, 0], [1, 1])
    assert not comm.barrier(async_op=True).cancel()


@as_ranks(2)
def test_a_cancel_that_races_a_send_loses_no_message(comm):
    for number in range(200):
        comm.barrier()
        if comm.rank == 0:
            comm.send(np.array(number), 1)
        else:
            work = comm.recv(out := np.array(-1), 0, async_op=True)
            if work.cancel():
                assert out == -1
                work = comm.recv(out, 0, async_op=True)
            assert (work.wait(), out) == (0, number)


@as_ranks(2)
def test_messages_and_collectives_do_not_hold_each_other_up(comm):
    big = np.ones(200_000)
    if comm.rank == 0:
        pending = [comm.send(big, 1, async_op=True), comm.recv(np.zeros(1), 1, async_op=True)]
        assert comm.all_reduce(1) == 2
        pending.append(comm.barrier(async_op=True))
        comm.send(big, 1, tag=1)
        assert [work.wait() for work in pending] == [None, 1, None]
    else:
        assert comm.all_reduce(1) == 2
        comm.recv(big, 0, tag=1)
        comm.barrier()
        comm.sendrecv(np.zeros(1), 0, big, 0)
