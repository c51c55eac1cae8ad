"""What a layer on top, for PyTorch or for MPI, needs of a communicator, and users do not."""

import inspect
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar, cast

from ccl.comm.calls.operations import engine_call, operation
from ccl.comm.calls.work import Work
from ccl.comm.communicator import Communicator
from ccl.comm.control.peers import WAS_LOST
from ccl.comm.events import Events
from ccl.comm.membership import exposure
from ccl.comm.window import Window
from ccl.engine._engine import ANY_TAG, AS_BYTES, AS_ELEMENTS, NO_PEER
from ccl.errors import AbortedError, ArgumentError, Error, RankLostError

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Calls = TypeVar("_Calls", bound=Communicator)
_Window = TypeVar("_Window", bound=Window)


def keep_place(comm: Communicator, name: str, reason: str) -> None:
    """For a collective that a layer will not make, so that peers do not wait for it."""
    comm._core.check_usable(name)
    comm._engine.handler.keep_place(name, f"refused: {reason}")


def refuse_collective(comm: Communicator, name: str, reason: str) -> NoReturn:
    """For a layer that checks arguments itself. The call keeps its place in the order."""
    keep_place(comm, name, reason)
    raise ArgumentError(f"rank {comm.rank}: {name}: {reason}") from None


def allow_subgroups_after_failure(comm: Communicator) -> None:
    """For a layer whose groups owe nothing to their parent. Then only its members can fail one."""
    comm._core.life.has_independent_subgroups = True


def number_subgroup(comm: Communicator, ranks: Iterable[int], number: int) -> None:
    """For a layer that counts its groups itself, even those that fail on one rank only.

    The next subgroup of these ranks meets only one with this number. Numbers must rise.
    """
    # The gap leaves room for the unnumbered subgroups that follow, which count on from here.
    comm._core.subgroup_counters[tuple(sorted(ranks))] = itertools.count(number << 32)


# ---- Raw calls, which follow MPI ----
#
# Arrays pair in the order of memory, whatever their shapes. A receive takes a shorter message, and
# a longer one raises and fails nothing. The engine's own numbers stand for ANY and NOBODY.


def as_bytes(name: str, method: _Method) -> _Method:
    """A method of a communicator or a window, as a raw call of this name that ignores dtypes."""
    return _raw(name, method, AS_BYTES)


def as_elements(name: str, method: _Method) -> _Method:
    """The same for a reduction, which needs them."""
    return _raw(name, method, AS_ELEMENTS)


def _raw(name: str, method: _Method, intake: int) -> _Method:
    function: _Method = inspect.unwrap(method)
    return engine_call(function, operation(name, function.__name__.removeprefix("_"), intake))


def make_raw(comm: Communicator, calls: type[_Calls], events: type[Events], title: str) -> _Calls:
    """Give a new communicator the class that has the raw calls, and the layer's own handler."""
    core = comm._core
    core.life.follows_mpi, core.life.title = True, title
    core.engine.handler = events(core)
    if type(comm) is not Communicator:
        from ccl.comm.trace.recorder import traced

        calls = cast("type[_Calls]", traced(cast(type, calls)))
    comm.__class__ = calls
    return cast(_Calls, comm)


def window_of_bytes(
    comm: Communicator, nbytes: int, calls: type[_Window], is_contiguous: bool = False
) -> _Window:
    """As `comm.window`. If `is_contiguous`, the parts on one host follow each other with no gap."""
    try:
        return calls(exposure.expose(comm._core, nbytes, "u1", None, is_contiguous), comm)
    except KeyboardInterrupt as error:
        comm._core.interrupt_call(error)
        raise


def envelope_of(work: Work) -> tuple[int, int, int] | None:
    """The sender, tag and bytes of a receive that has been waited for. None for any other call."""
    run = work._call
    if run.peer == NO_PEER:
        return NO_PEER, ANY_TAG, 0
    return (run.sender, run.found_tag, run.nbytes) if run.found_tag != ANY_TAG else None


def on_rank_failure(comm: Communicator, action: Callable[[Error], object]) -> None:
    """Call this, in any thread, if a rank is lost or aborts the communicator."""

    def listener(error: Error) -> None:
        is_lost = isinstance(error, RankLostError) and WAS_LOST in str(error)  # Not merely ended.
        if is_lost or isinstance(error, AbortedError):
            action(error)

    comm._core.life.abort.listen(listener)


def close_when_idle(comm: Communicator) -> None:
    """If calls are under way, their works hold it, and it closes as the last of them is dropped."""
    if not comm._engine.is_busy:
        comm.close()
