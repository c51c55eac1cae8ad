"""Whole reductions through a Kernel, as the engine does them, and what is refused."""

import functools
import pickle
import subprocess
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from ccl.engine._kernels import apply, ufunc_loop
from ccl.engine.kernels import factor_bytes, kernel_for
from ccl.engine.ops import Op, premul_sum
from ccl.errors import ArgumentError

INTEGERS = list("bBhHiIlLqQ")
NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
WIDE = ["float32", "float64", "longdouble", "complex64", "complex128", "clongdouble"]
ARITHMETIC = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def kernel(dtype, op, nranks=3, deterministic=False):
    return kernel_for(np.dtype(dtype), op, nranks, deterministic)


def reduce(rows, op, deterministic=False):
    """One row per rank, in rank order. `op` may be a list, with one per rank."""
    total = None
    for rank, row in enumerate(rows):
        own_op = op[rank] if type(op) is list else op
        own = kernel(row.dtype, own_op, len(rows), deterministic)
        tile = row.copy()
        if own.widen:
            tile = np.empty(row.shape, np.float32)
            apply(own.widen, row, tile)
        assert (own.itemsize, own.wire_itemsize) == (row.itemsize, tile.itemsize)
        if own.before:
            apply(own.before, tile, factor_bytes(row.dtype, own_op), tile)
        if total is not None:
            apply(own.combine, total, tile, tile)
        total = tile
    if own.after:
        apply(own.after[0], total, own.after[1], total)
    if not own.narrow:
        return total
    result = np.empty_like(rows[0])
    apply(own.narrow, total, result)
    return result


def random_rows(dtype, nranks=3):
    dtype, shape, rng = np.dtype(dtype), (nranks, 203), np.random.default_rng(0)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    rows = rng.normal(size=shape) * 3
    rows[1, 5] = np.nan
    return (rows + 1j * rng.normal(size=shape) if dtype.kind == "c" else rows).astype(dtype)


def assert_equal(got, expected):
    assert got.dtype == expected.dtype
    assert np.array_equal(got, expected, equal_nan=True), (got, expected)


def ops_of(dtype):
    return ARITHMETIC | (BITWISE if np.dtype(dtype).kind in "biu" else {})


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *NARROW, *WIDE])
def test_built_in_ops_follow_numpy(dtype):
    rows = random_rows(dtype)
    for op, ufunc in ops_of(dtype).items():
        assert_equal(reduce(rows, op), functools.reduce(ufunc, rows))


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *NARROW, *WIDE])
def test_an_identity_changes_nothing(dtype):
    row = random_rows(dtype)[0]
    if dtype in INTEGERS:
        row[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype in NARROW:
        row[:2] = ml_dtypes.finfo(dtype).min, ml_dtypes.finfo(dtype).max
    for op in ops_of(dtype):
        identity = kernel(dtype, op).identity
        assert (identity.shape, identity.dtype, identity.flags.writeable) == ((), row.dtype, False)
        assert_equal(reduce([np.full_like(row, identity), row], op), row)


def test_identities_of_other_ops():
    assert kernel("bfloat16", np.logaddexp).identity == -np.inf
    assert kernel("float32", "min").identity == np.inf
    assert kernel("int8", premul_sum(3)).identity == 0
    for dtype, op in [("float32", "avg"), ("int32", np.lcm), ("float8_e4m3fn", np.logaddexp)]:
        assert kernel(dtype, op).identity is None


@pytest.mark.parametrize("dtype", NARROW)
def test_deterministic_narrow_floats_round_once(dtype):
    rows = random_rows(dtype, 7)
    wide = rows.astype(np.float32)
    for op, ufunc in ARITHMETIC.items():
        assert_equal(reduce(rows, op, True), functools.reduce(ufunc, wide).astype(dtype))
    assert_equal(reduce(rows, "avg", True), (sum(wide) / 7).astype(dtype))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("nranks", [1, 3, 7, 128, 300, 70_000, 2**31 - 1])
def test_integer_averages_round_toward_zero(dtype, nranks):
    totals = random_rows(dtype)[0]
    totals[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    expected = [int(Fraction(total, nranks)) for total in totals.tolist()]
    loop, scalar = kernel(dtype, "avg", nranks).after
    apply(loop, totals, scalar, totals)
    assert totals.tolist() == expected


@pytest.mark.parametrize("dtype", [*WIDE, "bfloat16"])
def test_an_average_is_the_sum_divided_once(dtype):
    rows = random_rows(dtype)
    assert_equal(reduce(rows, "avg"), (functools.reduce(np.add, rows) / 3).astype(dtype))
    assert kernel(dtype, "avg").widen is None


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "float8_e5m2"])
def test_short_ranged_floats_average_without_overflow(dtype):
    rows = np.full((5, 40), ml_dtypes.finfo(dtype).max, dtype)
    assert_equal(reduce(rows, "avg"), rows[0])


@pytest.mark.parametrize("dtype", [*INTEGERS, *NARROW, *WIDE])
def test_each_rank_scales_by_its_own_factor(dtype):
    rows = random_rows(dtype)
    factors = [2, 0, 100] if dtype in INTEGERS else [0.1, -3, 2j if rows.dtype.kind == "c" else 2]
    wire = rows.astype(np.float32) if dtype in NARROW else rows
    expected = sum(row * factor for row, factor in zip(wire, factors, strict=True))
    assert_equal(reduce(rows, list(map(premul_sum, factors))), expected.astype(dtype))
    assert {kernel(dtype, premul_sum(factor)).name for factor in factors} == {"premul_sum"}


