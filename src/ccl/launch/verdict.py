"""Telling the first cause of a job's failure from its consequences."""

import math
import re
import signal
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from ccl.errors import name_ranks
from ccl.launch.processes import describe_exit

_TAIL_BYTES = 1 << 15
_FRESH_S = 15.0  # Older output says nothing about why a rank ended.
_MOST_LINES = 60
_PLAIN_LINES = 4  # Enough for a SyntaxError, which comes without a traceback.
_MOST_GROUPS = 8
_MOST_FAILURES = 4096

# Colour codes, and the label that torch puts on a traceback.
_NOISE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|^\[rank\d+\]: ?", re.MULTILINE)
_OPENING = re.compile(r"[ +|]*(Exception Group )?Traceback \(most recent|Fatal Python error: ")
_CHAINING_LINES = (
    "During handling of the above exception",
    "The above exception was the direct cause",
)
_RAISED = re.compile(r'^  File ".*\n(?: .*\n)*([\w.]+)(?=:|$)', re.MULTILINE)
_PEER_FAILED = re.compile(
    r"^(ccl\.\S*(AbortedError|RankLostError)\b"
    r"|(RuntimeError: .*gloo|torch\.distributed\.Dist).*Connection (was likely )?(clos|reset))",
    re.MULTILINE,
)


class Failure(NamedTuple):
    """How one rank ended badly. It travels between nodes as a list."""

    rank: int
    host: str
    pid: int
    status: int
    stopped: bool
    """Whether the launcher had told it to end."""
    when: float
    raised: str
    """The type of the exception in its traceback, if it left one."""
    blames_peer: bool
    """Whether that traceback only tells of a peer's failure."""
    stderr_excerpt: str
    """Its traceback, or else its last lines on stderr."""

    @property
    def is_consequence(self) -> bool:
        return self.stopped or self.blames_peer

    @property
    def exit_status(self) -> int:
        """As a shell would give it."""
        return 128 - self.status if self.status < 0 else self.status


class Tail:
    """The end of a rank's stderr."""

    def __init__(self) -> None:
        self._data = b""
        self._written_at = 0.0
        self._raised_at = 0.0

    def feed(self, data: bytes) -> None:
        if data:
            self._data = (self._data + data)[-_TAIL_BYTES:]
            self._written_at = time.time()
            if b"Traceback (most" in data or b"Fatal Python error" in data:
                self._raised_at = self._written_at

    def failure(self, rank: int, pid: int, status: int, stopped_at: float) -> Failure:
        """The rank has just exited. `stopped_at` is when we signalled it, or inf."""
        excerpt, when = self._excerpt()
        stopped = stopped_at < math.inf
        if when >= stopped_at:
            excerpt = ""  # Whatever it said then, we provoked.
        raised = _RAISED.findall(excerpt)[-1].rpartition(".")[2] if _RAISED.search(excerpt) else ""
        blames_peer = bool(_PEER_FAILED.search(excerpt))
        return Failure(
            rank, socket.gethostname(), pid, status, stopped, when, raised, blames_peer, excerpt
        )

    def _excerpt(self) -> tuple[str, float]:
        """What explains an end at this moment, and when that end began."""
        now = time.time()
        if now - self._written_at > _FRESH_S:
            return "", now
        text = _NOISE.sub("", self._data.decode(errors="backslashreplace"))
        lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n")]
        lines = [line for line in lines if line and not line.startswith("Extension modules: ")]
        openings = [
            index
            for index, line in enumerate(lines)
            if _OPENING.match(line) and not (index and lines[index - 1].startswith(_CHAINING_LINES))
        ]
        if not openings or now - self._raised_at > _FRESH_S:
            return "\n".join(lines[-_PLAIN_LINES:]), now
        lines = lines[openings[-1] :]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES // 4 : -_MOST_LINES * 3 // 4] = ["  ..."]
        return "\n".join(lines), self._raised_at


def first_cause(failures: Sequence[Failure]) -> Failure:
    """The earliest failure that is not the consequence of another.

    Order alone would mislead: a rank that raises aborts its peers first, and they may well exit
    before it does.
    """

    def lateness(failure: Failure) -> tuple[int, float]:
        if not failure.is_consequence:
            return 0, failure.when
        if failure.raised and not failure.blames_peer:  # And then hung on its way out.
            return 1, failure.when
        return 2 + failure.stopped, failure.when

    return min(failures, key=lateness)


def abridge(failures: Sequence[Failure]) -> list[Failure]:
    """The failures cut to fit a message: the likely cause in full, the rest in brief."""
    if not failures:
        return []
    cause = first_cause(failures)
    others = [failure for failure in failures if failure is not cause]
    return [cause, *(failure._replace(stderr_excerpt="") for failure in others[:_MOST_FAILURES])]


def explain(failures: Sequence[Failure]) -> str:
    """The first cause in full, then the other ranks in a line for each kind of end."""
    cause = first_cause(failures)
    how = "failed, and hung until it was stopped" if cause.stopped else describe_exit(cause.status)
    lines = [f"first cause: rank {cause.rank} on {cause.host} (pid {cause.pid}) {how}"]
    lines += [f"    {line}" for line in cause.stderr_excerpt.splitlines()]
    if "No module named 'mpi4py'" in cause.stderr_excerpt:
        lines.append("  pass --replace mpi4py before the script's name; then it needs no mpi4py")
    ranks_by_end: dict[str, list[int]] = {}
    for failure in sorted(failures):
        if failure is not cause:
            ranks_by_end.setdefault(_in_brief(failure), []).append(failure.rank)
    groups = list(ranks_by_end.items())
    if rest := [rank for _, ranks in groups[_MOST_GROUPS:] for rank in ranks]:
        groups[_MOST_GROUPS:] = [("failed in other ways", rest)]
    lines += [f"  then {name_ranks(ranks)}: {end}" for end, ranks in groups]
    return "\n".join(lines)


def _in_brief(failure: Failure) -> str:
    if failure.stopped and failure.status == -signal.SIGKILL:
        return "killed by the launcher, as SIGTERM was not enough"
    if failure.raised and (failure.status == 1 or failure.stopped):
        return f"raised {failure.raised}"
    return "stopped by the launcher" if failure.stopped else describe_exit(failure.status)
