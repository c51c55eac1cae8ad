"""The calls with `counts`, and those that carry objects."""

import itertools
import pickle
import threading

import numpy as np
import pytest

import ccl
from ccl import npu
from support import layouts, ranks
from support.oracle import assert_same, refused, to_numpy
from support.threads import as_ranks, on_threads


def cut(whole, counts):
    return np.split(whole, np.cumsum(counts)[:-1])


def compare_gathers(comm, counts, width, lay):
    whole = ranks.values(0, (sum(counts), width))
    x, root = lay(cut(whole, counts)[comm.rank]), comm.size - 1
    for given, make_out in itertools.product([counts, "auto"], [lambda _: None, lay]):
        out = make_out(np.zeros_like(whole))
        result, returned = comm.all_gather(x, out=out, counts=given, return_counts=True)
        assert_same(to_numpy(result), whole)
        assert (returned, type(result), out is None or result is out) == (counts, type(x), True)
        result = comm.gather(x, root, out=make_out(np.zeros_like(whole)), counts=given)
        if comm.rank == root:
            assert_same(to_numpy(result), whole)
        else:
            assert result is None


def compare_scatters(comm, counts, width, lay):
    wholes = [ranks.values(rank, (sum(counts), width)) for rank in range(comm.size)]
    x, root = lay(wholes[comm.rank]), comm.size // 2
    share, total = (cut(whole, counts)[comm.rank] for whole in (wholes[root], sum(wholes)))
    assert_same(to_numpy(comm.reduce_scatter(x, counts=counts)), total)
    source, out = x if comm.rank == root else None, lay(np.zeros_like(share))
    assert comm.scatter(source, root, out=out, counts=counts) is out
    assert_same(to_numpy(out), share)
    for given in counts, counts if comm.rank == root else None:
        assert_same(to_numpy(comm.scatter(source, root, counts=given)), share)
    assert_same(to_numpy(x), wholes[comm.rank])


def compare_exchanges(comm, counts, width, lay):
    table = np.array([np.roll(counts, 2 * rank) for rank in range(comm.size)])
    wholes = [ranks.values(rank, (sum(counts), width)) for rank in range(comm.size)]
    wanted = np.concatenate([cut(*pair)[comm.rank] for pair in zip(wholes, table, strict=True)])
    x, sent, received = lay(wholes[comm.rank]), table[comm.rank], table[:, comm.rank]
    assert_same(to_numpy(comm.all_to_all(x, send_counts=sent, recv_counts=received)), wanted)
    roomy = lay(np.zeros((len(wanted) + 2, width), np.float32))
    for out in None, roomy:
        result, returned = comm.all_to_all(x, out=out, send_counts=sent, return_counts=True)
        assert_same(to_numpy(result), wanted)
        assert (returned, type(result)) == (received.tolist(), type(x))
    assert_same(to_numpy(roomy), np.pad(wanted, [(0, 2), (0, 0)]))


def compare_ragged(comm):
    patterns = [[3, 0, 1, 7, 2], [0, 0, 4, 0, 0], [0] * 5, [2] * 5]
    for pattern, (width, lay) in itertools.product(
        patterns, [(3, np.array), (0, np.array), (20_001, layouts.fortran), (5000, npu.tensor)]
    ):
        for compare in compare_gathers, compare_scatters, compare_exchanges:
            compare(comm, pattern[: comm.size], width, lay)


@pytest.mark.parametrize(("nranks", "placement"), [(1, "shm"), (2, "tcp"), (5, "mixed")])
def test_ragged_calls(nranks, placement):
    ranks.run(compare_ragged, nranks, placement=placement)


@as_ranks(2)
def test_ragged_calls_in_place(comm):
    rank = comm.rank
    for received in None, [[1, 2], [3, 2]][rank]:  # Rank 0 sends 1 and 3; rank 1 sends 2 and 2.
        x = np.arange(4) + 10 * rank
        out = x if received is None and rank == 0 else np.zeros(3 + 2 * rank, int)
        result = comm.all_to_all(
            x, out=out, send_counts=[[1, 3], [2, 2]][rank], recv_counts=received
        )
        assert result.tolist() == [[0, 10, 11], [1, 2, 3, 12, 13]][rank]
    for counts in [1, 2], "auto":
        out = np.zeros(3, int)
        (mine := out[rank : 2 * rank + 1])[:] = rank + 1
        assert comm.all_gather(mine, out=out, counts=counts).tolist() == [1, 2, 2]


@as_ranks(3)
def test_an_exchange_in_place_whose_shares_change_places(comm):
    sent = np.roll([0, 3, 1], comm.rank)
    x = np.arange(4) + 10 * comm.rank
    comm.all_to_all(x, out=x, send_counts=sent, recv_counts=np.roll([0, 1, 3], comm.rank))
    assert x.tolist() == [[10, 20, 21, 22], [0, 1, 2, 23], [3, 11, 12, 13]][comm.rank]


@as_ranks(2)
def test_spare_rows_of_a_gather_stay_untouched(comm):
    out = np.full((5, 2), -1)
    result = comm.all_gather(np.full((comm.rank + 1, 2), comm.rank), out=out, counts="auto")
    assert result.shape == (3, 2)
    assert np.shares_memory(result, out)
    assert out[:, 0].tolist() == [0, 1, 1, -1, -1]


