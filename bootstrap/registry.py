"""What the root decides: who has checked in under which id, and what each is told. No I/O.

A peer is the routing id of one connection. Memory is bounded: a gathering ends with the first of
its connections, and the records of finished ids are capped.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ccl.bootstrap.protocol import MAX_ENTRY_BYTES, Kind, pack
from ccl.errors import (
    AbortedError,
    ArgumentError,
    Error,
    MismatchError,
    RankLostError,
    TransportError,
    WaitTimeoutError,
    name_ranks,
    pack_error,
    with_caveat,
)
from ccl.settings import MAX_RANKS

MAX_SPENT_IDS = 1 << 16
"""How many used ids are remembered. An older one counts as fresh."""
MAX_VERDICTS = 256
"""How many failed ids keep their cause for late comers. An older one counts as spent."""
LATE_COMER_S = 2.0
"""How long after a failure the ranks that have not heard of it are worth staying for."""
FLUSH_S = 0.2
"""How long a message is given to leave, as ZeroMQ sends from a thread of its own."""
WINDOW_BYTES = 8 << 20
"""Encryption copies a table for each receiver, so only this much is under way at a time."""
ACKNOWLEDGE_S = 0.5
"""How long a receiver that does not hang up holds its place in the window, size aside."""
_SLOW_BYTES_PER_S = 10e6

_SPENT = ArgumentError(
    "this unique id is spent: one id makes one communicator. Get a new one from "
    "ccl.get_unique_id(); with CCL_COMM_ID, give each running job a port of its own"
)


class _Member(NamedTuple):
    peer: bytes
    rank: int
    nranks: int
    process: list[object]
    agreed: dict[object, object]
    entry: bytes

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.process[0]})"


@dataclass
class _Gathering:
    name: bytes
    nranks: int
    progress_at: float = 0.0
    members: dict[int, _Member] = field(default_factory=dict)
    host_rank: int | None = None
    missing_text: str | None = None  # Every member asks, and it takes a pass over all ranks.

    def missing(self) -> list[int]:
        return [rank for rank in range(self.nranks) if rank not in self.members]

    def caveat(self, *others: _Member) -> str:
        """The first of any that the members have about themselves."""
        members = *self.members.values(), *others
        return next((str(member.process[2]) for member in members if member.process[2:]), "")


@dataclass
class _Verdict:
    message: bytes
    untold_count: int
    expected_until: float


@dataclass
class _Delivery:
    message: bytes
    queue: deque[bytes]
    own: list[bytes]  # Told last: once they know, the root's process may end.
    deadlines: dict[bytes, float] = field(default_factory=dict)


class Registry:
    """Takes requests and lost connections, and answers through `send(peer, message)`."""

    def __init__(
        self,
        send: Callable[[bytes, bytes], None],
        process: list[str],
        make_room_for: Callable[[int], bool],
    ) -> None:
        self._send = send
        self._process = process
        self._make_room_for = make_room_for
        self._gatherings: dict[bytes, _Gathering] = {}
        self._waiting: dict[bytes, tuple[_Gathering, _Member]] = {}
        self._deliveries: list[_Delivery] = []
        self._unacknowledged: set[bytes] = set()
        self._verdicts: OrderedDict[bytes, _Verdict] = OrderedDict()
        self._spent: OrderedDict[bytes, None] = OrderedDict()
        self._earlier_caveat = b"", ""  # A true rank may yet come for the id that a tool has used.
        self.needed_until = 0.0
        """Until when ranks may still come to hear of a failure. Any thread may read it."""

    def receive(self, peer: bytes, request: object, now: float) -> None:
        """Act on one request. What is malformed is dropped."""
        match request:
            case [
                Kind.CHECK_IN,
                bytes(name),
                bool(reusable),
                int(rank),
                int(nranks),
                [str(), str()] | [str(), str(), str()] as process,
                dict(agreed),
                bytes(entry),
            ] if 0 <= rank < nranks <= MAX_RANKS and len(entry) <= MAX_ENTRY_BYTES:
                if peer not in self._waiting and not self._tell_if_over(peer, name, now):
                    member = _Member(peer, rank, nranks, list(process), agreed, entry)
                    self._check_in(name, reusable, member, now)
            case [Kind.ASK, float(timeout_s)] if peer in self._waiting:
                self._answer(peer, timeout_s, now)
            case [
                Kind.WITHDRAW,
                bytes(name),
                int(rank),
                int(nranks),
                [str(), str()] as process,
                str(why),
                bool(is_lost),
            ]:
                if peer not in self._unacknowledged and not self._tell_if_over(peer, name, now):
                    gathering = self._gatherings.get(name) or _Gathering(name, nranks)
                    leaver = _Member(peer, rank, nranks, list(process), {}, b"")
                    error = (RankLostError if is_lost else AbortedError)(why, [rank])
                    self._fail(gathering, error, now, leaver)

    def lose(self, peer: bytes, now: float) -> None:
        """A connection has ended: an acknowledgement after the outcome, a death before it."""
        if peer in self._waiting:
            gathering, member = self._waiting[peer]
            reason = f"{member} died, or its host fell silent, while it waited in init"
            self._fail(gathering, RankLostError(reason, [member.rank]), now)
        self._unacknowledged.discard(peer)
        for delivery in self._deliveries:
            delivery.deadlines.pop(peer, None)

    def deliver(self, now: float) -> float:
        """Send the outcomes that may go now, and return when to be called again at the latest."""
        for delivery in self._deliveries:
            size = len(delivery.message)
            deadlines = delivery.deadlines = {
                p: t for p, t in delivery.deadlines.items() if t > now
            }
            while delivery.queue and len(deadlines) * size < WINDOW_BYTES:
                if (peer := delivery.queue.popleft()) in self._unacknowledged:
                    self._send(peer, delivery.message)
                    ahead_bytes = len(deadlines) * size
                    deadlines[peer] = now + ACKNOWLEDGE_S + (ahead_bytes + size) / _SLOW_BYTES_PER_S
            if not deadlines:
                for peer in delivery.own:
                    self._send(peer, delivery.message)
        self._deliveries = [delivery for delivery in self._deliveries if delivery.deadlines]
        return min((min(d.deadlines.values()) for d in self._deliveries), default=math.inf)

    def fail_all(self, error: Error, now: float) -> None:
        """End every gathering."""
        for gathering in list(self._gatherings.values()):
            self._fail(gathering, error, now)

    def _tell_if_over(self, peer: bytes, name: bytes, now: float) -> bool:
        if verdict := self._verdicts.get(name):
            self._send(peer, verdict.message)
            verdict.untold_count -= 1
            self._update_needed_until(at_least=now + FLUSH_S)
        elif name in self._spent:
            self._send(peer, pack([Kind.VERDICT, pack_error(_SPENT)]))
        return name in self._verdicts or name in self._spent

    def _check_in(self, name: bytes, reusable: bool, member: _Member, now: float) -> None:
        gathering = self._gatherings.setdefault(name, _Gathering(name, member.nranks))
        if error := self._objection(gathering, member):
            self._fail(gathering, error, now, member)
            return
        gathering.members[member.rank] = member
        gathering.progress_at, gathering.missing_text = now, None
        self._waiting[member.peer] = gathering, member
        if len(gathering.members) == gathering.nranks:
            entries = [gathering.members[rank].entry for rank in range(gathering.nranks)]
            self._finish(gathering, pack([Kind.TABLE, entries]))
            if not reusable:
                self._spend(name)
            elif caveat := gathering.caveat():
                self._earlier_caveat = name, f"Another process has already joined here. {caveat}"
        elif gathering.host_rank is not None:
            self._send(member.peer, pack([Kind.HOST, gathering.host_rank]))
        elif member.process[:2] == self._process:
            gathering.host_rank = member.rank
            for other in gathering.members.values():
                self._send(other.peer, pack([Kind.HOST, member.rank]))

    def _objection(self, gathering: _Gathering, new: _Member) -> Error | None:
        if not gathering.members:
            if self._make_room_for(new.nranks):
                return None
            return TransportError(
                f"the root ({self._process[0]}) needs a file descriptor for each of {new.nranks} "
                "ranks; raise its hard limit (`ulimit -Hn`)"
            )
        first = next(iter(gathering.members.values()))
        ours, theirs = ({"world size": m.nranks, **m.agreed} for m in (first, new))
        differences = [
            f"{key}: {name_ranks(gathering.members)} passed {ours.get(key)!r}, "
            f"but {new} passed {theirs.get(key)!r}"
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        ]
        if differences:
            return MismatchError(
                f"init: ranks disagree on {'; and on '.join(differences)}. Use the same on all",
                [new.rank],
            )
        if twin := gathering.members.get(new.rank):
            return MismatchError(
                f"init: two ranks claim to be rank {new.rank}: {twin.process[0]} and "
                f"{new.process[0]}. Give each a number of its own from 0 to {new.nranks - 1}",
                [new.rank],
            )
        return None

    def _answer(self, peer: bytes, timeout_s: float, now: float) -> None:
        gathering, _ = self._waiting[peer]
        idle_s = now - gathering.progress_at
        missing = gathering.missing_text = gathering.missing_text or name_ranks(gathering.missing())
        if idle_s < timeout_s:
            self._send(peer, pack([Kind.WAITING, idle_s, missing]))
            return
        reason = (
            f"init: {missing} of {gathering.nranks} did not check in, and nobody has for "
            f"{timeout_s:g} s. Check that every rank starts and reaches init with the same id, "
            "or raise init_timeout"
        )
        self._fail(gathering, WaitTimeoutError(reason, gathering.missing()), now)

    def _fail(
        self, gathering: _Gathering, error: Error, now: float, cause: _Member | None = None
    ) -> None:
        name, earlier = self._earlier_caveat
        caveat = gathering.caveat(*[cause] if cause else [])
        if caveat := caveat or (earlier if name == gathering.name else ""):
            error = with_caveat(error, caveat)
        message = pack([Kind.VERDICT, pack_error(error)])
        outsider = cause if cause and cause.peer not in self._waiting else None
        told_count = self._finish(gathering, message, outsider)
        nranks = max(gathering.nranks, cause.nranks if cause else 0)
        untold_count = 0 if isinstance(error, WaitTimeoutError) else nranks - told_count
        self._verdicts[gathering.name] = _Verdict(message, untold_count, now + LATE_COMER_S)
        if len(self._verdicts) > MAX_VERDICTS:
            self._spend(self._verdicts.popitem(last=False)[0])
        self._update_needed_until()

    def _finish(self, gathering: _Gathering, message: bytes, extra: _Member | None = None) -> int:
        """Queue the outcome for the members and for `extra`, and return how many they are."""
        self._gatherings.pop(gathering.name, None)
        receivers = [*gathering.members.values(), *([extra] if extra else [])]
        delivery = _Delivery(message, deque(), [])
        for member in receivers:
            self._waiting.pop(member.peer, None)
            self._unacknowledged.add(member.peer)
            (delivery.own if member.process[:2] == self._process else delivery.queue).append(
                member.peer
            )
        self._deliveries.append(delivery)
        return len(receivers)

    def _spend(self, name: bytes) -> None:
        self._spent[name] = None
        if len(self._spent) > MAX_SPENT_IDS:
            self._spent.popitem(last=False)

    def _update_needed_until(self, at_least: float = 0.0) -> None:
        times = [v.expected_until for v in self._verdicts.values() if v.untold_count > 0]
        self.needed_until = max([at_least, *times])
