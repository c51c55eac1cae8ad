"""Inputs whose right result is known, bit for bit, in whatever order the ranks reduce them.

They are whole numbers, small enough that every partial result is exact in the dtype. Where the
dtype has too few of those for all ranks, the ranks take turns, element by element.
"""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from ccl.comm.calls.kinds import Array
from ccl.engine.ops import OpLike, premul_sum

DTYPES = {name: name for name in ("int8", "uint8", "int32", "uint32", "int64", "uint64")} | {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "bfloat16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
}
"""numpy's names, by nccl-tests'."""
OPS = ("sum", "prod", "max", "min", "avg", "mulsum")

_PERIOD = 16381  # Prime, so that no chunk or tile that lands in the wrong place looks right.
_AVG_TOLERANCE_ULPS = 2
_UFUNCS: dict[str, np.ufunc] = {"prod": np.multiply, "max": np.maximum, "min": np.minimum}


def library_op(op: str, rank: int) -> OpLike:
    return premul_sum(_factor(rank)) if op == "mulsum" else op


def _factor(rank: int) -> int:
    return 1 + rank % 2


class Values:
    """Every rank's endless input, for one dtype and op."""

    def __init__(self, dtype: np.dtype[Any], op: str, nranks: int, seed: int) -> None:
        self._dtype, self._op, self._nranks, self._seed = dtype, op, nranks, seed
        self._is_float = dtype.kind not in "iu"
        finfo: Any = ml_dtypes.finfo
        exact = 2 << finfo(dtype).nmant if self._is_float else np.iinfo(dtype).max
        exact = min(exact, 1 << 53) // (2 if op == "mulsum" else 1)
        if op == "prod":
            self._n_active = min(nranks, 3)
            self._largest = int(exact ** (1 / self._n_active))
        elif op in ("sum", "avg", "mulsum"):
            self._n_active = min(nranks, exact // 2)
            self._largest = exact // self._n_active
        else:
            self._n_active, self._largest = nranks, exact
        self._turns = np.random.default_rng(seed).integers(nranks, size=_PERIOD)
        self._reduced = functools.lru_cache(1)(self._reduce)

    def of(self, rank: int, start: int, count: int) -> Array:
        """Elements of one rank's input."""
        return self._stretch(self._period(rank), start, count)

    def reduced(self, n_terms: int, start: int, count: int) -> Array:
        """Elements of the reduction of the first `n_terms` ranks' inputs."""
        return self._stretch(self._reduced(n_terms), start, count)

    def count_wrong(self, actual: Array, expected: Array) -> int:
        actual, expected = (each.view(f"u{each.itemsize}") for each in (actual, expected))
        if self._op == "avg" and self._is_float:
            distance = np.maximum(actual, expected) - np.minimum(actual, expected)
            return int(np.count_nonzero(distance > _AVG_TOLERANCE_ULPS))
        return int(np.count_nonzero(actual != expected))

    def _period(self, rank: int) -> Array:
        generator = np.random.default_rng([self._seed, rank + 1])
        numbers = generator.integers(1, self._largest, _PERIOD, endpoint=True)
        is_active = (self._turns + rank) % self._nranks < self._n_active
        return np.where(is_active, numbers, int(self._op == "prod"))

    def _reduce(self, n_terms: int) -> Array:
        terms = (
            self._period(rank) * (_factor(rank) if self._op == "mulsum" else 1)
            for rank in range(n_terms)
        )
        total: Array = functools.reduce(_UFUNCS.get(self._op, np.add), terms)
        if self._op != "avg":
            return total
        return total / n_terms if self._is_float else total // n_terms

    def _stretch(self, period: Array, start: int, count: int) -> Array:
        return np.resize(np.roll(period, -start).astype(self._dtype), count)
