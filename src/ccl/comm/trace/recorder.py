"""The communicator that `CCL_TRACE` asks for, which records each call before it is made.

With the variable unset, this module is never imported.

A file's order is one that the program could have run in: if a call is known to be over when another
begins, its end is written first. That is all that a replay needs to know of waits and threads.
"""

import collections
import functools
import inspect
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard, TypeVar, cast

import numpy as np

from ccl import settings
from ccl.comm.calls.envelopes import Envelope
from ccl.comm.calls.group import Group, open_group
from ccl.comm.calls.operations import ANY, NOBODY
from ccl.comm.calls.work import Work, when_over
from ccl.comm.core import Core
from ccl.comm.diagnosis.call import Call
from ccl.comm.trace.file import Record, TraceFile, describe_arguments, describe_config
from ccl.engine import _engine as native
from ccl.engine.sites import call_site
from ccl.npu import external
from ccl.npu.tensors import Tensor
from ccl.threads import start_thread
from ccl.tracebacks import drop_library_frames, tidy_error

MAKERS = ("split", "subgroup", "shrink", "grow")
MESSAGES = (
    *("send", "recv", "sendrecv", "recv_array", "probe"),
    *("send_object", "recv_object", "sendrecv_object"),
)
ENDINGS = ("abort", "close")
COLLECTIVES = (
    *("all_reduce", "reduce", "scan", "broadcast", "all_gather", "gather", "reduce_scatter"),
    *("scatter", "all_to_all", "barrier"),
    *("broadcast_object", "all_gather_object", "gather_object", "scatter_object"),
    "all_to_all_object",
)

_Communicator = TypeVar("_Communicator")

_N_SWEPT_CALLS = 64
_N_KNOWN_ALGORITHMS = 4096
_MAX_MESSAGE_CHARS = 2000


class _ThreadState(threading.local):
    maker: "_Call | None" = None
    """The call that makes a child, which this thread is inside."""
    group: Callable[[], Group | None] = type(None)
    group_id = 0


_thread = _ThreadState()
_in_flight: "dict[_Call, Callable[[], bool]]" = {}
"""Calls that have returned and not ended, each with a test of whether it is over."""
os.register_at_fork(after_in_child=_in_flight.clear)


class _Call:
    """A call whose beginning has been written."""

    def __init__(self, tracer: "_Tracer", record: Record, group: Group | None = None) -> None:
        for call in list(_in_flight)[:_N_SWEPT_CALLS]:
            call.end_if_over()
        self.id = next(tracer.file.call_ids)
        self.outcome: Record = {}
        self._file = tracer.file
        self.settle: Callable[[], Record] = dict
        """Gives the rest of the outcome, once the clock has been read."""
        record = record | {"id": self.id, "thread": threading.get_native_id()}
        if group:
            record["group"] = self._number(group)
        self._file.write(record | {"ns": time.monotonic_ns()})

    def end(self) -> None:
        now_ns = time.monotonic_ns()
        self.outcome |= self.settle()
        self._file.write({"record": "end", "id": self.id, "ns": now_ns, **self.outcome})

    def end_later(self, is_over: Callable[[], bool], settle: Callable[[], Record]) -> None:
        self.settle, _in_flight[self] = settle, is_over

    def end_if_over(self) -> None:
        # Two threads may both write the end. That is harmless; one that went on without it is not.
        if (is_over := _in_flight.get(self)) and is_over():
            self.end()
            _in_flight.pop(self, None)

    def _number(self, group: Group) -> int:
        """The id of the first call in the outermost group."""
        while group.outer:
            group = group.outer
        if _thread.group() is not group:
            _thread.group, _thread.group_id = weakref.ref(group), self.id
        return _thread.group_id


