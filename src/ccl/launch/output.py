"""Routing the ranks' streams to the console and to log files."""

import contextlib
import functools
import re
import socket
import string
import tempfile
from collections.abc import Callable
from pathlib import Path

from ccl.errors import ArgumentError, plain, plain_lines
from ccl.launch.console import Lines, open_screens
from ccl.launch.processes import Outlet
from ccl.launch.spec import STDERR, STDOUT, JobSpec
from ccl.launch.verdict import Tail

_FILE_NAMES = {STDOUT: "stdout.log", STDERR: "stderr.log"}


class Output:
    """The console and the log folder of one job."""

    def __init__(self, spec: JobSpec, is_signalled: Callable[[], object]) -> None:
        self._spec = spec.output
        self._role = spec.role
        self._screens = dict(zip((STDOUT, STDERR), open_screens(is_signalled), strict=True))
        self._terminals: dict[Outlet, Callable[[], None]] = {}
        self._loss_reported = False
        self.folder: Path | None = None
        if any(self._spec.logged) or self._spec.log_dir:
            self.folder = _make_folder(self._spec.log_dir, spec.run_id)
            self.say(f"logs are in {plain(self.folder)}")

    def reader_left(self) -> bool:
        """Whether we write to a pipe that nobody reads any more, as after `| head`.

        Other losses, to a full disk or a terminal that hung up, end no job and are reported once.
        """
        for screen in self._screens.values():
            if isinstance(screen.error, BrokenPipeError):
                return True
            if screen.error and not self._loss_reported:
                self._loss_reported = True
                self.say(f"output is being lost ({screen.error.strerror}); the job goes on")
        return False

    def say(self, text: str) -> None:
        self._screens[STDERR].say(f"ccl run: {plain_lines(text)}")

    def rank_folder(self, attempt: int, local_rank: int) -> Path | None:
        """Where a rank's files go, by torchrun's layout."""
        if self.folder is None:
            return None
        folder = self.folder / f"attempt_{attempt}" / str(local_rank)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def open_outlets(
        self, rank: int, local_rank: int, folder: Path | None, tail: Tail
    ) -> list[Outlet]:
        """A rank's stdout and stderr."""
        label = string.Template(self._spec.label).safe_substitute(
            rank=rank, local_rank=local_rank, role_name=self._role, hostname=socket.gethostname()
        )
        outlets = []
        for stream, screen in self._screens.items():
            sinks: list[Callable[[bytes], None]] = [tail.feed] if stream == STDERR else []
            shown = self._spec.shown[local_rank] & stream
            if shown:
                sinks.append(Lines(screen, label).feed)
            logged = folder and self._spec.logged[local_rank] & stream
            if folder and logged:
                sinks.append(_LogFile(folder / _FILE_NAMES[stream], self.say).feed)
            # A stream that is logged is no terminal, so that the file gets no colours.
            terminal = screen.open_terminal(len(label)) if shown and not logged else None
            outlets.append(outlet := Outlet(sinks, terminal))
            if terminal:
                self._terminals[outlet] = functools.partial(screen.fit, terminal[0], len(label))
        return outlets

    def resize(self) -> None:
        """Pass on a change in the size of our terminal."""
        for outlet, fit in self._terminals.items():
            if outlet.is_open:
                fit()


class _LogFile:
    def __init__(self, path: Path, complain: Callable[[str], None]) -> None:
        self._file = path.open("wb")
        self._complain = complain

    def feed(self, data: bytes) -> None:
        if self._file.closed:
            return
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            self._complain(
                f"cannot write {plain(self._file.name)} ({error.strerror}); the job goes on"
            )
            data = b""
        if not data:
            with contextlib.suppress(OSError):
                self._file.close()


def _make_folder(log_dir: str | None, run_id: str) -> Path:
    try:
        parent = Path(log_dir or tempfile.gettempdir()).expanduser().absolute()
        parent.mkdir(parents=True, exist_ok=True)
        return Path(
            tempfile.mkdtemp(prefix=re.sub(r"[^\w.-]", "_", run_id)[:100] + "_", dir=parent)
        )
    except OSError as error:
        raise ArgumentError(
            f"--log-dir {log_dir}: cannot make a folder there ({error.strerror}); "
            "name a folder that you may write to"
        ) from None
