"""One process's part in a replay.

Calls begin in the order of the file, and each is awaited where the file has its end. A blocking
call gets a thread only if another began before it had ended.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import ccl
from ccl.comm.trace.recorder import COLLECTIVES
from ccl.errors import ArgumentError, plain
from ccl.tools.replay.standins import Buffers, arguments_for
from ccl.tools.trace.reader import Call, Member, Site

# One of these may have ended early in the recording only because its data fitted in a buffer.
# Here it may need a peer that first needs our next call, so it is left in flight if it takes long.
_MAY_END_BY_BUFFERING = frozenset({"send", "broadcast", "reduce", "gather", "scatter", "scan"})
_PATIENCE_S = 1.0
DERIVING = ("split", "subgroup")
"""The calls whose children need no id."""


class Script(NamedTuple):
    calls: list[Call]
    configs: dict[int, ccl.Config]
    """By the id of a member."""
    unique_ids: dict[int, ccl.UniqueId]
    """By the index of a communicator, for all but the children of splits and subgroups."""


class Outcome(NamedTuple):
    time_s: float
    error: tuple[str, str] | None


def play(script: Script) -> dict[int, Outcome]:
    """What came of each call that was made, by its id."""
    player = _Player(script)
    steps = _steps(script.calls)
    events: list[tuple[float, bool, list[Call]]] = [
        (step[-1].began_line, False, step) for step in steps
    ]
    events += [(max(call.ended_line or math.inf for call in step), True, step) for step in steps]
    events.sort(key=lambda event: event[:2])
    finishers: dict[Call, Callable[[], None]] = {}
    try:
        for index, (_, is_end, step) in enumerate(events):
            if is_end:
                finishers.pop(step[0])()
            else:
                finishers[step[0]] = player.begin(step, is_alone=events[index + 1][2] is step)
            if player.fault:
                raise player.fault
    finally:
        player.close()
    return player.outcomes


def _steps(calls: Sequence[Call]) -> list[list[Call]]:
    """Single calls and groups. The child of a shrink or a grow is made by an init of its own."""
    steps = collections.defaultdict(list)
    for call in calls:
        maker = call.member.made_by
        if call.name == "init":
            is_wanted = call.member.rank >= 0 and not (maker and maker.name in DERIVING)
        else:
            holds_a_place = call.name in (*COLLECTIVES, "split")
            is_wanted = call.was_made and (holds_a_place or not call.is_refused)
        if is_wanted and call.name not in ("shrink", "grow"):
            steps[call.id if call.group is None else call.group].append(call)
    return list(steps.values())


@functools.cache
def _caller_at(site: Site) -> Callable[..., Any]:
    """A function that calls another as if from that line, which errors and traces then name."""

    def call(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
        return function(**keywords)

    if 1 < site.line < 1 << 30 and "\0" not in site.file:
        call.__code__ = call.__code__.replace(co_filename=site.file, co_firstlineno=site.line - 1)
    return call


@functools.cache
def _required(method: str) -> dict[str, None]:
    """A trace leaves out what was None."""
    parameters = list(inspect.signature(getattr(ccl.Communicator, method)).parameters.values())
    return {each.name: None for each in parameters[1:] if each.default is each.empty}


class _Player:
    def __init__(self, script: Script) -> None:
        self.outcomes: dict[int, Outcome] = {}
        self.fault: Exception | None = None
        """Why the replay itself cannot go on."""
        self._script = script
        self._buffers = Buffers()
        self._communicators: dict[Member, ccl.Communicator] = {}
        self._children = {call.member.made_by: call.member for call in script.calls}

    def begin(self, step: list[Call], is_alone: bool) -> Callable[[], None]:
        """Start a call or a group, and give the function that waits for it."""
        if step[0].name == "init":
            return self._begin_init(step[0])
        # A communicator whose making failed has no calls.
        step = [call for call in step if call.member in self._communicators]
        is_async = bool(step) and step[0].mode in ("async", "stream")
        borrowed: list[Any] = []
        makers = [self._prepare(call, is_async, borrowed) for call in step]
        results: list[Any] = []
        began = time.perf_counter()

        def run() -> None:
            is_group = any(call.group is not None for call in step)
            with self._noting(step, began), ccl.group() if is_group else contextlib.nullcontext():
                for call, make in zip(step, makers, strict=True):
                    with contextlib.suppress(*[ArgumentError] * call.is_refused):
                        results.append(make())
                        if call.name in DERIVING and results[-1] and call in self._children:
                            self._communicators[self._children[call]] = results[-1]

        thread = None if is_alone or is_async else threading.Thread(target=run, daemon=True)
        if thread:
            thread.start()
        else:
            run()

        def finish() -> None:
            if thread:
                thread.join()
            if is_async and results:
                if step[0].name in _MAY_END_BY_BUFFERING and not _ends_soon(results[0]):
                    return
                with self._noting(step, began):
                    results[0].wait()
            self._buffers.take_back(borrowed)

        return finish

    def close(self) -> None:
        for comm in reversed(self._communicators.values()):
            if comm.state != "closed":
                with contextlib.suppress(ccl.Error):
                    comm.close()

    def _begin_init(self, call: Call) -> Callable[[], None]:
        member, began = call.member, time.perf_counter()
        keywords = {"nranks": member.size, "rank": member.rank}
        config = dataclasses.replace(self._script.configs[member.id], blocking=False)
        unique_id = self._script.unique_ids[member.communicator]
        comm = self._communicators[member] = _caller_at(call.site)(
            ccl.comm_init_rank, keywords | {"unique_id": unique_id, "config": config}
        )

        def finish() -> None:
            with self._noting([call], began):
                comm.wait_ready()

        return finish

    def _prepare(self, call: Call, is_async: bool, borrowed: list[Any]) -> Callable[[], Any]:
        comm, keywords = self._communicators[call.member], dict[str, Any](_required(call.name))
        if call.is_refused:  # Whatever was wrong, the call only kept its place.
            keywords["color" if call.name == "split" else "timeout"] = -1
        else:
            try:
                device = comm.device if call.tensor else 0
                keywords |= arguments_for(call.arguments, device, self._buffers, borrowed)
            except ccl.Error:
                raise
            except Exception as error:
                raise _unplayable(call, error) from None
        if call.name in DERIVING:
            if isinstance(keywords.get("color"), list):  # JSON has no tuples.
                keywords["color"] = tuple(keywords["color"])
            child = self._children.get(call)
            keywords["config"] = child and self._script.configs[child.id]
        elif call.name == "probe":  # One that found nothing is not replayed, so this one may wait.
            keywords.pop("timeout", None)
        elif call.name == "abort":
            keywords["reason"] = "it did so in the recording"
        elif is_async:
            keywords["async_op"] = True
        return functools.partial(_caller_at(call.site), getattr(comm, call.name), keywords)

    @contextlib.contextmanager
    def _noting(self, step: list[Call], began: float) -> Iterator[None]:
        error = None
        try:
            yield
        except ccl.Error as failure:
            error = type(failure).__name__, str(failure)
        except Exception as failure:
            self.fault = _unplayable(step[0], failure)
        outcome = Outcome(time.perf_counter() - began, error)
        self.outcomes |= {call.id: outcome for call in step}


def _ends_soon(work: ccl.Work) -> bool:
    with contextlib.suppress(ccl.Error):
        work.wait(_PATIENCE_S)
    return work.done()


def _unplayable(call: Call, error: Exception) -> ArgumentError:
    return ArgumentError(
        f"cannot replay {call.member.who}'s {call.name} on line {call.began_line} of its trace: "
        f"{type(error).__name__}: {plain(error)}"
    )
