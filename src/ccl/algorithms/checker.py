"""The proof that an algorithm is right on a topology: all ranks' schedules, run on symbols.

Links have no buffer here: a send and its receive finish together. Since no round has a race and
each pair's messages keep their order, every order of execution then gives the same result, and
buffering can only remove waits. So one run proves them all, and each tile is one more such run.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ccl.algorithms.collectives import CHUNK_PER_RANK
from ccl.algorithms.definition import Algorithm
from ccl.algorithms.moves import Move, RankMoves, ScheduleError, Slot, describe, spell_out
from ccl.algorithms.schedule import Buffer, Schedule
from ccl.algorithms.topology import Topology
from ccl.errors import ArgumentError, name_ranks
from ccl.plugins import blaming

_IN_PLACE = frozenset({"all_reduce", "reduce", "scan", "exclusive_scan", "all_gather", "gather"})


class _Value(NamedTuple):
    """What a chunk holds: the reduction of one input chunk over some ranks."""

    chunk: int
    ranks: int
    """One bit for each."""
    expression: int
    """Equal for values that were reduced in the very same order."""
    in_rank_order: bool = True


def check(algorithm: Algorithm, topology: Topology, root: int = 0) -> None:
    """As `ccl.algorithms.check`, which says what is proved."""
    if not isinstance(algorithm, Algorithm):
        raise ArgumentError(f"check: got {algorithm!r}, expected a function under @algorithm(...)")
    if not isinstance(topology, Topology):
        raise ArgumentError(f"check: got {topology!r}, expected a topology, as Topology('aaaa')")
    topology.host_of(root)  # Refuses a root that is no rank.
    with blaming(str(algorithm)):
        schedules = [algorithm.schedule(rank, topology, root) for rank in range(topology.size)]
    form = ""
    try:
        all_moves = [
            spell_out(s, algorithm, r, topology.size, root) for r, s in enumerate(schedules)
        ]
        _check_same_cut(algorithm, schedules)
        order = list(_execution_order(all_moves))
        if algorithm.collective == "barrier":
            _check_all_hear(all_moves, order)
            return
        _Evaluation(algorithm, all_moves, root, in_place=False).run(order)
        if algorithm.collective in _IN_PLACE:
            form = " in place (where INPUT is OUTPUT)"
            _Evaluation(algorithm, all_moves, root, in_place=True).run(order)
    except ScheduleError as fault:
        raise ArgumentError(
            f"{algorithm} is wrong{form} for size {topology.size}, root {root}: {fault}"
        ) from None


def _check_same_cut(algorithm: Algorithm, schedules: Sequence[Schedule]) -> None:
    expected = 1 if algorithm.collective in CHUNK_PER_RANK else schedules[0].n_chunks
    for rank, schedule in enumerate(schedules):
        if schedule.n_chunks != expected:
            raise ScheduleError(f"rank {rank} has n_chunks={schedule.n_chunks}, not {expected}")


class _Event(NamedTuple):
    """A move that writes, with the sends that it consumes, in the order of its operands."""

    move: Move
    sends: list[Move]


def _execution_order(all_moves: Sequence[RankMoves]) -> Iterator[_Event]:
    """One order in which everything can finish without buffering."""
    rounds = [iter(rank_moves.rounds) for rank_moves in all_moves]
    unfinished = [0] * len(all_moves)
    sending: dict[tuple[int, int], deque[Move]] = {}  # By (sender, receiver), as is the next.
    receiving: dict[tuple[int, int], deque[Move]] = {}
    n_awaited: dict[Move, int] = {}
    ready: list[Move] = []

    def meet(pair: tuple[int, int]) -> None:
        """One of the pair's two queues has a new head."""
        if sending.get(pair) and receiving.get(pair):
            move = receiving[pair][0]
            n_awaited[move] -= 1
            if not n_awaited[move]:
                ready.append(move)

    def post(queues: dict[tuple[int, int], deque[Move]], pair: tuple[int, int], move: Move) -> None:
        queue = queues.setdefault(pair, deque())
        queue.append(move)
        if len(queue) == 1:
            meet(pair)

    def start_round(rank: int) -> None:
        moves = next(rounds[rank], ())
        unfinished[rank] = len(moves)
        for move in moves:
            if move.receiver is not None:
                post(sending, (rank, move.receiver), move)
            elif move.senders:
                n_awaited[move] = len(move.senders)
                for sender in move.senders:
                    post(receiving, (sender, rank), move)
            else:
                ready.append(move)

    for rank in range(len(all_moves)):
        start_round(rank)
    while ready:
        move = ready.pop()
        sends = []
        for sender in move.senders:
            pair = sender, move.rank
            sends.append(sending[pair].popleft())
            receiving[pair].popleft()
            meet(pair)
        yield _Event(move, sends)
        for rank in (*move.senders, move.rank):
            unfinished[rank] -= 1
            if not unfinished[rank]:
                start_round(rank)

    stuck = {queue[0] for queue in (*sending.values(), *receiving.values()) if queue}
    if stuck:
        waits = sorted(stuck, key=lambda move: (move.rank, str(move)))
        raise ScheduleError(f"deadlock: these wait for ever: {'; '.join(map(str, waits[:6]))}")


def _check_all_hear(all_moves: Sequence[RankMoves], order: Sequence[_Event]) -> None:
    """A message tells of the ranks that its sender had heard from before that round."""
    heard = [1 << rank for rank in range(len(all_moves))]
    before_round: dict[tuple[int, int], int] = {}
    for move, sends in order:
        for party in (move, *sends):
            before_round.setdefault((party.rank, party.round), heard[party.rank])
        for send in sends:
            heard[move.rank] |= before_round[send.rank, send.round]
    for rank, ranks in enumerate(heard):
        if missing := ~ranks & ((1 << len(all_moves)) - 1):
            raise ScheduleError(f"rank {rank} may leave before {_name(missing)} arrived")


