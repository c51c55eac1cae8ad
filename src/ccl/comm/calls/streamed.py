"""Calls that are jobs on a device's stream.

A collective takes its place in the communicator's order when its job is queued, and is held there
until the stream reaches it. Sends and receives have no such place, and start with the job.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence

from ccl.comm.calls.tensor_calls import TensorCall
from ccl.comm.calls.work import Work
from ccl.engine import _engine as native
from ccl.npu import external, streams


class StreamedCall:
    """A call, and the stream that was current when it was made."""

    def __init__(self, call: TensorCall, is_deferred: bool) -> None:
        self.call = call
        self.is_captured = external.is_capturing()
        self.stream = streams.current_stream(call.device) if is_deferred else None
        if self.is_captured:
            call.capture()

    def issue(self) -> Work:
        """Take the call's place in the order."""
        work = self.call.replay() if self.is_captured else self.call.work
        if self.call.invocation.operation.is_collective:
            for run in work._runs:
                run.hold(True)
            native.submit(work)
        return work

    def _discard(self, keep_places: bool) -> None:
        self.call.work._discard(keep_places)


def launch_among(entries: Sequence[Work | StreamedCall]) -> list[Work]:
    """Submit a group's entries in order, and return the ones that are on no stream.

    The calls for one stream become one job, so that its sends and receives can meet.
    """
    by_stream: dict[streams.Stream | None, list[StreamedCall]] = {}
    issued: dict[StreamedCall, Work] = {}
    for entry in entries:
        if isinstance(entry, Work):
            native.submit(entry)
            continue
        by_stream.setdefault(entry.stream, []).append(entry)
        if len(entries) > 1 and not entry.is_captured:
            issued[entry] = entry.issue()
    works = [entry for entry in entries if isinstance(entry, Work)]
    try:
        for stream, calls in by_stream.items():
            with streams.stream(stream) if stream else contextlib.nullcontext():
                _launch(calls, issued)
    except BaseException as error:
        # These have places in the order that cannot be given back, and no job to let them go.
        for call in issued:
            reason = f"a call of its group could not be queued: {error!r}"
            call.call.invocation.engine.handler.abort_for(reason)
        for work in works:
            native.issue(work)
        raise
    return works


def _launch(calls: list[StreamedCall], issued: dict[StreamedCall, Work]) -> None:
    def issue() -> Callable[[], None]:
        works = [issued.pop(call) if call in issued else call.issue() for call in calls]
        runs = [run for work in works for run in work._runs]

        def run_all() -> None:
            for run in runs:
                run.hold(False)
            native.complete(runs)
            for work in works:
                if any(run.state == native.RUN_FAILED for run in work._runs):
                    work._outcome()

        return run_all

    checked = [call.call for call in calls]
    event = external.launch(
        ", ".join(dict.fromkeys(call.name for call in checked)),
        checked[0].device,
        list(itertools.chain.from_iterable(call.reads for call in checked)),
        list(itertools.chain.from_iterable(call.writes for call in checked)),
        issue,
        reduces=any(call.reduces for call in checked),
    )
    for call in checked:
        if event:
            call.work._before_result = event.synchronize
