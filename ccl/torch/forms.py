"""Brings the forms in which a process group's methods may be called down to one.

`torch.distributed` and C++ pass lists of tensors and an options object. A user may also write
`group.allreduce(tensor, op)` or `group.gather(outs, tensor, root, timeout=...)`.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import ReduceOp

from ccl.errors import ArgumentError


class Options(NamedTuple):
    """The fields of torch's option classes that we read."""

    reduceOp: ReduceOp
    rootRank: int
    timeout: timedelta
    asyncOp: bool = True


_OPTION_TYPES = {kind for name, kind in vars(c10d).items() if name.endswith("Options")} | {Options}


def any_form(*depths: int, then: str = "") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a method whose last parameter is the options.

    `depths` says in how many lists the tensors of each other parameter lie. `then` names what
    follows them in the short form, before `timeout`.
    """
    names = [*then.split(), "timeout"]

    def decorate(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(group: object, *args: Any, **named: Any) -> Any:
            if args and type(args[-1]) in _OPTION_TYPES and not named:
                return method(group, *args)
            rest = args[len(depths) :]
            opts = named.pop("opts", None)
            if len(args) < len(depths) or len(rest) > len(names) or set(named) - set(names):
                raise ArgumentError(
                    f"{method.__name__} takes {len(depths)} arguments by position, and then either "
                    f"`opts` or {', '.join(names)}"
                )
            opts = opts or _options(**dict(zip(names, rest, strict=False)), **named)
            return method(group, *map(_nested, args, depths), opts)

        return call

    return decorate


def _options(op: Any = ReduceOp.SUM, root: int = 0, timeout: timedelta | None = None) -> Options:
    return Options(op if type(op) is ReduceOp else ReduceOp(op), root, timeout or timedelta(0))


def _nested(value: Any, depth: int) -> Any:
    if depth and isinstance(value, Tensor):
        value = [value]
    return [value] if depth == 2 and value and isinstance(value[0], Tensor) else value
