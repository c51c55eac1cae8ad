"""Requests: a `Work` of the engine's, and what is left to do when that is over."""

import itertools
import os
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar, cast

from ccl.comm.calls.work import Work, wait_any, when_over
from ccl.comm.layering import envelope_of
from ccl.MPI.constants import ERR_REQUEST, UNDEFINED
from ccl.MPI.errors import MpiError, lacking
from ccl.MPI.handles import Handle, NoNativeHandle
from ccl.MPI.info import Info
from ccl.MPI.parts import Then
from ccl.MPI.pickles import object_in
from ccl.MPI.status import Status

_F = TypeVar("_F", bound=Callable[..., Any])
Statuses = list[Status] | None


class Ending(NamedTuple):
    """What a request has to know beyond its work. Most need none."""

    then: Then = None
    remote: range | None = None
    """The engine's ranks for those of an intercommunicator's other side."""
    brings_object: bool = False
    is_cancelled: bool = False


_PLAIN = Ending()


class _Over:
    """In place of a work, for a request that is complete from the start."""

    def _wait(self, timeout: None) -> None:
        pass

    def _done(self) -> bool:
        return True

    def cancel(self) -> bool:
        return False


class Request(NoNativeHandle):
    __slots__ = ("__weakref__", "_ending", "_start", "_work")
    _work: Work | None
    _ending: Ending | None
    _start: "Callable[[], Request] | None"
    """Of a persistent one, which is not null while it has no work."""

    def __new__(cls, request: "Request | None" = None) -> Self:
        if not isinstance(request, Request | None):
            raise TypeError(f"expected a Request to copy, not {type(request).__name__}")
        made = super().__new__(cls)
        made._work = made._ending = made._start = None
        if request is not None:
            made._work, made._ending, made._start = request._work, request._ending, request._start
        return made

    def __bool__(self) -> bool:
        return bool(self._start or self._work)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Request):
            return NotImplemented
        return (self._start or self._work) is (other._start or other._work)

    def __reduce__(self) -> Any:
        if self:
            raise ValueError("cannot pickle a Request that is not null")
        return "REQUEST_NULL" if self is REQUEST_NULL else (type(self), ())

    def _end(self, status: Status | None, keeps: bool = False) -> Any:
        """Wait, and give the pickle that has come, if any. With `keeps`, it stays active."""
        work, ending = self._work, self._ending or _PLAIN
        if work is None:
            if status is not None:
                status._fill(None)
            return None
        if not keeps:
            self._work = self._ending = None
        try:
            result = work._wait(None)
        except MpiError as error:
            note_truncation(error, status, ending.remote)
            raise
        if ending.then:
            self._ending = ending._replace(then=None) if keeps else None
            ending.then(result)
        if status is not None:
            status._fill(envelope_of(work) if isinstance(work, Work) else None, ending.remote)
            status.cancelled = ending.is_cancelled
        return result if ending.brings_object else None

    def _is_over(self) -> bool:
        return self._work is None or self._work._done()

    # ---- One request ----

    def Wait(self, status: Status | None = None) -> bool:
        if status is None and self._ending is None and (work := self._work) is not None:
            self._work = None
            work._wait(None)
        else:
            self._end(status)
        return True

    def wait(self, status: Status | None = None) -> Any:
        return object_in(self._end(status))

    def Test(self, status: Status | None = None) -> bool:
        return polled(self._is_over()) and Request.Wait(self, status)

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return (True, Request.wait(self, status)) if polled(self._is_over()) else (False, None)

    def Get_status(self, status: Status | None = None) -> bool:
        if is_over := polled(self._is_over()):
            self._end(status, keeps=True)
        return is_over

    def Cancel(self) -> None:
        """Only a receive can be withdrawn."""
        if not self:
            raise MpiError(ERR_REQUEST, "a null request cannot be cancelled")
        if self._work is not None and self._work.cancel():
            self._ending = Ending(is_cancelled=True)

    def Free(self) -> None:
        """The call that it stands for goes on to its end."""
        if not self:
            raise MpiError(ERR_REQUEST, "a null request cannot be freed")
        self.free()

    def free(self) -> None:
        work, then = self._work, self._ending and self._ending.then
        if work and then:
            when_over(work, lambda: then(work._wait(None)))
        self._work = self._start = None

    get_status, cancel = Get_status, Cancel

    # ---- All of a list ----

    @staticmethod
    def Waitall(requests: Sequence["Request"], statuses: Statuses = None) -> bool:
        if statuses is None:
            for request in requests:
                if request._ending is None and (work := request._work) is not None:
                    # `Wait` inlined: its frames would add a tenth to a small halo exchange.
                    request._work = None
                    work._wait(None)
                else:
                    request._end(None)
        else:
            _end_each(requests, range(len(requests)), statuses)
        return True

    @staticmethod
    def waitall(requests: Sequence["Request"], statuses: Statuses = None) -> list[Any]:
        return _end_each(requests, range(len(requests)), statuses, loads=True)

    @staticmethod
    def Testall(requests: Sequence["Request"], statuses: Statuses = None) -> bool:
        return _are_over(requests) and Request.Waitall(requests, statuses)

    @staticmethod
    def testall(requests: Sequence["Request"], statuses: Statuses = None) -> tuple[bool, Any]:
        return (True, Request.waitall(requests, statuses)) if _are_over(requests) else (False, None)

    @staticmethod
    def Get_status_all(requests: Sequence["Request"], statuses: Statuses = None) -> bool:
        if are_over := _are_over(requests):
            _end_each(requests, range(len(requests)), statuses, keeps=True)
        return are_over

    # ---- Any of a list ----

    @staticmethod
    def Waitany(requests: Sequence["Request"], status: Status | None = None) -> int:
        return _end_first(requests, status, waits=True)[0]

    @staticmethod
    def waitany(requests: Sequence["Request"], status: Status | None = None) -> tuple[int, Any]:
        return _end_first(requests, status, waits=True, loads=True)[::2]

    @staticmethod
    def Testany(requests: Sequence["Request"], status: Status | None = None) -> tuple[int, bool]:
        return _end_first(requests, status)[:2]

    @staticmethod
    def testany(
        requests: Sequence["Request"], status: Status | None = None
    ) -> tuple[int, bool, Any]:
        return _end_first(requests, status, loads=True)

    @staticmethod
    def Get_status_any(
        requests: Sequence["Request"], status: Status | None = None
    ) -> tuple[int, bool]:
        return _end_first(requests, status, keeps=True)[:2]

    # ---- Some of a list. Each gives None if no request is active. ----

    @staticmethod
    def Waitsome(requests: Sequence["Request"], statuses: Statuses = None) -> list[int] | None:
        return _end_some(requests, statuses, waits=True)[0]

    @staticmethod
    def waitsome(requests: Sequence["Request"], statuses: Statuses = None) -> tuple[Any, Any]:
        return _end_some(requests, statuses, waits=True, loads=True)

    @staticmethod
    def Testsome(requests: Sequence["Request"], statuses: Statuses = None) -> list[int] | None:
        return _end_some(requests, statuses)[0]

    @staticmethod
    def testsome(requests: Sequence["Request"], statuses: Statuses = None) -> tuple[Any, Any]:
        return _end_some(requests, statuses, loads=True)

    @staticmethod
    def Get_status_some(
        requests: Sequence["Request"], statuses: Statuses = None
    ) -> list[int] | None:
        return _end_some(requests, statuses, keeps=True)[0]

    get_status_all, get_status_any, get_status_some = (
        Get_status_all,
        Get_status_any,
        Get_status_some,
    )


