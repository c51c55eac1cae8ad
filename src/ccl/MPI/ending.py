"""Ends the job when a rank dies, aborts or raises. Not every launcher would: `mpiexec` watches only
the ranks that have spoken to it, and Python's own exit waits for threads.

The same hook sees every uncaught error, so it also takes our frames out of the traceback.
"""

import contextlib
import os
import sys
import time
from types import TracebackType
from typing import NoReturn

from ccl.comm.communicator import Communicator
from ccl.comm.layering import on_rank_failure
from ccl.errors import Error
from ccl.threads import start_thread
from ccl.tracebacks import tidy_uncaught

_GRACE_S = 5.0  # For the program to meet the error itself, and to say where it was.


def exit_now(status: int, text: str) -> NoReturn:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.write(f"{text}\n" * (stream is sys.stderr))
            stream.flush()
    os._exit(status)


def end_with(world: Communicator) -> None:
    earlier_hook, pid = sys.excepthook, os.getpid()

    def on_uncaught(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if traceback and traceback is error.__traceback__:  # A program may call this with others.
            tidy_uncaught(error, "ccl.MPI.", world.rank)
            traceback = error.__traceback__
        earlier_hook(kind, error, traceback)
        if world.size > 1 and os.getpid() == pid and not (sys.flags.inspect or hasattr(sys, "ps1")):
            world.abort(f"it is ending on an uncaught {kind.__name__}: {error}".removesuffix(": "))

    def exit_soon(error: Error) -> None:
        time.sleep(_GRACE_S)
        exit_now(1, f"ccl: rank {world.rank} ends with its job, since {error}")

    sys.excepthook = on_uncaught
    if world.size > 1:
        on_rank_failure(world, lambda error: start_thread("exit", exit_soon, error))
