"""The user's line that a call came from: the innermost one that is in no library."""

import contextlib
import os
import sys

from ccl.engine._engine import INSTALLED_FOLDERS as INSTALLED_FOLDERS
from ccl.engine._engine import LIBRARY_FOLDERS as LIBRARY_FOLDERS
from ccl.engine._engine import users_frame as users_frame
from ccl.errors import plain

LIBRARY_FOLDERS.append(os.path.dirname(os.path.dirname(__file__)) + os.sep)
LIBRARY_FOLDERS.append(contextlib.__file__)  # It stands between a `with` of ours and the user.


def call_site() -> tuple[str, int] | None:
    """This thread's file and line."""
    frame = users_frame(sys._getframe(1))
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


def show_call_site() -> str:
    return plain("{}:{}".format(*call_site() or ("<library>", 0)))
