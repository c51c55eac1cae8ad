"""Sends, receives and probes. An object travels as its pickle's bytes, as in mpi4py."""

import collections
import warnings
from typing import Any, NamedTuple

from numpy import ndarray

from ccl.comm.calls.work import Work, wait_all
from ccl.MPI import constants, specs
from ccl.MPI.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from ccl.MPI.context import WORLD, Calls, CommHandle
from ccl.MPI.errors import MpiError, lacking
from ccl.MPI.handles import Handle, predefined
from ccl.MPI.parts import Then
from ccl.MPI.pickles import object_in, pickle
from ccl.MPI.requests import (
    Ending,
    Request,
    completed,
    note_truncation,
    persistent,
    polled,
    request_of,
)
from ccl.MPI.status import Status

_buffered: collections.deque[Work] = collections.deque()
"""Sends that have a copy of their message, and may still be under way."""


def flush_buffered() -> None:
    wait_all([_buffered.pop() for _ in range(len(_buffered))])


def _leave_to_buffer(request: Request) -> Request:
    assert request._work
    while _buffered and _buffered[0].done():
        _buffered.popleft()
    _buffered.append(request._work)
    return completed()


def _sent(buf: Any, dest: int) -> Any:
    return None if dest == PROC_NULL else specs.strided(buf, False)[0]


def _received(buf: Any, source: int) -> tuple[Any, Then]:
    return (None, None) if source == PROC_NULL else specs.strided(buf, True)


class Messages(CommHandle):
    # ---- Buffers ----

    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        x = buf if type(buf) is ndarray else _sent(buf, dest)
        self._calls.Send(x, self._across(dest) if self._remote else dest, tag=tag)

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        x = buf if type(buf) is ndarray else _sent(buf, dest)
        dest = self._across(dest) if self._remote else dest
        return request_of(self._calls.Send(x, dest, tag=tag, async_op=True))

    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        x, dest = _sent(buf, dest), self._across(dest) if self._remote else dest
        return request_of(self._calls.Send(x, dest, tag=tag, synchronous=True, async_op=True))

    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        Messages.Issend(self, buf, dest, tag).Wait()

    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        copy = None if dest == PROC_NULL else specs.block_of(buf, False).part.packed().copy()
        return _leave_to_buffer(Messages.Isend(self, copy, dest, tag))

    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        Messages.Ibsend(self, buf, dest, tag)

    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None:
        x, then = (buf, None) if type(buf) is ndarray else _received(buf, source)
        source = self._across(source) if self._remote else source
        try:
            found = self._calls.Recv(x, source, tag=tag, return_envelope=status is not None)
        except MpiError as error:
            note_truncation(error, status, self._remote)
            raise
        if then:
            then(found)
        if status is not None:
            status._fill(found, self._remote)

    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        x, then = (buf, None) if type(buf) is ndarray else _received(buf, source)
        source = self._across(source) if self._remote else source
        work = self._calls.Recv(x, source, tag=tag, async_op=True)
        return request_of(work, Ending(then, self._remote) if then or self._remote else None)

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        x = sendbuf if type(sendbuf) is ndarray else _sent(sendbuf, dest)
        out, then = (recvbuf, None) if type(recvbuf) is ndarray else _received(recvbuf, source)
        if self._remote:
            dest, source = self._across(dest), self._across(source)
        try:
            found = self._calls.Sendrecv(
                x,
                dest,
                out,
                source,
                tag=sendtag,
                recv_tag=recvtag,
                return_envelope=status is not None,
            )
        except MpiError as error:
            note_truncation(error, status, self._remote)
            raise
        if then:
            then(found)
        if status is not None:
            status._fill(found, self._remote)

    def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        x, (out, then) = _sent(sendbuf, dest), _received(recvbuf, source)
        if self._remote:
            dest, source = self._across(dest), self._across(source)
        work = self._calls.Sendrecv(
            x, dest, out, source, tag=sendtag, recv_tag=recvtag, async_op=True
        )
        return request_of(work, Ending(then, self._remote))

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        Messages.Sendrecv(self, buf, dest, sendtag, buf, source, recvtag, status)

    def Isendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        return Messages.Isendrecv(self, buf, dest, sendtag, buf, source, recvtag)

    Rsend, Irsend = Send, Isend
    Send_init = Rsend_init = persistent(Isend)
    Ssend_init, Bsend_init, Recv_init = persistent(Issend), persistent(Ibsend), persistent(Irecv)
    Psend_init = Precv_init = lacking("partitioned messages")

    # ---- Objects ----

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        data = None if dest == PROC_NULL else pickle.dumps(obj)
        self._calls.send_pickle(data, self._across(dest) if self._remote else dest, tag=tag)

    def _start_object(self, obj: Any, dest: int, tag: int, is_synchronous: bool) -> Request:
        data = None if dest == PROC_NULL else pickle.dumps(obj)
        dest = self._across(dest) if self._remote else dest
        return request_of(
            self._calls.send_pickle(data, dest, tag=tag, synchronous=is_synchronous, async_op=True)
        )

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return self._start_object(obj, dest, tag, False)

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return self._start_object(obj, dest, tag, True)

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._start_object(obj, dest, tag, True).Wait()

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return _leave_to_buffer(self._start_object(obj, dest, tag, False))

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        Messages.ibsend(self, obj, dest, tag)

    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        if buf is not None:
            warnings.warn(
                "recv needs no buffer, and ignores the one that it was given", stacklevel=2
            )
        source = self._across(source) if self._remote else source
        data = self._calls.recv_pickle(source, tag=tag, return_envelope=status is not None)
        if status is not None:
            data, found = data
            status._fill(found, self._remote)
        return object_in(data)

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        """It needs no buffer: the object may have any size."""
        source = self._across(source) if self._remote else source
        return _start_object_receive(self._calls, source, tag, self._remote)

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        request = self._start_object(sendobj, dest, sendtag, False)
        obj = Messages.recv(self, None, source, recvtag, status)
        request.Wait()
        return obj

    # ---- Probes ----

    def _probe(self, source: int, tag: int, status: Status | None, polls: bool) -> bool:
        found = self._calls.Probe(self._across(source) if self._remote else source, tag, polls)
        if found and status is not None:
            status._fill(found, self._remote)
        return polled(found is not None)

    def _reserve(
        self, source: int, tag: int, status: Status | None, polls: bool
    ) -> "Message | None":
        source = self._across(source) if self._remote else source
        found, own_tag = self._calls.Probe(source, tag, polls, True)
        if not polled(found is not None):
            return None
        if status is not None:
            status._fill(found, self._remote)
        if source == PROC_NULL:
            return Message(MESSAGE_NO_PROC)
        return Message._of(_Reserved(self._calls, found.src, own_tag, self._remote))

    def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return self._probe(source, tag, status, False)

    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return self._probe(source, tag, status, True)

    def Mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Any:
        return self._reserve(source, tag, status, False)

    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Any:
        return self._reserve(source, tag, status, True)

    probe, iprobe, mprobe, improbe = Probe, Iprobe, Mprobe, Improbe


