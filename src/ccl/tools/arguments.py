"""What the commands share in reading a command line: its flags, numbers and files."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from ccl import settings
from ccl.config import checked_int
from ccl.errors import ArgumentError, plain

MAX_LOCAL_RANKS = 4096
"""The most ranks that a command starts on this host."""


class Parser(argparse.ArgumentParser):
    """A parser that reports a bad command line as an ArgumentError."""

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message}; see `{self.prog} --help`")


def whole_number(text: str, flag: str, lowest: int, highest: int) -> int:
    """The value of a flag, within those bounds."""
    return checked_int(settings.parse_int(text, flag), flag, lowest, highest)


def unset_overrides(fields: Iterable[str]) -> None:
    """Unset the variables of these fields of Config, which would beat the command's own choice."""
    for field in fields:
        os.environ.pop(f"CCL_{field.upper()}", None)


def check_writable(path: Path, flag: str) -> None:
    """Refuse an output file now, and not after the work that was to fill it."""
    try:
        is_writable = not path.is_dir() and (
            os.access(path, os.W_OK)
            if path.exists()
            else path.parent.is_dir() and os.access(path.parent, os.W_OK)
        )
    except OSError:
        is_writable = False
    if not is_writable:
        raise ArgumentError(
            f"{flag} {plain(path)}: expected a file in a folder that exists and may be written"
        )


def cannot(verb: str, path: Path, error: OSError) -> ArgumentError:
    """The error for a file that the user named."""
    return ArgumentError(f"cannot {verb} {plain(path)}: {error.strerror}")
