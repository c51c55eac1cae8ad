"""The way of every call that the engine's cache does not finish: intake, plan, submit.

    intake -> builder -> planner -> engine

A plain call is then left in that cache, so that its repeats never come here.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ccl.comm.call import Call
from ccl.comm.group import open_group
from ccl.comm.intake import Operand, take
from ccl.comm.messages import RECV, SEND, SENDRECV
from ccl.comm.ragged import SCATTER
from ccl.comm.request import Allocate, Arguments, Counted, Head, Operation, Part, Request
from ccl.comm.work import Work
from ccl.config import checked_timeout
from ccl.engine import _engine as native
from ccl.errors import ArgumentError, UsageError

if TYPE_CHECKING:
    from ccl.comm.core import Core

_REFUSED_HASH = 0  # The same for any reason, since ranks may refuse one call for different ones.


class Invocation(NamedTuple):
    """A call as the user made it, in the order of the engine's `call`."""

    operation: Operation
    x: Any
    out: Any
    op: object
    peer: Any
    detail: object
    timeout: object


class Issuer:
    """Makes the calls of one rank."""

    def __init__(self, core: "Core") -> None:
        self._core = core
        self._engine = core.engine

    def issue(self, call: Sequence[Any], async_op: object, subject: object = None) -> Any:
        """Make a call on host memory. `call` has the fields of an Invocation."""
        work = self._recall(call) or self.prepare(Invocation(*call))
        if subject:
            for run in work._runs:
                run.subject = subject
        return self.start(work, async_op)

    def start(self, work: Work, async_op: object) -> Any:
        """Collect the work, leave it to the progress thread, or do it now."""
        if group := open_group():
            group.entries.append(work)
            return work
        if async_op:
            native.submit(work._runs)
            self._core.family.progress.wake()
            return work
        native.complete(work._runs)
        for run in work._runs:
            if run.state == native.RUN_CANCELLED:  # By another thread's close.
                self._core.events.raise_failure(run)
        return work._outcome()

    def prepare(self, call: Invocation) -> Work:
        """Check the call and bind its runs. Nothing is sent."""
        operation = call.operation
        self._core.check_usable(operation.name)
        if operation.takes_objects and open_group():
            raise UsageError(f"{operation.name} cannot be in a group; call it before or after")
        with self.refusing(operation):
            if operation.takes_objects:
                request = self.build(call, call.x, None)
                return self.bind(request, call, None, None)
            x, out = take_operands(call, self._core.rank)
            views = call._replace(x=x and x.view, out=out and out.view)
            if work := self._recall(views):
                work._finish = functools.partial(present, work._result, x, out)
                return work
            request = self.build(call, views.x, views.out)
            self._remember(views, request)
            return self.bind(request, call, x, out)

    def build(self, call: Invocation, x: Any, out: Any, allocate: Allocate = np.empty) -> Request:
        arguments = Arguments(x, out, call.op, call.peer, call.detail, allocate, call.x)
        return call.operation.build(self._core, arguments)

    def bind(
        self, request: Request, call: Invocation, x: Operand | None, out: Operand | None
    ) -> Work:
        timeout_s = checked_timeout(call.timeout) or 0.0
        runs = [part.bind(self._engine, timeout_s) for part in request.parts]

        def finish() -> object:
            result = request.finish(runs) if request.finish else request.result
            return result if call.operation.takes_objects else present(result, x, out)

        return Work(self._core, runs, finish=finish)

    @contextlib.contextmanager
    def refusing(self, operation: Operation) -> Iterator[None]:
        """Around a call's checks. A collective that fails them keeps its place in the order."""
        try:
            yield
        except Exception as error:
            if operation.is_collective:
                self.keep_place(operation.name, f"refused: {error}")
            if isinstance(error, ArgumentError):
                error.args = (f"rank {self._core.rank}: {operation.name}: {error}",)
            raise

    def keep_place(self, name: str, remark: str) -> None:
        core = self._core
        call = Call(name, remark=remark, is_refused=True)
        plan = native.Plan(self._engine, native.PLAN_REFUSED, call, _REFUSED_HASH)
        run = self._engine.bind(plan, None, None, None, 0, 0.0)
        if group := open_group():
            group.has_refusal = True
            group.entries.append(Work(core, (run,)))
            return
        native.complete([run])
        if core.size > 1 and not core.is_closed:  # It may be waiting for us in that call.
            core.reports.tell(core.topology.successor(core.rank), run.number)

    def _remember(self, call: Invocation, request: Request) -> None:
        """Leave the call in the cache, if the cache's key holds all that its checks looked at."""
        is_ragged = call.operation.is_collective and call.detail is not None
        has_fields = any(array is not None and array.dtype.names for array in (call.x, call.out))
        if is_ragged or has_fields or request.finish or any(p.resolve for p in request.parts):
            return
        for part in request.parts:
            if part.source is None or part.source is call.x:
                self._engine.remember(*_cache_key(call, part), part.plan, part.target)

    def _recall(self, call: Sequence[Any]) -> Work | None:
        """The call's work, if it is in the cache."""
        prepare = self._engine.prepare
        if call[0] is not SENDRECV:
            run = prepare(*call)
            return run and Work(self._core, (run,), run.peer if call[0] is RECV else run.result)
        _, x, out, _, (dst, src), tag, timeout = call
        receive = prepare(RECV, out, None, None, src, tag, timeout)
        send = receive and prepare(SEND, x, None, None, dst, tag, timeout)
        if receive and send and not np.may_share_memory(x, out):
            return Work(self._core, (receive, send), src)
        return None


def _cache_key(call: Invocation, part: Part) -> Sequence[object]:
    """A sendrecv is kept as a send and a receive."""
    if call.operation is not SENDRECV:
        return call[:5]
    dst, src = call.peer
    if part.target is None:
        return SEND, call.x, None, None, dst
    return RECV, call.out, None, None, src


def take_operands(call: Invocation, rank: int) -> tuple[Operand | None, Operand | None]:
    is_ignored = call.operation is SCATTER and isinstance(call.peer, Integral) and call.peer != rank
    x = None if call.x is None or is_ignored else take(call.x, "x")
    out = None if call.out is None else take(call.out, "out")
    receiver = x if call.operation is RECV else out
    if receiver and receiver.is_number:
        raise ArgumentError(f"the number {receiver.original!r} cannot hold a result; pass an array")
    is_int = isinstance(call.x, int) and not isinstance(call.x, bool)
    wants_float = not out or out.view.dtype.kind == "f"
    if x and is_int and wants_float and str(call.op).strip().lower() == "avg":
        x = x._replace(view=x.view.astype(np.float64))
    return x, out


def present(result: Any, x: Operand | None, out: Operand | None) -> Any:
    """A builder's result, as the caller's own object or as one of its kind."""
    if isinstance(result, Counted):
        return present(result.result, x, out), result.counts
    if out and isinstance(result, Head):
        return (out.original if hasattr(out.original, "shape") else out.view)[: result.length]
    if out and result is out.view:
        return out.original
    if x and result is x.view:
        if not x.is_number:
            return x.original
        return result[()] if isinstance(x.original, np.generic) else result.item()
    if x and x.convert and isinstance(result, np.ndarray):
        return x.convert(result)
    return result
