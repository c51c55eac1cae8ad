"""What torch gets back from a call."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import ccl
from ccl.torch.futures import Futures, TensorFuture, completed
from ccl.torch.requests import Finish

_NO_TIMEOUT = timedelta(0)


class Done(dist.Work):
    """A call that has finished. Even a blocking call needs one: None would crash DDP."""

    def __init__(self, outputs: list[torch.Tensor], source: int | None = None) -> None:
        super().__init__()
        self._outputs, self._source = outputs, source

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
        return self._outputs

    def get_future(self) -> TensorFuture:
        return completed(self._outputs)

    def _source_rank(self) -> int:
        self.wait()
        if self._source is None:
            raise ccl.UsageError("only a receive has a source rank")
        return self._source

    source_rank = _source_rank


class Pending(Done):
    """Calls that progress by themselves. Whoever first finds them over takes the last steps."""

    def __init__(
        self,
        outputs: list[torch.Tensor],
        parts: Sequence[tuple[Sequence[ccl.Work], Finish | None]],
        futures: Futures,
        backlog: "Backlog | None" = None,
        *,
        is_receive: bool = False,
    ) -> None:
        """A collective has a `backlog`, and a send or a receive has none."""
        super().__init__(outputs)
        self._works = [work for works, _ in parts for work in works]
        self._unfinished = [(works, finish) for works, finish in parts if finish]
        self._futures, self._backlog, self._is_receive = futures, backlog, is_receive
        self._future: TensorFuture | None = None
        self._finishing = threading.Lock()
        if backlog and self._unfinished:
            backlog.works[self] = None

    def wait(self, timeout: timedelta | None = _NO_TIMEOUT) -> bool:
        """Past `timeout` without one more of the calls ending, raise; they go on."""
        for work in self._works:
            result = work.wait(timeout.total_seconds() if timeout else None)
            if self._is_receive:
                if result is None:
                    raise ccl.UsageError("the group was destroyed before this receive met a send")
                self._source = result
        if self._backlog:
            self._backlog.deliver()
        self._take_last_steps()
        return True

    def is_completed(self) -> bool:
        if not self._is_over():
            return False
        self.exception()  # The caller may now read the outputs without waiting.
        return True

    def exception(self) -> Exception | None:
        try:
            if self._is_over():
                self.wait()
        except ccl.Error as error:
            return error
        return None

    def get_future(self) -> TensorFuture:
        if self._future is None:
            is_collective = self._backlog is not None
            self._future = self._futures.make(self.result, self._when_over, is_collective)
        return self._future

    def _take_last_steps(self) -> None:
        with self._finishing:
            while self._unfinished:
                works, finish = self._unfinished[0]
                finish(*(work.wait() for work in works))
                del self._unfinished[0]

    def _is_over(self) -> bool:
        return all(work.done() for work in self._works)

    def _when_over(self, callback: Callable[[], Any]) -> None:
        if self._works:
            self._works[-1]._when_over(callback)  # Collectives end in order.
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


class Batch(Done):
    """The calls that were made inside torch's coalescing manager."""

    def __init__(self, members: Sequence[Done]) -> None:
        super().__init__([tensor for member in members for tensor in member._outputs])
        self._members = members

    def wait(self, timeout: timedelta | None = _NO_TIMEOUT) -> bool:
        return all(member.wait(timeout) for member in self._members)

    def is_completed(self) -> bool:
        return all(member.is_completed() for member in self._members)

    def exception(self) -> Exception | None:
        return next(filter(None, (member.exception() for member in self._members)), None)

    def get_future(self) -> TensorFuture:
        futures = [member.get_future() for member in self._members]
        return torch.futures.collect_all(futures).then(lambda _: self.result())
