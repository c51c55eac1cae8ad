"""Chooses the loops that reduce a dtype with an op, or says why there are none."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ccl.engine._kernels import own_loop, ufunc_loop
from ccl.engine.ops import Op, PremulSum
from ccl.errors import ArgumentError, show

if TYPE_CHECKING:
    from ccl.engine._kernels import Loop

_Dtype: TypeAlias = np.dtype[Any]
_ParsedOp: TypeAlias = Op | PremulSum | np.ufunc

# Known by name, as importing ml_dtypes is slow.
_NARROW_FLOATS = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_LARGEST_E4M3FN = 448.0  # This format has no infinity.

_UFUNCS: dict[Op, np.ufunc] = {
    Op.SUM: np.add,
    Op.PROD: np.multiply,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
}
_OPS_BY_UFUNC = {ufunc: op for op, ufunc in _UFUNCS.items()}
_BITWISE_OPS = (Op.AND, Op.OR, Op.XOR)
_BOOL_SYNONYMS: dict[_ParsedOp, Op] = {
    Op.SUM: Op.OR,
    Op.MAX: Op.OR,
    Op.PROD: Op.AND,
    Op.MIN: Op.AND,
    np.logical_or: Op.OR,
    np.logical_and: Op.AND,
    np.logical_xor: Op.XOR,
    np.not_equal: Op.XOR,
}
# The rest of numpy's ufuncs that are associative and commutative; the last five on bool only.
# Ufuncs from other libraries are taken on trust.
_REDUCING_UFUNCS = (
    *(np.fmin, np.fmax, np.gcd, np.lcm, np.hypot, np.logaddexp, np.logaddexp2),
    *(np.logical_and, np.logical_or, np.logical_xor, np.equal, np.not_equal),
)


@dataclass(frozen=True, slots=True, eq=False)
class Kernel:
    """How to reduce a tile: `widen`, `before`, `combine` across ranks, `after`, then `narrow`.

    Between `widen` and `narrow`, elements are of the wire dtype. `before` and `after` are binary
    loops whose second operand is a scalar: the call's `factor_bytes`, and the one given here.
    """

    name: str  # Equal on all ranks that mean the same op, so without premul_sum's factor.
    itemsize: int
    wire_itemsize: int
    combine: "Loop"
    widen: "Loop | None"
    narrow: "Loop | None"
    before: "Loop | None"
    after: "tuple[Loop, bytes] | None"
    compute_once: bool  # Two ranks that each computed an element might get different bits.
    is_foreign: bool  # The loop is not numpy's or ours, so it may use the interpreter.
    identity: NDArray[Any] | None  # Rank 0's result in an exclusive scan: 0-d and read-only.


def kernel_for(dtype: _Dtype, op: object, nranks: int, deterministic: bool) -> Kernel:
    """The kernel for `dtype`, which is in native byte order. Raises `ArgumentError`."""
    return _build_kernel(dtype, _parse_op(op), nranks, deterministic)


def _parse_op(op: object) -> _ParsedOp:
    if isinstance(op, PremulSum):
        return PremulSum(1)  # Every factor has the same kernel.
    if isinstance(op, np.ufunc):
        return _OPS_BY_UFUNC.get(op) or _checked_ufunc(op)
    if isinstance(op, str) and (name := op.strip().upper()) in Op.__members__:
        return Op[name]
    raise ArgumentError(
        f"op={show(op)} is unknown; expected one of the strings {', '.join(Op)}, "
        "ccl.premul_sum(factor), or a binary ufunc such as np.logaddexp"
    )


def _checked_ufunc(ufunc: np.ufunc) -> np.ufunc:
    if (ufunc.nin, ufunc.nout) != (2, 1) or ufunc.signature:
        fault = "does not make one element out of two"
    elif vars(np).get(ufunc.__name__) is ufunc and ufunc not in _REDUCING_UFUNCS:
        fault = "is not associative and commutative, so its result would depend on the algorithm"
    else:
        return ufunc
    raise ArgumentError(
        f"op={ufunc!r} {fault}; use one of {', '.join(Op)}, or a ufunc such as np.logaddexp"
    )


@functools.lru_cache(maxsize=512)
def _build_kernel(dtype: _Dtype, op: _ParsedOp, nranks: int, deterministic: bool) -> Kernel:
    if dtype.kind == "b":
        op = _BOOL_SYNONYMS.get(op, op)
    _check_dtype_has(dtype, op)
    widens = _needs_float32(dtype, op, deterministic)
    wire = np.dtype(np.float32) if widens else dtype
    return Kernel(
        name=_name_of(op),
        itemsize=dtype.itemsize,
        wire_itemsize=wire.itemsize,
        combine=_combining_loop(dtype, wire, op),
        widen=own_loop(dtype.name, "widen") if widens else None,
        narrow=own_loop(dtype.name, "narrow") if widens else None,
        before=_numpy_loop(np.multiply, wire, dtype) if isinstance(op, PremulSum) else None,
        after=_division(wire, nranks) if op is Op.AVG else None,
        compute_once=(
            isinstance(op, np.ufunc)
            or (op is Op.PROD and dtype.kind == "c")  # Vector body and tail round differently.
            or dtype.type in (np.longdouble, np.clongdouble)  # x86 leaves their padding as it was.
        ),
        is_foreign=isinstance(op, np.ufunc) and op not in _REDUCING_UFUNCS,
        identity=_identity(dtype, op),
    )


def _name_of(op: _ParsedOp) -> str:
    if isinstance(op, PremulSum):
        return "premul_sum"
    return op.value if isinstance(op, Op) else op.__name__


def _check_dtype_has(dtype: _Dtype, op: _ParsedOp) -> None:
    # Some of ml_dtypes' other types claim one of these kinds too.
    is_numpy_number = dtype.kind in "biufc" and dtype.type.__module__ == "numpy"
    if not is_numpy_number and dtype.name not in _NARROW_FLOATS:
        raise ArgumentError(
            f"dtype {dtype} cannot be reduced; expected bool, an integer, float or complex type "
            "of numpy's, bfloat16, float8_e4m3fn or float8_e5m2"
        )
    allowed = [*Op, "premul_sum"]
    if dtype.kind == "b":
        allowed = [each for each in Op if each is not Op.AVG]
    elif dtype.kind not in "iu":
        allowed = [each for each in allowed if each not in _BITWISE_OPS]
    if not isinstance(op, np.ufunc) and _name_of(op) not in allowed:
        raise ArgumentError(
            f"op={_name_of(op)!r} is not defined for {dtype}, which has {', '.join(allowed)}"
        )


def _needs_float32(dtype: _Dtype, op: _ParsedOp, deterministic: bool) -> bool:
    if dtype.name not in _NARROW_FLOATS:
        return False
    # The sum behind an average must not overflow, and bfloat16 has float32's range already.
    might_overflow = op is Op.AVG and dtype.name != "bfloat16"
    return deterministic or might_overflow or not isinstance(op, Op)


def _combining_loop(dtype: _Dtype, wire: _Dtype, op: _ParsedOp) -> "Loop":
    if op is Op.AVG or isinstance(op, PremulSum):
        op = Op.SUM
    if isinstance(op, np.ufunc):
        return _numpy_loop(op, wire, dtype)
    if wire.name in _NARROW_FLOATS:
        return own_loop(wire.name, op)
    return _numpy_loop(_UFUNCS[op], wire, dtype)


def _numpy_loop(ufunc: np.ufunc, wire: _Dtype, dtype: _Dtype) -> "Loop":
    """The ufunc's loop on `wire`. An error names `dtype`, which is what the caller passed."""
    # One dtype can have two type numbers, as long and long long do.
    numbers = [np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + "fdgFDG"]
    loops = {each: loop for each in numbers if (loop := ufunc_loop(ufunc, each.num))}
    if wire not in loops:
        remedy = f"it has them for {', '.join(map(str, loops))}" if loops else "use a compiled one"
        raise ArgumentError(
            f"op={ufunc!r} has no native loop that takes and gives {dtype}; {remedy}"
        )
    return loops[wire]


