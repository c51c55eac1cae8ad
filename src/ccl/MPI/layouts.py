"""Where a datatype's bytes lie: as strides where that can say it, and else as a list."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Layout(NamedTuple):
    """Units of bytes along axes, each a count and a stride in bytes, the outermost first."""

    offset_bytes: int
    unit_bytes: int
    axes: tuple[tuple[int, int], ...] = ()
    picks: Array | None = None
    """If given, each place along the axes has the units with these numbers, in this order."""

    @property
    def nbytes(self) -> int:
        n_picks = 1 if self.picks is None else len(self.picks)
        return self.unit_bytes * n_picks * math.prod([count for count, _ in self.axes])

    @property
    def is_dense(self) -> bool:
        return not self.axes and self.picks is None

    def bounds(self) -> tuple[int, int]:
        """Its first byte, and the one past its last."""
        reaches = [(count - 1) * stride for count, stride in self.axes]
        n_units = 1 if self.picks is None else int(self.picks.max()) + 1
        low = self.offset_bytes + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + n_units * self.unit_bytes

    def shifted(self, nbytes: int) -> "Layout":
        return Layout(self.offset_bytes + nbytes, *self[1:])

    def repeated(self, count: int, stride_bytes: int) -> "Layout":
        offset_bytes, unit_bytes, axes, picks = self
        if count == 1:
            return self
        if not (count and unit_bytes):
            return NOTHING
        if self.is_dense and stride_bytes == unit_bytes:
            return Layout(offset_bytes, count * unit_bytes)
        if axes and stride_bytes == math.prod(axes[0]):
            count, stride_bytes, axes = count * axes[0][0], axes[0][1], axes[1:]
        return Layout(offset_bytes, unit_bytes, ((count, stride_bytes), *axes), picks)

    def starts(self) -> Array:
        """The offset of each unit."""
        starts: Array = np.array([0]) if self.picks is None else self.picks * self.unit_bytes
        for count, stride_bytes in reversed(self.axes):
            starts = np.add.outer(np.arange(count) * stride_bytes, starts).ravel()
        return starts + self.offset_bytes


NOTHING = Layout(0, 0)


def joined(layouts: Sequence[Layout]) -> Layout:
    """One after another."""
    layouts = [layout for layout in layouts if layout.unit_bytes]
    if len(layouts) < 2:
        return layouts[0] if layouts else NOTHING
    each = [layout.starts() for layout in layouts]
    starts = np.concatenate(each)
    lengths = np.repeat([layout.unit_bytes for layout in layouts], [len(s) for s in each])
    steps = np.diff(starts)
    if np.array_equal(steps, lengths[:-1]):
        return Layout(int(starts[0]), int(lengths.sum()))
    if np.ptp(steps) == np.ptp(lengths) == 0:
        return Layout(int(starts[0]), int(lengths[0])).repeated(len(starts), int(steps[0]))
    low = int(starts.min())
    unit_bytes = int(np.gcd.reduce([*np.unique(lengths), np.gcd.reduce(starts - low)]))
    firsts, n_units = (starts - low) // unit_bytes, lengths // unit_bytes
    picks = np.repeat(firsts - (n_units.cumsum() - n_units), n_units) + np.arange(n_units.sum())
    return Layout(low, unit_bytes, (), picks)