class _Tracer:
    """Records one rank of one communicator. It does not keep the handle alive."""

    def __init__(self, core: Core, file: TraceFile) -> None:
        self.file, self._core = file, core
        self._id = next(file.communicator_ids)
        self._algorithms: dict[str, Record] = {}
        init = _Call(self, self._beginning("init", {}, is_async=not core.life.config.blocking))
        self._made_by = _thread.maker and _thread.maker.id
        self._write_identity()
        init.end_later(core.life.settled.is_set, self._settle_init)
        if core.init_may_block:
            start_thread("trace", self._await_init, init)

    def trace(self, name: str, arguments: dict[str, Any], make: Callable[[], Any]) -> Any:
        core = self._core
        if _thread.maker or core.life.pid != os.getpid():
            return make()
        record = self._beginning(name, arguments, bool(arguments.pop("async_op", False)))
        device = core.membership.device if core.planner else None
        if "tensor" in record and device is not None and external.is_deferred(device):
            return self._trace_on_stream(record | {"mode": "stream"}, device, make)
        group = open_group()
        call, n_before = _Call(self, record, group), core.engine.n_collectives
        _thread.maker = call if name in MAKERS else None
        try:
            result = make()
        except BaseException as error:
            call.outcome = _failure(error)
            call.end()
            raise
        finally:
            _thread.maker = None
        if name in MAKERS:  # The child's init, if this thread ran that.
            for pending in list(_in_flight)[-1:]:
                pending.end_if_over()
        if record["mode"] == "blocking" or not isinstance(result, Work):
            call.settle = lambda: self._outcome_of_blocking(record, result, n_before)
            call.end()
        elif group:
            group.add_late_action(lambda: self._watch(call, result))
        else:
            self._watch(call, result)
        return result

    def _beginning(self, name: str, arguments: dict[str, Any], is_async: bool) -> Record:
        mode = "group" if open_group() else "async" if is_async else "blocking"
        record = {"record": "call", "name": name, "communicator": self._id, "mode": mode}
        record["site"] = call_site()
        for operand in arguments.get("out"), arguments.get("x"):
            if isinstance(operand, Tensor):
                record["tensor"] = operand.id, operand.name
        only_receives = name in ("broadcast_object", "scatter_object") and (
            arguments.get("root", 0) != self._core.life.rank
        )
        return record | {"arguments": describe_arguments(arguments, not only_receives)}

    def _write_identity(self) -> None:
        """As much as is known: the child of a split has no rank until its init job has run."""
        core = self._core
        record = {"record": "communicator", "id": self._id, "made_by": self._made_by}
        if identity := core.life.identity:
            record |= {
                "hash": f"{identity.hash:016x}",
                "rank": identity.rank,
                "size": identity.size,
            }
        self.file.write(record | {"config": describe_config(core.life.config)})

    def _await_init(self, init: _Call) -> None:
        self._core.life.settled.wait()
        init.end_if_over()

    def _settle_init(self) -> Record:
        self._write_identity()
        return {} if self._core.planner else _failure(self._core.life.abort.error)

    def _watch(self, call: _Call, work: Work) -> None:
        runs = work._runs
        if work._is_discarded:
            call.outcome = {"withdrawn": True}
            call.end()
            return
        call.end_later(
            lambda: all(run.state != native.RUN_PENDING for run in runs),
            lambda: self._outcome_of_runs(runs),
        )
        when_over(work, call.end_if_over)

    def _trace_on_stream(self, record: Record, device: int, make: Callable[[], Any]) -> Any:
        """Two empty jobs, around the call's own, write its records: in a graph, at each replay."""
        core, group = self._core, open_group()
        begun: collections.deque[tuple[_Call, int]] = collections.deque()
        outcome: Record = {}

        def begin() -> Callable[[], None]:
            begun.append((_Call(self, record), core.engine.n_collectives))
            return lambda: None

        def end() -> Callable[[], None]:
            call, n_before = begun.popleft()
            call.outcome = outcome or self._algorithm(record, n_before)
            call.settle = lambda: {} if outcome else _failure(core.life.abort.error)
            return call.end

        def queue(issue: Callable[[], Callable[[], None]]) -> None:
            external.launch("trace", device, [], [], issue, reduces=False)

        queue(begin)
        try:
            return make()
        except BaseException as error:
            outcome |= _failure(error)
            raise
        finally:
            if group:
                group.add_late_action(lambda: queue(end))
            else:
                queue(end)

    def _outcome_of_blocking(self, record: Record, result: object, n_before: int) -> Record:
        if record["name"] in COLLECTIVES:
            return self._algorithm(record, n_before)
        if record["name"] == "probe":
            found = result[0] if type(result) is tuple else result  # With a reserved tag.
            return (
                {"sender": found.src, "tag": found.tag} if _is_found(found) else {"withdrawn": True}
            )
        if not any(
            record["arguments"].get(name) == "ccl.ANY" for name in ("src", "tag", "recv_tag")
        ):
            return {}
        runs = [run for run in self._core.engine.recent_runs() if run.is_receive]
        ours = [run for run in runs if run.state == native.RUN_DONE and run.site == record["site"]]
        return self._outcome_of_runs(sorted(ours, key=lambda run: run.order)[-1:])

    def _algorithm(self, record: Record, n_before: int) -> Record:
        """Like calls are run alike, so the engine's history is searched for the first one only."""
        key = f"{record['name']}{record['arguments']}"
        if key not in self._algorithms:
            if len(self._algorithms) >= _N_KNOWN_ALGORITHMS:
                self._algorithms.clear()
            runs = self._core.engine.recent_runs()
            runs = [run for run in runs if not run.is_message and run.number > n_before]
            self._algorithms[key] = _method_of(sorted(runs, key=lambda run: run.number))
        return dict(self._algorithms.get(key, {}))  # Another thread may have cleared it.

    def _outcome_of_runs(self, runs: Sequence[native.Run]) -> Record:
        if any(run.state == native.RUN_CANCELLED for run in runs):
            return {"withdrawn": True}
        if any(run.state == native.RUN_FAILED for run in runs):
            return _method_of(runs) | _failure(self._core.life.abort.error)
        found = [{"sender": run.sender, "tag": run.found_tag} for run in runs if run.is_receive]
        return found[0] if found else _method_of(runs)


