"""Lets the plain uses of a communicator's method reach the engine without a Python frame."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ccl.comm.request import Operation
from ccl.engine._engine import Shortcut

_Method = TypeVar("_Method", bound=Callable[..., Any])

# Which argument of the engine's `call` a parameter is. To pass any other runs the method's body.
_SLOTS = {"x": 1, "out": 2, "op": 3, "root": 4, "dst": 4, "src": 4, "tag": 5}
_SLOTS |= {"timeout": 6, "async_op": 7}


def shortcut(operation: Operation) -> Callable[[_Method], _Method]:
    """For a method that, given only those parameters, passes them on with this operation."""

    def decorate(method: Any) -> Any:
        code = method.__code__
        names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
        positional = names[: code.co_argcount - 1]
        given = dict(zip(positional[::-1], (method.__defaults__ or ())[::-1], strict=False))
        given |= method.__kwdefaults__
        defaults: list[object] = [operation, *[None] * max(_SLOTS.values())]
        for name in _SLOTS.keys() & names:
            defaults[_SLOTS[name]] = given.get(name, ...)
        slots = bytes(_SLOTS.get(name, 0) for name in names)
        interned = tuple(map(sys.intern, names))
        return Shortcut(method, interned, slots, tuple(defaults), len(positional))

    return cast("Callable[[_Method], _Method]", decorate)
