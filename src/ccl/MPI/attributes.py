"""What a program keeps on a communicator: attributes, a name, hints, a handler and a buffer."""

import itertools
from collections.abc import Callable
from typing import Any

from ccl.MPI import constants
from ccl.MPI.context import WORLD, CommHandle
from ccl.MPI.errors import MpiError, lacking
from ccl.MPI.info import Errhandler, Info
from ccl.MPI.memory import BUFFER_AUTOMATIC, buffer
from ccl.MPI.messages import flush_buffered
from ccl.MPI.requests import Request, completed

_Callback = Callable[[Any, int, Any], Any] | bool | None

_PREDEFINED = {
    constants.TAG_UB: (1 << 31) - 1,
    constants.IO: constants.ANY_SOURCE,
    constants.HOST: constants.PROC_NULL,
    constants.WTIME_IS_GLOBAL: 0,
    constants.APPNUM: 0,
    constants.LASTUSEDCODE: constants.ERR_LASTCODE,
}
_keyvals = itertools.count(100)
_callbacks: dict[int, tuple[_Callback, _Callback]] = {}
"""To copy an attribute, and to delete it. Attributes may outlive their key, so these stay."""


class Attributes(CommHandle):
    @classmethod
    def Create_keyval(
        cls, copy_fn: _Callback = None, delete_fn: _Callback = None, nopython: bool = False
    ) -> int:
        _callbacks[keyval := next(_keyvals)] = copy_fn, delete_fn
        return keyval

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        return constants.KEYVAL_INVALID

    def Get_attr(self, keyval: int) -> Any:
        if keyval == constants.UNIVERSE_SIZE:
            return WORLD._size
        return self._context.attributes.get(keyval, _PREDEFINED.get(keyval))

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        self.Delete_attr(keyval)
        self._context.attributes[keyval] = attrval

    def Delete_attr(self, keyval: int) -> None:
        if keyval not in _callbacks:
            raise MpiError(constants.ERR_KEYVAL, f"{keyval} did not come from Create_keyval")
        attributes, delete = self._context.attributes, _callbacks[keyval][1]
        if keyval in attributes and callable(delete):
            delete(self, keyval, attributes[keyval])
        attributes.pop(keyval, None)

    def _copy_attributes(self) -> dict[int, Any]:
        copies = {}
        for keyval, value in self._context.attributes.items():
            if copy := _callbacks[keyval][0]:
                copies[keyval] = copy(self, keyval, value) if callable(copy) else value
        return {keyval: value for keyval, value in copies.items() if value is not NotImplemented}

    def _delete_attributes(self) -> None:
        for keyval in reversed(list(self._context.attributes)):
            self.Delete_attr(keyval)

    def Get_name(self) -> str:
        return self._context.name if self else "MPI_COMM_NULL"

    def Set_name(self, name: str) -> None:
        self._context.name = name

    def Get_info(self) -> Info:
        return Info.Create(self._context.info)

    def Set_info(self, info: Info) -> None:
        self._context.info.update(info)

    name, info = property(Get_name, Set_name), property(Get_info, Set_info)

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(self._context.errhandler)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        self._context.errhandler = Errhandler(errhandler)

    def Call_errhandler(self, errorcode: int) -> None:
        if errorcode:
            raise MpiError(errorcode)

    Create_errhandler = lacking("error handlers of the program's own")

    # A buffered send makes its own copy, so the buffer is only kept to be given back.

    def Attach_buffer(self, buf: object) -> None:
        self._context.send_buffer = buf if buf is BUFFER_AUTOMATIC else buffer(buf)

    def Detach_buffer(self) -> object:
        flush_buffered()
        buf, self._context.send_buffer = self._context.send_buffer, None
        return buf

    def Flush_buffer(self) -> None:
        flush_buffered()

    def Iflush_buffer(self) -> Request:
        flush_buffered()
        return completed()
