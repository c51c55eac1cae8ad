"""`MPI.Compute_dims`: the shape of a Cartesian grid for so many ranks."""

import functools
import math
from collections.abc import Sequence

from ccl.MPI import constants
from ccl.MPI.errors import MpiError


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """Fills the zeros with lengths that are as even as can be, the longest first."""
    given = [0] * dims if isinstance(dims, int) else [int(length) for length in dims]
    rest, remainder = divmod(nnodes, math.prod(filter(None, given)))
    if (
        remainder
        or min(given, default=0) < 0
        or not (ways := _factorings(rest, given.count(0), rest))
    ):
        raise MpiError(constants.ERR_DIMS, f"{nnodes} ranks cannot fill a grid of {given}")
    lengths = iter(min(ways, key=lambda way: (way[0] - way[-1], way) if way else ()))
    return [length or next(lengths) for length in given]


@functools.cache
def _factorings(number: int, n_factors: int, largest: int) -> list[tuple[int, ...]]:
    if not n_factors:
        return [()] if number == 1 else []
    divisors = [each for each in range(1, min(number, largest) + 1) if number % each == 0]
    return [
        (first, *rest)
        for first in divisors
        for rest in _factorings(number // first, n_factors - 1, first)
    ]
