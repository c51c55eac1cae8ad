from collections.abc import Sequence
from typing import Any, SupportsIndex, Unpack, overload

from ccl.comm.api.base import (
    Async,
    Blocking,
    Calls,
    Either,
    Rank,
    Value,
)
from ccl.comm.calls.operations import Peer
from ccl.comm.calls.work import Work

class Objects(Calls):
    @overload
    def broadcast_object(
        self, obj: None, root: SupportsIndex = ..., **call: Unpack[Blocking]
    ) -> Any: ...
    @overload
    def broadcast_object(
        self, obj: None, root: SupportsIndex = ..., **call: Unpack[Async]
    ) -> Work[Any]: ...
    @overload
    def broadcast_object(
        self, obj: Value | None, root: SupportsIndex = ..., **call: Unpack[Blocking]
    ) -> Value: ...
    @overload
    def broadcast_object(
        self, obj: Value | None, root: SupportsIndex = ..., **call: Unpack[Async]
    ) -> Work[Value]: ...
    @overload
    def broadcast_object(
        self, obj: object, root: SupportsIndex = ..., **call: Unpack[Either]
    ) -> Any: ...
    @overload
    def all_gather_object(self, obj: Value, **call: Unpack[Blocking]) -> list[Value]: ...
    @overload
    def all_gather_object(self, obj: Value, **call: Unpack[Async]) -> Work[list[Value]]: ...
    @overload
    def all_gather_object(self, obj: object, **call: Unpack[Either]) -> Any: ...
    @overload
    def gather_object(
        self, obj: Value, root: SupportsIndex = ..., **call: Unpack[Blocking]
    ) -> list[Value] | None: ...
    @overload
    def gather_object(
        self, obj: Value, root: SupportsIndex = ..., **call: Unpack[Async]
    ) -> Work[list[Value] | None]: ...
    @overload
    def gather_object(
        self, obj: object, root: SupportsIndex = ..., **call: Unpack[Either]
    ) -> Any: ...
    @overload
    def scatter_object(
        self, objs: None, root: SupportsIndex = ..., **call: Unpack[Blocking]
    ) -> Any: ...
    @overload
    def scatter_object(
        self, objs: None, root: SupportsIndex = ..., **call: Unpack[Async]
    ) -> Work[Any]: ...
    @overload
    def scatter_object(
        self, objs: Sequence[Value] | None, root: SupportsIndex = ..., **call: Unpack[Blocking]
    ) -> Value: ...
    @overload
    def scatter_object(
        self, objs: Sequence[Value] | None, root: SupportsIndex = ..., **call: Unpack[Async]
    ) -> Work[Value]: ...
    @overload
    def scatter_object(
        self, objs: Sequence[object] | None, root: SupportsIndex = ..., **call: Unpack[Either]
    ) -> Any: ...
    @overload
    def all_to_all_object(self, objs: Sequence[Value], **call: Unpack[Blocking]) -> list[Value]: ...
    @overload
    def all_to_all_object(
        self, objs: Sequence[Value], **call: Unpack[Async]
    ) -> Work[list[Value]]: ...
    @overload
    def all_to_all_object(self, objs: Sequence[object], **call: Unpack[Either]) -> Any: ...
    @overload
    def send_object(
        self, obj: object, dst: Rank, *, tag: SupportsIndex = ..., **call: Unpack[Blocking]
    ) -> None: ...
    @overload
    def send_object(
        self, obj: object, dst: Rank, *, tag: SupportsIndex = ..., **call: Unpack[Async]
    ) -> Work[None]: ...
    @overload
    def send_object(
        self, obj: object, dst: Rank, *, tag: SupportsIndex = ..., **call: Unpack[Either]
    ) -> Any: ...
    @overload
    def recv_object(
        self,
        src: Rank,
        *,
        tag: SupportsIndex | Peer = ...,
        return_src: bool = ...,
        return_envelope: bool = ...,
        **call: Unpack[Blocking],
    ) -> Any: ...
    @overload
    def recv_object(
        self,
        src: Rank,
        *,
        tag: SupportsIndex | Peer = ...,
        return_src: bool = ...,
        return_envelope: bool = ...,
        **call: Unpack[Async],
    ) -> Work[Any]: ...
    @overload
    def recv_object(
        self,
        src: Rank,
        *,
        tag: SupportsIndex | Peer = ...,
        return_src: bool = ...,
        return_envelope: bool = ...,
        **call: Unpack[Either],
    ) -> Any: ...
    @overload
    def sendrecv_object(
        self,
        obj: object,
        dst: Rank,
        src: Rank,
        *,
        tag: SupportsIndex = ...,
        **call: Unpack[Blocking],
    ) -> Any: ...
    @overload
    def sendrecv_object(
        self, obj: object, dst: Rank, src: Rank, *, tag: SupportsIndex = ..., **call: Unpack[Async]
    ) -> Work[Any]: ...
    @overload
    def sendrecv_object(
        self, obj: object, dst: Rank, src: Rank, *, tag: SupportsIndex = ..., **call: Unpack[Either]
    ) -> Any: ...