def _start_object_receive(calls: Calls, source: int, tag: int, remote: range | None) -> Request:
    work = calls.recv_pickle(source, tag=tag, async_op=True)
    return request_of(work, Ending(None, remote, brings_object=True))


class _Reserved(NamedTuple):
    calls: Calls | None
    source: int
    tag: int
    """The engine's, by which only we can now receive it."""
    remote: range | None


class Message(Handle):
    """One that a probe has matched."""

    _null_error = constants.ERR_REQUEST

    @classmethod
    def Probe(
        cls,
        comm: Messages,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        return comm._reserve(source, tag, status, False)

    @classmethod
    def Iprobe(
        cls,
        comm: Messages,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        return comm._reserve(source, tag, status, True)

    probe, iprobe = Probe, Iprobe

    def _take(self) -> tuple[Calls, int, int, range | None]:
        calls, source, tag, remote = self._live()
        if self is not MESSAGE_NO_PROC:
            self._bind(None)
        return calls or WORLD._calls, source, tag, remote

    def Irecv(self, buf: Any) -> Request:
        x, then = _received(buf, self._live().source)
        calls, source, tag, remote = self._take()
        return request_of(calls.Recv(x, source, tag=tag, async_op=True), Ending(then, remote))

    def irecv(self) -> Request:
        return _start_object_receive(*self._take())

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        Message.Irecv(self, buf).Wait(status)

    def recv(self, status: Status | None = None) -> Any:
        return Message.irecv(self).wait(status)


MESSAGE_NULL = predefined("MESSAGE_NULL", Message())
MESSAGE_NO_PROC = predefined(
    "MESSAGE_NO_PROC", Message._of(_Reserved(None, PROC_NULL, ANY_TAG, None))
)
