"""What a rank has from the start of init to its end: its settings, its state and its failure."""

import dataclasses
import os
import threading
import traceback
from typing import NamedTuple

from ccl import exiting
from ccl.abort import AbortFlag
from ccl.comm.state import State
from ccl.comm.table import Identity
from ccl.config import Config
from ccl.errors import Error, show, with_caveat
from ccl.threads import Flag
from ccl.tracebacks import name_rank

_MAX_REMARK_CHARS = 200


class Settings(NamedTuple):
    """A checked config."""

    config: Config
    agreed: dict[str, object]
    """What all ranks must agree on."""
    environment: list[bytes]
    """Our variables. While they are the same, so is the outcome of the check."""
    has_plugins: bool
    eager_bytes: int


@dataclasses.dataclass
class Fate:
    """Whether a communicator has failed. Its windows share it; with `split_share`, all children."""

    abort: AbortFlag = dataclasses.field(default_factory=AbortFlag)
    is_known: bool = False
    """The program has seen the failure, or caused it."""


class Lifecycle:
    subgroup: tuple[int, ...] | None = None
    """The list that it was made from."""
    title = ""
    """What errors call it, in place of its name or number."""
    caveat = ""
    """Why some rank may be the wrong process. Every failure mentions it."""
    follows_mpi = False
    """A deadlock fails it with no timeout, and a rank's orderly end fails only those who wait."""
    has_independent_subgroups = False
    """They can be made even while it fails, or afterwards."""

    def __init__(self, settings: Settings, fate: Fate) -> None:
        self.settings, self.config = settings, settings.config
        self.fate, self.abort = fate, fate.abort
        self.pid, self.creating_thread = os.getpid(), threading.get_ident()
        self.identity: Identity | None = None
        """The child of a split learns its own in its init job."""
        self.settled = Flag()
        """Set when the init job has ended, well or badly."""
        self.is_closed = self.is_freed = False

    @property
    def rank(self) -> int | None:
        return self.identity.rank if self.identity else None

    @property
    def label(self) -> str:
        if self.title:
            return self.title
        number = f"{self.identity.hash if self.identity else 0:016x}"
        origin = f" (subgroup {show(list(self.subgroup))})" if self.subgroup else ""
        return f"communicator {repr(self.config.name) if self.config.name else number}{origin}"

    @property
    def state(self) -> State:
        if self.is_closed:
            return State.CLOSED
        if self.abort.error:
            return State.FAILED
        return State.READY if self.settled.is_set() else State.INITIALIZING

    def raise_if_failed(self, note: str | None = None) -> None:
        try:
            self.abort.check()
        except Error as error:
            self.fate.is_known = True
            exiting.end_daemon_quietly()
            with_caveat(error, self.caveat)
            name_rank(error, self.rank)
            if note:
                error.add_note(note)
            raise

    def abandon(self, error: Error) -> None:
        """Fail the communicator by this rank's own doing."""
        if not self.is_freed:
            self.fate.is_known = True
            self.abort.set(error)


def is_orderly(error: BaseException | None) -> bool:
    """Whether a program that ends on this has the exit status 0."""
    return error is None or (isinstance(error, SystemExit) and error.code in (None, 0))


def remark_on(error: BaseException | None, how: str) -> str:
    """Such as ', on an uncaught KeyError: 3'; empty for no error, or for an orderly exit."""
    if error is None or is_orderly(error):
        return ""
    summary = traceback.TracebackException(type(error), error, None)  # Survives a bad __str__.
    first_line = str(summary).partition("\n")[0][:_MAX_REMARK_CHARS]
    return f", {how} {type(error).__name__}: {first_line}".removesuffix(": ")
