from typing import Any, Literal, SupportsIndex, Unpack, overload

from numpy.typing import NDArray

from ccl.comm.api.base import (
    Async,
    Blocking,
    Calls,
    Either,
    Rank,
)
from ccl.comm.calls.envelopes import Envelope
from ccl.comm.calls.operations import Peer
from ccl.comm.calls.work import Work

class Messages(Calls):
    @overload
    def send(
        self,
        x: object,
        dst: Rank,
        *,
        tag: SupportsIndex = ...,
        synchronous: bool = ...,
        **call: Unpack[Blocking],
    ) -> None: ...
    @overload
    def send(
        self,
        x: object,
        dst: Rank,
        *,
        tag: SupportsIndex = ...,
        synchronous: bool = ...,
        **call: Unpack[Async],
    ) -> Work[None]: ...
    @overload
    def send(
        self,
        x: object,
        dst: Rank,
        *,
        tag: SupportsIndex = ...,
        synchronous: bool = ...,
        **call: Unpack[Either],
    ) -> Any: ...
    @overload
    def recv(
        self,
        x: object,
        src: Rank,
        *,
        tag: SupportsIndex | Peer = ...,
        partial: bool = ...,
        return_envelope: Literal[False] = ...,
        **call: Unpack[Blocking],
    ) -> int | Any: ...
    @overload
    def recv(
        self,
        x: object,
        src: Rank,
        *,
        tag: SupportsIndex | Peer = ...,
        partial: bool = ...,
        return_envelope: Literal[False] = ...,
        **call: Unpack[Async],
    ) -> Work[int | Any]: ...
    @overload
    def recv(
        self,
        x: object,
        src: Rank,
        *,
        tag: SupportsIndex | Peer = ...,
        partial: bool = ...,
        return_envelope: Literal[True],
        **call: Unpack[Blocking],
    ) -> Envelope: ...
    @overload
    def recv(
        self,
        x: object,
        src: Rank,
        *,
        tag: SupportsIndex | Peer = ...,
        partial: bool = ...,
        return_envelope: Literal[True],
        **call: Unpack[Async],
    ) -> Work[Envelope]: ...
    @overload
    def recv(
        self,
        x: object,
        src: Rank,
        *,
        tag: SupportsIndex | Peer = ...,
        partial: bool = ...,
        return_envelope: bool = ...,
        **call: Unpack[Either],
    ) -> Any: ...
    @overload
    def recv_array(
        self,
        src: Rank,
        *,
        tag: SupportsIndex | Peer = ...,
        return_envelope: Literal[False] = ...,
        **call: Unpack[Blocking],
    ) -> NDArray[Any]: ...
    @overload
    def recv_array(
        self,
        src: Rank,
        *,
        tag: SupportsIndex | Peer = ...,
        return_envelope: Literal[False] = ...,
        **call: Unpack[Async],
    ) -> Work[NDArray[Any]]: ...
    @overload
    def recv_array(
        self,
        src: Rank,
        *,
        tag: SupportsIndex | Peer = ...,
        return_envelope: Literal[True],
        **call: Unpack[Blocking],
    ) -> tuple[NDArray[Any], Envelope]: ...
    @overload
    def recv_array(
        self,
        src: Rank,
        *,
        tag: SupportsIndex | Peer = ...,
        return_envelope: Literal[True],
        **call: Unpack[Async],
    ) -> Work[tuple[NDArray[Any], Envelope]]: ...
    @overload
    def recv_array(
        self,
        src: Rank,
        *,
        tag: SupportsIndex | Peer = ...,
        return_envelope: bool = ...,
        **call: Unpack[Either],
    ) -> Any: ...
    @overload
    def sendrecv(
        self,
        x: object,
        dst: Rank,
        out: object,
        src: Rank,
        *,
        tag: SupportsIndex = ...,
        recv_tag: SupportsIndex | Peer | None = ...,
        partial: bool = ...,
        return_envelope: Literal[False] = ...,
        **call: Unpack[Blocking],
    ) -> int | Any: ...
    @overload
    def sendrecv(
        self,
        x: object,
        dst: Rank,
        out: object,
        src: Rank,
        *,
        tag: SupportsIndex = ...,
        recv_tag: SupportsIndex | Peer | None = ...,
        partial: bool = ...,
        return_envelope: Literal[False] = ...,
        **call: Unpack[Async],
    ) -> Work[int | Any]: ...
    @overload
    def sendrecv(
        self,
        x: object,
        dst: Rank,
        out: object,
        src: Rank,
        *,
        tag: SupportsIndex = ...,
        recv_tag: SupportsIndex | Peer | None = ...,
        partial: bool = ...,
        return_envelope: Literal[True],
        **call: Unpack[Blocking],
    ) -> Envelope: ...
    @overload
    def sendrecv(
        self,
        x: object,
        dst: Rank,
        out: object,
        src: Rank,
        *,
        tag: SupportsIndex = ...,
        recv_tag: SupportsIndex | Peer | None = ...,
        partial: bool = ...,
        return_envelope: Literal[True],
        **call: Unpack[Async],
    ) -> Work[Envelope]: ...
    @overload
    def sendrecv(
        self,
        x: object,
        dst: Rank,
        out: object,
        src: Rank,
        *,
        tag: SupportsIndex = ...,
        recv_tag: SupportsIndex | Peer | None = ...,
        partial: bool = ...,
        return_envelope: bool = ...,
        **call: Unpack[Either],
    ) -> Any: ...
