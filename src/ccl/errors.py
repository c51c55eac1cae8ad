"""Every error that ccl raises. The class says whose fault it is and what is left afterwards."""

import re
import reprlib
from collections.abc import Iterable

_MOST_LINE_CHARS = 2000
# Controls, line separators, changes of direction, and bytes that were no text.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]")


def plain(text: object) -> str:
    """With control characters spelled out, so that a name cannot move the cursor or add a line."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def plain_line(text: object, most_chars: int = _MOST_LINE_CHARS) -> str:
    """The same, without the middle if it is long: an error ends with its remedy."""
    if len(line := plain(text)) <= most_chars:
        return line
    n_kept = most_chars // 3
    return f"{line[:n_kept]} [{len(line) - 2 * n_kept} characters left out] {line[-n_kept:]}"


def plain_lines(text: str) -> str:
    """For a text whose line ends are all our own."""
    return "\n".join(map(plain_line, text.split("\n")))


class Error(Exception):
    """The base of all of ccl's errors. They can be pickled.

    Attributes:
        ranks: The ranks at fault, where any are known. For an init it has at most 1,024 of them.
    """

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(self._tidy(message) if isinstance(message, str) else message)
        self.ranks = tuple(ranks)

    _tidy = staticmethod(plain_lines)

    def __reduce__(self) -> tuple[object, ...]:
        # OSError's own version of this would drop `ranks` and any notes.
        return type(self), (str(self),), self.__dict__


class ArgumentError(Error, ValueError):
    """A call was given a bad value, and has sent nothing.

    The communicator stays usable if every rank was refused. A refused collective keeps its place in
    the order, so a rank that alone skips one meets a `MismatchError`, and never another call's
    data.
    """

    _tidy = staticmethod(plain_line)  # Any line end comes from that value.


class TooLargeError(ArgumentError, MemoryError):
    """The arguments ask for an array that cannot be allocated."""


class UsageError(Error, RuntimeError):
    """The call is not allowed here or now. The communicator is as it was.

    It may be closed, or be used in a forked child, in a signal handler or wrongly in a group. This
    is also raised for an object that arrived and cannot be unpickled, with its sender in `ranks`.
    """


class MismatchError(Error):
    """Ranks disagree on a call or a setting. The communicator has failed.

    The message shows who passed what, from which line. `ranks` are those outside the majority, or
    all of them if there is none.
    """


class RankLostError(Error):
    """`ranks` were still needed, and died, left or fell silent. The communicator has failed."""


class WaitTimeoutError(Error, TimeoutError):
    """`ranks` did not arrive in time. The message says what they were last doing.

    The communicator has failed, unless the limit was that of `Work.wait`, `wait_any`, `wait_all` or
    `wait_ready`.
    """


class AbortedError(Error):
    """`ranks` called `abort`, left `with` on an exception, or were interrupted inside a call."""


class TransportError(Error, OSError):
    """An address cannot be bound, or a peer reached, authenticated or mapped.

    The communicator has failed.
    """


_BY_NAME = {kind.__name__: kind for kind in Error.__subclasses__()}


def pack_error(error: Error) -> list[object]:
    """The error as plain data, for a control message."""
    return [type(error).__name__, str(error), list(map(int, error.ranks))]


def unpack_error(packed: object) -> Error:
    """The inverse of `pack_error`."""
    match packed:
        case [str(name), str(message), list(ranks)] if all(type(rank) is int for rank in ranks):
            return _BY_NAME.get(name, Error)(message, ranks)
    return TransportError("a peer reported a failure in a form that this version cannot read")


def with_caveat(error: Error, caveat: str) -> Error:
    """The error, with a last line on what may lie behind it, unless it has that already."""
    if caveat not in str(error):
        error.args = (f"{error}\n{caveat}.",)
    return error


class _Shortener(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlist = self.maxtuple = 16
        self.maxstring = self.maxother = 80

    def repr_instance(self, x: object, level: int) -> str:
        return " ".join(super().repr_instance(x, level).split())

    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to print the longest ints."""
        return repr(x) if x.bit_length() <= 128 else f"<an int of {x.bit_length()} bits>"


show = _Shortener().repr
"""A value for an error message: short, and whatever the value is."""


def name_ranks(ranks: Iterable[int], most: int = 12) -> str:
    """'rank 3' or 'ranks 0-2, 5', with at most `most` runs spelled out."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(
        f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:most]
    )
    if unnamed := sum(map(len, runs[most:])):
        text += f" and {unnamed} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"
