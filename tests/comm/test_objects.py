"""Objects with large arrays in them, and object calls that do not block."""

import numpy as np
import pytest

import ccl
from support import ranks
from support.oracle import assert_same
from support.threads import on_threads


def parcel(sender, receiver=0):
    """Ranks differ in whether theirs has large arrays, a long pickle, or neither."""
    seed = 10 * sender + receiver
    frozen = ranks.values(seed, 9001)
    frozen.flags.writeable = False
    large = {
        "plain": ranks.values(seed, 300_001),
        "fortran": np.asfortranarray(ranks.values(seed + 1, 6000).reshape(60, 100)),
        "frozen": frozen,
        "strided": ranks.values(seed, 20_000)[::2],
        "small": ranks.values(seed, 3),
    }
    return [{"odd": ranks.values(seed, 777)}, large, {}][(sender + receiver) % 3]


def assert_like(arrived, sent):
    assert arrived.keys() == sent.keys()
    for name, array in arrived.items():
        assert_same(array, sent[name])
        assert array.flags.aligned and array.flags.writeable == sent[name].flags.writeable
        assert not np.shares_memory(array, sent[name])


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("mode", ["blocking", "async", "group"])
def test_every_object_call_carries_arrays(transport, mode):
    def exchange(comm):
        rank, everyone = comm.rank, range(comm.size)
        after, before = (rank + 1) % comm.size, (rank - 1) % comm.size
        mine, shares = parcel(rank), [parcel(rank, receiver) for receiver in everyone]
        calls = [
            (comm.broadcast_object, mine, 1),
            (comm.all_gather_object, mine),
            (comm.gather_object, mine, 2),
            (comm.scatter_object, shares, 0),
            (comm.all_to_all_object, shares),
            (comm.sendrecv_object, mine, after, before),
        ]
        if mode == "group":
            with ccl.group():
                results = [call(*args) for call, *args in calls]
        else:
            results = [call(*args, async_op=mode == "async") for call, *args in calls]
        results = results if mode == "blocking" else ccl.wait_all(results)
        broadcast, all_gathered, gathered, scattered, exchanged, shifted = results
        if rank == 1:
            assert broadcast is mine
        else:
            assert_like(broadcast, parcel(1))
        assert (gathered is None) == (rank != 2)
        for sender in everyone:
            sent = mine if sender == rank else parcel(sender)
            assert_like(all_gathered[sender], sent)
            assert_like((gathered or all_gathered)[sender], sent)
            assert_like(exchanged[sender], shares[rank] if sender == rank else parcel(sender, rank))
        assert_like(scattered, parcel(0, rank))
        assert_like(shifted, parcel(before))

    on_threads(exchange, 4, transport=transport)


def test_an_object_is_pickled_at_the_call_and_its_arrays_are_not_copied():
    weights, notes = ranks.values(0, 2_000_000), ["first"]
    with ccl.init() as comm:
        work = comm.send_object((weights, notes, lambda: 3), 0, async_op=True)
        weights[::1000] += 1  # No receive has matched, so only a copy could miss this.
        notes.append("second")
        arrived, arrived_notes, function = comm.recv_object(0)
        work.wait()
    assert arrived_notes == ["first"] and function() == 3
    assert_same(arrived, weights)


@pytest.mark.slow
def test_an_object_may_pass_4_gib():
    def exchange(comm):
        big = np.zeros((4 << 30) + 64, np.uint8)
        big[-64:] = range(64)
        arrived = comm.broadcast_object({"big": big} if comm.rank == 0 else None)
        assert arrived["big"].size == big.size and arrived["big"][-64:].tolist() == [*range(64)]

    on_threads(exchange, 2)
