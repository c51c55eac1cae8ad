"""What MPI's objects have in common. A handle stands for a state, which its copies share."""

from typing import Any, ClassVar, Self, TypeVar

from ccl.MPI.errors import MpiError, refuse_handle

_H = TypeVar("_H", bound="Handle")

_predefined: dict[str, "Handle"] = {}


class NoNativeHandle:
    """Refuses the conversions to and from the handles of C and Fortran."""

    __slots__ = ()
    py2f = toint = refuse_handle
    f2py = fromint = fromhandle = staticmethod(refuse_handle)
    handle = property(refuse_handle)


class Handle(NoNativeHandle):
    """`Kind()` is the null handle, and `Kind(other)` a copy."""

    _null_error: ClassVar[int]
    _state: Any = None

    def __new__(cls, other: "Handle | None" = None) -> Self:
        handle = super().__new__(cls)
        if other is not None:
            if getattr(other, "_null_error", None) != cls._null_error:
                raise TypeError(f"expected a {cls.__name__} to copy, not {type(other).__name__}")
            handle._bind(other._state)
        return handle

    @classmethod
    def _of(cls, state: Any) -> Self:
        handle = super().__new__(cls)
        handle._bind(state)
        return handle

    def _bind(self, state: Any) -> None:
        self._state = state

    def _live(self) -> Any:
        if self._state is None:
            raise MpiError(self._null_error, f"this {type(self).__name__} is null, or was freed")
        return self._state

    def __bool__(self) -> bool:
        return self._state is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Handle) or other._null_error != self._null_error:
            return NotImplemented
        return other._state is self._state

    def __reduce__(self) -> tuple[Any, ...]:
        for name, handle in _predefined.items():
            if handle is self:
                return _named, (name,)
        if original := [handle for handle in _predefined.values() if handle == self]:
            return type(self), (original[0],)
        return self._reduce_state()

    def _reduce_state(self) -> tuple[Any, ...]:
        raise ValueError(f"cannot pickle a {type(self).__name__} that is not predefined")

    @property
    def is_predefined(self) -> bool:
        return any(handle == self for handle in _predefined.values())

    def Free(self) -> None:
        self._live()
        if any(handle is self for handle in _predefined.values()):
            raise MpiError(self._null_error, "a predefined object cannot be freed")
        self._bind(None)

    def free(self) -> None:
        """As `Free`, but it passes over a handle that is null or predefined."""
        if not self.is_predefined:
            self.Free()


def predefined(name: str, handle: _H) -> _H:
    _predefined[name] = handle
    return handle


def _named(name: str) -> Handle:
    return _predefined[name]
