"""`ccl.spawn`: run a function on several ranks, each a fresh process."""

import codecs
import contextlib
import inspect
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, TextIO

from ccl import _os, settings
from ccl.bootstrap.root import Root
from ccl.config import Config, checked_int, checked_seconds
from ccl.errors import ArgumentError, RankLostError, UsageError, WaitTimeoutError, name_ranks
from ccl.launch import shipping
from ccl.launch.absence import Absence
from ccl.launch.loop import Loop
from ccl.launch.processes import Outlet, Process, ProcessSet, cannot_start, describe_exit
from ccl.launch.signals import interrupt_deferred
from ccl.launch.variables import NodePlacement, rank_environments, reserve_port
from ccl.launch.worker import LENGTH_BYTES, SHOW_STACKS, Report

Environment = Mapping[str, object]

_CAUSE_WAIT_S = 1.0  # For the failure behind a rank's complaint that a peer has gone.
_UNWIND_S = 0.3  # For ranks to finish their own clean-up, before they are signalled.
_GRACE_S = 2.0  # Between SIGTERM and SIGKILL.
_LONGEST_LINE = 1 << 20

# The caller's path is set first, so that the rank imports the same ccl.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; import ccl.launch.worker; "
    "ccl.launch.worker.main(*map(int, sys.argv[1:4]))"
)


class RankTraceback(Exception):
    """The `__cause__` of an exception from a rank: its traceback there, as text."""


def spawn(
    fn: Callable[..., Any],
    nranks: int,
    *args: Any,
    config: Config | None = None,
    env: Environment | Sequence[Environment | None] | None = None,
    timeout: float | None = None,
    return_exceptions: bool = False,
) -> list[Any]:
    """Run `fn(comm, *args)` in `nranks` fresh processes, and return the results in rank order.

    Use it in tests and notebooks. `fn` may be a closure, or come from a notebook cell or a test
    module, and the caller needs no `__main__` guard. The function, its arguments and its results
    are pickled, so each side works on copies. What the ranks print goes to the caller's
    `sys.stdout` and `sys.stderr`.

    This blocks until all ranks have ended. However it ends, the ranks and their children are gone.
    If a rank raises, all are ended, and the first cause is raised here as its own type, with that
    rank's traceback as its `__cause__`.

    Args:
        fn: Gets the rank's communicator, which is closed when it returns.
        nranks: How many processes to start, all on this machine.
        *args: Further arguments for `fn`, the same on every rank.
        config: The communicator's settings.
        env: Variables to add to the ranks' environment: one mapping, or a list of one for each
            rank. None as a value unsets a variable.
        timeout: Seconds after which the ranks print their stacks and are ended.
        return_exceptions: Let the other ranks go on after a failure, and return each exception in
            its rank's place.

    Raises:
        ArgumentError: An argument is bad, or cannot be pickled.
        RankLostError: A rank died, or called `sys.exit` with a status other than 0.
        TransportError: The system would not start a process.
        WaitTimeoutError: The ranks did not end within `timeout`.

    Example:
        >>> def work(comm, scale):
        ...     return comm.all_reduce(comm.rank * scale)
        >>> ccl.spawn(work, 3, 10)
        [30, 30, 30]
    """
    if not callable(fn):
        raise ArgumentError(f"spawn: fn={fn!r}, expected a function: spawn(fn, nranks, *args)")
    if inspect.iscoroutinefunction(fn):
        raise ArgumentError(
            f"spawn: {fn!r} is async; pass `lambda comm: asyncio.run(fn(comm))` in its place"
        )
    nranks = checked_int(nranks, "spawn: nranks", 1, settings.MAX_RANKS)
    if not isinstance(config, Config | None):
        raise ArgumentError(f"spawn: config={config!r}, expected a ccl.Config or None")
    timeout_s = math.inf if timeout is None else checked_seconds(timeout, "spawn: timeout")
    changes = _changes_by_rank(env, nranks)
    if shipping.unpacking:
        raise UsageError(
            "spawn was called while a rank imported the module of its function, which would never "
            "end; move the call into a function, or under `if __name__ == '__main__':`"
        )
    try:
        call, shipped = shipping.pack_call((fn, args))
    except Exception as error:
        raise ArgumentError(
            f"spawn: cannot pickle {getattr(fn, '__qualname__', fn)}, an argument, or a variable "
            f"that it uses ({error}); make that object inside the function"
        ) from error

    loop = Loop(interrupt_deferred)  # Or output that was read but not yet shown would be lost.
    with contextlib.ExitStack() as cleanup:
        root = cleanup.enter_context(Root())
        job_id, unique_id = root.new_id(), root.new_id()
        port = cleanup.enter_context(reserve_port()).getsockname()[1]
        placement = NodePlacement(job_id=job_id, size=nranks, local_size=nranks, master_port=port)
        call_fd = cleanup.enter_context(
            _memory_file(pickle.dumps((nranks, unique_id, config, sys.argv)), call)
        )
        processes = cleanup.enter_context(ProcessSet(loop))
        cleanup.callback(processes.stop, signal.SIGTERM, _GRACE_S)
        absence = Absence(nranks, job_id, unique_id)
        ranks = [_Rank(rank, shipped, absence) for rank in range(nranks)]
        for rank, inherited, change in zip(
            ranks, rank_environments(placement), changes, strict=True
        ):
            variables = {k: _as_text(v) for k, v in (inherited | change).items() if v is not None}
            rank.start(processes, variables, call_fd)

        def failed() -> bool:
            absence.tell_root()
            return not return_exceptions and any(rank.failure for rank in ranks)

        if not loop.run_until(lambda: failed() or not processes.running(), timeout_s):
            raise _time_out(loop, ranks, timeout_s)
        if failed():
            raise _first_cause(loop, processes, ranks).outcome()
    return [rank.outcome(raise_unreadable=not return_exceptions) for rank in ranks]


