"""Closes the communicators that are dropped, or still open at exit."""

import functools
import os
import sys
import threading

from ccl import exiting
from ccl.comm.core import Core, live_cores
from ccl.comm.lifecycle import remark_on
from ccl.engine import _engine as native
from ccl.errors import Error
from ccl.log import logger
from ccl.threads import THREAD_PREFIX, start_thread


def close(core: Core, remark: str = "") -> None:
    try:
        core.close(remark)
    except BaseException as error:
        core.finish_closing(error)
        raise


def close_dropped(core: Core) -> None:
    """For a communicator that was garbage-collected, which may happen in any thread."""
    if core.life.is_closed or core.life.pid != os.getpid():
        return
    if core.is_child and not core.life.settled.is_set():  # Its siblings need its part in the split.
        start_thread("close", _close_when_settled, core)
    elif native.is_waiting() or threading.current_thread().name.startswith(THREAD_PREFIX):
        start_thread("close", _close_and_log, core, "")
    else:
        _close_and_log(core, "")


def _close_when_settled(core: Core) -> None:
    core.life.settled.wait()
    _close_and_log(core, "")


@functools.cache
def close_all_at_exit(pid: int) -> None:
    exiting.at_exit(_close_at_exit)
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _close_for_multiprocessing, exitpriority=0)


def _close_at_exit() -> None:
    _close_all(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))


def _close_for_multiprocessing() -> None:
    """Its children skip atexit. And a parent is about to join children that may wait for it.

    Daemons and managers are not among those, since multiprocessing ends them first.
    """
    process = sys.modules["multiprocessing.process"]
    if process.parent_process():
        _close_all(None if isinstance(error := sys.exception(), SystemExit) else error)
    elif any(not (child.daemon or "Manager-" in child.name) for child in process.active_children()):
        _close_at_exit()


def _close_all(uncaught: BaseException | None) -> None:
    remark = remark_on(uncaught, "on an uncaught")
    for core in reversed(live_cores()):
        if uncaught and core.engine.is_busy:
            core.abort_for(f"it is exiting{remark}")
        _close_and_log(core, remark)


def _close_and_log(core: Core, remark: str) -> None:
    try:
        close(core, remark)
    except Error as error:
        logger.warning(
            "%s was never closed, and had failed with %s: %s",
            core.life.label,
            type(error).__name__,
            error,
        )