class Prequest(Request):
    def Start(self) -> None:
        if self._start is None or self._work is not None:
            raise MpiError(ERR_REQUEST, "only a persistent request that is inactive can be started")
        started = self._start()
        self._work, self._ending = started._work, started._ending

    @staticmethod
    def Startall(requests: Sequence["Prequest"]) -> None:
        for request in requests:
            request.Start()

    Pready = Pready_range = Pready_list = Parrived = lacking("partitioned messages")


REQUEST_NULL = Request()
_new = object.__new__


def request_of(work: Work, ending: Ending | None = None) -> Request:
    request = _new(Request)
    request._work, request._ending, request._start = work, ending, None
    return request


def completed() -> Request:
    return request_of(cast(Work, _Over()))


def conclude(result: Any, is_async: bool, then: Then) -> Request | None:
    """For the end of a method that has both a blocking and a nonblocking form."""
    if is_async:
        return request_of(result, then and Ending(then))
    if then:
        then(result)
    return None


def nonblocking(method: _F) -> _F:
    """The form of a method in which its last parameter, `_is_async`, is true. It adds no frame."""
    defaults = (*(method.__defaults__ or ())[:-1], True)
    name = f"I{method.__name__[0].lower()}{method.__name__[1:]}"
    return cast(_F, types.FunctionType(method.__code__, method.__globals__, name, defaults))


