from typing import Any, final, overload, type_check_only

import numpy as np
from numpy.typing import NDArray

@final
@type_check_only
class Loop:
    """A capsule that points to the `Loop` of loop.h."""

def ufunc_loop(ufunc: np.ufunc, type_number: int, /) -> Loop | None:
    """A binary ufunc's inner loop for three operands of one type. It keeps the ufunc alive."""

def own_loop(dtype: str, operation: str, /, *, portable: bool = False) -> Loop:
    """A loop that arithmetic.h lists: the fastest for this CPU, unless `portable`."""

def kernel_set() -> str:
    """Which loops this CPU gets for narrow floats: "avx2" or "portable"."""

@overload
def apply(loop: Loop, source: NDArray[Any], out: NDArray[Any], /) -> None:
    """Run a loop on contiguous arrays, for tests. Bytes stand for a scalar.

    Lengths are checked; the number of operands and their dtypes must be the loop's.
    """

@overload
def apply(
    loop: Loop, first: NDArray[Any], second: NDArray[Any] | bytes, out: NDArray[Any], /
) -> None: ...
