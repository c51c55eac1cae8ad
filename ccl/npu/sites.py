"""The user's line that a call came from."""

import sys
from types import FrameType


def call_site() -> str:
    """'file:line' of the innermost caller outside ccl."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and _is_library(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("ccl", "contextlib")