class _Rank:
    """The caller's view of one rank."""

    process: Process

    def __init__(self, rank: int, shipped: Sequence[Any], absence: Absence) -> None:
        self.rank = rank
        self.report: Report | None = None
        self._shipped = shipped
        self._absence = absence
        self._received = bytearray()

    @property
    def failure(self) -> Report | None:
        return self.report if self.report and self.report.traceback is not None else None

    def start(self, processes: ProcessSet, env: Mapping[str, str], call_fd: int) -> None:
        try:
            outlets = [Outlet([_Relay(stream)]) for stream in (sys.stdout, sys.stderr)]
            outlets.append(Outlet([self._receive]))
            numbers = map(str, (self.rank, call_fd, outlets[-1].their_end))
            self.process = processes.start(
                [sys.executable, "-P", "-c", _PROGRAM, *numbers, *map(str, sys.path)],
                env,
                outlets,
                self._exited,
                stdin=None if os.isatty(0) else subprocess.DEVNULL,
                pass_fds=[call_fd],
            )
        except OSError as error:
            raise cannot_start(self.rank, error) from None

    def outcome(self, *, raise_unreadable: bool = True) -> Any:
        """The result, or the exception ready to be raised: also for a result that will not load."""
        assert self.report is not None
        pickled, text, *_ = self.report
        if not text:
            try:
                return shipping.unpack_reply(pickled, self._shipped)
            except Exception as unreadable:
                unreadable.add_note(f"spawn: rank {self.rank}'s result cannot be unpickled here")
                if raise_unreadable:
                    raise
                return unreadable
        try:
            error = shipping.unpack_reply(pickled, self._shipped)
        except Exception:
            error = RuntimeError(f"rank {self.rank} raised {text.splitlines()[-1]}")
        error.__cause__ = RankTraceback(f"on rank {self.rank}\n{text.rstrip()}")
        return error

    def _receive(self, data: bytes) -> None:
        self._received += data
        if len(self._received) == LENGTH_BYTES + int.from_bytes(self._received[:LENGTH_BYTES]):
            self.report = pickle.loads(memoryview(self._received)[LENGTH_BYTES:])
            self._received = bytearray()

    def _exited(self, process: Process) -> None:
        ending = f"rank {self.rank} (pid {process.pid}) {describe_exit(process.status or 0)}"
        self._absence.note(self.rank, ending)
        if self.report is None or (process.status and not self.failure):
            stage = "after" if self.report else "before"
            error = RankLostError(f"spawn: {stage} its function returned, {ending}", [self.rank])
            self.report = Report(pickle.dumps(error), "", when=time.monotonic())


