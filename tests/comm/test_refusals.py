"""Bad arguments: each is named, nothing is sent, and a refused collective keeps its place."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import ccl
from support.oracle import refused
from support.threads import as_ranks, on_threads


def bad_calls(comm):
    """A pattern for the message, the call, and its arguments."""
    x, memory, peer = np.ones(4), np.ones(8), 1 - comm.rank
    frozen = np.frombuffer(bytes(32))
    for bad, pattern in [
        ([1.0], r"x=\[1.0\] is not an array"),
        ("text", "x='text' is not an array"),
        ({}, "is not an array"),
        (None, "x=None.*_object"),
        (np.array([None]), "dtype object"),
        (np.array(["a"], "T"), "Python objects"),
        (np.zeros(2, "V0"), "of no size"),
        (np.ma.ones(2), "masked"),
        (1 << 63, "64 bits"),
    ]:
        yield pattern, comm.all_reduce, [bad], {}
        yield pattern, comm.all_gather, [bad], {}
        yield pattern, comm.send, [bad, peer], {}
    for bad, pattern in [
        (frozen, "read-only"),
        (np.broadcast_to(1.0, 4), "share memory"),
        (as_strided(memory, (2, 2), (8, 8)), "share memory"),
    ]:
        yield pattern, comm.all_reduce, [bad], {}
        yield pattern, comm.scan, [x], {"out": bad}
        yield pattern, comm.recv, [bad, peer], {}
    for op, dtype, pattern in [
        ("mean", float, "op='mean' is unknown.*sum, prod"),
        (None, float, "op=None"),
        (max, float, "is unknown"),
        ("xor", float, "not defined for float64"),
        ("avg", bool, "not defined for bool"),
        ("sum", "U1", "cannot be reduced"),
        (np.subtract, float, "not associative"),
        (np.sin, float, "one element out of two"),
        (np.logaddexp, int, "no native loop"),
        (np.frompyfunc(max, 2, 1), float, "no native loop"),
        (ccl.premul_sum(0.5), int, "factor=0.5"),
    ]:
        yield pattern, comm.all_reduce, [np.ones(4, dtype), op], {}
    for root in -1, 2, "0", None:
        for call in comm.broadcast, comm.reduce, comm.gather, comm.scatter, comm.gather_object:
            yield rf"root={root!r}, expected an integer in 0\.\.1", call, [x], {"root": root}
    for counts, pattern in [
        ([4], "expected 2 numbers"),
        (4, "expected 2 numbers"),
        ("even", "expected 2 numbers"),
        ([5, -1], r"counts\[1\]=-1"),
        ([2.0, 2.0], r"counts\[0\]=2.0"),
        ([1, 2], r"\[1, 2\]"),
    ]:
        yield pattern, comm.all_gather, [x], {"counts": counts}
        yield pattern, comm.reduce_scatter, [x], {"counts": counts}
        yield pattern, comm.all_to_all, [x], {"send_counts": counts}
    for call in comm.reduce_scatter, comm.all_to_all:
        yield "3 rows, which do not divide", call, [np.ones((3, 2))], {}
        yield "no axis", call, [1.0], {}
    for call in comm.all_reduce, comm.all_gather, comm.reduce_scatter, comm.all_to_all:
        yield "7 elements", call, [x], {"out": np.ones(7)}
        yield "out has dtype float32", call, [x], {"out": np.ones(4, np.float32)}
        yield "cannot hold a result", call, [x], {"out": 0.0}
        yield "timeout=0", call, [x], {"timeout": 0}
    yield "only some", comm.all_reduce, [memory[:4]], {"out": memory[3:7]}
    yield "only some", comm.reduce_scatter, [memory], {"out": memory[:4]}
    yield (
        "only some",
        comm.scatter,
        [memory, comm.rank],
        {"out": memory[:3], "counts": (3, 5)[:: 1 - 2 * comm.rank]},
    )
    yield "own part", comm.all_gather, [memory[2:6]], {"out": memory}
    yield "sends itself", comm.all_to_all, [x], {"send_counts": [2, 2], "recv_counts": [1, 1]}
    yield "expected a list of 2", comm.scatter_object, [[1], comm.rank], {}
    for bad in None, 2, -1:
        yield f"dst={bad}.*ccl.NOBODY", comm.send, [x, bad], {}
        yield f"src={bad}.*ccl.ANY", comm.recv, [x, bad], {}
        yield f"dst={bad}", comm.sendrecv, [x, bad, memory, peer], {}
    yield "dst=ccl.ANY", comm.send, [x, ccl.ANY], {}
    yield "cannot hold a result", comm.recv, [0, peer], {}
    yield "out=None", comm.sendrecv, [x, peer, None, peer], {}


@as_ranks(2)
def test_a_call_that_every_rank_refuses_leaves_the_communicator_usable(comm):
    for pattern, call, args, options in bad_calls(comm):
        refused(f"^rank {comm.rank}: {call.__name__}: .*{pattern}", call, *args, **options)
        out = np.zeros(1, int)
        comm.sendrecv(comm.all_reduce(1), 1 - comm.rank, out, 1 - comm.rank)
        assert out == 2


@as_ranks(2)
def test_ranks_may_refuse_one_call_for_different_reasons(comm):
    refused("root|read-only", comm.broadcast, b"ab", root=[1, 5][comm.rank])
    assert comm.all_reduce(1) == 2


@pytest.mark.parametrize("name", ["all_reduce", "broadcast", "all_gather_object"])
def test_a_rank_that_alone_skips_a_call_meets_a_mismatch_and_no_data(name):
    def skip(comm):
        call, x = getattr(comm, name), np.full(3, comm.rank + 1)
        with pytest.raises(ccl.MismatchError, match=r"(?s)rank 1: \w+\(refused.* at .*oracle\.py"):
            if comm.rank == 1:
                refused("timeout", call, x, timeout=-1)
            call(x)
            assert comm.rank != 1
            comm.barrier()
        assert comm.rank != 1 or x.tolist() == [2] * 3

    on_threads(skip, 3)


def test_odd_values_in_a_config_meet_our_own_checks():
    assert ccl.Config(timeout=10**400).timeout == float("inf")
    for odd in ({"timeout": -(10**400)}, {"timeout": float("nan")}, {"blocking": np.ones(2)}):
        with pytest.raises(ccl.ArgumentError, match=next(iter(odd))):
            ccl.Config(**odd)


@pytest.mark.parametrize("huge", [2**61, 2**64, -(2**70), 10**5000], ids=lambda n: n.bit_length())
def test_a_huge_integer_is_refused_like_any_other_bad_value(huge):
    x = np.zeros(4)
    with ccl.init() as comm:
        for call in (
            lambda: comm.broadcast(x, huge),
            lambda: comm.send(x, huge),
            lambda: comm.all_gather(x, counts=[huge]),
            lambda: comm.all_to_all(x, send_counts=[4], recv_counts=[huge]),
            lambda: comm.barrier(timeout=-abs(huge)),
            lambda: comm.barrier(async_op=True).wait(-abs(huge)),
        ):
            with pytest.raises(ccl.ArgumentError):
                call()
