"""What one rank does in one collective, as data. `Schedule` explains the terms."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Buffer(enum.IntEnum):
    """The three buffers of a call, which a schedule sees as rows of chunks.

    The collective decides how many chunks `INPUT` and `OUTPUT` have. `n_chunks` is the schedule's.
    The third, `SCRATCH`, has the chunks that the `Schedule` declares.

    ================ ============================== ==============================
    Collective       `INPUT`                        `OUTPUT`
    ================ ============================== ==============================
    all_reduce, scan `n_chunks`                     `n_chunks`
    exclusive_scan   `n_chunks`                     `n_chunks`, but none on rank 0
    reduce           `n_chunks`                     `n_chunks` on the root
    broadcast        `n_chunks` on the root         `n_chunks` on the other ranks
    all_gather       one                            one for each rank
    gather           one                            one for each rank, on the root
    reduce_scatter   one for each rank              one
    scatter          one for each rank, on the root one
    all_to_all       one for each rank              one for each rank
    barrier          `n_chunks`, all empty          `n_chunks`, all empty
    ================ ============================== ==============================

    Example:
        >>> from ccl.algorithms import Buffer, Span
        >>> print(Span(Buffer.OUTPUT, 2))
        output[2]
    """

    INPUT = 0
    """The rank's contribution. No step may write it."""
    OUTPUT = 1
    """The rank's result. In a call in place, it shares its memory with `INPUT`."""
    SCRATCH = 2
    """Temporary chunks, which `Schedule.scratch` declares and ccl allocates."""


class Span(NamedTuple):
    """One or more neighbouring chunks of a buffer.

    A step on spans of k chunks means k steps, in order. All spans of a step need the same count.

    Example:
        >>> from ccl.algorithms import Buffer, Span
        >>> span = Span(Buffer.INPUT, 4, count=4)
        >>> print(span, span.part(1, 2))
        input[4:8] input[5:7]
    """

    buffer: Buffer
    """The buffer that has the chunks."""
    first: int
    """The index of the first chunk."""
    count: int = 1  # type: ignore[assignment]  # Hides tuple.count, which a span has no use for.
    """The number of chunks."""

    def part(self, offset: int, count: int = 1) -> "Span":
        """Take `count` of these chunks, starting `offset` chunks after the first."""
        return Span(self.buffer, self.first + offset, count)

    def __str__(self) -> str:
        end = "" if self.count == 1 else f":{self.first + self.count}"
        return f"{self.buffer.name.lower()}[{self.first}{end}]"


class From(NamedTuple):
    """An operand of a `Reduce` that arrives from another rank, which has a matching `Send`.

    It is reduced straight from the link, and needs no chunk to land in.

    Example:
        >>> from ccl.algorithms import From
        >>> print(From(3))
        rank 3
    """

    peer: int
    """The rank that sends it."""

    def __str__(self) -> str:
        return f"rank {self.peer}"


@dataclass(frozen=True, slots=True)
class Send:
    """A step that sends the span `source` to the rank `peer`.

    The peer takes it with a `Recv` or a `From`, and the step may not finish until then. Chunks
    between two ranks are matched in order: the nth that is sent is the nth that is received.

    Example:
        >>> from ccl.algorithms import Buffer, Send, Span
        >>> print(Send(1, Span(Buffer.INPUT, 0)))
        send input[0] to rank 1
    """

    peer: int
    source: Span

    def __str__(self) -> str:
        return f"send {self.source} to rank {self.peer}"


@dataclass(frozen=True, slots=True)
class Recv:
    """A step that receives the span `target` from the rank `peer`, which has a matching `Send`.

    Example:
        >>> from ccl.algorithms import Buffer, Recv, Span
        >>> print(Recv(0, Span(Buffer.OUTPUT, 0)))
        recv output[0] from rank 0
    """

    peer: int
    target: Span

    def __str__(self) -> str:
        return f"recv {self.target} from rank {self.peer}"


