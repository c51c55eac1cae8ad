"""Binds a schedule to lengths, links and loops: the rounds that the engine runs on each tile.

A buffer that the links and loops cannot use where it lies (it is strided, or must be widened or
scaled) gets a *shadow* in scratch: one tile of each chunk, filled before the rounds or emptied
after them. So schedules know nothing of layouts and accumulators, and extra memory stays small.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ccl.algorithms import schedule as ir
from ccl.algorithms.cost import sharers
from ccl.algorithms.schedule import Buffer
from ccl.algorithms.selection import Choice
from ccl.algorithms.topology import Topology
from ccl.engine import _engine as native
from ccl.engine.kernels import Kernel
from ccl.engine.steps import Place, Step
from ccl.transports._links import SMALL_MESSAGE_BYTES

_LINE_BYTES = 64
_NOWHERE = Place(native.REGION_SOURCE, 0)


@dataclass(frozen=True)
class Buffers:
    """The caller's two buffers. Lengths count elements if there is a kernel, and else bytes."""

    input_chunks: Sequence[int]
    output_chunks: Sequence[int]
    input_is_strided: bool
    output_is_strided: bool
    input_is_overwritten: bool
    """In a way that the schedule does not allow for."""
    filler: bytes | None
    """An element with which to fill the output, for a schedule that writes none."""


class Lowered(NamedTuple):
    """The arguments of `Plan` that follow from a schedule."""

    rounds: tuple[tuple[Step, ...], ...]
    n_early_sends: int
    tile_elems: int
    itemsize: int
    scratch_bytes: int
    is_straight: bool


class _Stripe(NamedTuple):
    """The share of a chunk that one channel carries."""

    buffer: Buffer
    chunk: int
    channel: int


