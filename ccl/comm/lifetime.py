"""The communicators that are open in this process, which are closed at exit if need be."""

import atexit
import functools
import os
import sys
import threading
import traceback
from typing import TYPE_CHECKING

from ccl.comm.progress import THREAD_PREFIX, start_thread
from ccl.engine import _engine as native
from ccl.errors import Error
from ccl.log import logger

if TYPE_CHECKING:
    from ccl.comm.core import Core

_MAX_REMARK_CHARS = 200

_live: "dict[Core, None]" = {}
os.register_at_fork(after_in_child=_live.clear)


def live_cores() -> "list[Core]":
    return list(_live)


def add(core: "Core") -> None:
    _live[core] = None
    _hook_exit(os.getpid())


def remove(core: "Core") -> None:
    _live.pop(core, None)


def is_orderly(error: BaseException | None) -> bool:
    """Whether a program that ends on this has the exit status 0."""
    return error is None or (isinstance(error, SystemExit) and error.code in (None, 0))


def remark_on(error: BaseException | None, how: str) -> str:
    """Such as ', on an uncaught KeyError: 3'; empty for no error, or for an orderly exit."""
    if error is None or is_orderly(error):
        return ""
    summary = traceback.TracebackException(type(error), error, None)  # Survives a bad __str__.
    first_line = str(summary).partition("\n")[0][:_MAX_REMARK_CHARS]
    return f", {how} {type(error).__name__}: {first_line}".removesuffix(": ")


def close_dropped(core: "Core") -> None:
    """For a communicator that was garbage-collected, which may happen in any thread."""
    if core not in _live or core.is_closed:
        return
    is_our_thread = threading.current_thread().name.startswith(THREAD_PREFIX)
    if core.is_child and not core.settled.is_set():  # Its siblings need its part in the split.
        start_thread("close", _close_when_settled, core)
    elif is_our_thread or native.is_waiting():
        start_thread("close", _close_and_log, core, "")
    else:
        _close_and_log(core, "")


def _close_when_settled(core: "Core") -> None:
    core.settled.wait()
    _close_and_log(core, "")


@functools.cache
def _hook_exit(pid: int) -> None:
    atexit.register(_close_at_exit)
    if util := sys.modules.get("multiprocessing.util"):  # Its children skip atexit.
        util.Finalize(None, _close_all_in_child, exitpriority=0)


def _close_at_exit() -> None:
    _close_all(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))


def _close_all_in_child() -> None:
    if sys.modules["multiprocessing.process"].parent_process():
        _close_all(None if isinstance(error := sys.exception(), SystemExit) else error)


def _close_all(uncaught: BaseException | None) -> None:
    remark = remark_on(uncaught, "on an uncaught")
    for core in reversed(live_cores()):
        if uncaught and core.engine.busy:
            core.abort_for(f"it is exiting{remark}")
        _close_and_log(core, remark)


def _close_and_log(core: "Core", remark: str) -> None:
    try:
        core.close(remark)
    except Error as error:
        logger.warning(
            "%s was never closed, and had failed with %s: %s",
            core.label,
            type(error).__name__,
            error,
        )
