"""The parts of a plan, in the form that the C reads."""

from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

if TYPE_CHECKING:
    from ccl.engine._kernels import Loop


class Place(NamedTuple):
    """Where a step's first tile lies, or which link it crosses."""

    region: int
    where: int
    """An offset in bytes; for a link, the peer."""
    lane: int = 0


class Step(NamedTuple):
    """One operation on one stretch of elements, which the engine repeats tile by tile."""

    kind: int
    n_elems: int
    itemsize: int
    target: Place
    sources: tuple[Place, ...]
    loop: "Loop | None" = None
    scalar: bytes | None = None
    source_itemsize: int = 0
    to_whole_host: bool = False
    """On the sends of one payload to every other rank of the host, and of one only in a round."""


class Layout(NamedTuple):
    """An array's elements, in index order, as stretches of contiguous bytes along some axes."""

    stretch_bytes: int
    swap_bytes: int
    """If not 0, each unit of this size is in the other byte order."""
    axes: tuple[tuple[int, int], ...]
    """The length and the stride in bytes of each."""


def layout_of(array: NDArray[Any] | None) -> Layout | None:
    """None if the engine can use the array where it lies; otherwise how to pack it."""
    if array is None or not array.nbytes:
        return None
    dtype, flags = array.dtype, array.flags
    swap_bytes = 0
    if dtype.byteorder not in "=|" and not dtype.isnative:
        swap_bytes = {"c": dtype.itemsize // 2, "U": 4}.get(dtype.kind, dtype.itemsize)
    if flags.c_contiguous and flags.aligned and not swap_bytes:
        return None
    axes = [(dtype.itemsize, 1)]  # Innermost first. Axes that continue one another become one.
    for length, stride_bytes in zip(array.shape[::-1], array.strides[::-1], strict=True):
        inner_length, inner_stride_bytes = axes[-1]
        if stride_bytes == inner_length * inner_stride_bytes:
            axes[-1] = (length * inner_length, inner_stride_bytes)
        elif length > 1:
            axes.append((length, stride_bytes))
    return Layout(axes[0][0], swap_bytes, tuple(axes[:0:-1]) or ((1, 0),))
