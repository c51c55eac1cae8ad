"""What a receive or a probe has found."""

import dataclasses
from typing import Any

from ccl.MPI.constants import ANY_SOURCE, ANY_TAG, SUCCESS, UNDEFINED
from ccl.MPI.datatypes import BYTE, Datatype
from ccl.MPI.errors import refuse_handle


@dataclasses.dataclass(init=False)
class Status:
    source: int = ANY_SOURCE
    tag: int = ANY_TAG
    error: int = SUCCESS
    count: int = 0
    """Of bytes."""
    cancelled: bool = False

    def __init__(self, status: "Status | None" = None) -> None:
        if not isinstance(status, Status | None):
            raise TypeError(f"expected a Status to copy, not {type(status).__name__}")
        vars(self).update(vars(status) if status else {})

    def _fill(self, envelope: tuple[Any, ...] | None, remote: range | None = None) -> None:
        """`remote` has the engine's ranks for those of an intercommunicator's other side."""
        self.source, self.tag, self.count = envelope[:3] if envelope else (ANY_SOURCE, ANY_TAG, 0)
        self.error, self.cancelled = SUCCESS, False
        if remote and self.source >= 0:
            self.source -= remote.start

    def Get_source(self) -> int:
        return self.source

    def Set_source(self, source: int) -> None:
        self.source = source

    def Get_tag(self) -> int:
        return self.tag

    def Set_tag(self, tag: int) -> None:
        self.tag = tag

    def Get_error(self) -> int:
        return self.error

    def Set_error(self, error: int) -> None:
        self.error = error

    def Is_cancelled(self) -> bool:
        return self.cancelled

    def Set_cancelled(self, flag: bool) -> None:
        self.cancelled = bool(flag)

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        return self._count_of(datatype._map.layout.nbytes)

    def Get_elements(self, datatype: Datatype) -> int:
        return self._count_of(_element_bytes(datatype))

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        self.count = count * _element_bytes(datatype)

    def _count_of(self, each_bytes: int) -> int:
        count, rest_bytes = divmod(self.count, each_bytes) if each_bytes else (0, 0)
        return UNDEFINED if rest_bytes else count

    py2f = f2py = tomemory = refuse_handle


def _element_bytes(datatype: Datatype) -> int:
    """A struct of unlike elements counts as one."""
    typemap = datatype._map
    return typemap.layout.nbytes if typemap.element is None else typemap.element.itemsize