class _Relay:
    """Copies a rank's output to a Python stream, which is where pytest and Jupyter listen."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._held = ""

    def __call__(self, data: bytes) -> None:
        if self._stream is None:
            return
        text = self._held + self._decoder.decode(data, final=not data)
        with contextlib.suppress(OSError, ValueError):  # A closed stream must not fail the job.
            # Whole lines only, so that ranks do not mix; but a terminal must show a prompt.
            hold = data and len(text) < _LONGEST_LINE and not self._stream.isatty()
            cut = max(text.rfind("\n"), text.rfind("\r")) + 1 if hold else len(text)
            self._held = text[cut:]
            if cut:
                self._stream.write(text[:cut])
                self._stream.flush()


def _first_cause(loop: Loop, processes: ProcessSet, ranks: Sequence[_Rank]) -> _Rank:
    def first() -> tuple[bool, float, int]:
        return min((r.failure.blames_peer, r.failure.when, r.rank) for r in ranks if r.failure)

    loop.run_until(lambda: not first()[0] or not processes.running(), _CAUSE_WAIT_S)
    loop.run_until(lambda: not processes.running(), _UNWIND_S)
    return ranks[first()[-1]]


def _time_out(loop: Loop, ranks: Sequence[_Rank], timeout_s: float) -> WaitTimeoutError:
    late = [rank for rank in ranks if rank.process.status is None]
    for rank in late:
        os.kill(rank.process.pid, SHOW_STACKS)
    error = WaitTimeoutError(
        f"spawn: {name_ranks(rank.rank for rank in late)} did not finish within {timeout_s:g} s "
        "(their stacks are on stderr); raise `timeout` if that was too little",
        [rank.rank for rank in late],
    )
    if failed := [rank for rank in ranks if rank.failure]:
        error.__cause__ = failed[0].outcome()
    loop.run_until(lambda: False, _UNWIND_S)  # Passes on the stacks that they print.
    return error


def _changes_by_rank(env: object, nranks: int) -> list[dict[str, object]]:
    each = [env] * nranks if isinstance(env, Mapping | None) else env
    if not isinstance(each, Sequence) or not all(isinstance(e, Mapping | None) for e in each):
        raise ArgumentError(
            f"spawn: env is a {type(env).__name__}, expected a mapping or a list of one per rank"
        )
    if len(each) != nranks:
        raise ArgumentError(
            f"spawn: env has {len(each)} mappings for {nranks} ranks; give one per rank, "
            "or a single mapping for all"
        )
    changes = [dict(mapping or {}) for mapping in each]
    for change in changes:
        for name, value in change.items():
            if not isinstance(name, str) or not name or "=" in name or "\0" in f"{name}{value}":
                raise ArgumentError(
                    f"spawn: env cannot set {name!r}; a name is a string without '=', "
                    "and neither name nor value may hold a NUL"
                )
    return changes


def _as_text(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


@contextlib.contextmanager
def _memory_file(*parts: bytes) -> Iterator[int]:
    """Where the system has no such files, a nameless temporary one."""
    with contextlib.ExitStack() as cleanup:
        try:
            fd = _os.memory_file("ccl-spawn", sum(map(len, parts)))
            file: BinaryIO = cleanup.enter_context(open(fd, "r+b"))
        except OSError:
            file = cleanup.enter_context(tempfile.TemporaryFile())
        file.writelines(parts)
        file.flush()
        yield file.fileno()
