"""Turns a schedule into a program: the rounds that the engine runs on each tile, at any length.

A buffer that the links and loops cannot use where it lies (it is strided, or must be widened or
scaled) gets a working copy in scratch: one tile of each chunk, filled before the rounds or emptied
after them. So schedules know nothing of layouts and accumulators, and extra memory stays small.
"""

import enum
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ccl.algorithms import schedule as ir
from ccl.algorithms.collectives import CHUNK_PER_RANK
from ccl.algorithms.cost import sharers
from ccl.algorithms.schedule import Buffer, Schedule
from ccl.algorithms.topology import Topology
from ccl.engine import _engine as native
from ccl.engine.steps import Place, Step


class Needs(enum.IntFlag):
    """What a call asks of its program."""

    PACKING = native.NEEDS_PACKING
    """The input is strided, unaligned or in the other byte order."""
    UNPACKING = native.NEEDS_UNPACKING
    """The output is."""
    SOURCE_KEPT = native.NEEDS_SOURCE_KEPT
    """The input is overwritten in a way that the schedule does not allow for."""
    RAGGED = native.NEEDS_RAGGED
    """Ranks do not know each other's lengths, so nothing may be chosen by them."""
    WIDENING = native.NEEDS_WIDENING
    MULTIPLYING = native.NEEDS_MULTIPLYING
    DIVIDING = native.NEEDS_DIVIDING
    COMPUTE_ONCE = native.NEEDS_COMPUTE_ONCE
    """Two ranks that each reduced an element might come to different bits."""


class _Stripe(NamedTuple):
    """The share of a chunk that one channel carries."""

    buffer: Buffer
    chunk: int
    channel: int


_NOWHERE = Place(native.REGION_SCRATCH, 0)
_REGIONS = {Buffer.INPUT: native.REGION_SOURCE, Buffer.OUTPUT: native.REGION_TARGET}
_KINDS = {ir.Recv: native.STEP_RECEIVE, ir.Copy: native.STEP_COPY, ir.Reduce: native.STEP_REDUCE}


def lower(
    topology: Topology, rank: int, collective: str, schedule: Schedule, channels: int, needs: Needs
) -> native.Program:
    lowering = _Lowering(topology, rank, schedule, channels, needs)
    rounds = lowering.rounds(fills_identity=collective == "exclusive_scan" and rank == 0)
    return native.Program(
        steps=_in_one_list(rounds),
        links=tuple(lowering.links),
        n_leading_sends=0 if Needs.UNPACKING in needs else _count_leading_sends(rounds),
        n_chunks=0 if collective in CHUNK_PER_RANK else schedule.n_chunks,
        n_channels=channels,
        n_slots=lowering.n_slots,
    )


def _in_one_list(rounds: list[list[Step]]) -> tuple[Step, ...]:
    """The steps, each with what the engine must know of those that follow it."""
    backwards, read_later = [], set[Place]()
    for steps in reversed(rounds):
        for n_later, step in enumerate(reversed(steps)):
            is_read_again = step.target in read_later
            backwards.append(step._replace(ends_round=not n_later, is_read_again=is_read_again))
            read_later.update(step.sources)
    return tuple(reversed(backwards))


def _count_leading_sends(rounds: list[list[Step]]) -> int:
    """How many there are, if all the sends come first, and send the input or a bare header."""
    sends = [step for steps in rounds for step in steps if step.kind == native.STEP_SEND]
    come_first = bool(rounds) and sends == rounds[0][: len(sends)]
    send_input = all(
        step.sources[0].region == native.REGION_SOURCE or step.extent == _NOWHERE for step in sends
    )
    return len(sends) if come_first and send_input else 0


