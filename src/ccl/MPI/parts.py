"""The bytes of a buffer that a layout selects."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from ccl.MPI.layouts import Array, Layout
from ccl.MPI.memory import BOTTOM, bytes_of
from ccl.npu.arguments import address_of, bytes_at

Then: TypeAlias = Callable[[object], object] | None
"""What is left to do once a call is over. It is given the engine's result."""


class Part(NamedTuple):
    memory: Array
    layout: Layout

    @classmethod
    def of(cls, obj: object, memory: Array, layout: Layout) -> "Part":
        """MPI takes a buffer for an address, so a layout may reach into the array behind it."""
        low, high = layout.bounds()
        if not layout.unit_bytes:
            return cls(memory[:0], layout._replace(offset_bytes=0))
        if low >= 0 and high <= memory.size:
            return cls(memory, layout)
        if obj is BOTTOM and low > 0:
            return cls(bytes_at(low, high - low, None), layout.shifted(-low))
        if isinstance(whole := getattr(obj, "base", None), np.ndarray) and whole.flags.forc:
            start = address_of(memory) - address_of(whole)
            if (
                start + low >= 0
                and start + high <= whole.nbytes
                and memory.flags.writeable == whole.flags.writeable
            ):
                return cls(bytes_of(whole)[0], layout.shifted(start))
        raise ValueError(
            f"the message lies in bytes {low} to {high} of a buffer that has {memory.size}; "
            "check its count, displacement and datatype"
        )

    def packed(self) -> Array:
        """Its bytes in order: in place if they are dense, else a copy."""
        memory, layout = self
        if layout.is_dense:
            return memory[layout.offset_bytes : layout.offset_bytes + layout.unit_bytes]
        units = self._units() if layout.picks is None else self._units()[..., layout.picks]
        return np.ascontiguousarray(units).reshape(-1).view(np.uint8)

    def store(self, packed: Array) -> None:
        """Fewer bytes than it has fill its start."""
        layout = self.layout
        if layout.is_dense:
            self.packed()[: packed.size] = packed
            return
        if packed.size < layout.nbytes:
            packed = np.concatenate([packed, self.packed()[packed.size :]])
        units, values = self._units(), packed.view(f"V{layout.unit_bytes}")
        if layout.picks is None:
            units[...] = values.reshape(units.shape)
        else:
            units[..., layout.picks] = values.reshape(*units.shape[:-1], -1)

    def pack_into(self, packed: Array) -> None:
        if self.layout.axes and self.layout.picks is None:
            units = self._units()
            packed.view(units.dtype).reshape(units.shape)[...] = units
        else:
            packed[:] = self.packed()

    def staged(self) -> tuple[Array, Then]:
        """Dense bytes with its contents, and the step that stores them if they are a copy."""
        packed = self.packed()
        return packed, None if self.layout.is_dense else lambda _: self.store(packed)

    def strided(self) -> tuple[Array, Then]:
        """The same for a send or a receive, where the engine follows strides by itself."""
        if self.layout.is_dense or self.layout.picks is not None:
            return self.staged()
        return self._units()[..., None].view(np.uint8), None

    def _units(self) -> Array:
        offset_bytes, unit_bytes, axes, picks = self.layout
        if picks is not None:
            axes = (*axes, (int(picks.max()) + 1, unit_bytes))
        shape, strides = zip(*axes, strict=True)
        return np.ndarray(shape, f"V{unit_bytes}", self.memory, offset_bytes, strides)