def cut(n_elems: int, n_parts: int, itemsize: int) -> list[int]:
    """Near-equal lengths, with each boundary on a cache line. The last may be short or empty."""
    grain = max(1, _LINE_BYTES // itemsize)
    each = -(-n_elems // (n_parts * grain)) * grain
    return [max(0, min(each, n_elems - part * each)) for part in range(n_parts)]


def lower(
    choice: Choice, buffers: Buffers, kernel: Kernel | None, topology: Topology, rank: int
) -> Lowered:
    return _Lowering(choice, buffers, kernel, topology, rank).result()


class _Lowering:
    def __init__(
        self, choice: Choice, buffers: Buffers, kernel: Kernel | None, topology: Topology, rank: int
    ) -> None:
        self._schedule, self._channels = choice.schedule, choice.channels
        self._buffers, self._kernel, self._topology, self._rank = buffers, kernel, topology, rank
        self._itemsize = kernel.itemsize if kernel else 1
        self._wire_itemsize = kernel.wire_itemsize if kernel else 1
        tile_lines = max(1, choice.tile_bytes // self._channels // _LINE_BYTES)
        self._tile_elems = tile_lines * _LINE_BYTES // self._wire_itemsize
        self._lengths = {Buffer.INPUT: buffers.input_chunks, Buffer.OUTPUT: buffers.output_chunks}
        self._starts = {
            buffer: [0, *itertools.accumulate(lengths)] for buffer, lengths in self._lengths.items()
        }
        self._places: dict[_Stripe, Place] = {}
        self._scratch_bytes = 0
        self._staging: Place | None = None
        self._before: list[Step] = []
        self._after: list[Step] = []

    def result(self) -> Lowered:
        rounds = [
            [low for step in steps for low in self._expand(step)] for steps in self._schedule.rounds
        ]
        self._guard(rounds)
        if self._buffers.filler is not None:
            self._fill(self._buffers.filler)
        for steps in rounds:
            steps.sort(key=lambda step: step.kind != native.STEP_SEND)  # Peers start sooner.
            self._share_a_copy(steps)
        rounds = [steps for steps in (self._before, *rounds, self._after) if steps]
        return Lowered(
            tuple(map(tuple, rounds)),
            self._count_early_sends(rounds),
            self._tile_elems,
            self._itemsize,
            self._scratch_bytes,
            all(self._is_plain_and_small(step) for steps in rounds for step in steps),
        )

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
            loop = self._kernel.combine if self._kernel and kind == native.STEP_REDUCE else None
            yield Step(kind, self._extent(stripe)[1], self._wire_itemsize, target, sources, loop)

    def _guard(self, rounds: list[list[Step]]) -> None:
        """See that a header goes round the ring, so that no two neighbours differ unnoticed."""
        if self._topology.size == 1:
            return
        successor = self._link(self._topology.successor(self._rank), 0)
        predecessor = self._link(self._topology.predecessor(self._rank), 0)
        steps = [step for steps in rounds for step in steps]
        if not any(step.target == successor for step in steps):
            header = Step(native.STEP_SEND, 0, 1, successor, (_NOWHERE,))
            rounds[:1] = [[header, *(rounds[0] if rounds else ())]]
        if not any(predecessor in step.sources for step in steps):
            rounds.append([Step(native.STEP_RECEIVE, 0, 1, _NOWHERE, (predecessor,))])

    def _share_a_copy(self, steps: list[Step]) -> None:
        """Mark the sends of a payload that goes to the whole host, if the round has one."""
        neighbours = {
            Place(native.REGION_LINK, peer) for peer in sharers(self._topology, self._rank)
        }
        sends: dict[object, list[int]] = {}
        for i, step in enumerate(steps):
            if step.target in neighbours:
                sends.setdefault((step.sources, step.n_elems), []).append(i)
        for copies in sends.values():
            if {steps[i].target for i in copies} == neighbours:
                for i in copies:
                    steps[i] = steps[i]._replace(to_whole_host=True)
                return

    def _count_early_sends(self, rounds: list[list[Step]]) -> int:
        sends = [step for steps in rounds for step in steps if step.kind == native.STEP_SEND]
        can_go_early = (
            not self._buffers.output_is_strided
            and sends == [step for steps in rounds[:1] for step in steps][: len(sends)]
            and all(step.sources[0].region == native.REGION_SOURCE for step in sends)
            and all(map(self._is_plain_and_small, sends))
        )
        return len(sends) if can_go_early else 0

    def _is_plain_and_small(self, step: Step) -> bool:
        return step.kind in (native.STEP_SEND, *_KINDS.values()) and step.n_elems <= min(
            self._tile_elems, SMALL_MESSAGE_BYTES // step.itemsize
        )

    def _link(self, peer: int, channel: int) -> Place:
        striped = self._topology.link_kind(self._rank, peer) != "shm"
        return Place(native.REGION_LINK, peer, channel if striped else 0)

    def _extent(self, stripe: _Stripe) -> tuple[int, int]:
        """The stripe's first element in its buffer, and its length."""
        buffer, chunk, channel = stripe
        if buffer is Buffer.SCRATCH:
            buffer, chunk, _ = self._schedule.scratch[chunk]
        lengths = cut(self._lengths[buffer][chunk], self._channels, self._itemsize)
        return self._starts[buffer][chunk] + sum(lengths[:channel]), lengths[channel]

    def _place(self, stripe: _Stripe) -> Place:
        """Where the rounds find a stripe. Its first use sets up its shadow, if it needs one."""
        if stripe not in self._places:
            start, n_elems = self._extent(stripe)
            if stripe.buffer is Buffer.SCRATCH:
                place = self._allocate(n_elems)
            elif stripe.buffer is Buffer.INPUT:
                place = self._load(Place(native.REGION_SOURCE, start * self._itemsize), n_elems)
            else:
                place = self._store(Place(native.REGION_TARGET, start * self._itemsize), n_elems)
            self._places[stripe] = place
        return self._places[stripe]

    def _allocate(self, n_elems: int) -> Place:
        place = Place(native.REGION_SCRATCH, self._scratch_bytes)
        nbytes = min(n_elems, self._tile_elems) * self._wire_itemsize
        self._scratch_bytes += -(-nbytes // _LINE_BYTES) * _LINE_BYTES
        return place

    def _staging_tile(self) -> Place:
        """Holds elements between a packing and a conversion. Local steps run in order."""
        self._staging = self._staging or self._allocate(self._tile_elems)
        return self._staging

    def _load(self, place: Place, n_elems: int) -> Place:
        kernel, itemsize, wire = self._kernel, self._itemsize, self._wire_itemsize
        widen, scaling = (kernel.widen, kernel.before) if kernel else (None, None)
        packs = self._buffers.input_is_strided
        if not (packs or widen or scaling or self._buffers.input_is_overwritten):
            return place
        shadow, apply = self._allocate(n_elems), native.STEP_APPLY
        if packs or not (widen or scaling):
            packed = self._staging_tile() if widen else shadow
            kind = native.STEP_PACK if packs else native.STEP_COPY
            self._before.append(Step(kind, n_elems, itemsize, packed, (place,)))
            place = packed
        if widen:
            self._before.append(Step(apply, n_elems, wire, shadow, (place,), widen, None, itemsize))
            place = shadow
        if scaling:
            self._before.append(Step(apply, n_elems, wire, shadow, (place,), *scaling, wire))
        return shadow

    def _store(self, place: Place, n_elems: int) -> Place:
        kernel, itemsize, wire = self._kernel, self._itemsize, self._wire_itemsize
        narrow, scaling = (kernel.narrow, kernel.after) if kernel else (None, None)
        unpacks, apply = self._buffers.output_is_strided, native.STEP_APPLY
        result = plain = self._allocate(n_elems) if unpacks or narrow else place
        if scaling:
            self._after.append(Step(apply, n_elems, wire, result, (result,), *scaling, wire))
        if narrow:
            plain = self._staging_tile() if unpacks else place
            self._after.append(Step(apply, n_elems, itemsize, plain, (result,), narrow, None, wire))
        if unpacks:
            self._after.append(Step(native.STEP_UNPACK, n_elems, itemsize, place, (plain,)))
        return result

    def _fill(self, element: bytes) -> None:
        unpacks = self._buffers.output_is_strided
        # Stripe by stripe, like the input: in place, a tile must not be filled before it is sent.
        for chunk, channel in itertools.product(
            range(len(self._buffers.output_chunks)), range(self._channels)
        ):
            start, n_elems = self._extent(_Stripe(Buffer.OUTPUT, chunk, channel))
            place = Place(native.REGION_TARGET, start * self._itemsize)
            plain = self._staging_tile() if unpacks else place
            self._after.append(
                Step(native.STEP_FILL, n_elems, len(element), plain, (), None, element)
            )
            if unpacks:
                self._after.append(Step(native.STEP_UNPACK, n_elems, len(element), place, (plain,)))


_KINDS = {ir.Recv: native.STEP_RECEIVE, ir.Copy: native.STEP_COPY, ir.Reduce: native.STEP_REDUCE}
