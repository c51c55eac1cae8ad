"""Showing the output of many ranks: whole lines, each with its rank's label.

On a terminal, the bottom line is lent to whichever rank last wrote an unfinished one, which is
what a progress bar or a debugger's prompt is. Other ranks' lines pass above it.
"""

import contextlib
import os
import re
import select
import termios
from collections.abc import Callable

from ccl.threads import POLL_INTERVAL_S

_LONGEST_LINE_BYTES = 1 << 24
_ERASE_LINE = b"\r\x1b[K"
_PIECE = re.compile(rb"([^\r\n]*)(\r*\n|\r|\Z)")
_ESCAPE = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")


class Screen:
    """Our stdout or stderr; one object serves both where they are the same terminal."""

    def __init__(self, fd: int, is_signalled: Callable[[], object]) -> None:
        self.fd = fd
        self.is_terminal = os.isatty(fd)
        self.error: OSError | None = None
        """Why output was last lost."""
        self._is_signalled = is_signalled
        self._is_stuck = False
        self._bottom_writer: Lines | None = None  # Whose unfinished line is on the bottom line.
        self._shown = b""

    def open_terminal(self, label_width: int) -> tuple[int, int] | None:
        """A pseudo-terminal for a rank, as wide as what the label leaves; None if we have none."""
        if self.is_terminal:
            with contextlib.suppress(OSError):
                ours, theirs = os.openpty()
                modes = termios.tcgetattr(theirs)
                modes[1] &= ~termios.OPOST  # Bytes arrive as they were written.
                termios.tcsetattr(theirs, termios.TCSANOW, modes)
                self.fit(ours, label_width)
                return ours, theirs
        return None

    def fit(self, terminal_fd: int, label_width: int) -> None:
        """Give a rank's pseudo-terminal our present size."""
        with contextlib.suppress(OSError, termios.error):
            rows, columns = termios.tcgetwinsize(self.fd)
            termios.tcsetwinsize(terminal_fd, (rows or 24, max(1, (columns or 80) - label_width)))

    def say(self, text: str) -> None:
        """Print lines of the launcher's own."""
        self.show(None, f"{text}\n".encode(errors="backslashreplace"))

    def show(self, writer: "Lines | None", finished: bytes, unfinished: bytes = b"") -> None:
        """Print whole lines, and let `unfinished` replace the writer's last unfinished one."""
        data = finished + unfinished
        if self._bottom_writer is writer and data.startswith(self._shown):
            data = data[len(self._shown) :]  # It only grew: leave the cursor to a line editor.
        elif self._shown:
            if self._bottom_writer is not writer and not unfinished:
                writer, unfinished = self._bottom_writer, self._shown
            data = self._clear_bottom_line() + finished + unfinished
        self._bottom_writer, self._shown = writer, unfinished
        self._write(data)

    def _clear_bottom_line(self) -> bytes:
        with contextlib.suppress(OSError):
            width = len(_ESCAPE.sub(b"", self._shown).decode(errors="replace"))
            if 0 < os.get_terminal_size(self.fd).columns < width:
                return b"\n"  # It wrapped, so it cannot be erased.
        return _ERASE_LINE

    def _write(self, data: bytes) -> None:
        """Never block for good: a reader that has stalled must not keep us from a signal."""
        poller = select.poll()
        poller.register(self.fd, select.POLLOUT)
        left = memoryview(data)
        waits = 0
        while left and not self._is_stuck:
            if not poller.poll(1000 * POLL_INTERVAL_S):
                waits += bool(self._is_signalled())
                self._is_stuck = waits * POLL_INTERVAL_S > 1
                continue
            try:
                left = left[os.write(self.fd, left[: select.PIPE_BUF]) :]
            except BlockingIOError:
                continue
            except OSError as error:
                self.error = error
                return


class Lines:
    """One stream of one rank, on its way to a screen."""

    def __init__(self, screen: Screen, label: str) -> None:
        self._screen = screen
        self._label = os.fsencode(label)
        self._line = bytearray()
        self._after_carriage_return = False  # If so, more text starts the line anew.

    def feed(self, data: bytes) -> None:
        """Take what the rank wrote; b"" means that it will write no more."""
        finished = bytearray()
        for text, ending in _PIECE.findall(data):
            if text and self._after_carriage_return:
                # A terminal overwrites the line. A file keeps each state on a line of its own.
                if self._line.strip() and not self._screen.is_terminal:
                    finished += self._label + self._line + b"\n"
                self._line.clear()
                self._after_carriage_return = False
            self._line += text
            self._after_carriage_return |= ending == b"\r"
            full = len(self._line) > _LONGEST_LINE_BYTES
            if ending.endswith(b"\n") or full or (self._line and not data):
                finished += self._label + self._line + b"\n"
                self._line.clear()
                self._after_carriage_return = False
        live = self._screen.is_terminal and self._line
        self._screen.show(self, bytes(finished), self._label + self._line if live else b"")


def open_screens(is_signalled: Callable[[], object]) -> tuple[Screen, Screen]:
    """Screens for stdout and stderr."""
    out, err = Screen(1, is_signalled), Screen(2, is_signalled)
    shared = out.is_terminal and err.is_terminal and os.path.sameopenfile(1, 2)
    return out, out if shared else err
