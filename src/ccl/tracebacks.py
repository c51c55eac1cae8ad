"""Prepares a ccl error for the caller: it names the rank, and its traceback has none of our frames.

Wherever an error leaves the library, a handler calls `tidy_error` and then a bare `raise`, which
adds no frame. A handler costs a call that succeeds nothing. An exception that may be a bug of
ours keeps its frames. So does every error while the log is at the debug level.
"""

import functools
import logging
import opcode
import re
import sys
from collections.abc import Callable
from types import FunctionType, TracebackType
from typing import Any, TypeVar, cast

from ccl.errors import Error
from ccl.log import logger

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)

_LIBRARIES = sys.stdlib_module_names | {"ccl", "cloudpickle", "numpy"}
_RANK = re.compile(r"\branks? \d+")
_PREFIX = re.compile(r"rank \d+: ")


def tidy_error(error: BaseException, rank: int | None = None) -> None:
    """`rank` is the one on which it is raised, if that is known. Doing this twice is harmless."""
    if isinstance(error, Error):
        name_rank(error, rank)
        drop_library_frames(error)


def entry_point(
    function: _Function, rank_of: Callable[[Any], int | None] = lambda _: None
) -> _Function:
    """Give a function that handler, if it can afford a frame. `rank_of` gets its first argument."""

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        try:
            return function(*args, **keywords)
        except Error as error:
            tidy_error(error, rank_of(args[0]) if args else None)
            raise

    return cast(_Function, call)


def entry_points(kind: _Class) -> _Class:
    """Make an entry point of each public or special method that the class itself defines."""
    for name, member in vars(kind).items():
        if isinstance(member, FunctionType) and (name[0] != "_" or name.endswith("__")):
            setattr(kind, name, entry_point(member))
    return kind


def tidy_uncaught(error: BaseException, package: str, rank: int) -> None:
    """For a package whose calls cannot afford handlers, and must raise Python's own exceptions.

    There, what comes from a `raise` statement is a refusal, and no bug.
    """
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or not str(last.tb_frame.f_globals.get("__name__")).startswith(package):
        return
    is_raised = opcode.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    if isinstance(error, Error) or (is_raised and not isinstance(error, AssertionError)):
        drop_library_frames(error)
    if isinstance(error, Exception) and not isinstance(error, Error):
        error.add_note(f"Raised on rank {rank}.")


def name_rank(error: BaseException, rank: int | None) -> None:
    """Make this the first rank that the message names, by a prefix unless it is that already."""
    text = str(error)
    if rank is None or error.args != (text,) or _PREFIX.match(text):
        return
    first = _RANK.search(text.partition("\n")[0])
    if not (first and first[0] == f"rank {rank}"):
        text = text.replace(f" while rank {rank} ", " while this rank ", 1)
        text = text.replace(f". Rank {rank} ", ". This rank ", 1)
        error.args = (f"rank {rank}: {text}",)


def drop_library_frames(error: BaseException) -> None:
    """Also those of a cause that the message quotes, and a context that arose in the library."""
    if logger.isEnabledFor(logging.DEBUG):
        return
    error.__traceback__ = _users_frames(error)
    while (context := error.__context__) and _is_internal(context):
        error.__context__ = context.__context__
    if (cause := error.__cause__) and str(cause) in str(error):
        cause.__traceback__ = _users_frames(cause)


def _is_internal(error: BaseException) -> bool:
    return isinstance(error, Exception) and not _users_frames(error)


def _users_frames(error: BaseException) -> TracebackType | None:
    """Those of a plugin, for one, or of an object's `__reduce__`."""
    entries, entry, kept = [], error.__traceback__, None
    while entry:
        if str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            entries.append(entry)
        entry = entry.tb_next
    for entry in reversed(entries):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept
