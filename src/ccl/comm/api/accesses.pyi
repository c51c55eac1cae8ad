from typing import Any, SupportsIndex, Unpack, overload

from numpy.typing import DTypeLike

from ccl.comm.api.base import (
    Async,
    Blocking,
    Calls,
    Either,
    Rank,
    Value,
)
from ccl.comm.calls.work import Work

class Accesses(Calls):
    @overload
    def put(
        self,
        x: object,
        dst: Rank,
        offset: SupportsIndex = ...,
        *,
        signal: bool = ...,
        **call: Unpack[Blocking],
    ) -> None: ...
    @overload
    def put(
        self,
        x: object,
        dst: Rank,
        offset: SupportsIndex = ...,
        *,
        signal: bool = ...,
        **call: Unpack[Async],
    ) -> Work[None]: ...
    @overload
    def put(
        self,
        x: object,
        dst: Rank,
        offset: SupportsIndex = ...,
        *,
        signal: bool = ...,
        **call: Unpack[Either],
    ) -> Any: ...
    @overload
    def get(
        self, out: Value, src: Rank, offset: SupportsIndex = ..., **call: Unpack[Blocking]
    ) -> Value: ...
    @overload
    def get(
        self, out: Value, src: Rank, offset: SupportsIndex = ..., **call: Unpack[Async]
    ) -> Work[Value]: ...
    @overload
    def get(
        self, out: object, src: Rank, offset: SupportsIndex = ..., **call: Unpack[Either]
    ) -> Any: ...
    @overload
    def fetch_add(
        self,
        value: SupportsIndex,
        dst: Rank,
        offset: SupportsIndex = ...,
        *,
        dtype: DTypeLike | None = ...,
        **call: Unpack[Blocking],
    ) -> int: ...
    @overload
    def fetch_add(
        self,
        value: SupportsIndex,
        dst: Rank,
        offset: SupportsIndex = ...,
        *,
        dtype: DTypeLike | None = ...,
        **call: Unpack[Async],
    ) -> Work[int]: ...
    @overload
    def fetch_add(
        self,
        value: SupportsIndex,
        dst: Rank,
        offset: SupportsIndex = ...,
        *,
        dtype: DTypeLike | None = ...,
        **call: Unpack[Either],
    ) -> Any: ...
    @overload
    def signal(self, dst: Rank, **call: Unpack[Blocking]) -> None: ...
    @overload
    def signal(self, dst: Rank, **call: Unpack[Async]) -> Work[None]: ...
    @overload
    def signal(self, dst: Rank, **call: Unpack[Either]) -> Any: ...
    @overload
    def wait_signal(self, src: Rank, count: int = ..., **call: Unpack[Blocking]) -> None: ...
    @overload
    def wait_signal(self, src: Rank, count: int = ..., **call: Unpack[Async]) -> Work[None]: ...
    @overload
    def wait_signal(self, src: Rank, count: int = ..., **call: Unpack[Either]) -> Any: ...
    @overload
    def flush(self, dst: Rank, **call: Unpack[Blocking]) -> None: ...
    @overload
    def flush(self, dst: Rank, **call: Unpack[Async]) -> Work[None]: ...
    @overload
    def flush(self, dst: Rank, **call: Unpack[Either]) -> Any: ...
