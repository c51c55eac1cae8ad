"""Calls on device tensors: they go on the current stream, and the checker sees them."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ccl.comm.collectives import BROADCAST, REDUCE
from ccl.comm.group import open_group, open_groups
from ccl.comm.intake import Array
from ccl.comm.issue import Invocation, present, take_operands
from ccl.comm.ragged import GATHER, SCATTER
from ccl.comm.request import Operation
from ccl.comm.streamed import StreamedCall, launch_among
from ccl.comm.work import Work
from ccl.config import checked_timeout
from ccl.engine import _engine as native
from ccl.errors import ArgumentError, UsageError
from ccl.npu import external
from ccl.npu.external import inline_arrays
from ccl.npu.tensors import Tensor, from_host

if TYPE_CHECKING:
    from ccl.comm.core import Core

_MAX_COPIED_BYTES = 1 << 18
_ONE_SIDED = frozenset({BROADCAST, REDUCE, GATHER})  # Only the root writes, or all but the root.

native.describe_tensors(*external.inline_layout())


def dispatch(
    core: "Core",
    operation: Operation,
    x: Any,
    out: Any,
    op: object,
    peer: object,
    detail: object,
    timeout: object,
    async_op: object,
    subject: object = None,
) -> Any:
    """Takes the calls that are not in the engine's cache."""
    if type(x) is not Tensor:
        if type(out) is not Tensor:
            call = operation, x, out, op, peer, detail, timeout
            return core.issuer.issue(call, async_op, subject)
    # A blocking call may as well run now, as one on the tensors' memory.
    elif async_op is False and not open_group():
        written = x if out is None and operation.in_place else out
        if type(written) is Tensor or (out is None and _is_cheap_on_host(core, operation, x)):
            reads_only = operation in _ONE_SIDED and (peer == core.rank) == (operation is BROADCAST)
            if subject := inline_arrays(core.device, x, None if reads_only else written):
                view = None if out is None else out._array
                result = core.engine.call(
                    operation, x._array, view, op, peer, detail, timeout, False, subject
                )
                if written is not None and result is written._array:
                    return written
                return _present_rare(result, written, core.device)
    return _issue(core, Invocation(operation, x, out, op, peer, detail, timeout), async_op)


def _is_cheap_on_host(core: "Core", operation: Operation, x: Tensor) -> bool:
    """Whether copying a new result to the device costs less than planning the call afresh."""
    if operation.takes_objects or operation is SCATTER:  # That tells the others x's kind.
        return False
    return not operation.is_collective or x._array.nbytes * core.size <= _MAX_COPIED_BYTES


def _present_rare(result: Any, written: Tensor | None, device: int) -> Any:
    if isinstance(result, tuple):
        return _present_rare(result[0], written, device), result[1]
    if not isinstance(result, np.ndarray):
        return result
    if written is None:
        return from_host(result, device, None)
    return written if result is written._array else written[: len(result)]


class DeviceCall:
    """A checked call on tensors, with what it reads and writes."""

    def __init__(self, core: "Core", call: Invocation) -> None:
        self.core, self.name, self.reduces = core, call.operation.name, call.operation.reduces
        self._call = call
        self._allocated: list[Tensor] = []
        self._x, self._out = take_operands(call, core.rank)
        given = [each for each in (call.x, call.out) if isinstance(each, Tensor)]
        for tensor in given:
            if tensor.device != core.device:
                raise ArgumentError(
                    f"{external.describe(tensor)} is on device {tensor.device}, and the "
                    f"communicator on device {core.device}; make it with device=comm.device"
                )
        checked_timeout(call.timeout)
        x_view, out_view = (operand and operand.view for operand in (self._x, self._out))
        self.request = core.issuer.build(call, x_view, out_view, self._allocate)
        parts = self.request.parts
        self._subject = given[0]._label
        self.copies_input = not any(part.resolve for part in parts) and any(
            part.source is not None and part.source is not x_view for part in parts
        )
        is_root = call.peer == core.rank
        gets_result = {BROADCAST: not is_root, REDUCE: is_root, GATHER: is_root}
        target = call.x if call.out is None and call.operation.in_place else call.out
        writes = isinstance(target, Tensor) and parts and gets_result.get(call.operation, True)
        self.writes = [target] * bool(writes) + self._allocated
        self.reads = [call.x] if isinstance(call.x, Tensor) and parts else []

    def bind(self) -> Work:
        """Fresh runs for the call. A graph needs them at each replay."""
        work = self.core.issuer.bind(self.request, self._call, None, None)
        for run in work._runs:
            run.subject = self._subject
        # Not through `work`: that cycle would keep the tensors until the collector next ran.
        finish, runs = self.request.finish, work._runs
        work._finish = lambda: self.present(finish(runs) if finish else self.request.result)
        return work

    def present(self, result: Any) -> Any:
        x = self._x and self._x._replace(convert=lambda _: self._allocated[-1])
        return present(result, x or self._out, self._out)

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        self._allocated.append(external.empty_on(self.core.device, shape, dtype))
        return self._allocated[-1]._array


def _issue(core: "Core", call: Invocation, async_op: object) -> Any:
    core.check_usable(call.operation.name)
    if call.operation.takes_objects:
        return core.issuer.issue(call, async_op)
    with core.issuer.refusing(call.operation):
        checked = DeviceCall(core, call)
        if is_deferred := external.is_deferred(core.device):
            _check_deferrable(checked)
        external.admit(checked.name, core.device, checked.reads, checked.writes)
    group = open_group()
    if not is_deferred and (group or async_op):
        return core.issuer.start(_in_flight(checked), async_op)
    streamed = StreamedCall(checked, is_deferred)
    if group:
        group.entries.append(streamed)
        group.has_streamed_calls = True
        return streamed.work
    launch_among([streamed])
    if async_op:
        return streamed.work
    if is_deferred and not checked.request.finish:
        return checked.present(checked.request.result)
    return streamed.work.wait()


def _check_deferrable(checked: DeviceCall) -> None:
    if checked.copies_input:
        raise ArgumentError("x and out overlap, which a stream cannot allow; pass a clone of x")
    if external.is_capturing() and (checked.request.finish or len(checked.request.parts) > 2):
        raise UsageError(
            f"{checked.name}: a graph cannot capture a call that learns its lengths or its sender "
            "as it runs; pass the counts, out and the source"
        )


class _FlightState:
    """The state of a flight's runs, for when its Work is dropped or gives no result."""

    def __init__(self, runs: Sequence[native.Run]) -> None:
        self._runs = runs

    def is_running(self) -> bool:
        return any(run.submitted and run.state == native.RUN_PENDING for run in self._runs)

    def is_void(self) -> bool:
        if any(run.state in (native.RUN_FAILED, native.RUN_CANCELLED) for run in self._runs):
            return True
        if any(run.submitted or run.state == native.RUN_DONE for run in self._runs):
            return False
        entries = (entry for group in open_groups() for entry in group.entries)
        return not any(isinstance(work, Work) and work._runs is self._runs for work in entries)


def _in_flight(checked: DeviceCall) -> Work:
    """For a call that starts in the default stream's order, and then runs beside it."""
    work = checked.bind()
    buffers = checked.reads, checked.writes
    flight = external.begin(
        checked.name,
        checked.core.device,
        *buffers,
        _FlightState(work._runs),
        reduces=checked.reduces,
    )
    work._finish = functools.partial(_land, flight, work._finish)
    return work


def _land(flight: external.Flight, finish: Any) -> Any:
    flight.finish()
    flight.observe()
    return finish()
