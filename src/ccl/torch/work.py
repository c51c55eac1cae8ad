"""What torch gets back from a call."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import ccl
from ccl.comm.calls.work import start_timeout, when_over
from ccl.torch.compiling import never_compiled
from ccl.torch.errors import raise_for_torch
from ccl.torch.forms import tensors_in
from ccl.torch.futures import Futures, GradMode, TensorFuture, completed
from ccl.torch.ordering import PlacedCall
from ccl.torch.requests import Finish

_NO_TIMEOUT = timedelta(0)


class _Search(threading.local):
    found: "list[Done] | None" = None
    """A list while `work_behind` runs."""


_search = _Search()


def work_behind(work: dist.Work) -> "Done | None":
    """Ours, if this is the wrapper that torch's C++ puts round it.

    That wrapper passes on only `wait` and `get_future`. Of those the second does not block, and
    does nothing to another backend's work.
    """
    if type(work) is not dist.Work:  # Another backend's, in Python.
        return None
    found: list[Done] = []
    _search.found = found
    try:
        work.get_future()
    except RuntimeError:  # Not every work has a future.
        pass
    finally:
        _search.found = None
    return found[0] if found else None


@never_compiled
class Done(dist.Work):
    """A call that has finished. Even a blocking call needs one: None would crash DDP."""

    __slots__ = ("outputs",)
    outputs: object
    """Tensors, perhaps in lists. Its maker sets them: an `__init__` would double its cost."""
    _source: int | None = None

    def wait(self, timeout: timedelta | None = _NO_TIMEOUT) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Exception | None:
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return list(tensors_in(self.outputs))

    def get_future(self) -> TensorFuture:
        if _search.found is None:
            return self._make_future()
        _search.found.append(self)
        return torch.futures.Future()

    def _source_rank(self) -> int:
        self.wait()
        if self._source is None:
            raise ccl.UsageError("only a receive has a source rank")
        return self._source

    source_rank = _source_rank

    def _make_future(self) -> TensorFuture:
        return completed(self.result())


@never_compiled
class Pending(Done):
    """Calls that progress by themselves. Whoever first finds them over takes the last steps."""

    def __init__(
        self,
        works: Sequence[ccl.Work],
        finish: Finish | None,
        end_event: Callable[[], None] | None,
        futures: Futures,
        placed: PlacedCall | None,
        backlog: "Backlog | None" = None,
        *,
        receive_timeout_s: float | None = None,
    ) -> None:
        """Only a collective has a `backlog`. A receive is timed from the first wait."""
        super().__init__()
        self._works, self._finish, self._end_event = works, finish, end_event
        self._futures, self._backlog, self._receive_timeout_s = futures, backlog, receive_timeout_s
        self._mode = GradMode(torch.is_inference_mode_enabled(), torch.is_grad_enabled())
        self._future: TensorFuture | None = None
        self._finishing = threading.Lock()
        self._placed, self._has_raised = placed, False
        self._has_last_steps = bool(finish or end_event or placed)
        if placed:
            placed.issue(self)
        if backlog and (finish or end_event):
            backlog.works[self] = None

    def wait(self, timeout: timedelta | None = _NO_TIMEOUT) -> bool:
        """Past `timeout` without one more of the calls ending, raise; they go on."""
        self.wait_on_host(timeout)
        if self._placed:
            self._placed.join()
        return True

    def wait_on_host(self, timeout: timedelta | None = _NO_TIMEOUT) -> None:
        """It puts no stream in order."""
        if self._receive_timeout_s:
            start_timeout(self._works[0], self._receive_timeout_s)
        try:
            for work in self._works:
                result = work.wait(timeout.total_seconds() if timeout else None)
        except ccl.Error as error:
            self._has_raised = self._is_over()
            raise_for_torch(error)
        if self._receive_timeout_s:
            if result is None:
                self._has_raised = True
                raise ccl.UsageError("the group was destroyed before this receive met a send")
            self._source = result
        if self._backlog and self._backlog.works:
            self._backlog.deliver()
        if self._has_last_steps:
            self._take_last_steps()

    def needs_no_wait(self) -> bool:
        """Whether its outputs are written, or somebody has been told why they never will be."""
        if self._has_raised or not self._is_over():
            return self._has_raised
        with contextlib.suppress(ccl.Error):
            self.wait_on_host()
            return True
        self._has_raised = False  # Only to us.
        return False

    def is_completed(self) -> bool:
        if not self._is_over():
            return False
        self.exception()  # The caller may now read the outputs without waiting.
        if self._placed:
            self._placed.observe()
        return True

    def exception(self) -> Exception | None:
        try:
            if self._is_over():
                self.wait_on_host()
        except ccl.Error as error:
            return error
        return None

    def _make_future(self) -> TensorFuture:
        if self._future is None:
            if self._receive_timeout_s:
                start_timeout(self._works[0], self._receive_timeout_s)
            is_collective = self._backlog is not None
            devices = [self._placed.device] if self._placed else []
            self._future = self._futures.make(
                self.result, self._when_over, self._mode, is_collective, devices
            )
        return self._future

    def _take_last_steps(self) -> None:
        with self._finishing:
            if self._finish:
                with self._mode.restored():
                    self._finish(*(work.wait() for work in self._works))
                self._finish = None
            if self._placed and self._has_last_steps:
                self._placed.finish()
            self._has_last_steps = False
            if end_event := self._end_event:
                self._end_event = None
                end_event()

    def _is_over(self) -> bool:
        return all(work.done() for work in self._works)

    def _when_over(self, callback: Callable[[], Any]) -> None:
        if self._works:
            when_over(self._works[-1], callback)  # Collectives end in order.
        else:
            callback()


class Backlog:
    """A group's collectives whose results have yet to be copied to their outputs.

    Scripts drop a work, and rely on a barrier or on waiting for a later one instead.
    """

    def __init__(self) -> None:
        self.works: dict[Pending, None] = {}

    def deliver(self) -> None:
        """Take the last steps of those that are over."""
        for work in list(self.works):
            if not work._is_over():  # Collectives end in order.
                return
            with contextlib.suppress(Exception):  # Its own `wait` raises that again.
                work._take_last_steps()
            self.works.pop(work, None)


@never_compiled
class Batch(Done):
    """The calls that were made inside torch's coalescing manager."""

    def __init__(self, members: Sequence[Done]) -> None:
        super().__init__()
        self._members, self.outputs = members, [member.outputs for member in members]

    def wait(self, timeout: timedelta | None = _NO_TIMEOUT) -> bool:
        return all(member.wait(timeout) for member in self._members)

    def is_completed(self) -> bool:
        return all(member.is_completed() for member in self._members)

    def exception(self) -> Exception | None:
        return next(filter(None, (member.exception() for member in self._members)), None)

    def _make_future(self) -> TensorFuture:
        futures = [member.get_future() for member in self._members]
        return torch.futures.collect_all(futures).then(lambda _: self.result())
