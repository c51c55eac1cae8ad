"""What the engine needs Python for. Each method runs on the driver, between two of its passes."""

from typing import TYPE_CHECKING

from ccl.comm import mismatch
from ccl.comm.call import describe
from ccl.comm.reports import current_activity
from ccl.engine import _engine as native
from ccl.engine._engine import Run
from ccl.errors import AbortedError, ArgumentError, MismatchError, TransportError, UsageError

if TYPE_CHECKING:
    from ccl.comm.core import Core


class Events:
    def __init__(self, core: "Core") -> None:
        self._core = core

    def on_link_needed(self, peer: int, lane: int) -> None:
        self._core.links.request(peer, lane)

    def on_mapping_needed(self, peer: int, lane: int, segment_id: int) -> None:
        self._core.loans.borrow(peer, lane, segment_id)

    def on_plan_needed(self, run: Run) -> None:
        core = self._core
        try:
            part = run.result()
        except ArgumentError as error:  # Too late to refuse: the others are in the call.
            text = f"rank {core.rank} in {describe(run)}: {error}"
            core.abort.set(MismatchError(text, [core.rank]))
        except MemoryError:
            self._lack_memory("room for a result")
        else:
            run.rebind(part.plan, part.source, part.target)

    def on_mismatch(self, run: Run, peer: int, signature: int) -> None:
        core = self._core
        if run.call.is_message:
            core.abort.set(mismatch.explain_message(core, run, peer, signature))
        else:
            core.abort.set(mismatch.explain_collective(core, run.number, peer))

    def on_no_memory(self, nbytes: int) -> None:
        self._lack_memory(f"{nbytes} bytes")

    def on_tick(self) -> None:
        self._core.stalls.tick()

    def on_interrupt(self, error: BaseException) -> None:
        core = self._core
        cause = type(error).__name__ + (f": {error}" if str(error) else "")
        text = f"rank {core.rank} was interrupted by {cause} {current_activity(core)}"
        core.abandon(AbortedError(f"{text}; make a new communicator to go on", [core.rank]))

    def raise_failure(self, run: Run) -> None:
        core = self._core
        if run.state != native.RUN_CANCELLED:
            core.raise_if_failed(f"Rank {core.rank} was in {describe(run)}.")
        raise UsageError(f"{core.label} was closed while rank {core.rank} was in {describe(run)}")

    def _lack_memory(self, what: str) -> None:
        core = self._core
        text = f"rank {core.rank} cannot allocate {what} {current_activity(core)}"
        core.abort.set(TransportError(f"{text}; free some memory, or raise its limit", [core.rank]))
