"""What one rank does in one collective, as data.

A *chunk* is a share of a buffer; schedules count in chunks, and so fit any message size. A *round*
is steps that proceed together, and ends when all have. Steps that use one peer in one direction go
in listed order, and the nth chunk sent to a peer is the nth that it receives from us.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Buffer(enum.IntEnum):
    """The three buffers of a call. INPUT is never written."""

    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2


class Span(NamedTuple):
    """`count` neighbouring chunks of a buffer. A step on k chunks means k steps, in order."""

    buffer: Buffer
    first: int
    count: int = 1  # type: ignore[assignment]  # Hides tuple.count, which a span has no use for.

    def part(self, offset: int, count: int = 1) -> "Span":
        """`count` of these chunks, from the one at `offset`."""
        return Span(self.buffer, self.first + offset, count)

    def __str__(self) -> str:
        end = "" if self.count == 1 else f":{self.first + self.count}"
        return f"{self.buffer.name.lower()}[{self.first}{end}]"


class From(NamedTuple):
    """An operand that is reduced straight from the link to `peer`."""

    peer: int

    def __str__(self) -> str:
        return f"rank {self.peer}"


@dataclass(frozen=True, slots=True)
class Send:
    """Send `source` to `peer`. It may not finish until the peer has consumed it."""

    peer: int
    source: Span

    def __str__(self) -> str:
        return f"send {self.source} to rank {self.peer}"


@dataclass(frozen=True, slots=True)
class Recv:
    """Receive `target` from `peer`."""

    peer: int
    target: Span

    def __str__(self) -> str:
        return f"recv {self.target} from rank {self.peer}"


@dataclass(frozen=True, slots=True)
class Copy:
    """Copy within this rank. A copy onto itself, as in a call in place, is free."""

    target: Span
    source: Span

    def __str__(self) -> str:
        return f"copy {self.target} = {self.source}"


@dataclass(frozen=True, slots=True)
class Reduce:
    """`target = ((a + b) + c) + ...` over two or more operands, of which `target` may be one.

    It takes at most one operand from each peer, and needs them all at once.
    """

    target: Span
    operands: tuple[Span | From, ...]

    def __str__(self) -> str:
        return f"reduce {self.target} = {' + '.join(map(str, self.operands))}"


Step = Send | Recv | Copy | Reduce
Rounds = list[list[Step]]


@dataclass(frozen=True, slots=True, init=False)
class Schedule:
    """One rank's rounds.

    An empty round does nothing. It tells the cost model that this rank waits while others work.
    """

    rounds: tuple[tuple[Step, ...], ...]
    n_chunks: int
    """Into how many chunks INPUT and OUTPUT are cut, unless the collective has one per rank."""
    scratch: tuple[Span, ...]
    """For each chunk of SCRATCH, the chunk of INPUT or OUTPUT whose length it has."""

    def __init__(
        self, rounds: Iterable[Iterable[Step]], n_chunks: int = 1, scratch: Iterable[Span] = ()
    ) -> None:
        object.__setattr__(self, "rounds", tuple(map(tuple, rounds)))
        object.__setattr__(self, "n_chunks", n_chunks)
        object.__setattr__(self, "scratch", tuple(scratch))

    def without_idle_rounds(self) -> "Schedule":
        """The same steps, as the engine wants them."""
        return Schedule(filter(None, self.rounds), self.n_chunks, self.scratch)


def input_at(first: int = 0, count: int = 1) -> Span:
    return Span(Buffer.INPUT, first, count)


def output_at(first: int = 0, count: int = 1) -> Span:
    return Span(Buffer.OUTPUT, first, count)


def scratch_at(first: int = 0, count: int = 1) -> Span:
    return Span(Buffer.SCRATCH, first, count)


def sources_of(step: Step) -> tuple[Span | From, ...]:
    """Everything that a step reads, from memory or from a link."""
    if isinstance(step, Reduce):
        return step.operands
    return (From(step.peer),) if isinstance(step, Recv) else (step.source,)


def fold(target: Span, operands: Iterable[Span | From]) -> Step:
    """The step that reduces one or more operands into `target`."""
    first, *rest = operands
    if rest:
        return Reduce(target, (first, *rest))
    return Recv(first.peer, target) if isinstance(first, From) else Copy(target, first)


def idle(n_rounds: int) -> Rounds:
    return [[] for _ in range(n_rounds)]


def as_barrier(all_reduce: Schedule) -> Schedule:
    """The messages of an all_reduce without its data: they too reach every rank from every rank."""
    rounds: Rounds = []
    for steps in all_reduce.rounds:
        sends = [Send(step.peer, input_at()) for step in steps if isinstance(step, Send)]
        links = [source for step in steps for source in sources_of(step) if type(source) is From]
        rounds.append([*sends, *(Recv(link.peer, output_at()) for link in links)])
    return Schedule(rounds)