class _Evaluation:
    """One run on symbols, either in place or not."""

    def __init__(
        self, algorithm: Algorithm, all_moves: Sequence[RankMoves], root: int, *, in_place: bool
    ) -> None:
        self._algorithm = algorithm
        self._programs = all_moves
        self._root = root
        gathers = algorithm.collective in CHUNK_PER_RANK
        self._aliases: list[dict[Slot, Slot]] = []
        self._memory: list[dict[Slot, _Value]] = []
        for rank, rank_moves in enumerate(all_moves):
            inputs = [(Buffer.INPUT, i) for i in range(rank_moves.n_inputs)]
            shared = inputs if in_place and rank_moves.n_outputs else []
            aliases = {slot: (Buffer.OUTPUT, rank if gathers else slot[1]) for slot in shared}
            self._aliases.append(aliases)
            self._memory.append({aliases.get(s, s): _Value(s[1], 1 << rank, rank) for s in inputs})
        # The number of each reduction, and the rank that made it first.
        self._reductions: dict[tuple[int, int, int], tuple[int, int]] = {}

    def run(self, order: Sequence[_Event]) -> None:
        for rank_moves, aliases in zip(self._programs, self._aliases, strict=True):
            for moves in rank_moves.rounds:
                _check_no_race(moves, aliases)
        for move, sends in order:
            arriving = iter(sends)
            total = None
            for operand in move.operands:
                holder = move if operand else next(arriving)
                value = self._read(holder, operand or holder.operands[0], move)
                total = value if total is None else self._reduce(total, value, move)
            if total and move.target:
                self._memory[move.rank][move.target] = total
        self._check_results()

    def _read(self, holder: Move, slot: Slot | None, user: Move) -> _Value:
        value = slot and self._memory[holder.rank].get(self._aliases[holder.rank].get(slot, slot))
        if not value:
            raise ScheduleError(f"{holder} reads a chunk that nothing has written")
        if holder.length != user.length:
            raise ScheduleError(f"{holder} meets {user}, whose chunk may differ in length")
        return value

    def _reduce(self, left: _Value, right: _Value, move: Move) -> _Value:
        if left.chunk != right.chunk:
            raise ScheduleError(f"{move} mixes input chunks {left.chunk} and {right.chunk}")
        if twice := left.ranks & right.ranks:
            raise ScheduleError(f"{move} counts {_name(twice)} twice")
        fresh = len(self._programs) + len(self._reductions), move.rank
        key = left.chunk, left.expression, right.expression
        expression, maker = self._reductions.setdefault(key, fresh)
        if maker != move.rank and self._algorithm.compute_once:
            raise ScheduleError(f"it claims compute_once, but {move} repeats rank {maker}'s work")
        ordered = left.in_rank_order and right.ranks.bit_count() == 1 and right.ranks > left.ranks
        return _Value(left.chunk, left.ranks | right.ranks, expression, ordered)

    def _check_results(self) -> None:
        expressions: dict[tuple[int, int], int] = {}
        for rank, rank_moves in enumerate(self._programs):
            for index in range(rank_moves.n_outputs):
                slot = Buffer.OUTPUT, index
                chunk, ranks = self._expected(rank, index)
                value = self._memory[rank].get(slot)
                if value is None:
                    fault = "is never written"
                elif (value.chunk, value.ranks) != (chunk, ranks):
                    fault = (
                        f"holds input[{value.chunk}] of {_name(value.ranks)}, "
                        f"expected input[{chunk}] of {_name(ranks)}"
                    )
                elif self._algorithm.rank_order and not value.in_rank_order:
                    fault = "is not reduced in rank order, though it claims rank_order"
                elif expressions.setdefault((chunk, ranks), value.expression) != value.expression:
                    fault = "is reduced in another order than on a lower rank, so bits may differ"
                else:
                    continue
                raise ScheduleError(f"rank {rank}'s {describe(slot)} {fault}")

    def _expected(self, rank: int, index: int) -> tuple[int, int]:
        """Which input chunk, of which ranks, belongs in a chunk of the rank's output."""
        everybody = (1 << len(self._programs)) - 1
        match self._algorithm.collective:
            case "broadcast":
                return index, 1 << self._root
            case "all_gather" | "gather":
                return 0, 1 << index
            case "reduce_scatter":
                return rank, everybody
            case "scatter":
                return rank, 1 << self._root
            case "all_to_all":
                return rank, 1 << index
            case "scan":
                return index, (2 << rank) - 1
            case "exclusive_scan":
                return index, (1 << rank) - 1
        return index, everybody


def _check_no_race(moves: Sequence[Move], aliases: dict[Slot, Slot]) -> None:
    """No move of a round may write what another reads or writes."""
    if len(moves) == 1:
        return
    writers: dict[Slot, Move] = {}
    readers: list[tuple[Slot, Move]] = []
    for move in moves:
        reads = [aliases.get(slot, slot) for slot in move.operands if slot]
        if len(move.operands) == 1 and reads == [move.target]:
            continue  # A copy onto itself.
        readers += [(slot, move) for slot in reads]
        if move.target and (other := writers.setdefault(move.target, move)) is not move:
            raise ScheduleError(f"race: {other} and {move} both write {describe(move.target)}")
    for slot, move in readers:
        if (writer := writers.get(slot, move)) is not move:
            raise ScheduleError(f"race: {writer} writes what {move} reads")


def _name(ranks: int) -> str:
    return name_ranks(rank for rank in range(ranks.bit_length()) if ranks >> rank & 1)
