"""Brings the forms in which a process group's methods may be called down to one.

`torch.distributed` and C++ pass lists of tensors and an options object. A user may also write
`group.allreduce(tensor, op)` or `group.gather(outs, tensor, root, timeout=...)`.
"""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import ReduceOp

from ccl.errors import ArgumentError


class Options(NamedTuple):
    """The fields of torch's option classes that we read."""

    reduceOp: ReduceOp = ReduceOp(ReduceOp.SUM)
    rootRank: int = 0
    timeout: timedelta = timedelta(0)
    asyncOp: bool = True


PLAIN, LIST, LISTS = range(3)
"""In how many lists the tensors of a parameter lie, as torch passes it."""

OPTION_TYPES = {kind for name, kind in vars(c10d).items() if name.endswith("Options")} | {Options}


def long_form(
    name: str, depths: Sequence[int], then: str, args: tuple[Any, ...], named: dict[str, Any]
) -> tuple[Any, ...]:
    """The arguments as torch itself would pass them, with the options last.

    `depths` has PLAIN, LIST or LISTS for each other parameter. `then` names what follows them in
    the short form, before `timeout`.
    """
    names, opts = [*then.split(), "timeout"], named.pop("opts", None)
    keywords = sorted(filter(_is_data_keyword, named), key=_place_of_keyword)
    args += tuple(map(named.pop, keywords))
    rest = args[len(depths) :]
    if len(args) < len(depths) or len(rest) > len(names) or set(named) - set(names):
        raise ArgumentError(
            f"{name} takes {len(depths)} argument{'s' * (len(depths) != 1)}, and then either "
            f"`opts` or {', '.join(names)}"
        )
    opts = opts or _options(**dict(zip(names, rest, strict=False)), **named)
    return *map(_nested, args, depths), opts


def tensors_in(value: object) -> Iterator[Tensor]:
    """Those of an argument, in however many lists they lie."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def _is_data_keyword(keyword: str) -> bool:
    """Torch's names for them vary with the call and the form: `output`, `output_tensors`, ..."""
    return keyword.startswith(("tensor", "output", "input"))


def _place_of_keyword(keyword: str) -> tuple[bool, bool]:
    return keyword.endswith("split_sizes"), keyword.startswith("input")


def _options(op: Any = ReduceOp.SUM, root: int = 0, timeout: timedelta | None = None) -> Options:
    return Options(op if type(op) is ReduceOp else ReduceOp(op), root, timeout or timedelta(0))


def _nested(value: Any, depth: int) -> Any:
    if depth and isinstance(value, Tensor):
        value = [value]
    return [value] if depth == LISTS and value and isinstance(value[0], Tensor) else value
