"""The checker's first pass: one rank's schedule, validated and spelled out chunk by chunk."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ccl.algorithms.collectives import REDUCING, chunk_counts
from ccl.algorithms.definition import Algorithm
from ccl.algorithms.schedule import (
    Buffer,
    Copy,
    From,
    Reduce,
    Schedule,
    Send,
    Span,
    Step,
    sources_of,
)

Slot = tuple[Buffer, int]
"""One chunk of one of a rank's buffers."""


class ScheduleError(Exception):
    """What is wrong with some schedules. `check` adds whose they are."""


@dataclass(eq=False, slots=True)
class Move:
    """A step's work on one chunk. It has either a target or a receiver."""

    rank: int
    round: int
    step: Step
    operands: list[Slot | None]
    """None stands for the message from the next of `senders`."""
    senders: list[int]
    target: Slot | None
    receiver: int | None
    length: Hashable
    """Equal for chunks that are equally long in every call."""

    def __str__(self) -> str:
        return f"rank {self.rank}'s `{self.step}` in round {self.round}"


class RankMoves(NamedTuple):
    """A rank's moves, without its idle rounds."""

    rounds: list[list[Move]]
    n_inputs: int
    n_outputs: int


def describe(slot: Slot) -> str:
    return str(Span(*slot))


def spell_out(
    schedule: Schedule, algorithm: Algorithm, rank: int, size: int, root: int
) -> RankMoves:
    """Raises ScheduleError for whatever can be seen to be wrong without the other ranks."""
    if not isinstance(schedule, Schedule):
        raise ScheduleError(
            f"it gave rank {rank} a {type(schedule).__name__}, expected a Schedule(rounds)"
        )
    if type(schedule.n_chunks) is not int or schedule.n_chunks < 1:
        raise ScheduleError(f"rank {rank} has n_chunks={schedule.n_chunks!r}, expected 1 or more")
    lengths = _lengths(schedule, algorithm, rank, size, root)
    rounds = []
    for index, steps in enumerate(schedule.rounds):
        moves: list[Move] = []
        for step in steps:
            try:
                _check_form(step, algorithm, rank, size)
                moves += _moves(step, rank, index, lengths)
            except ScheduleError as fault:
                raise ScheduleError(f"rank {rank}'s `{step!r}` in round {index} {fault}") from None
        if moves:
            rounds.append(moves)
    return RankMoves(rounds, len(lengths[Buffer.INPUT]), len(lengths[Buffer.OUTPUT]))


def _lengths(
    schedule: Schedule, algorithm: Algorithm, rank: int, size: int, root: int
) -> list[list[Hashable]]:
    """A symbol for the length of each chunk that the rank has, by buffer."""
    collective = algorithm.collective
    inputs: list[Hashable]
    outputs: list[Hashable]
    if collective in ("all_gather", "gather"):
        inputs, outputs = [rank], list(range(size))
    elif collective in ("reduce_scatter", "scatter"):
        inputs, outputs = list(range(size)), [rank]
    elif collective != "all_to_all":
        inputs = outputs = list(range(schedule.n_chunks))
    elif algorithm.ragged:
        inputs, outputs = [(rank, p) for p in range(size)], [(p, rank) for p in range(size)]
    else:
        inputs = outputs = [0] * size
    scratch = []
    for model in schedule.scratch:
        if not _is_within(model, [inputs, outputs, []]) or model.count != 1:
            raise ScheduleError(
                f"rank {rank}'s scratch names {model!r}, expected one chunk of INPUT or OUTPUT"
            )
        scratch.append((inputs, outputs)[model.buffer][model.first])
    n_inputs, n_outputs = chunk_counts(collective, size, schedule.n_chunks, rank, root)
    return [inputs[:n_inputs], outputs[:n_outputs], scratch]


def _is_within(span: object, lengths: list[list[Hashable]]) -> bool:
    return (
        type(span) is Span
        and type(span.buffer) is Buffer
        and type(span.first) is type(span.count) is int
        and 0 <= span.first < span.first + span.count <= len(lengths[span.buffer])
    )


def _check_form(step: Step, algorithm: Algorithm, rank: int, size: int) -> None:
    if not isinstance(step, Step):
        raise ScheduleError("is no Send, Recv, Copy or Reduce")
    if isinstance(step, Reduce):
        if algorithm.collective not in REDUCING:
            raise ScheduleError(f"reduces, and {algorithm.collective} has no op")
        if type(step.operands) is not tuple or len(step.operands) < 2:
            raise ScheduleError("needs two or more operands, in a tuple and not a list")
    peers = [source.peer for source in sources_of(step) if type(source) is From]
    if peers and isinstance(step, Send | Copy):
        raise ScheduleError("has a From, which only a Reduce can take")
    for peer in [step.peer] if isinstance(step, Send) else peers:
        if type(peer) is not int or not 0 <= peer < size or peer == rank:
            raise ScheduleError(f"has peer {peer!r}, expected another rank in 0..{size - 1}")
    if len(set(peers)) < len(peers):
        raise ScheduleError("takes two operands from one peer")


def _moves(step: Step, rank: int, index: int, lengths: list[list[Hashable]]) -> Iterator[Move]:
    sources = sources_of(step)
    spans = [source for source in sources if not isinstance(source, From)]
    target, receiver = (None, step.peer) if isinstance(step, Send) else (step.target, None)
    if receiver is None:
        spans.append(target)  # type: ignore[arg-type]  # Checked next, like the others.
    for span in spans:
        if not _is_within(span, lengths):
            is_scratch = getattr(span, "buffer", None) is Buffer.SCRATCH
            remedy = "; declare it with Schedule(..., scratch=[...])" * is_scratch
            raise ScheduleError(f"uses {span!r}, which is not among this rank's chunks{remedy}")
        if span.count != spans[0].count:
            raise ScheduleError("has spans of different counts")
    if target and target.buffer is Buffer.INPUT:
        raise ScheduleError("writes to INPUT")
    senders = [source.peer for source in sources if isinstance(source, From)]
    for i in range(spans[0].count):
        length, *other_lengths = {lengths[span.buffer][span.first + i] for span in spans}
        if other_lengths:
            raise ScheduleError("joins chunks that may differ in length")
        operands = [None if isinstance(s, From) else (s.buffer, s.first + i) for s in sources]
        slot = (target.buffer, target.first + i) if target else None
        yield Move(rank, index, step, operands, senders, slot, receiver, length)
