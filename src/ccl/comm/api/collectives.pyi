from typing import Any, Literal, SupportsIndex, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from ccl.comm.api.base import (
    Async,
    Blocking,
    Calls,
    Counts,
    Either,
    GatherCounts,
    Tensor,
    Value,
)
from ccl.comm.calls.work import Work
from ccl.engine.ops import Op, OpLike

class Collectives(Calls):
    @overload
    def all_reduce(self, x: int, op: Literal["avg", Op.AVG], **call: Unpack[Blocking]) -> float: ...
    @overload
    def all_reduce(
        self, x: int, op: Literal["avg", Op.AVG], **call: Unpack[Async]
    ) -> Work[float]: ...
    @overload
    def all_reduce(
        self, x: Value, op: OpLike = ..., *, out: None = ..., **call: Unpack[Blocking]
    ) -> Value: ...
    @overload
    def all_reduce(
        self, x: Value, op: OpLike = ..., *, out: None = ..., **call: Unpack[Async]
    ) -> Work[Value]: ...
    @overload
    def all_reduce(
        self, x: object, op: OpLike = ..., *, out: Value, **call: Unpack[Blocking]
    ) -> Value: ...
    @overload
    def all_reduce(
        self, x: object, op: OpLike = ..., *, out: Value, **call: Unpack[Async]
    ) -> Work[Value]: ...
    @overload
    def all_reduce(
        self, x: object, op: OpLike = ..., *, out: object = ..., **call: Unpack[Either]
    ) -> Any: ...
    @overload
    def reduce(
        self,
        x: int,
        op: Literal["avg", Op.AVG],
        root: SupportsIndex = ...,
        **call: Unpack[Blocking],
    ) -> float | None: ...
    @overload
    def reduce(
        self, x: int, op: Literal["avg", Op.AVG], root: SupportsIndex = ..., **call: Unpack[Async]
    ) -> Work[float | None]: ...
    @overload
    def reduce(
        self,
        x: Value,
        op: OpLike = ...,
        root: SupportsIndex = ...,
        *,
        out: None = ...,
        **call: Unpack[Blocking],
    ) -> Value | None: ...
    @overload
    def reduce(
        self,
        x: Value,
        op: OpLike = ...,
        root: SupportsIndex = ...,
        *,
        out: None = ...,
        **call: Unpack[Async],
    ) -> Work[Value | None]: ...
    @overload
    def reduce(
        self,
        x: object,
        op: OpLike = ...,
        root: SupportsIndex = ...,
        *,
        out: Value,
        **call: Unpack[Blocking],
    ) -> Value | None: ...
    @overload
    def reduce(
        self,
        x: object,
        op: OpLike = ...,
        root: SupportsIndex = ...,
        *,
        out: Value,
        **call: Unpack[Async],
    ) -> Work[Value | None]: ...
    @overload
    def reduce(
        self,
        x: object,
        op: OpLike = ...,
        root: SupportsIndex = ...,
        *,
        out: object = ...,
        **call: Unpack[Either],
    ) -> Any: ...
    @overload
    def scan(
        self, x: int, op: Literal["avg", Op.AVG], *, exclusive: bool = ..., **call: Unpack[Blocking]
    ) -> float: ...
    @overload
    def scan(
        self, x: int, op: Literal["avg", Op.AVG], *, exclusive: bool = ..., **call: Unpack[Async]
    ) -> Work[float]: ...
    @overload
    def scan(
        self,
        x: Value,
        op: OpLike = ...,
        *,
        exclusive: bool = ...,
        out: None = ...,
        **call: Unpack[Blocking],
    ) -> Value: ...
    @overload
    def scan(
        self,
        x: Value,
        op: OpLike = ...,
        *,
        exclusive: bool = ...,
        out: None = ...,
        **call: Unpack[Async],
    ) -> Work[Value]: ...
    @overload
    def scan(
        self,
        x: object,
        op: OpLike = ...,
        *,
        exclusive: bool = ...,
        out: Value,
        **call: Unpack[Blocking],
    ) -> Value: ...
    @overload
    def scan(
        self,
        x: object,
        op: OpLike = ...,
        *,
        exclusive: bool = ...,
        out: Value,
        **call: Unpack[Async],
    ) -> Work[Value]: ...
    @overload
    def scan(
        self,
        x: object,
        op: OpLike = ...,
        *,
        exclusive: bool = ...,
        out: object = ...,
        **call: Unpack[Either],
    ) -> Any: ...
    @overload
    def broadcast(self, x: Value, root: SupportsIndex = ..., **call: Unpack[Blocking]) -> Value: ...
    @overload
    def broadcast(
        self, x: Value, root: SupportsIndex = ..., **call: Unpack[Async]
    ) -> Work[Value]: ...
    @overload
    def broadcast(self, x: object, root: SupportsIndex = ..., **call: Unpack[Either]) -> Any: ...
    @overload
    def all_gather(
        self,
        x: Tensor,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Blocking],
    ) -> Tensor: ...
    @overload
    def all_gather(
        self,
        x: Tensor,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Async],
    ) -> Work[Tensor]: ...
    @overload
    def all_gather(
        self,
        x: object,
        *,
        out: Tensor,
        counts: GatherCounts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Blocking],
    ) -> Tensor: ...
    @overload
    def all_gather(
        self,
        x: object,
        *,
        out: Tensor,
        counts: GatherCounts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Async],
    ) -> Work[Tensor]: ...
    @overload
    def all_gather(
        self,
        x: complex | np.generic,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Blocking],
    ) -> NDArray[Any]: ...
    @overload
    def all_gather(
        self,
        x: complex | np.generic,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Async],
    ) -> Work[NDArray[Any]]: ...
    @overload
    def all_gather(
        self,
        x: Tensor,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[True],
        **call: Unpack[Blocking],
    ) -> tuple[Tensor, list[int]]: ...
    @overload
    def all_gather(
        self,
        x: Tensor,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[True],
        **call: Unpack[Async],
    ) -> Work[tuple[Tensor, list[int]]]: ...
    @overload
    def all_gather(
        self,
        x: object,
        *,
        out: Tensor,
        counts: GatherCounts = ...,
        return_counts: Literal[True],
        **call: Unpack[Blocking],
    ) -> tuple[Tensor, list[int]]: ...
    @overload
    def all_gather(
        self,
        x: object,
        *,
        out: Tensor,
        counts: GatherCounts = ...,
        return_counts: Literal[True],
        **call: Unpack[Async],
    ) -> Work[tuple[Tensor, list[int]]]: ...
    @overload
    def all_gather(
        self,
        x: complex | np.generic,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[True],
        **call: Unpack[Blocking],
    ) -> tuple[NDArray[Any], list[int]]: ...
    @overload
    def all_gather(
        self,
        x: complex | np.generic,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[True],
        **call: Unpack[Async],
    ) -> Work[tuple[NDArray[Any], list[int]]]: ...
    @overload
    def all_gather(
        self,
        x: object,
        *,
        out: object = ...,
        counts: GatherCounts = ...,
        return_counts: bool = ...,
        **call: Unpack[Either],
    ) -> Any: ...
    @overload
    def gather(
        self,
        x: Tensor,
        root: SupportsIndex = ...,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Blocking],
    ) -> Tensor | None: ...
    @overload
    def gather(
        self,
        x: Tensor,
        root: SupportsIndex = ...,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Async],
    ) -> Work[Tensor | None]: ...
    @overload
    def gather(
        self,
        x: object,
        root: SupportsIndex = ...,
        *,
        out: Tensor,
        counts: GatherCounts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Blocking],
    ) -> Tensor | None: ...
    @overload
    def gather(
        self,
        x: object,
        root: SupportsIndex = ...,
        *,
        out: Tensor,
        counts: GatherCounts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Async],
    ) -> Work[Tensor | None]: ...
    @overload
    def gather(
        self,
        x: complex | np.generic,
        root: SupportsIndex = ...,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Blocking],
    ) -> NDArray[Any] | None: ...
    @overload
    def gather(
        self,
        x: complex | np.generic,
        root: SupportsIndex = ...,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Async],
    ) -> Work[NDArray[Any] | None]: ...
    @overload
    def gather(
        self,
        x: Tensor,
        root: SupportsIndex = ...,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[True],
        **call: Unpack[Blocking],
    ) -> tuple[Tensor | None, list[int]]: ...
    @overload
    def gather(
        self,
        x: Tensor,
        root: SupportsIndex = ...,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[True],
        **call: Unpack[Async],
    ) -> Work[tuple[Tensor | None, list[int]]]: ...
    @overload
    def gather(
        self,
        x: object,
        root: SupportsIndex = ...,
        *,
        out: Tensor,
        counts: GatherCounts = ...,
        return_counts: Literal[True],
        **call: Unpack[Blocking],
    ) -> tuple[Tensor | None, list[int]]: ...
    @overload
    def gather(
        self,
        x: object,
        root: SupportsIndex = ...,
        *,
        out: Tensor,
        counts: GatherCounts = ...,
        return_counts: Literal[True],
        **call: Unpack[Async],
    ) -> Work[tuple[Tensor | None, list[int]]]: ...
    @overload
    def gather(
        self,
        x: complex | np.generic,
        root: SupportsIndex = ...,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[True],
        **call: Unpack[Blocking],
    ) -> tuple[NDArray[Any] | None, list[int]]: ...
    @overload
    def gather(
        self,
        x: complex | np.generic,
        root: SupportsIndex = ...,
        *,
        out: None = ...,
        counts: GatherCounts = ...,
        return_counts: Literal[True],
        **call: Unpack[Async],
    ) -> Work[tuple[NDArray[Any] | None, list[int]]]: ...
    @overload
    def gather(
        self,
        x: object,
        root: SupportsIndex = ...,
        *,
        out: object = ...,
        counts: GatherCounts = ...,
        return_counts: bool = ...,
        **call: Unpack[Either],
    ) -> Any: ...
    @overload
    def reduce_scatter(
        self,
        x: Tensor,
        op: OpLike = ...,
        *,
        out: None = ...,
        counts: Counts = ...,
        **call: Unpack[Blocking],
    ) -> Tensor: ...
    @overload
    def reduce_scatter(
        self,
        x: Tensor,
        op: OpLike = ...,
        *,
        out: None = ...,
        counts: Counts = ...,
        **call: Unpack[Async],
    ) -> Work[Tensor]: ...
    @overload
    def reduce_scatter(
        self,
        x: object,
        op: OpLike = ...,
        *,
        out: Tensor,
        counts: Counts = ...,
        **call: Unpack[Blocking],
    ) -> Tensor: ...
    @overload
    def reduce_scatter(
        self,
        x: object,
        op: OpLike = ...,
        *,
        out: Tensor,
        counts: Counts = ...,
        **call: Unpack[Async],
    ) -> Work[Tensor]: ...
    @overload
    def reduce_scatter(
        self,
        x: object,
        op: OpLike = ...,
        *,
        out: object = ...,
        counts: Counts = ...,
        **call: Unpack[Either],
    ) -> Any: ...
    @overload
    def scatter(
        self,
        x: None,
        root: SupportsIndex = ...,
        *,
        out: None = ...,
        counts: Counts = ...,
        **call: Unpack[Blocking],
    ) -> Any: ...
    @overload
    def scatter(
        self,
        x: None,
        root: SupportsIndex = ...,
        *,
        out: None = ...,
        counts: Counts = ...,
        **call: Unpack[Async],
    ) -> Work[Any]: ...
    @overload
    def scatter(
        self,
        x: Tensor | None,
        root: SupportsIndex = ...,
        *,
        out: None = ...,
        counts: Counts = ...,
        **call: Unpack[Blocking],
    ) -> Tensor: ...
    @overload
    def scatter(
        self,
        x: Tensor | None,
        root: SupportsIndex = ...,
        *,
        out: None = ...,
        counts: Counts = ...,
        **call: Unpack[Async],
    ) -> Work[Tensor]: ...
    @overload
    def scatter(
        self,
        x: object,
        root: SupportsIndex = ...,
        *,
        out: Tensor,
        counts: Counts = ...,
        **call: Unpack[Blocking],
    ) -> Tensor: ...
    @overload
    def scatter(
        self,
        x: object,
        root: SupportsIndex = ...,
        *,
        out: Tensor,
        counts: Counts = ...,
        **call: Unpack[Async],
    ) -> Work[Tensor]: ...
    @overload
    def scatter(
        self,
        x: object,
        root: SupportsIndex = ...,
        *,
        out: object = ...,
        counts: Counts = ...,
        **call: Unpack[Either],
    ) -> Any: ...
    @overload
    def all_to_all(
        self,
        x: Tensor,
        *,
        out: None = ...,
        send_counts: Counts = ...,
        recv_counts: Counts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Blocking],
    ) -> Tensor: ...
    @overload
    def all_to_all(
        self,
        x: Tensor,
        *,
        out: None = ...,
        send_counts: Counts = ...,
        recv_counts: Counts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Async],
    ) -> Work[Tensor]: ...
    @overload
    def all_to_all(
        self,
        x: object,
        *,
        out: Tensor,
        send_counts: Counts = ...,
        recv_counts: Counts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Blocking],
    ) -> Tensor: ...
    @overload
    def all_to_all(
        self,
        x: object,
        *,
        out: Tensor,
        send_counts: Counts = ...,
        recv_counts: Counts = ...,
        return_counts: Literal[False] = ...,
        **call: Unpack[Async],
    ) -> Work[Tensor]: ...
    @overload
    def all_to_all(
        self,
        x: Tensor,
        *,
        out: None = ...,
        send_counts: Counts = ...,
        recv_counts: Counts = ...,
        return_counts: Literal[True],
        **call: Unpack[Blocking],
    ) -> tuple[Tensor, list[int]]: ...
    @overload
    def all_to_all(
        self,
        x: Tensor,
        *,
        out: None = ...,
        send_counts: Counts = ...,
        recv_counts: Counts = ...,
        return_counts: Literal[True],
        **call: Unpack[Async],
    ) -> Work[tuple[Tensor, list[int]]]: ...
    @overload
    def all_to_all(
        self,
        x: object,
        *,
        out: Tensor,
        send_counts: Counts = ...,
        recv_counts: Counts = ...,
        return_counts: Literal[True],
        **call: Unpack[Blocking],
    ) -> tuple[Tensor, list[int]]: ...
    @overload
    def all_to_all(
        self,
        x: object,
        *,
        out: Tensor,
        send_counts: Counts = ...,
        recv_counts: Counts = ...,
        return_counts: Literal[True],
        **call: Unpack[Async],
    ) -> Work[tuple[Tensor, list[int]]]: ...
    @overload
    def all_to_all(
        self,
        x: object,
        *,
        out: object = ...,
        send_counts: Counts = ...,
        recv_counts: Counts = ...,
        return_counts: bool = ...,
        **call: Unpack[Either],
    ) -> Any: ...
    @overload
    def barrier(self, **call: Unpack[Blocking]) -> None: ...
    @overload
    def barrier(self, **call: Unpack[Async]) -> Work[None]: ...
    @overload
    def barrier(self, **call: Unpack[Either]) -> Any: ...
