"""What the declarations and their stubs have in common."""

from collections.abc import Iterable
from typing import Any, Literal, NotRequired, Protocol, SupportsIndex, TypeAlias, TypedDict, TypeVar

from ccl.comm.calls.operations import Peer
from ccl.engine._engine import Engine


class Calls:
    """A handle on an engine, which `engine_call` finds in this slot."""

    __slots__ = ("_engine",)
    _engine: Engine


class _Tensor(Protocol):
    """A numpy array, a torch tensor or a device tensor: the kinds that ccl can allocate."""

    def __dlpack_device__(self) -> Any: ...
    def __setitem__(self, index: Any, value: Any, /) -> None: ...


Tensor = TypeVar("Tensor", bound=_Tensor)
Value = TypeVar("Value")
Rank: TypeAlias = SupportsIndex | Peer
Counts: TypeAlias = Iterable[SupportsIndex] | None
GatherCounts: TypeAlias = Counts | Literal["auto"]


class Blocking(TypedDict):
    timeout: NotRequired[float | None]
    async_op: NotRequired[Literal[False]]


class Async(TypedDict):
    timeout: NotRequired[float | None]
    async_op: Literal[True]


class Either(TypedDict):
    timeout: NotRequired[float | None]
    async_op: NotRequired[bool]