@as_ranks(2)
def test_even_counts_match_a_call_without_any(comm):
    counts = [2, 2] if comm.rank else None
    assert comm.all_gather(np.arange(2), counts=counts).tolist() == [0, 1, 0, 1]
    assert comm.reduce_scatter(np.ones(4), counts=counts).tolist() == [2, 2]


@as_ranks(2)
def test_an_out_with_too_few_rows_fails_the_call_once_they_are_known(comm):
    with pytest.raises(ccl.MismatchError, match=r"shape \(5,\), but the ranks sent \[3, 3\] rows"):
        comm.all_gather(np.ones(3), out=np.zeros(5 + comm.rank), counts="auto")
        comm.barrier()


@as_ranks(2)
def test_counts_that_do_not_pair_up_are_a_mismatch(comm):
    with pytest.raises(ccl.MismatchError, match="send_counts"):
        comm.all_to_all(np.ones(3), send_counts=[1, 2], recv_counts=[[1, 1], [3, 2]][comm.rank])
        comm.barrier()


@as_ranks(1, 3)
def test_collectives_of_objects(comm):
    rank, last = comm.rank, comm.size - 1
    for scale in 0, 200_000:
        objects = [
            {"rank": n, "text": "é" * n * scale} if n != 1 else None for n in range(comm.size)
        ]
        assert comm.broadcast_object(objects[rank], last) == objects[last]
        assert comm.all_gather_object(objects[rank]) == objects
        assert comm.gather_object(objects[rank], last) == (objects if rank == last else None)
        assert comm.scatter_object(objects if rank == last else None, last) == objects[rank]
    assert comm.broadcast_object(lambda n: n + rank)(5) == 5
    assert [x.flags.writeable for x in comm.all_gather_object(np.ones(2))] == [True] * comm.size


@as_ranks(2)
def test_large_buffers_inside_an_object_arrive_whole(comm):
    grid = np.arange(60_000.0).reshape(200, 300)
    arrays = [grid, grid.T, grid[:, ::2], np.frombuffer(grid.tobytes())]
    buffers = [grid.tobytes(), bytearray(grid), pickle.PickleBuffer(grid.T)]
    for function in None, lambda: 1:  # The second takes cloudpickle.
        got, got_buffers, _ = comm.all_gather_object((arrays, buffers, function))[1 - comm.rank]
        assert all(np.array_equal(*pair) for pair in zip(got, arrays, strict=True))
        assert [x.flags.writeable for x in got] == [True, True, True, False]
        assert got_buffers == [grid.tobytes()] * 3


@as_ranks(3)
def test_sends_and_receives_of_objects(comm):
    if comm.rank:
        comm.send_object(["from", comm.rank], 0, tag=7)
        comm.send_object(bytes(range(256)) * 9000, 0)
    else:
        pairs = sorted(comm.recv_object(ccl.ANY, tag=7, return_src=True) for _ in range(2))
        assert pairs == [(["from", 1], 1), (["from", 2], 2)]
        assert comm.recv_object(2) == comm.recv_object(1) == bytes(range(256)) * 9000
    assert comm.send_object("nothing", ccl.NOBODY) is None
    assert comm.recv_object(ccl.NOBODY, return_src=True) == (None, ccl.NOBODY)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@as_ranks(2)
def test_an_object_that_cannot_travel_leaves_the_communicator_usable(comm):
    for obj in threading.Lock(), (n for n in range(2)), comm:
        refused("cannot be pickled", comm.all_gather_object, obj)
    assert comm.all_gather_object(comm.rank) == [0, 1]


@as_ranks(2)
def test_an_object_that_cannot_be_unpickled_is_put_down_to_its_sender(comm):
    obj = Unloadable() if comm.rank == 1 else "fine"
    for name, make in {
        "all_gather_object": lambda: comm.all_gather_object(obj),
        "gather_object": lambda: comm.gather_object(obj),
        "broadcast_object": lambda: comm.broadcast_object(obj, 1),
        "scatter_object": lambda: comm.scatter_object([obj, "fine"], 1),
        "recv_object": lambda: comm.send_object(obj, 0) if comm.rank else comm.recv_object(ccl.ANY),
    }.items():
        if comm.rank == 1 and name != "all_gather_object":
            make()
            continue
        text = f"rank {comm.rank}: {name}: the object from rank 1 cannot be unpickled.*not a number"
        with pytest.raises(ccl.UsageError, match=text) as caught:
            make()
        assert (caught.value.ranks, type(caught.value.__cause__)) == ((1,), ValueError)
    assert comm.all_reduce(1) == 2


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda comm: comm.split(0), "split()"),
        (lambda comm: comm.broadcast_object(1), "broadcast_object(root=0)"),
        (lambda comm: comm.scatter(None), "scatter(root=0, out=None)"),
        (lambda comm: comm.scan(1, exclusive=True), "scan(int64[], op=sum, exclusive=True)"),
        (lambda comm: comm.all_gather(1, counts="auto"), "all_gather(int64[1], counts='auto')"),
        (
            lambda comm: comm.all_to_all(np.ones(2), send_counts=[2, 0]),
            "all_to_all(float64[2], send_counts=[2, 0])",
        ),
    ],
)
def test_a_mismatch_shows_a_call_in_its_callers_words(make, text):
    def differ(comm):
        with pytest.raises(ccl.MismatchError) as caught:
            make(comm) if comm.rank else comm.barrier()
        assert f"rank 1: {text} at " in str(caught.value)

    on_threads(differ, 2)
