"""Dtypes, ops, determinism, and plain numbers."""

import enum
import math

import ml_dtypes
import numpy as np
import pytest

import ccl
from support import layouts, oracle, ranks
from support.oracle import MOVES, REDUCTIONS, assert_same, check, fold, random_array, refused
from support.threads import as_ranks, on_threads

NARROW = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def inputs_of(comm, shape, dtype):
    return [random_array(np.random.default_rng(rank), shape, dtype) for rank in range(comm.size)]


@pytest.mark.parametrize(("nranks", "deterministic"), [(1, False), (2, False), (3, True)])
def test_every_dtype_with_every_op(nranks, deterministic):
    def compare(comm):
        for dtype in oracle.all_dtypes():
            inputs = inputs_of(comm, (6, 45), dtype)
            for index, op in enumerate(oracle.ops_of(dtype)):
                check(comm, "all_reduce", inputs, op)
                check(comm, "all_reduce", inputs[::-1], op)
                check(comm, REDUCTIONS[1 + index % 3], inputs, op, root=comm.size - 1)

    on_threads(compare, nranks, deterministic=deterministic)


@as_ranks(2)
def test_ops_by_enum_ufunc_and_any_spelling(comm):
    inputs = inputs_of(comm, (9,), np.int32)
    for op in ccl.Op:
        spellings = [op, op.value, f" {op.name} "]
        if op != "avg":
            spellings.append(oracle.UFUNCS[op])
        for turn in range(len(spellings)):  # Ranks need not spell it alike.
            spelling = spellings[(turn + comm.rank) % len(spellings)]
            assert_same(comm.all_reduce(inputs[comm.rank].copy(), spelling), fold(op, inputs))


@as_ranks(2)
def test_ufuncs(comm):
    for ufunc, dtype in [
        (np.logaddexp, np.float64),
        (np.logaddexp, np.float16),
        (np.hypot, np.float32),
        (np.fmax, np.float32),
        (np.gcd, np.int16),
        (np.logical_xor, bool),
    ]:
        for name in REDUCTIONS:
            check(comm, name, inputs_of(comm, (70,), dtype), ufunc)


@as_ranks(1, 3)
def test_premul_sum_takes_each_ranks_own_factor(comm):
    for dtype in np.float32, np.int64, np.float16, np.complex64:
        inputs = [(ranks.values(rank, 12) % 16).astype(dtype) for rank in range(comm.size)]
        for base in 2, 3:
            wanted = sum((base + rank) * x for rank, x in enumerate(inputs))
            op, x = ccl.premul_sum(base + comm.rank), inputs[comm.rank].copy()
            assert_same(comm.reduce_scatter(x, op), np.split(wanted, comm.size)[comm.rank])
            assert_same(x, inputs[comm.rank])
            assert_same(comm.all_reduce(x, op), wanted)


@as_ranks(3)
def test_nan_wins_in_min_and_max(comm):
    for dtype in np.float32, np.float64, *NARROW:
        for op in "min", "max":
            x = np.arange(99).astype(dtype)
            x[comm.rank : 90 : 3] = np.nan
            assert np.isnan(comm.all_reduce(x, op)).tolist() == [True] * 90 + [False] * 9


@as_ranks(3)
def test_integers_wrap_and_average_toward_zero(comm):
    assert comm.all_reduce(np.array([100], np.int8)).tolist() == [44]
    assert comm.all_reduce(np.array([comm.rank == 1, False])).tolist() == [True, False]
    x = np.array([5, -5, 2, -2]) * (comm.rank == 0)
    assert comm.all_reduce(x, "avg").tolist() == [1, -1, 0, 0]


@as_ranks(4)
def test_an_average_of_narrow_floats_does_not_overflow(comm):
    for dtype in np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2:
        for length in 3, 100_000:
            largest = np.full(length, ml_dtypes.finfo(dtype).max, dtype)
            assert_same(comm.all_reduce(largest.copy(), "avg"), largest)


@as_ranks(1, 4)
def test_an_exclusive_scan_starts_from_the_identity(comm):
    identities = {"sum": 0, "prod": 1, "min": 127, "max": -128, "and": -1, "or": 0, "xor": 0}
    for length in 5, 300_001:
        inputs = inputs_of(comm, (length,), np.int8)
        for (op, identity), lay in zip(identities.items(), layouts.LAYOUTS, strict=False):
            wanted = fold(op, [np.full(length, identity, np.int8), *inputs[: comm.rank]])
            assert_same(comm.scan(lay(inputs[comm.rank]), op, exclusive=True), wanted, op)
    refused("no identity", comm.scan, np.ones(2), "avg", exclusive=True)


