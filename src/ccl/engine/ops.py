"""The ways to name a reduction."""

import enum
import numbers
from dataclasses import dataclass
from typing import SupportsComplex, SupportsFloat, TypeAlias

import numpy as np

from ccl.errors import ArgumentError, show


class Op(enum.StrEnum):
    """The built-in reductions. Each equals its name in lower case; the last three are bitwise."""

    SUM = "sum"
    PROD = "prod"
    MIN = "min"
    MAX = "max"
    AVG = "avg"
    AND = "and"
    OR = "or"
    XOR = "xor"


@dataclass(frozen=True, slots=True)
class PremulSum:
    """What `premul_sum` returns."""

    factor: int | float | complex

    def __repr__(self) -> str:
        return f"premul_sum({self.factor!r})"


OpLike: TypeAlias = Op | str | PremulSum | np.ufunc


def premul_sum(factor: SupportsFloat | SupportsComplex) -> PremulSum:
    """Make the op that multiplies this rank's input by `factor`, and then sums over the ranks.

    Each rank may pass its own factor: a number, or an array or tensor of one element, which is
    read now. Floats narrower than float32 are multiplied and summed in float32.

    Raises:
        ArgumentError: `factor` is not one number.

    Example:
        >>> comm.all_reduce(np.ones(2), ccl.premul_sum(0.5 + comm.rank))
        array([2., 2.])
    """
    number: object = factor
    if (item := getattr(factor, "item", None)) and set(getattr(factor, "shape", ())) <= {1}:
        number = item()
    # Adding 0 turns -0.0 into 0.0: ops that compare equal must act alike.
    if isinstance(number, numbers.Integral):
        return PremulSum(int(number))
    if isinstance(number, numbers.Real):
        return PremulSum(float(number) + 0)
    if isinstance(number, numbers.Complex):
        return PremulSum(complex(number) + 0j)
    raise ArgumentError(f"premul_sum: factor={show(factor)}, expected one number")
