"""Reads mpi4py's forms of a message: a buffer, perhaps in a list with counts and a datatype."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ccl.MPI.datatypes import TYPES_BY_CODE, Datatype, TypeMap, datatype_of
from ccl.MPI.layouts import Array, Layout
from ccl.MPI.memory import BOTTOM, IN_PLACE, bytes_of
from ccl.MPI.parts import Part, Then


def is_in_place(spec: Any) -> bool:
    if type(spec) in (list, tuple) and spec:
        return spec[0] is IN_PLACE
    return spec is IN_PLACE or spec is None


def _fields(spec: Any) -> tuple[Any, Any, Any, Any]:
    """The buffer, the count or counts, the displacements and the datatype. Each may be None."""
    if not isinstance(spec, (list, tuple)):
        return spec, None, None, None
    if (n_items := len(spec)) == 4:
        return spec[0], spec[1], spec[2], spec[3]
    if n_items == 3:
        obj, counts, kind = spec
    elif n_items != 2:
        raise ValueError(f"the message is a list of {n_items} items, expected 2 to 4")
    elif isinstance(spec[1], (Datatype, str)):
        return spec[0], None, None, spec[1]
    else:
        (obj, counts), kind = spec, None
    counts, displs = counts if type(counts) is tuple else (counts, None)
    return obj, counts, displs, kind


def _typed_bytes(obj: object, kind: Any, is_written: bool) -> tuple[Array, Datatype]:
    memory, dtype = bytes_of(obj, is_written)
    if kind is None:
        return memory, datatype_of(dtype)
    if not isinstance(kind, Datatype) and kind not in TYPES_BY_CODE:
        raise KeyError(f"the datatype is {kind!r}, expected one like MPI.DOUBLE or its code 'd'")
    return memory, kind if isinstance(kind, Datatype) else TYPES_BY_CODE[kind]


def _is_own_type(array: Any, kind: Any) -> bool:
    """Whether it is an array, and counts mean its elements. If so, the engine can take it."""
    if type(array) is not ndarray or kind is None:
        return type(array) is ndarray
    typemap = kind._state if type(kind) is Datatype else None
    return typemap is not None and typemap.element is array.dtype and not typemap.recipe


def _inferred_count(nbytes: int, datatype: Datatype, n_blocks: int = 1) -> int:
    extent = datatype._state.extent if datatype else 0
    if nbytes and (extent <= 0 or nbytes % (extent * n_blocks)):
        raise ValueError(
            f"cannot infer a count: {nbytes} bytes are no multiple of the datatype's extent, "
            f"{extent}{f', times {n_blocks} ranks' * (n_blocks > 1)}; give the count"
        )
    return nbytes and nbytes // (extent * n_blocks)


def _part(obj: object, memory: Array, count: int, offset_bytes: int, typemap: TypeMap) -> Part:
    if (count := operator.index(count)) < 0:
        raise ValueError(f"the message has the count {count}, expected 0 or more")
    if typemap.dense_bytes and 0 <= offset_bytes <= memory.size - count * typemap.dense_bytes:
        return Part(memory, Layout(offset_bytes, count * typemap.dense_bytes))
    return Part.of(
        obj, memory, typemap.layout.repeated(count, typemap.extent).shifted(offset_bytes)
    )


class Block(NamedTuple):
    """A message of one count."""

    part: Part
    count: int  # type: ignore[assignment]
    datatype: Datatype


def block_of(spec: Any, is_written: bool, n_blocks: int = 1) -> Block:
    """With `n_blocks`, the count that is given is that of each."""
    obj, count, displ, kind = _fields(spec)
    memory, datatype = _typed_bytes(obj, kind, is_written)
    offset_bytes = 0
    if displ := displ and operator.index(displ):
        offset_bytes = displ * (datatype.extent if datatype else 0)
        if not 0 < offset_bytes <= memory.size:
            raise ValueError(
                f"the displacement {displ} lies outside the buffer's {memory.size} bytes"
            )
    if count is None:
        count = _inferred_count(memory.size - offset_bytes, datatype, n_blocks)
    count = operator.index(count) * n_blocks
    return Block(_part(obj, memory, count, offset_bytes, datatype._live()), count, datatype)


def whole_array(spec: Any, n_blocks: int = 1) -> Array | None:
    """The array, if the message is just its elements."""
    if type(spec) is ndarray:
        return spec
    array, count, displ, kind = _fields(spec)
    if displ is not None or not _is_own_type(array, kind):
        return None
    return array if count is None or count * n_blocks == array.size else None


def source(spec: Any, n_blocks: int = 1) -> Array:
    if (array := whole_array(spec, n_blocks)) is not None:
        return array
    return block_of(spec, False, n_blocks).part.packed()


def target(spec: Any, n_blocks: int = 1) -> tuple[Array, Then]:
    if (array := whole_array(spec, n_blocks)) is not None:
        return array, None
    return block_of(spec, True, n_blocks).part.staged()


def strided(spec: Any, is_written: bool) -> tuple[Array, Then]:
    """For a send or a receive."""
    if (array := whole_array(spec)) is not None:
        return array, None
    return block_of(spec, is_written).part.strided()


# ---- A share for each rank ----


def _is_sequence(values: Any) -> bool:
    return hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0


def numbers(values: Any, size: int) -> list[int]:
    """One for each rank, from a sequence of them or from one for all."""
    if type(values) is ndarray and values.ndim == 1 and values.dtype.kind in "iu":
        listed: list[int] = values.tolist()
    elif _is_sequence(values):
        listed = [*map(operator.index, values)]
    else:
        listed = [operator.index(values)] * size
    if len(listed) != size:
        raise ValueError(
            f"got {len(listed)} counts or displacements, expected one for each of {size} ranks"
        )
    return listed


def _in_turn(counts: list[int]) -> list[int]:
    return [0, *itertools.accumulate(counts[:-1])]


class Shares:
    """The message of a call that ends in v or w."""

    __slots__ = ("_parts", "dense", "sizes_bytes")

    def __init__(
        self, sizes_bytes: list[int], dense: Array | None, parts: Sequence[Part] = ()
    ) -> None:
        self.sizes_bytes = sizes_bytes
        self.dense = dense
        """All the shares, if they follow each other with no gap. Else there are `parts`."""
        self._parts = parts

    @staticmethod
    def of(spec: Any, is_written: bool, size: int) -> "Shares":
        obj, counts, displs, kind = _fields(spec)
        if counts is not None:
            counts = numbers(counts, size)
        if displs is not None:
            is_stride = not _is_sequence(displs)
            displs = numbers([displs * n for n in range(size)] if is_stride else displs, size)
        if counts and _is_own_type(obj, kind) and sum(counts) == obj.size:
            each_bytes = obj.itemsize
            if displs is None or displs == _in_turn(counts):
                return Shares([count * each_bytes for count in counts], obj)
        memory, datatype = _typed_bytes(obj, kind, is_written)
        if counts is None:
            each, n_longer = divmod(_inferred_count(memory.size, datatype), size)
            counts = [each + (rank < n_longer) for rank in range(size)]
        typemap, in_turn = datatype._live(), _in_turn(counts)
        sizes_bytes = [count * typemap.dense_bytes for count in counts]
        is_dense = typemap.dense_bytes and displs in (None, in_turn) and min(counts) >= 0
        if is_dense and sum(sizes_bytes) <= memory.size:
            return Shares(sizes_bytes, memory[: sum(sizes_bytes)])
        offsets = [displ * typemap.extent for displ in displs or in_turn]
        return Shares._of_parts(obj, memory, counts, offsets, [typemap] * size)

    @classmethod
    def of_many_types(cls, spec: Any, is_written: bool, size: int) -> "Shares":
        """For Alltoallw, where displacements count bytes."""
        if not 2 <= len(spec) <= 4:
            raise ValueError(f"the message is a list of {len(spec)} items, expected 2 to 4")
        obj, *middle, datatypes = spec
        counts, offsets = middle[0] if len(middle) == 1 else middle or (None, None)
        if obj is BOTTOM and (counts is None or offsets is None):
            raise ValueError("a message at BOTTOM needs counts and displacements")
        counts = numbers(1 if counts is None else counts, size)
        offsets = numbers(0 if offsets is None else offsets, size)
        typemaps = [datatype._live() for datatype in datatypes]
        return cls._of_parts(obj, bytes_of(obj, is_written)[0], counts, offsets, typemaps)

    @classmethod
    def _of_parts(
        cls,
        obj: object,
        memory: Array,
        counts: list[int],
        offsets: list[int],
        typemaps: list[TypeMap],
    ) -> "Shares":
        parts = [_part(obj, memory, *each) for each in zip(counts, offsets, typemaps, strict=True)]
        return cls([part.layout.nbytes for part in parts], None, parts)

    def part(self, rank: int) -> Part:
        if self.dense is None:
            return self._parts[rank]
        layout = Layout(sum(self.sizes_bytes[:rank]), self.sizes_bytes[rank])
        return Part(bytes_of(self.dense)[0], layout)

    def packed(self) -> Array:
        if self.dense is not None:
            return self.dense
        packed = np.empty(sum(self.sizes_bytes), np.uint8)
        for part, share in zip(self._parts, _cut(packed, self.sizes_bytes), strict=True):
            part.pack_into(share)
        return packed

    def staged(self) -> tuple[Array, Then]:
        """Dense bytes to receive into, and the step that stores them if they are not the buffer."""
        if self.dense is not None:
            return self.dense, None
        packed = np.empty(sum(self.sizes_bytes), np.uint8)
        return packed, lambda _: self.store(packed, self.sizes_bytes)

    def store(self, packed: Array, sizes_bytes: list[int]) -> None:
        if self.dense is not None and sizes_bytes == self.sizes_bytes:
            bytes_of(self.dense, True)[0][:] = packed
            return
        for rank, share in enumerate(_cut(packed, sizes_bytes)):
            self.part(rank).store(share)


def _cut(packed: Array, sizes_bytes: list[int]) -> list[Array]:
    ends = itertools.accumulate(sizes_bytes)
    return [packed[end - nbytes : end] for nbytes, end in zip(sizes_bytes, ends, strict=True)]