def _is_found(envelope: object) -> TypeGuard[Envelope]:
    return isinstance(envelope, Envelope) and type(envelope.src) is int and envelope.src >= 0


def _method_of(runs: Sequence[native.Run]) -> Record:
    """Nothing for a call of two phases, as the engine keeps only the method of the first."""
    method = Call.of(runs[-1]).method if runs and not runs[-1].has_two_phases else ""
    return {"algorithm": method} if method else {}


def _failure(error: BaseException | None) -> Record:
    return {"error": [type(error).__name__, str(error)[:_MAX_MESSAGE_CHARS]]} if error else {}


@functools.cache
def traced(base: type[_Communicator]) -> Callable[[Core], _Communicator]:
    """The subclass of Communicator that records its calls."""

    def initialize(self: Any, core: Core) -> None:
        cast(Any, base).__init__(self, core)
        self._tracer = _Tracer(core, TraceFile.in_folder(settings.read("CCL_TRACE") or "."))

    names = [*COLLECTIVES, *MESSAGES, *MAKERS, *ENDINGS]
    members = collections.ChainMap(*(dict(vars(each)) for each in base.__mro__))
    names += [name for name, member in members.items() if _intake_of(member) != native.BY_INDEX]
    methods = {name: _traced(getattr(base, name)) for name in names}
    return type("TracedCommunicator", (base,), methods | {"__init__": initialize})


def _listed(value: Any) -> object:
    is_described = isinstance(value, str | bytes | set | frozenset) or hasattr(value, "tolist")
    if is_described or not isinstance(value, Iterable):
        return value
    return list(itertools.islice(value, settings.MAX_RANKS + 1))


def _intake_of(method: Any) -> int:
    return method.operation.intake if hasattr(method, "operation") else native.BY_INDEX


def _unraw(name: str, intake: int, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which the public call does what a raw one does, so that it replays."""
    for key, value in arguments.items():
        if key in ("x", "out") and isinstance(value, bytes | np.ndarray):
            array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
            if array.flags.forc and not array.dtype.hasobject:
                array = array.ravel("K")
                arguments[key] = array.view(np.uint8) if intake == native.AS_BYTES else array
        elif key in ("src", "dst", "tag", "recv_tag") and type(value) is int and value < 0:
            arguments[key] = NOBODY if value == native.NO_PEER else ANY
    if name == "probe":
        arguments.pop("reserve", None)
        arguments["timeout"] = 0 if arguments.pop("poll", False) else None
    return arguments | {"partial": True} if name in ("recv", "sendrecv") else arguments


def _suits(signature: inspect.Signature, /, *args: Any, **keywords: Any) -> bool:
    try:
        signature.bind(*args, **keywords)
    except TypeError:
        return False
    return True


def _traced(method: Callable[..., Any]) -> Callable[..., Any]:
    name, intake = method.__name__.removeprefix("_"), _intake_of(method)
    signature = inspect.signature(method)
    parameters = list(signature.parameters)[1:]

    @functools.wraps(method)
    def record(self: Any, *args: Any, **keywords: Any) -> Any:
        begun: list[None] = []

        def make() -> Any:
            begun.append(None)
            return method(self, *args, **keywords)

        try:
            if name == "subgroup":  # Its list can be any iterable, and has to be read twice.
                args = tuple(map(_listed, args))
                keywords = {key: _listed(value) for key, value in keywords.items()}
            arguments = dict(zip(parameters, args, strict=False)) | keywords
            if intake != native.BY_INDEX:
                arguments = _unraw(name, intake, arguments)
            return self._tracer.trace(name, arguments, make)
        except BaseException as error:
            if not (begun or isinstance(error, Exception)):  # The peers would wait for the call.
                (self._core.finish_closing if name == "close" else self._core.interrupt_call)(error)
            tidy_error(error, self._core.life.rank)
            if isinstance(error, TypeError) and not _suits(signature, self, *args, **keywords):
                drop_library_frames(error)
            raise

    return record
