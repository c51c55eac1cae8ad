"""Completes torch's futures, which DDP waits on in place of our work.

A future's callbacks run in the thread that completes it, and may make collectives and wait for
them, as PowerSGD's do. So each completion gets a thread to itself, and the collectives made there
must be kept in one order with the caller's on every rank.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeAlias

import torch

from ccl import exiting
from ccl.threads import THREAD_PREFIX

TensorFuture: TypeAlias = torch.futures.Future[list[torch.Tensor]]
Result: TypeAlias = Callable[[], list[torch.Tensor]]


class _ThreadState(threading.local):
    is_completing = False


_thread = _ThreadState()


class GradMode(NamedTuple):
    """A caller's, for the steps of its call that come later, perhaps on another thread."""

    is_inference: bool
    has_grad: bool

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with torch.inference_mode(self.is_inference), torch.set_grad_enabled(self.has_grad):
            yield


def completed(outputs: list[torch.Tensor]) -> TensorFuture:
    devices = {tensor.device for tensor in outputs if not tensor.is_cpu}
    future: TensorFuture = torch.futures.Future(devices=[*devices])
    future.set_result(outputs)
    return future


class Futures:
    """The futures of one process group."""

    def __init__(self, *, overlaps_backward: bool) -> None:
        self.unsettled: set[threading.Event] = set()
        """An event for each collective whose future, callbacks included, is not through."""
        self._overlaps_backward = overlaps_backward
        self._callbacks_communicate = False
        self.pool = ThreadPoolExecutor(sys.maxsize, THREAD_PREFIX + "future")  # Reuses idle ones.
        self._pid = os.getpid()
        exiting.at_exit(self._settle_at_exit)  # It runs before the earlier hook that closes comms.

    def make(
        self,
        result: Result,
        when_over: Callable[[Callable[[], None]], None],
        mode: GradMode,
        is_collective: bool,
        devices: list[torch.device],
    ) -> TensorFuture:
        """A future of `result()`, which blocks until `when_over` has called back.

        With `devices`, torch runs callbacks on streams of their own, and orders waiters after them.
        """
        waits_here = _thread.is_completing or (_in_backward() and not self._overlaps_backward)
        if is_collective and waits_here:
            return completed(result())

        # C++ takes what `set_exception` stores for a value, and crashes. A callback may raise.
        trigger: torch.futures.Future[None] = torch.futures.Future(devices=[*devices])
        future = trigger.then(lambda _: result())
        settled, caller = threading.Event(), threading.get_ident()
        if is_collective:
            self.unsettled.add(settled)

        def complete() -> None:
            try:
                with mode.restored():
                    trigger.set_result(None)
            finally:
                self.unsettled.discard(settled)
                settled.set()

        def hand_over() -> None:
            if threading.get_ident() == caller:  # Over already, and with no callbacks yet.
                complete()
                return
            try:
                self.pool.submit(_as_completer, complete)
            except RuntimeError:  # The interpreter is exiting, and starts no more threads.
                _as_completer(complete)

        def wait_in_python() -> None:
            result()
            settled.wait()

        when_over(hand_over)
        if is_collective and _in_backward():
            # This runs before DDP's own wait, which is deaf to Ctrl-C and loses an error's class.
            torch.autograd.Variable._execution_engine.queue_callback(wait_in_python)
        return future

    def keep_order(self) -> None:
        """Before a collective: let those that callbacks may yet make go first."""
        if _thread.is_completing:
            self._callbacks_communicate = True
        elif self._callbacks_communicate or _in_backward():
            self.settle()

    def settle(self) -> None:
        """Wait for the collectives' futures. Each ends by the communicator's own timeout."""
        if self._pid == os.getpid() and not _thread.is_completing:
            for settled in list(self.unsettled):
                settled.wait()

    def close(self) -> None:
        """After the communicator has closed, so that every future is due."""
        exiting.forget(self._settle_at_exit)
        if self._pid == os.getpid():
            self.pool.shutdown(wait=not _thread.is_completing)

    def _settle_at_exit(self) -> None:
        if not hasattr(sys, "last_value"):  # After an uncaught exception, work is aborted instead.
            self.settle()


def _as_completer(complete: Callable[[], None]) -> None:
    _thread.is_completing = True
    complete()


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
