"""`MPI.Exception`, and the refusal of what the layer lacks."""

from collections.abc import Callable
from typing import NoReturn

from ccl.MPI import constants

_NAMES = {code: name for name, code in vars(constants).items() if name.startswith(("ERR_", "SUCC"))}


class MpiError(RuntimeError):
    """Users know it as `MPI.Exception`. An error code and its error class are the same number."""

    envelope: tuple[int, int, int] | None = None
    """The sender, tag and bytes of a message that was too long."""

    def __init__(self, ierr: int = constants.SUCCESS, detail: str = "") -> None:
        RuntimeError.__init__(self, ierr, detail)
        self.error_code = self.error_class = ierr
        self.error_string = Get_error_string(ierr) + (f": {detail}" if detail else "")

    def __str__(self) -> str:
        return self.error_string

    def __int__(self) -> int:
        return self.error_code

    def __bool__(self) -> bool:
        return self.error_code != constants.SUCCESS

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | MpiError) and int(other) == self.error_code

    def __hash__(self) -> int:
        return hash(self.error_code)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return MpiError, self.args

    def Get_error_code(self) -> int:
        return self.error_code

    Get_error_class = Get_error_code

    def Get_error_string(self) -> str:
        return self.error_string


def Get_error_class(errorcode: int) -> int:
    return errorcode


def Get_error_string(errorcode: int) -> str:
    return f"MPI_{_NAMES.get(errorcode, 'ERR_UNKNOWN')}"


class AbsentNameError(AttributeError, NotImplementedError):
    """A missing feature. It is also an AttributeError, so that `hasattr` gives False."""


def refuse(feature: str) -> NoReturn:
    raise NotImplementedError(f"ccl's MPI layer lacks {feature}; run this program with a real MPI")


def lacking(feature: str) -> Callable[..., NoReturn]:
    """A function, or a method, that refuses."""
    return lambda *args, **named: refuse(feature)


def refuse_handle(*args: object, **named: object) -> NoReturn:
    raise NotImplementedError(
        "ccl's MPI layer has no C or Fortran handles: no MPI library is loaded, so compiled code "
        "could do nothing with one. Run this program with a real MPI"
    )


class _Absent(type):
    feature: str

    def __getattr__(cls, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lacking(f"{cls.feature} ({cls.__name__}.{name})")

    def __call__(cls, *args: object, **named: object) -> NoReturn:
        refuse(f"{cls.feature} ({cls.__name__})")


def lacking_class(name: str, feature: str) -> type:
    """It can be named, as in an annotation, but not used."""
    return _Absent(name, (), {"feature": feature})
