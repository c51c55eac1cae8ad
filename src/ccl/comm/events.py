"""The engine's handler: what it needs Python for, passed on to the part that deals with it."""

import weakref
from collections.abc import Sequence
from typing import Any

from ccl import exiting
from ccl.comm.calls import device, hooks, objects, places
from ccl.comm.calls.notifier import Notifier
from ccl.comm.calls.operations import Arguments
from ccl.comm.calls.tensor_calls import Invocation
from ccl.comm.core import Core
from ccl.comm.diagnosis import mismatch
from ccl.comm.diagnosis.call import current_activity, describe, is_shown_in
from ccl.engine import _engine as native
from ccl.engine._engine import Operation, Run
from ccl.errors import ArgumentError, MismatchError, TransportError, UsageError

native.set_hooks(hooks)


class Events:
    def __init__(self, core: Core) -> None:
        self._reference = weakref.ref(core)  # So that a closed one needs no garbage collection.

    @property
    def _core(self) -> Core:
        core = self._reference()
        assert core, "whoever calls the engine holds its communicator"
        return core

    def check_caller(self, call: str) -> None:
        self._core.check_caller(call)

    def check_usable(self, call: str) -> None:
        self._core.check_usable(call)

    def abort_for(self, reason: str) -> None:
        self._core.abort_for(reason)

    def on_interrupt(self, error: BaseException) -> None:
        self._core.interrupt_call(error)

    @property
    def rank(self) -> int:
        return self._core.membership.rank

    @property
    def notifier(self) -> Notifier:
        return self._core.notifier

    # ---- In the thread that makes a call ----

    def on_refusal(self, operation: Operation, error: Exception) -> None:
        if operation.is_collective:
            self.keep_place(operation.name, f"refused: {error}")
        if isinstance(error, ArgumentError):
            error.args = (f"rank {self.rank}: {operation.name}: {error}",)

    def keep_place(self, name: str, reason: str) -> None:
        core, membership = self._core, self._core.membership
        number = places.keep_place(core.engine, name, reason)
        if number and membership.size > 1 and not core.life.is_closed:
            # Our successor may be waiting for us in that call.
            core.parts.monitor.report_to(membership.topology.successor(self.rank), number)

    def schedule_on_device(
        self, communicator: object, operation: Operation, arguments: Sequence[Any]
    ) -> Any:
        index = self._core.membership.device
        call = Invocation(communicator, self._core.engine, operation, Arguments(*arguments))
        return device.schedule(call, index)

    def raise_failure(self, run: Run) -> None:
        life, call = self._core.life, describe(run)
        if run.state != native.RUN_CANCELLED:
            is_told = is_shown_in(str(life.abort.error), run)
            life.raise_if_failed(None if is_told else f"This rank was in {call}.")
        exiting.end_daemon_quietly()
        raise UsageError(f"{life.label} was closed while rank {self.rank} was in {call}")

    def refuse_pickle(self, call: str, sender: int, error: Exception) -> None:
        objects.refuse_pickle(self.rank, call, sender, error)

    def awaited_ranks(self) -> list[int]:
        return self._core.parts.monitor.stalls.waits_for()

    # ---- In the driver's, between two of its passes ----

    def on_link_needed(self, peer: int, channel: int) -> None:
        self._core.links.request(peer, channel)

    def on_mapping_needed(self, peer: int, channel: int, segment_id: int) -> None:
        self._core.parts.segments.map(peer, channel, segment_id)

    def on_late_refusal(self, run: Run, error: Exception) -> None:
        """A second phase cannot be bound. It is too late to refuse: the others are in the call."""
        if isinstance(error, MemoryError):
            self._lack_memory("room for a result")
        elif isinstance(error, ArgumentError):
            text = f"rank {self.rank} in {describe(run)}: {error}"
            self._core.life.abort.set(MismatchError(text, [self.rank]))
        else:
            raise error

    def on_mismatch(self, run: Run, peer: int, their_hash: int) -> None:
        evidence = self._core.parts.monitor.evidence
        if run.is_message:
            self._core.life.abort.set(mismatch.explain_message(evidence, run, peer, their_hash))
        else:
            self._core.life.abort.set(mismatch.explain_collective(evidence, run.number, peer))

    def on_bad_request(self, peer: int, offset_bytes: int) -> None:
        life = self._core.life
        text = (
            f"rank {self.rank} refused a request from rank {peer} that does not fit its part of "
            f"{life.label} (at byte {offset_bytes}); check that all ranks run the same build of ccl"
        )
        life.abort.set(TransportError(text, [peer]))

    def on_no_memory(self, nbytes: int) -> None:
        self._lack_memory(f"{nbytes} bytes")

    # ---- In a thread that has been driving, every 50 ms of a slow run ----

    def on_tick(self, queues: Sequence[Any], blocked_ports: Sequence[Any]) -> None:
        self._core.parts.monitor.watchdog.tick(queues, blocked_ports)

    def _lack_memory(self, what: str) -> None:
        life = self._core.life
        activity = current_activity(self._core.engine, life)
        text = f"rank {self.rank} cannot allocate {what} {activity}"
        life.abort.set(TransportError(f"{text}; free some memory, or raise its limit", [self.rank]))
