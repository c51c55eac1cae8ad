"""What numpy says that each collective gives, and a check of one call against that."""

import functools

import numpy as np
import pytest

import ccl

REDUCTIONS = ["all_reduce", "reduce", "scan", "reduce_scatter"]
MOVES = ["broadcast", "all_gather", "gather", "scatter", "all_to_all"]
COLLECTIVES = REDUCTIONS + MOVES
IN_PLACE = {"all_reduce", "reduce", "scan", "broadcast"}
ROOTED = {"reduce", "broadcast", "gather", "scatter"}
CUT = {"reduce_scatter", "scatter", "all_to_all"}  # Their rows must divide among the ranks.

UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def fold(op, arrays):
    """The reduction in rank order, with narrow floats accumulated in float32."""
    dtype = arrays[0].dtype
    is_narrow = "float" in dtype.name and dtype.itemsize < 4
    with np.errstate(all="ignore"):
        terms = [array.astype(np.float32) for array in arrays] if is_narrow else arrays
        total = np.asarray(functools.reduce(UFUNCS.get(op, op), terms))
        if op == "avg" and dtype.kind in "iu":
            total = (total - np.fmod(total, len(arrays))) // len(arrays)
        elif op == "avg":
            total = total / len(arrays)
        return np.asarray(total).astype(dtype)


def expected(name, inputs, rank, op="sum", root=0):
    """`inputs` has every rank's x."""
    if name in ("reduce", "gather") and rank != root:
        return None
    if name == "broadcast":
        return inputs[root]
    if name in ("all_gather", "gather"):
        return np.concatenate([np.atleast_1d(x) for x in inputs])
    if name in CUT:
        inputs = [np.split(x, len(inputs))[rank] for x in inputs]
    if name in REDUCTIONS:
        return fold(op, inputs[: rank + 1] if name == "scan" else inputs)
    return inputs[root] if name == "scatter" else np.concatenate(inputs)


def assert_same(actual, wanted, what=""):
    """Equal in shape, dtype (byte order aside) and every element. NaN equals NaN."""
    assert actual.shape == wanted.shape, what
    assert actual.dtype.newbyteorder("=") == wanted.dtype.newbyteorder("="), what
    with np.errstate(invalid="ignore"):
        if not (same := actual == wanted).all():
            wrong = np.flatnonzero(~(same | ((actual != actual) & (wanted != wanted))))
            assert not wrong.size, (
                f"{what}: at {wrong[:5]} of {actual.shape}, got {actual.flat[wrong[:5]]} "
                f"for {wanted.flat[wrong[:5]]}"
            )


def to_numpy(array):
    return array.numpy() if hasattr(array, "numpy") else np.asarray(array)


def check(comm, name, inputs, op="sum", root=0, lay=np.array, lay_out=None, read=to_numpy):
    """Make one call, and check its result, what it returns, and that it leaves its input alone.

    `lay` makes this rank's x from its values; `lay_out`, if any, likewise makes an `out`.
    """
    mine, wanted = inputs[comm.rank], expected(name, inputs, comm.rank, op, root)
    what = f"rank {comm.rank}: {name} of {mine.dtype}{list(mine.shape)}, op {op}, root {root}"
    x = None if name == "scatter" and comm.rank != root else lay(mine)
    options = {"op": op} if name in REDUCTIONS else {}
    if name in ROOTED:
        options["root"] = root
    if lay_out and name != "broadcast" and wanted is not None:
        options["out"] = lay_out(np.zeros_like(wanted))
    result = getattr(comm, name)(x, **options)

    holder = options.get("out", x if name in IN_PLACE else None)
    if wanted is None:
        assert result is None, what
    else:
        assert holder is None or result is holder, what
        assert_same(read(result), wanted, what)
    if x is not None and result is not x:
        assert_same(read(x), mine, f"the input of {what}")
    return result


def refused(pattern, call, *args, **options):
    """The call must raise an ArgumentError whose message has this pattern."""
    with pytest.raises(ccl.ArgumentError, match=pattern):
        call(*args, **options)


def random_array(generator, shape, dtype):
    """Integers of the dtype's whole range, or floats whose sums and products must be rounded."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(generator.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return generator.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    if dtype.kind == "c":  # Whole, since numpy's own complex products vary in their last bit.
        parts = generator.integers(-3, 4, (2, *shape))
        return np.asarray(parts[0] + 1j * parts[1]).astype(dtype)
    return generator.normal(0, 2, shape).astype(dtype)


def all_dtypes():
    import ml_dtypes

    names = "bool int8 int16 int32 int64 longlong uint8 uint16 uint32 uint64 float16 float32"
    names += " float64 longdouble complex64 complex128 clongdouble"
    narrow = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    return [np.dtype(each) for each in (*names.split(), *narrow)]


def ops_of(dtype):
    lacking = {"b": ["avg"], "i": [], "u": []}.get(dtype.kind, ["and", "or", "xor"])
    return [op for op in UFUNCS if op not in lacking]
