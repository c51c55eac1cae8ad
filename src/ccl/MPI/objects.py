"""The collectives on objects. Their reductions are Python's own, in the order of the ranks."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from ccl.MPI.context import CommHandle
from ccl.MPI.layouts import Array
from ccl.MPI.ops import PROD, SUM, Op
from ccl.MPI.pickles import for_engine

Combine = Op | Callable[[Any, Any], Any]

_MIN_REDUCED_BYTES = 4096


class _ArrayForm(NamedTuple):
    """Stands for a large array, until the ranks know whether all of theirs are alike."""

    shape: tuple[int, ...]
    dtype: str


def _form_of(array: Array, op: Combine) -> _ArrayForm | None:
    is_plain = array.dtype.kind in "biufc" and array.dtype.isnative and op in (SUM, PROD)
    is_large = array.nbytes >= _MIN_REDUCED_BYTES
    return _ArrayForm(array.shape, array.dtype.str) if is_plain and is_large else None


def fold(op: Combine, terms: Sequence[Any]) -> Any:
    return functools.reduce(op._live().on_objects if type(op) is Op else op, terms)


def one_for_each(objs: Iterable[Any] | None, size: int) -> list[object]:
    listed = [for_engine(obj) for obj in ([None] * size if objs is None else objs)]
    if len(listed) != size:
        raise ValueError(f"got {len(listed)} objects, expected one for each of {size} ranks")
    return listed


class Objects(CommHandle):
    def barrier(self) -> None:
        self._calls.Barrier()

    def bcast(self, obj: Any, root: int = 0) -> Any:
        """The root gets a copy too."""
        return self._collectives.bcast(for_engine(obj) if root == self._rank else None, root)

    def gather(self, sendobj: Any, root: int = 0) -> Any:
        return self._collectives.gather_objects(for_engine(sendobj), root)

    def scatter(self, sendobj: Iterable[Any] | None, root: int = 0) -> Any:
        objs = one_for_each(sendobj, self._size) if root == self._rank else None
        return self._collectives.scatter_objects(objs, root)

    def allgather(self, sendobj: Any) -> Any:
        return self._collectives.allgather(for_engine(sendobj))

    def alltoall(self, sendobj: Iterable[Any] | None) -> Any:
        return self._collectives.alltoall(one_for_each(sendobj, self._size))

    def reduce(self, sendobj: Any, op: Combine = SUM, root: int = 0) -> Any:
        terms = self._collectives.reduce_objects(for_engine(sendobj), root)
        return terms and fold(op, terms)

    def allreduce(self, sendobj: Any, op: Combine = SUM) -> Any:
        """The engine reduces large arrays that are alike, so that no rank has to hold them all."""
        calls, form = self._collectives, _form_of(sendobj, op) if type(sendobj) is ndarray else None
        terms = calls.allreduce(form or for_engine(sendobj))
        for term in terms:
            if type(term) is _ArrayForm:
                break
        else:
            return fold(op, terms)
        if form and isinstance(op, Op) and all(type(t) is _ArrayForm and t == form for t in terms):
            calls.Allreduce(total := sendobj.copy(order="C"), str(op._plain_op))
            return total.copy(order="F") if sendobj.flags.fnc else total
        return fold(op, calls.allreduce(for_engine(sendobj)))

    def scan(self, sendobj: Any, op: Combine = SUM) -> Any:
        return fold(op, self._collectives.scan_objects(for_engine(sendobj))[: self._rank + 1])

    def exscan(self, sendobj: Any, op: Combine = SUM) -> Any:
        terms = self._collectives.scan_objects(for_engine(sendobj))[: self._rank]
        return fold(op, terms) if terms else None