def factor_bytes(dtype: _Dtype, op: PremulSum) -> bytes:
    """The factor, as an element of the wire dtype. Raises `ArgumentError` if it does not fit."""
    factor, wire = op.factor, _premul_sum_wire(dtype)
    if wire.kind in "iu":
        limits = np.iinfo(wire)
        expected = f"a whole number from {limits.min} to {limits.max}"
        fits = not factor.imag and limits.min <= factor.real <= limits.max and not factor.real % 1
    else:
        largest = float(np.finfo(wire if wire.char in "fF" else np.float64).max)
        expected = f"a {'real ' if wire.kind == 'f' else ''}number within ±{largest:.4g}"
        overflows = any(largest < abs(part) < math.inf for part in (factor.real, factor.imag))
        fits = not overflows and (wire.kind == "c" or not factor.imag)
    if not fits:
        raise ArgumentError(
            f"premul_sum: factor={show(factor)} does not fit {dtype}; expected {expected}"
        )
    return np.array(factor if wire.kind == "c" else factor.real, wire).tobytes()


@functools.cache
def _premul_sum_wire(dtype: _Dtype) -> _Dtype:
    return np.dtype(np.float32) if dtype.name in _NARROW_FLOATS else dtype


def _division(wire: _Dtype, nranks: int) -> "tuple[Loop, bytes]":
    if wire.kind in "iu":
        return own_loop(wire.name, "divide"), np.int64(nranks).tobytes()
    if wire.name == "bfloat16":  # It cannot hold every rank count above 256.
        return own_loop(wire.name, "divide"), np.float32(nranks).tobytes()
    return _numpy_loop(np.divide, wire, wire), np.array(nranks, wire).tobytes()


def _identity(dtype: _Dtype, op: _ParsedOp) -> NDArray[Any] | None:
    if op is Op.AVG:
        return None
    if op is Op.MIN or op is Op.MAX:
        lowest, highest = _extremes(dtype)
        identity = np.array(highest if op is Op.MIN else lowest, dtype)
    else:
        op = Op.SUM if isinstance(op, PremulSum) else op
        value = (_UFUNCS[op] if isinstance(op, Op) else op).identity
        if value is None or (dtype.name == "float8_e4m3fn" and math.isinf(value)):
            return None
        identity = np.array(value).astype(dtype)  # A cast turns "and"'s -1 into all ones.
    identity.flags.writeable = False
    return identity


def _extremes(dtype: _Dtype) -> tuple[complex, complex]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype.kind == "c":  # numpy orders these by real part, then by imaginary part.
        return complex(-math.inf, -math.inf), complex(math.inf, math.inf)
    highest = _LARGEST_E4M3FN if dtype.name == "float8_e4m3fn" else math.inf
    return -highest, highest
