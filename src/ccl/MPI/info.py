"""Info objects and error handlers. Programs may keep them, and the layer needs no hints."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from ccl.MPI import constants
from ccl.MPI.handles import Handle, predefined


class Info(Handle, MutableMapping[str, str]):
    _null_error = constants.ERR_INFO

    @classmethod
    def Create(cls, items: "Mapping[str, str] | Iterable[tuple[str, str]] | None" = None) -> "Info":
        return cls._of(dict(items or ()))

    @classmethod
    def Create_env(cls, args: object = None) -> "Info":
        return cls.Create()

    def _reduce_state(self) -> tuple[Any, ...]:
        return Info.Create, (self._state,)

    def __getitem__(self, key: str) -> str:
        return str((self._state or {})[key])

    def __setitem__(self, key: str, value: str) -> None:
        self._live()[key] = value

    def __delitem__(self, key: str) -> None:
        del self._live()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._state or ())

    def __len__(self) -> int:
        return len(self._state or ())

    def Dup(self) -> "Info":
        return Info.Create(self)

    def Get(self, key: str) -> str | None:
        return self.get(key)

    def Get_nthkey(self, n: int) -> str:
        return list(self)[n]

    copy, Set, Delete, Get_nkeys = Dup, __setitem__, __delitem__, __len__


class Errhandler(Handle):
    """Whichever is set, an error is raised, and ends the job unless the program catches it."""

    _null_error = constants.ERR_ARG


INFO_NULL = predefined("INFO_NULL", Info())
INFO_ENV = predefined("INFO_ENV", Info.Create())
ERRHANDLER_NULL = predefined("ERRHANDLER_NULL", Errhandler())
ERRORS_RETURN, ERRORS_ABORT, ERRORS_ARE_FATAL = (
    predefined(name, Errhandler._of(name))
    for name in ("ERRORS_RETURN", "ERRORS_ABORT", "ERRORS_ARE_FATAL")
)
