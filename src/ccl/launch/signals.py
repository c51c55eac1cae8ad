"""What signals to the launcher mean for its ranks."""

import contextlib
import ctypes
import os
import signal
import termios
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36


@contextlib.contextmanager
def handling(numbers: Sequence[signal.Signals], handler: Callable[[int], object]) -> Iterator[None]:
    """Call `handler` for each of these signals, but for a hang-up under `nohup`."""
    with contextlib.ExitStack() as cleanup:
        for number in numbers:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                before = signal.signal(number, lambda caught, _: handler(caught))
                cleanup.callback(signal.signal, number, before)
        yield


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the end of `with`. A second one is not held: the body may be stuck."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held = []

    def hold(*caught: Any) -> None:
        held.append(caught)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        handler(*held[0])


def suspend(send: Callable[[int], object]) -> None:
    """Ctrl-Z: stop the ranks and ourselves, and wake them when we are woken."""
    send(signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGSTOP)
    send(signal.SIGCONT)


def adopt_orphans() -> None:
    """Become the parent of what ranks leave behind, so that even a daemon can be ended."""
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)))


@contextlib.contextmanager
def terminal_restored() -> Iterator[None]:
    """A rank that is ended at a debugger's prompt would leave the terminal without echo."""

    def modes() -> list[Any] | None:
        with contextlib.suppress(OSError, termios.error):
            if os.tcgetpgrp(0) == os.getpgrp():  # In the background, it is not ours to touch.
                return termios.tcgetattr(0)
        return None

    before = modes()
    try:
        yield
    finally:
        if before and modes() not in (None, before):
            termios.tcsetattr(0, termios.TCSANOW, before)