@dataclass(frozen=True, slots=True)
class Copy:
    """A step that copies the span `source` to the span `target`, within the rank.

    A copy of a chunk onto itself, as in a call in place, costs nothing.

    Example:
        >>> from ccl.algorithms import Buffer, Copy, Span
        >>> print(Copy(Span(Buffer.OUTPUT, 2), Span(Buffer.INPUT, 0)))
        copy output[2] = input[0]
    """

    target: Span
    source: Span

    def __str__(self) -> str:
        return f"copy {self.target} = {self.source}"


@dataclass(frozen=True, slots=True)
class Reduce:
    """A step that computes `target = ((a + b) + c) + ...` with the call's op.

    `operands` is a tuple of two or more, each a `Span` or a `From`, and `target` may be one of
    them. The step takes at most one operand from each peer, and needs them all at once.

    Example:
        >>> from ccl.algorithms import Buffer, From, Reduce, Span
        >>> print(Reduce(Span(Buffer.OUTPUT, 0), (Span(Buffer.INPUT, 0), From(1))))
        reduce output[0] = input[0] + rank 1
    """

    target: Span
    operands: tuple[Span | From, ...]

    def __str__(self) -> str:
        return f"reduce {self.target} = {' + '.join(map(str, self.operands))}"


Step = Send | Recv | Copy | Reduce
Rounds = list[list[Step]]


@dataclass(frozen=True, slots=True, init=False)
class Schedule:
    """What one rank does in one collective: a sequence of rounds, each a sequence of steps.

    Steps work on *chunks*, which are shares of a buffer, so that one schedule fits every size of
    message. Chunks may differ in length, and a step may join only chunks that are always equally
    long. That is why each chunk of `scratch` is declared by naming the chunk whose length it has.

    The steps of a *round* proceed together, so none may write what another reads or writes. Those
    that use one peer in one direction go in their listed order. A rank starts its next round when
    all have ended, whichever round its peers are in. An empty round does nothing, but tells the
    cost model that this rank waits while others work.

    For a large message, ccl repeats the rounds for one *tile* of every chunk at a time, which makes
    a pipeline of a chain or a tree. A tile has 32 KiB to 4 MiB, depending on the links and on
    whether ranks share cores. It shrinks so that the tiles of all of a rank's chunks come to at
    most 24 MiB.

    Example:
        >>> from ccl.algorithms import Buffer, Recv, Schedule, Send, Span
        >>> data = Span(Buffer.OUTPUT, 0)
        >>> schedule = Schedule([[], [Recv(1, data)], [Send(3, data)]])
        >>> len(schedule.rounds), len(schedule.without_idle_rounds().rounds)
        (3, 2)

        This one receives into a chunk of scratch, which is as long as the input:

        >>> spare = Span(Buffer.SCRATCH, 0)
        >>> schedule = Schedule([[Recv(1, spare)]], scratch=[Span(Buffer.INPUT, 0)])
    """

    rounds: tuple[tuple[Step, ...], ...]
    """The steps of each round."""
    n_chunks: int
    """Into how many chunks `INPUT` and `OUTPUT` are cut. All ranks must give the same number.

    It must be 1 where the collective has a chunk for each rank: see `Buffer`.
    """
    scratch: tuple[Span, ...]
    """For each chunk of `SCRATCH`, the chunk of `INPUT` or `OUTPUT` whose length it has."""

    def __init__(
        self, rounds: Iterable[Iterable[Step]], n_chunks: int = 1, scratch: Iterable[Span] = ()
    ) -> None:
        try:
            object.__setattr__(self, "rounds", tuple(map(tuple, rounds)))
            object.__setattr__(self, "scratch", tuple(scratch))
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # From inside a generator.
                raise
            raise TypeError(
                f"{error}: Schedule takes a list of lists of steps, and a list of spans as scratch"
            ) from None
        object.__setattr__(self, "n_chunks", n_chunks)

    def without_idle_rounds(self) -> "Schedule":
        """Make a schedule of the same steps that has no empty rounds."""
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