@pytest.mark.parametrize(
    ("dtypes", "ufuncs"),
    [
        (INTEGERS, [np.gcd, np.lcm, np.fmax]),
        (["float32", "float64", *NARROW], [np.logaddexp, np.logaddexp2, np.hypot, np.fmin]),
        (["bool"], [np.logical_and, np.logical_or, np.logical_xor, np.equal, np.not_equal]),
    ],
)
def test_other_ufuncs(dtypes, ufuncs):
    for dtype in dtypes:
        rows = random_rows(dtype)
        wire = rows.astype(np.float32) if dtype in NARROW else rows
        for ufunc in ufuncs:
            assert_equal(reduce(rows, ufunc), functools.reduce(ufunc, wire).astype(dtype))


def test_what_must_be_computed_once():
    for dtype, op in [("complex64", "prod"), ("float32", np.fmax), ("longdouble", "sum")]:
        assert kernel(dtype, op).compute_once
    for dtype, op in [("complex64", "sum"), ("float32", np.maximum), ("bfloat16", "prod")]:
        assert not kernel(dtype, op).compute_once


def test_every_spelling_of_an_op_is_the_same_op():
    for name, ufunc in (ARITHMETIC | BITWISE).items():
        for spelling in (name, f" {name.title()}\t", Op(name), ufunc):
            assert kernel("int32", spelling) is kernel("int32", name)
        assert type(kernel("int32", name).name) is str
        assert kernel("int32", name).name == name
    ops = ["sum", "max", np.logical_or, "prod", "min", np.logical_and]
    assert [kernel("bool", op).name for op in ops] == ["or"] * 3 + ["and"] * 3


def test_a_factor_may_be_any_kind_of_number():
    half = premul_sum(0.5)
    for factor in (np.float32(0.5), ml_dtypes.bfloat16(0.5), np.array([0.5]), Fraction(1, 2)):
        assert {premul_sum(factor)} == {half}
    assert pickle.loads(pickle.dumps(half)) == half
    assert repr(premul_sum(-0.0)) == "premul_sum(0.0)"
    for factor in (2**64 - 1, 3.0, True, 5 + 0j):
        assert reduce(np.ones((1, 1), np.uint64), premul_sum(factor)).item() == factor


@pytest.mark.parametrize("factor", ["2", None, [1], np.ones(2), np.ones(0), np.array("2")])
def test_a_factor_must_be_one_number(factor):
    with pytest.raises(ArgumentError, match=r"factor=.*expected one number"):
        premul_sum(factor)


@pytest.mark.parametrize(
    ("dtype", "op", "message"),
    [
        ("float32", "mean", "op='mean' is unknown.*sum, prod, min, max, avg"),
        ("float32", ["sum"], r"op=\['sum'\] is unknown"),
        ("float32", max, "is unknown"),
        ("float32", np.zeros(3), "op=array.* is unknown"),
        ("float32", None, "op=None is unknown"),
        ("float32", "xor", "'xor' is not defined for float32, which has sum.*avg, premul_sum$"),
        ("bfloat16", np.bitwise_or, "'or' is not defined for bfloat16"),
        ("bool", "avg", "'avg' is not defined for bool"),
        ("bool", premul_sum(1), "'premul_sum' is not defined for bool"),
        *[(dtype, "sum", "cannot be reduced") for dtype in ("O", "U3", "M8[s]", "m8[s]", "i4,i4")],
        (ml_dtypes.int4, "sum", "int4 cannot be reduced"),
        (ml_dtypes.float8_e4m3fnuz, "sum", "float8_e4m3fnuz cannot be reduced"),
        *[("int64", op, "not associative") for op in (np.subtract, np.divide, np.power, np.less)],
        *[("float32", op, "one element out of two") for op in (np.sqrt, np.divmod, np.matmul)],
        ("float16", np.gcd, "takes and gives float16; it has them for int8"),
        ("int32", np.logical_and, "takes and gives int32; it has them for bool$"),
        ("int32", np.frompyfunc(max, 2, 1), "no native loop"),
        ("int8", premul_sum(128), "factor=128 does not fit int8.*from -128 to 127"),
        ("uint8", premul_sum(-1), "does not fit"),
        ("int64", premul_sum(2.0**63), "does not fit"),
        *[("int32", premul_sum(factor), "whole") for factor in (0.5, np.nan, np.inf, 1j)],
        ("float32", premul_sum(1j), "expected a real number"),
        ("float16", premul_sum(1e39), "does not fit float16"),
        ("complex64", premul_sum(1e39j), "does not fit"),
        ("float64", premul_sum(10**400), "does not fit"),
    ],
)
def test_refusals_name_the_value_and_the_remedy(dtype, op, message):
    with pytest.raises(ArgumentError, match=message):
        kernel(dtype, op)
        factor_bytes(np.dtype(dtype), op)


def test_a_loop_keeps_its_ufunc_alive():
    before = sys.getrefcount(np.hypot)
    loop = ufunc_loop(np.hypot, np.dtype(np.float32).num)
    held = sys.getrefcount(np.hypot)
    del loop
    after = sys.getrefcount(np.hypot)
    assert (held, after) == (before + 1, before)


def test_nothing_slow_is_imported():
    script = """
import sys, numpy, ccl.engine.ops
assert "ccl.engine._kernels" not in sys.modules
from ccl.engine.kernels import factor_bytes, kernel_for
kernel_for(numpy.dtype("float16"), "max", 2, True)
assert "ml_dtypes" not in sys.modules
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
