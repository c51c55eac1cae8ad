"""The start and the end, and what a program may ask about its MPI."""

import math
import os
import socket
import sys
import threading
import time

from ccl import exiting, settings
from ccl.comm.create import init
from ccl.config import Config
from ccl.MPI import constants
from ccl.MPI.comms import COMM_SELF, COMM_WORLD
from ccl.MPI.context import WORLD, Context
from ccl.MPI.ending import end_with
from ccl.MPI.errors import MpiError
from ccl.MPI.windows import free_all
from ccl.version import VERSION

_main_thread: int | None = None
"""The one that initialized MPI."""


def Init() -> None:
    """A second call does nothing."""
    global _main_thread
    if Is_finalized():
        raise MpiError(constants.ERR_OTHER, "MPI cannot be initialized again after Finalize")
    if not WORLD:
        comm = init(Config(timeout=math.inf, name="COMM_WORLD"))
        world = Context.of(comm, range(comm.size), name="MPI_COMM_WORLD")
        end_with(comm)
        COMM_SELF._bind(world.subgroup([comm.rank], name="MPI_COMM_SELF"))
        COMM_WORLD._bind(world)
        WORLD._bind(world)
        _main_thread = threading.get_ident()


def Init_thread(required: int = constants.THREAD_MULTIPLE) -> int:
    Init()
    return Query_thread()


def initialize_unless_declined() -> None:
    """A program declines by `mpi4py.rc.initialize = False`, or by mpi4py's variable."""
    if sys.argv[:1] == ["-m"] and "ccl.MPI" in sys.orig_argv:  # The program has yet to start.
        return
    rc, variable = getattr(sys.modules.get("mpi4py"), "rc", None), "MPI4PY_RC_INITIALIZE"
    wish = os.environ.get(variable) or str(getattr(rc, "initialize", True))
    if settings.parse_bool(wish, variable):
        Init()


def Finalize() -> None:
    """It waits for other ranks only while a window across hosts is open.

    So does the end of the process, even after `sys.exit`.
    """
    free_all()
    contexts = COMM_SELF._context, WORLD._context
    COMM_SELF._delete_attributes()
    for handle in COMM_SELF, COMM_WORLD, WORLD:
        handle._bind(None)
    for context in contexts:
        context.calls.close()


def _set_abort_status(status: int) -> None:
    """For `python -m mpi4py`, whose program has failed."""
    if status:
        exiting.at_exit(lambda: COMM_WORLD.Abort(status if isinstance(status, int) else 1))


def Is_initialized() -> bool:
    return _main_thread is not None


def Is_finalized() -> bool:
    return Is_initialized() and not WORLD


def Is_thread_main() -> bool:
    return threading.get_ident() == _main_thread


def Query_thread() -> int:
    return constants.THREAD_MULTIPLE


def Get_version() -> tuple[int, int]:
    return constants.VERSION, constants.SUBVERSION


def Get_library_version() -> str:
    return f"ccl {VERSION}"


def get_vendor() -> tuple[str, tuple[int, ...]]:
    return "ccl", tuple(int(part) for part in VERSION.split(".")[:3] if part.isdecimal())


def Get_processor_name() -> str:
    return socket.gethostname()


def Wtick() -> float:
    return time.get_clock_info("perf_counter").resolution


def Pcontrol(level: int) -> None:
    """MPI leaves its meaning to a profiler, and there is none."""
