"""Declares the kinds of call, and turns a signature into the method that makes one."""

import enum
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from ccl.comm.plane.planner import digest_of
from ccl.engine._engine import BY_INDEX, Method, Operation

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Peer(enum.Enum):
    """What may stand in place of a rank. Write them as `ccl.ANY` and `ccl.NOBODY`."""

    ANY = "ccl.ANY"
    """As a source: whichever rank sends first. As the tag of a receive: any tag."""
    NOBODY = "ccl.NOBODY"
    """As a source or a destination: that side of the call does nothing."""

    def __repr__(self) -> str:
        return self.value


ANY = Peer.ANY
NOBODY = Peer.NOBODY


class Arguments(NamedTuple):
    """All that any call takes, in the order of the engine's struct of this name."""

    x: Any = None
    out: Any = None
    op: Any = None
    peer: Any = None
    src: Any = None
    tag: Any = None
    recv_tag: Any = None
    counts: Any = None
    recv_counts: Any = None
    flag: Any = None
    option: Any = None
    timeout: Any = None
    async_op: Any = None


# The field of each parameter that has none of its own name.
_FIELDS = {"obj": "x", "objs": "x", "root": "peer", "dst": "peer", "send_counts": "counts"}
_FIELDS |= dict.fromkeys(("exclusive", "partial", "return_counts", "return_src"), "flag")
_FIELDS |= {"synchronous": "flag", "poll": "flag", "return_envelope": "option", "reserve": "option"}
_FIELDS |= {"value": "x", "offset": "counts", "count": "counts", "dtype": "op", "signal": "flag"}


@functools.cache
def operation(name: str, builder: str | None = None, intake: int = BY_INDEX) -> Operation:
    """The kind of call with that name, which by default is that of its builder in the engine."""
    return Operation(name, builder or name, digest_of(name), intake)


def engine_call(function: _Function, kind: Operation | None = None) -> _Function:
    """Replace a method that is only a signature and a docstring by the engine's of that name."""
    kind = kind or operation(function.__name__.removeprefix("_"))
    code = function.__code__
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    n_positional, positional_defaults = code.co_argcount - 1, function.__defaults__ or ()
    n_required = n_positional - len(positional_defaults)
    defaults = dict(zip(names[n_required:], positional_defaults, strict=False))
    defaults |= function.__kwdefaults__ or {}

    @functools.wraps(function)
    def in_class(self: object, *args: Any, **keywords: Any) -> Any:
        return method(self, *args, **keywords)

    vars(in_class).update(__signature__=inspect.signature(function), operation=kind)
    method = Method(
        function,
        in_class,
        kind,
        tuple(map(sys.intern, names)),
        bytes(Arguments._fields.index(_FIELDS.get(name, name)) for name in names),
        Arguments(**{_FIELDS.get(name, name): value for name, value in defaults.items()}),
        n_required,
        n_positional,
    )
    return cast(_Function, method)


def engine_behind(stand_in: Any) -> object:
    """For a proxy of a communicator, or a copy of its attributes; else None."""
    return getattr(getattr(stand_in, "_core", None), "engine", None)
