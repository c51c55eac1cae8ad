"""Gives a process group's calls their place among the streams, as NCCL does.

A blocking call is a job of the current stream. Any other goes on a queue of the group's, behind
the current stream's work so far, and `Work.wait` puts the current stream behind it.
"""

import collections
import contextlib
from collections.abc import Hashable
from typing import Any

import torch

from ccl.errors import ArgumentError
from ccl.npu import jobs, queues
from ccl.npu.external import OutsideJob
from ccl.npu.queues import StreamQueue
from ccl.npu.runtime import runtime
from ccl.torch import ordering
from ccl.torch.device.extension import native
from ccl.torch.device.operands import regions_of
from ccl.torch.device.sharing import is_on_device
from ccl.torch.forms import tensors_in
from ccl.torch.work import Pending


class CallQueue(StreamQueue):
    """It needs no thread: its jobs are calls that progress by themselves."""

    remedy = "Call wait() on that call's work first, with this stream current"
    keeps_operands = True

    def __init__(self, device: int, name: str) -> None:
        super().__init__(device, -id(self))
        self._name = name
        self._calls: collections.deque[tuple[int, Pending]] = collections.deque()

    def __str__(self) -> str:
        return self._name

    def add(self, work: Pending) -> None:
        """As the job that has the latest ticket."""
        self.has_run(self.clock[self])  # Lets go of the tensors of those that are over.
        self._calls.append((self.clock[self], work))

    def has_run(self, ticket: int) -> bool:
        while (oldest := self._oldest(ticket)) and oldest[1].needs_no_wait():
            self._forget(oldest)
        return not oldest

    def close(self) -> None:
        self._calls.clear()
        runtime.devices[self.device].queues.pop(self.number, None)

    def _wait(self, ticket: int, timeout_s: float) -> None:
        """The group's timeout holds, not the device's."""
        while not self.has_run(ticket):
            if oldest := self._oldest(ticket):
                oldest[1].wait_on_host()

    def _oldest(self, ticket: int) -> tuple[int, Pending] | None:
        with self._lock:
            return self._calls[0] if self._calls and self._calls[0][0] <= ticket else None

    def _forget(self, call: tuple[int, Pending]) -> None:
        with self._lock, contextlib.suppress(IndexError):
            if self._calls[0] is call:
                self._calls.popleft()


class GroupStreams(ordering.GroupStreams):
    """On each device, a queue for the collectives and one for each direction and peer."""

    def __init__(self, group_name: str) -> None:
        self._group_name = group_name
        self._queues: dict[tuple[int, Hashable], CallQueue] = {}

    def place(
        self, name: str, args: tuple[Any, ...], writes: bool, peer: Hashable = None
    ) -> "PlacedCall | None":
        devices = {tensor.device for tensor in tensors_in(args)}
        if not any(device.type == "npu" for device in devices):
            return None
        if len(devices) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise ArgumentError(f"got tensors on {found}; pass tensors on one device")
        device = devices.pop()
        queue = self._queue(device.index, None if peer is None else (name, peer))
        return PlacedCall(name, args, writes, device, queue)

    def synchronize(self) -> None:
        if runtime.initialized and runtime.devices:
            clock = runtime.current_queue().mark()
            for (_, messages), queue in list(self._queues.items()):
                if not messages:
                    queues.merge(clock, queue.mark())
            jobs.synchronize(clock)

    def close(self) -> None:
        while self._queues:
            self._queues.popitem()[1].close()

    def _queue(self, device: int, messages: tuple[str, Hashable] | None) -> CallQueue:
        if not (queue := self._queues.get((device, messages))):
            carries = "{}s with rank {}".format(*messages) if messages else "collectives"
            queue = CallQueue(device, f"the stream for the {carries} of group {self._group_name}")
            queue = self._queues.setdefault((device, messages), queue)
            runtime.device(device).queues[queue.number] = queue
        return queue


class PlacedCall(ordering.PlacedCall):
    def __init__(
        self, name: str, args: tuple[Any, ...], writes: bool, device: torch.device, own: CallQueue
    ) -> None:
        self.device, self._name, self._writes, self._own = device, name, writes, own
        self._tensors = tuple(_waited_for(value) for value in args)
        self._current = runtime.current_queue(device.index)
        jobs.prepare_caller(self._current, name)
        self.args = tuple(_on_host(value) for value in self._tensors)

    def check(self, is_async: bool) -> None:
        if is_async:
            self._own.follow(self._current.mark())
        else:  # A group's collectives run in order, whatever streams they are on.
            queues.wait(earlier := self._own.mark(), runtime.timeout_s)
            self._current.follow(earlier)
        outputs, inputs = self._tensors[: self._writes], self._tensors[self._writes :]
        reads, writes = ([] if runtime.plain else _regions(each) for each in (inputs, outputs))
        queue = self._own if is_async else self._current
        self._job = OutsideJob(self._name, queue, reads, writes, computes="reduce" in self._name)

    def issue(self, work: Pending | None) -> None:
        with self._job.queue.order:
            self._job.take_ticket()
            self._clock = self._job.queue.mark()
            if work:
                self._own.add(work)
        del self._tensors

    def finish(self) -> None:
        self._job.finish()

    def join(self) -> None:
        self._own.has_run(self._clock[self._own])
        runtime.current_queue(self.device.index).follow(self._clock)

    def observe(self) -> None:
        if runtime.checker:
            runtime.checker.host_saw(self._clock)


def _regions(values: object) -> list[Any]:
    return regions_of(map(native.layout_of, tensors_in(values)))


def _waited_for(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_waited_for(item) for item in value]
    # The result of a functional collective.
    return value.trigger_wait() if hasattr(value, "trigger_wait") else value


def _on_host(value: Any) -> Any:
    """A subclass that only stands for other tensors stays as it is, to be refused."""
    if isinstance(value, list):
        return [_on_host(item) for item in value]
    is_plain = is_on_device(value) and (
        type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )
    return native.alias_on_host(value) if is_plain else value