class _Lowering:
    def __init__(
        self, topology: Topology, rank: int, schedule: Schedule, channels: int, needs: Needs
    ) -> None:
        self.links: dict[tuple[int, int], Place] = {}
        """By peer and channel."""
        self.n_slots = 0
        self._topology, self._rank, self._schedule = topology, rank, schedule
        self._channels, self._needs = channels, needs
        self._places: dict[_Stripe, Place] = {}
        self._staging: Place | None = None
        self._before: list[Step] = []
        self._after: list[Step] = []

    def rounds(self, *, fills_identity: bool) -> list[list[Step]]:
        rounds = [
            [low for step in steps for low in self._expand(step)] for steps in self._schedule.rounds
        ]
        self._guard(rounds)
        if fills_identity:
            self._fill_identity()
        for steps in rounds:
            steps.sort(key=lambda step: step.kind != native.STEP_SEND)  # Peers start sooner.
            self._share_a_copy(steps)
        return [steps for steps in (self._before, *rounds, self._after) if steps]

    def _expand(self, step: ir.Step) -> Iterator[Step]:
        span = step.source if isinstance(step, ir.Send) else step.target
        for offset, channel in itertools.product(range(span.count), range(self._channels)):
            stripe = _Stripe(span.buffer, span.first + offset, channel)
            sources = tuple(
                self._link(source.peer, channel)
                if isinstance(source, ir.From)
                else self._place(_Stripe(source.buffer, source.first + offset, channel))
                for source in ir.sources_of(step)
            )
            if isinstance(step, ir.Send):
                kind, target = native.STEP_SEND, self._link(step.peer, channel)
            else:
                kind, target = _KINDS[type(step)], self._place(stripe)
            yield self._step(kind, stripe, target, *sources)

    def _guard(self, rounds: list[list[Step]]) -> None:
        """See that a header goes round the ring, so that no two neighbours differ unnoticed."""
        if self._topology.size == 1:
            return
        successor = self._link(self._topology.successor(self._rank), 0)
        predecessor = self._link(self._topology.predecessor(self._rank), 0)
        steps = [step for steps in rounds for step in steps]
        if not any(step.target == successor for step in steps):
            header = Step(native.STEP_SEND, _NOWHERE, 0, successor, (_NOWHERE,))
            rounds[:1] = [[header, *(rounds[0] if rounds else ())]]
        if not any(predecessor in step.sources for step in steps):
            rounds.append([Step(native.STEP_RECEIVE, _NOWHERE, 0, _NOWHERE, (predecessor,))])

    def _share_a_copy(self, steps: list[Step]) -> None:
        """Mark the sends of a payload that goes to the whole host, if the round has one."""
        neighbours = {self.links.get((peer, 0)) for peer in sharers(self._topology, self._rank)}
        sends: dict[object, list[int]] = {}
        for i, step in enumerate(steps):
            if step.target in neighbours:
                sends.setdefault((step.sources, step.extent, step.channel), []).append(i)
        for copies in sends.values():
            if {steps[i].target for i in copies} == neighbours:
                for i in copies:
                    steps[i] = steps[i]._replace(to_whole_host=True)
                return

    def _link(self, peer: int, channel: int) -> Place:
        if self._topology.link_kind(self._rank, peer) == "shm":
            channel = 0
        return self.links.setdefault((peer, channel), Place(native.REGION_LINK, len(self.links)))

    def _chunk(self, stripe: _Stripe) -> Place:
        """Its chunk of the caller's buffer; for scratch, the chunk whose length it has."""
        buffer, chunk, _ = (
            self._schedule.scratch[stripe.chunk] if stripe.buffer is Buffer.SCRATCH else stripe
        )
        return Place(_REGIONS[buffer], chunk)

    def _step(self, kind: int, stripe: _Stripe, target: Place, *sources: Place) -> Step:
        return Step(kind, self._chunk(stripe), stripe.channel, target, sources)

    def _place(self, stripe: _Stripe) -> Place:
        """Where the rounds find a stripe. Its first use sets up its working copy, if any."""
        if stripe not in self._places:
            if stripe.buffer is Buffer.SCRATCH:
                self._places[stripe] = self._new_slot()
            else:
                make_copy = self._load if stripe.buffer is Buffer.INPUT else self._store
                self._places[stripe] = make_copy(stripe)
        return self._places[stripe]

    def _new_slot(self) -> Place:
        self.n_slots += 1
        return Place(native.REGION_SCRATCH, self.n_slots - 1)

    def _staging_slot(self) -> Place:
        """Holds elements between a packing and a conversion. Local steps run in order."""
        self._staging = self._staging or self._new_slot()
        return self._staging

    def _load(self, stripe: _Stripe) -> Place:
        place, needs = self._chunk(stripe), self._needs
        kinds = [
            kind
            for need, kind in (
                (Needs.PACKING, native.STEP_PACK),
                (Needs.WIDENING, native.STEP_WIDEN),
                (Needs.MULTIPLYING, native.STEP_MULTIPLY),
            )
            if need in needs
        ] or [native.STEP_COPY] * (Needs.SOURCE_KEPT in needs)
        working_copy = self._new_slot() if kinds else place
        for kind in kinds:
            is_staged = kind == native.STEP_PACK and Needs.WIDENING in needs
            target = self._staging_slot() if is_staged else working_copy
            self._before.append(self._step(kind, stripe, target, place))
            place = target
        return working_copy

    def _store(self, stripe: _Stripe) -> Place:
        chunk, needs = self._chunk(stripe), self._needs
        result = plain = self._new_slot() if needs & (Needs.UNPACKING | Needs.WIDENING) else chunk
        if Needs.DIVIDING in needs:
            self._after.append(self._step(native.STEP_DIVIDE, stripe, result, result))
        if Needs.WIDENING in needs:
            plain = self._staging_slot() if Needs.UNPACKING in needs else chunk
            self._after.append(self._step(native.STEP_NARROW, stripe, plain, result))
        if Needs.UNPACKING in needs:
            self._after.append(self._step(native.STEP_UNPACK, stripe, chunk, plain))
        return result

    def _fill_identity(self) -> None:
        unpacks = Needs.UNPACKING in self._needs
        # Stripe by stripe, like the input: in place, a tile must not be filled before it is sent.
        for index, channel in itertools.product(
            range(self._schedule.n_chunks), range(self._channels)
        ):
            stripe = _Stripe(Buffer.OUTPUT, index, channel)
            plain = self._staging_slot() if unpacks else self._chunk(stripe)
            self._after.append(self._step(native.STEP_FILL_IDENTITY, stripe, plain))
            if unpacks:
                self._after.append(
                    self._step(native.STEP_UNPACK, stripe, self._chunk(stripe), plain)
                )