@as_ranks(2)
def test_moves_take_any_fixed_size_dtype(comm):
    record = np.dtype([("id", "u2"), ("place", "f4", 3), ("flag", "?")])
    numbers = [ranks.values(rank, (4, 700), np.int64) % 1000 for rank in range(comm.size)]
    for dtype in "S3", "U5", ">U5", "M8[ms]", ">m8[s]", record, ml_dtypes.bfloat16, ml_dtypes.int4:
        inputs = [x.astype(dtype) for x in numbers]
        for name in MOVES:
            check(comm, name, inputs)
            check(comm, name, inputs, lay=layouts.strided, lay_out=layouts.fortran)
        refused("cannot be reduced|not defined", comm.all_reduce, inputs[0], "xor")


def sums(comm):
    """Of floats, so that the order of the terms shows."""
    results = []
    for length in 1, 37, 5000, 200_001:
        for dtype in np.float32, ml_dtypes.bfloat16:
            inputs = inputs_of(comm, (length,), dtype)
            results.append(comm.all_reduce(inputs[comm.rank].copy()).tobytes())
    return results


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_every_rank_and_every_run_gets_the_same_bits(transport):
    first, second = (on_threads(sums, 5, transport=transport) for _ in range(2))
    assert all(results == first[0] for results in first + second)


def compare_in_rank_order(comm, narrow):
    for length in 1, 35, 5000, 100_000:
        for dtype, op in (np.float32, "sum"), (narrow, "avg"), (narrow, "prod"):
            inputs = inputs_of(comm, (length,), dtype)
            check(comm, "all_reduce", inputs, op, lay=layouts.unaligned)
            for name in REDUCTIONS if length % comm.size == 0 else []:
                check(comm, name, inputs, op, root=2)


def test_deterministic_reduces_in_rank_order_wherever_the_ranks_are():
    config = ccl.Config(deterministic=True)
    ranks.run(compare_in_rank_order, 5, np.float16, placement="mixed", config=config)
    on_threads(compare_in_rank_order, 5, ml_dtypes.bfloat16, deterministic=True)


def test_deterministic_refuses_an_algorithm_that_cannot_keep_the_order():
    with pytest.raises(ccl.ArgumentError, match="ring"):
        on_threads(lambda c: c.all_reduce(np.ones(9)), 3, deterministic=True, algorithm="ring")


class Level(enum.IntEnum):
    HIGH = 3


@as_ranks(1, 3)
def test_a_number_gives_a_number(comm):
    rank, size = comm.rank, comm.size
    for _ in range(2):
        for result, wanted in [
            (comm.all_reduce((1 << 60) + rank), (size << 60) + sum(range(size))),
            (comm.all_reduce(0.1 + rank, "min"), 0.1),
            (comm.all_reduce(rank**2, "avg"), sum(n**2 for n in range(size)) / size),
            (comm.all_reduce(Level.HIGH, ccl.Op.AVG), 3.0),
            (comm.all_reduce(rank == 0, "and"), size == 1),
            (comm.all_reduce(1 + 2j), size * (1 + 2j)),
            (comm.all_reduce(np.float32(1.5)), np.float32(1.5 * size)),
            (comm.all_reduce(np.int8(3), "avg"), np.int8(3)),
            (comm.all_reduce(2, async_op=True).wait(), 2 * size),
            (comm.broadcast(rank + 0.5, root=size - 1), size - 0.5),
            (comm.reduce(rank + 1, "prod"), math.factorial(size) if rank == 0 else None),
            (comm.scan(rank + 1), sum(range(rank + 2))),
            (comm.scan(10, exclusive=True), 10 * rank),
        ]:
            assert (result, type(result)) == (wanted, type(wanted))


@as_ranks(1, 3)
def test_a_gather_takes_a_number_as_one_row(comm):
    everybody = np.arange(comm.size)
    assert_same(comm.all_gather(comm.rank), everybody)
    assert_same(comm.all_gather(comm.rank / 2), everybody / 2)
    assert_same(comm.all_gather(np.array(comm.rank, np.uint8)), everybody.astype(np.uint8))
    assert_same(comm.all_gather(comm.rank, counts="auto"), everybody)
    gathered = comm.gather(comm.rank)
    assert gathered is None if comm.rank else gathered.tolist() == everybody.tolist()
    out = np.zeros(())
    assert comm.all_reduce(1.0, out=out) is out
    assert out == comm.size
