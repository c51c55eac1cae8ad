"""The `ccl` logger, and what `CCL_DEBUG` and `CCL_DEBUG_FILE` do to it.

With neither set, the logger is left to the program's own configuration, under which Python shows
warnings on stderr.
"""

import contextlib
import logging
import os
import re
import socket
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ccl import settings
from ccl.errors import ArgumentError, plain_lines

_T = TypeVar("_T")

TRACE = 5
VERSION = logging.WARNING + 5  # Above warnings, so that every level of CCL_DEBUG shows it.
_LEVELS = {"VERSION": VERSION, "WARN": logging.WARNING, "INFO": logging.INFO, "TRACE": TRACE}
_LABELS = {number: name for name, number in _LEVELS.items()} | {logging.DEBUG: "TRACE"}

logger = logging.getLogger("ccl")


def _freeing_locks(method: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """`logging` takes and releases its locks in Python, so Ctrl-C can leave one held for good, and
    the control thread would block on it."""

    def call(argument: Any) -> _T:
        try:
            return method(argument)
        except BaseException:
            handlers, each = [logging.lastResort], cast("logging.Logger | None", logger)
            while each:
                handlers, each = [*handlers, *each.handlers], each.parent
            for lock in vars(logging)["_lock"], *(handler and handler.lock for handler in handlers):
                with contextlib.suppress(RuntimeError):  # This thread does not hold it.
                    while lock:
                        lock.release()
            raise

    return call


vars(logger).update(
    isEnabledFor=_freeing_locks(logger.isEnabledFor), handle=_freeing_locks(logger.handle)
)


def _tidy(record: logging.LogRecord) -> bool:
    if (tidied := plain_lines(message := record.getMessage())) != message:
        record.msg, record.args = tidied, ()
    return True


logger.addFilter(_tidy)

_lock = threading.Lock()
_applied: tuple[str | None, str | None] = (None, None)
_handler: logging.Handler | None = None


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = _LABELS.get(record.levelno, record.levelname)
        return f"{_short_hostname()}:{record.process} CCL {label} {super().format(record)}"


def configure() -> None:
    """Apply the two variables, if they changed since the last call."""
    global _applied, _handler
    level_name, path = wanted = settings.read("CCL_DEBUG"), settings.read("CCL_DEBUG_FILE")
    with _lock:
        if wanted == _applied:
            return
        level = _LEVELS.get((level_name or "WARN").upper().replace("WARNING", "WARN"))
        if level is None:
            raise ArgumentError(f"CCL_DEBUG={level_name!r}: expected one of {', '.join(_LEVELS)}")
        handler = _open_handler(path) if level_name or path else None
        if _handler:
            logger.removeHandler(_handler)
            _handler.close()
        if handler:
            handler.setFormatter(_Formatter())
            logger.addHandler(handler)
        logger.setLevel(level if handler else logging.NOTSET)
        logger.propagate = handler is None
        _applied, _handler = wanted, handler


def version_wanted() -> bool:
    """Whether anybody asked for the version line, which by its level alone would always show."""
    return _applied[0] is not None or logger.isEnabledFor(logging.INFO)


def _open_handler(pattern: str | None) -> logging.Handler:
    if pattern is None:
        return logging.StreamHandler()
    fields = {"%h": _short_hostname(), "%p": str(os.getpid()), "%%": "%"}
    path = os.path.expanduser(re.sub("%[hp%]", lambda match: fields[match[0]], pattern))
    try:
        return logging.FileHandler(path, encoding="utf-8")  # Appends: ranks may share one file.
    except OSError as error:
        raise ArgumentError(
            f"CCL_DEBUG_FILE={pattern!r}: cannot open {path} ({error.strerror}); "
            "name a file in a folder that exists and that you may write to"
        ) from None


def _short_hostname() -> str:
    return socket.gethostname().partition(".")[0]
