"""Where a thread is in the user's program, for telling others why a rank is late."""

import gc
import os
import sys

from ccl.engine._engine import LIBRARY_FOLDERS

_PYTHONS_OWN = (os.path.dirname(os.__file__) + os.sep, "<frozen ")


def position_of(thread: int) -> str:
    """Such as 'in load() at train.py:40'; empty if the thread runs none of the user's code."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return _read_stack(thread)
    # Python 3.11 may collect garbage while it makes frame objects, and then deadlock or crash.
    gc.disable()
    try:
        return _read_stack(thread)
    finally:
        gc.enable()


def _read_stack(thread: int) -> str:
    libraries = (*LIBRARY_FOLDERS, *_PYTHONS_OWN)
    frame, callee = sys._current_frames().get(thread), ""
    while frame and frame.f_code.co_filename.startswith(libraries):
        callee = f"in {frame.f_code.co_name}() "
        frame = frame.f_back
    return f"{callee}at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