def persistent(start: Callable[..., Request]) -> Callable[..., Prequest]:
    """The form of a nonblocking method that ends in `_init`."""

    def initialize(comm: object, *args: Any, info: object = None, **named: Any) -> Prequest:
        args = _as_they_are_now(args[:-1] if args and isinstance(args[-1], Info) else args)
        named = {name: _as_they_are_now(value) for name, value in named.items()}
        request = Prequest()
        request._start = lambda: start(comm, *args, **named)
        return request

    return initialize


def _as_they_are_now(value: Any) -> Any:
    """The program may change its lists, and free its datatypes, before it starts the request."""
    if type(value) in (list, tuple):
        return type(value)(map(_as_they_are_now, value))
    return type(value)(value) if isinstance(value, Handle) else value


def note_truncation(error: MpiError, status: Status | None, remote: range | None) -> None:
    """So that a program can tell who has sent too much."""
    if status is not None and error.envelope:
        status._fill(error.envelope, remote)
        status.error = error.error_code


def polled(has_found: bool) -> bool:
    if not has_found:
        os.sched_yield()  # Programs poll in tight loops, even where ranks outnumber cores.
    return has_found


def _are_over(requests: Sequence[Request]) -> bool:
    return polled(all(request._is_over() for request in requests))


def _end_each(
    requests: Sequence[Request],
    indices: Sequence[int],
    statuses: Statuses,
    loads: bool = False,
    keeps: bool = False,
) -> list[Any]:
    """A list of statuses grows as need be."""
    if isinstance(statuses, list):
        statuses += [Status() for _ in range(len(indices) - len(statuses))]
    slots = iter(statuses or ())
    pickles = [requests[index]._end(next(slots, None), keeps) for index in indices]
    return [*map(object_in, pickles)] if loads else pickles


def _find_over(requests: Sequence[Request], waits: bool, most: int) -> list[int] | None:
    active = {index: each._work for index, each in enumerate(requests) if each._work is not None}
    while active:
        over = list(
            itertools.islice((index for index, work in active.items() if work._done()), most)
        )
        if over or not waits:
            polled(bool(over))
            return over
        wait_any(active.values())
    return None


def _end_first(
    requests: Sequence[Request],
    status: Status | None,
    waits: bool = False,
    loads: bool = False,
    keeps: bool = False,
) -> tuple[int, bool, Any]:
    if (over := _find_over(requests, waits, 1)) is None:
        REQUEST_NULL._end(status)
    if not over:
        return UNDEFINED, over is None, None
    return over[0], True, _end_each(requests, over, [status] if status else None, loads, keeps)[0]


def _end_some(
    requests: Sequence[Request],
    statuses: Statuses,
    waits: bool = False,
    loads: bool = False,
    keeps: bool = False,
) -> tuple[list[int] | None, list[Any] | None]:
    over = _find_over(requests, waits, len(requests))
    return over, None if over is None else _end_each(requests, over, statuses, loads, keeps)
