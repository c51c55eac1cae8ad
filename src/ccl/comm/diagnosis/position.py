"""Where a thread is in the user's program, for telling others why a rank is late."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

from ccl.engine.sites import users_frame
from ccl.errors import plain

_PYTHONS_OWN = (os.path.dirname(os.__file__) + os.sep, "<frozen ")


def position_of(thread: int) -> str:
    """Such as 'in load() at train.py:40'; empty if the thread runs none of the user's code."""
    with _stack_of(thread) as frames:
        for callee, frame in zip([None, *frames], frames, strict=False):
            if users_frame(frame) is frame and not frame.f_code.co_filename.startswith(
                _PYTHONS_OWN
            ):
                inside = f"in {callee.f_code.co_name}() " if callee else ""
                return plain(f"{inside}at {frame.f_code.co_filename}:{frame.f_lineno}")
    return ""


def waits_without_limit(thread: int, functions: Sequence[Callable[..., object]]) -> bool:
    """Whether the thread is in one of these, with no `timeout` and no user's code above it."""
    with _stack_of(thread) as frames:
        for frame in frames:
            if any(frame.f_code is function.__code__ for function in functions):
                return frame.f_locals.get("timeout") is None
            if not frame.f_code.co_filename.startswith(_PYTHONS_OWN):
                break
    return False


@contextlib.contextmanager
def _stack_of(thread: int) -> Iterator[list[FrameType]]:
    """The innermost first."""
    # Python 3.11 may collect garbage while it makes frame objects, and then deadlock or crash.
    pauses_collector = sys.version_info < (3, 12) and gc.isenabled()
    if pauses_collector:
        gc.disable()
    try:
        frames, frame = [], sys._current_frames().get(thread)
        while frame:
            frames.append(frame)
            frame = frame.f_back
        yield frames
    finally:
        if pauses_collector:
            gc.enable()
