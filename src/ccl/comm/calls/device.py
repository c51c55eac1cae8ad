"""Decides when a call on device tensors starts, while a stream or a mode of the runtime has a say.

At other times the engine takes tensors like any arrays, and nothing here runs.
"""

import functools
from collections.abc import Sequence
from typing import Any

from ccl.comm.calls.group import open_group, open_groups
from ccl.comm.calls.streamed import StreamedCall, launch_among
from ccl.comm.calls.tensor_calls import Invocation, TensorCall
from ccl.comm.calls.work import Work
from ccl.engine import _engine as native
from ccl.errors import UsageError
from ccl.npu import external


def schedule(invocation: Invocation, device: int) -> Any:
    """The call's result, or its Work."""
    group, async_op = open_group(), invocation.arguments.async_op
    is_deferred = external.is_deferred(device)
    try:
        call = TensorCall(invocation, device)
        _check_capturable(call)
        external.admit(call.name, device, call.reads, call.writes)
    except Exception as error:
        invocation.engine.handler.on_refusal(invocation.operation, error)
        raise
    if not is_deferred and (group or async_op):
        return native.issue(_in_flight(call))
    known_result = call.work._call.present() if is_deferred else NotImplemented
    streamed = StreamedCall(call, is_deferred)
    if group:
        group.entries.append(streamed)
        group.is_plain = False
        return call.work
    launch_among([streamed])
    if async_op:
        return call.work
    return call.work.wait() if known_result is NotImplemented else known_result


def _check_capturable(call: TensorCall) -> None:
    if external.is_capturing() and call.work._call.present() is NotImplemented:
        raise UsageError(
            f"{call.name}: a graph cannot capture a call that learns its lengths or its sender "
            "as it runs; pass the counts, out and the source"
        )


class _FlightState:
    """The state of a flight's runs, for when its Work is dropped or gives no result."""

    def __init__(self, runs: Sequence[native.Run]) -> None:
        self._runs = runs

    def is_void(self) -> bool:
        if any(run.state in (native.RUN_FAILED, native.RUN_CANCELLED) for run in self._runs):
            return True
        if any(run.order for run in self._runs):
            return False
        entries = (entry for group in open_groups() for entry in group.entries)
        return not any(isinstance(work, Work) and work._runs == self._runs for work in entries)


def _in_flight(call: TensorCall) -> Work:
    """For a call that starts in the default stream's order, and then runs beside it."""
    state = _FlightState(call.work._runs)
    flight = external.Flight(call.name, call.device, call.reads, call.writes, call.reduces, state)
    call.work._before_result = functools.partial(_land, flight)
    return call.work


def _land(flight: external.Flight) -> None:
    flight.finish()
    flight.observe()
