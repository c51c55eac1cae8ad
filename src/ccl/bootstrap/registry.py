"""What the root decides: who has checked in under which id, and what each is told. No I/O.

A peer is the routing id of one connection. Memory is bounded: a gathering ends with the first of
its connections, and the records of finished ids are capped.
"""

import math
import os
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ccl.bootstrap import relay
from ccl.bootstrap.delivery import Delivery
from ccl.bootstrap.protocol import MAX_ENTRY_BYTES, Kind, pack
from ccl.bootstrap.table import Place, pack_table
from ccl.bootstrap.unique_id import KEY_BYTES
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
MAX_BLAMED_RANKS = 1024
"""Every rank gets the verdict, so it lists no more missing ones than this."""
_NAMING_S_PER_RANK = 2e-6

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
    entry: bytes = b""
    place: Place | None = None
    relay: object = None
    via: bytes = b""
    """The other root that it has checked in at, if any."""
    hosts_root: bool = False

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.process[0]})"


@dataclass
class _Gathering:
    """The ranks that have checked in under one id, while others are still missing."""

    name: bytes
    nranks: int
    progress_at: float = 0.0
    members: dict[int, _Member] = field(default_factory=dict)
    host_ranks: dict[bytes, int] = field(default_factory=dict)
    """The rank in whose process a root runs, by `via`."""
    missing_text: str = ""  # Every member asks, and it takes a pass over all ranks.
    n_named: int = -1
    named_until: float = 0.0

    def missing(self) -> list[int]:
        return [rank for rank in range(self.nranks) if rank not in self.members]

    def name_missing(self, now: float, is_final: bool) -> str:
        """While ranks keep coming, the text may be as old as a few such passes take."""
        if self.n_named != len(self.members) and (is_final or now >= self.named_until):
            self.missing_text, self.n_named = name_ranks(self.missing()), len(self.members)
            self.named_until = now + self.nranks * _NAMING_S_PER_RANK
        return self.missing_text

    def caveat(self, *others: _Member) -> str:
        """The first of any that the members have about themselves."""
        members = *self.members.values(), *others
        return next((str(member.process[2]) for member in members if member.process[2:]), "")


@dataclass
class _Verdict:
    message: bytes
    untold_count: int
    expected_until: float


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
        self._deliveries: list[Delivery] = []
        self._unacknowledged: dict[bytes, Delivery] = {}
        self._verdicts: OrderedDict[bytes, _Verdict] = OrderedDict()
        self._spent: OrderedDict[bytes, None] = OrderedDict()
        self._earlier_caveat = b"", ""  # A true rank may yet come for the id that a tool has used.
        self.needed_until = 0.0
        """Until when ranks may still come to hear of a failure. Any thread may read it."""

    def receive(self, peer: bytes, request: object, now: float, via: bytes = b"") -> None:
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
                packed_place,
                None | [str(), int(), bytes()] as address,
                bool(hosts_root),
                int(n_roots),
            ] if 0 <= rank < nranks <= MAX_RANKS and len(entry) <= MAX_ENTRY_BYTES and n_roots > 0:
                is_new = peer not in self._waiting and peer not in self._unacknowledged
                place = Place.unpack(packed_place)
                if is_new and place and not self._tell_if_over(peer, name, now):
                    details = entry, place, address, via, hosts_root
                    member = _Member(peer, rank, nranks, list(process), agreed, *details)
                    self._check_in(name, reusable, member, n_roots, now)
            case [Kind.FETCH] | [Kind.WITHDRAW, *_] if peer in self._unacknowledged:
                self._unacknowledged[peer].ask(peer)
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
                if not self._tell_if_over(peer, name, now):
                    gathering = self._gatherings.get(name) or _Gathering(name, nranks)
                    leaver = _Member(peer, rank, nranks, list(process), {})
                    error = (RankLostError if is_lost else AbortedError)(why, [rank])
                    self._fail(gathering, error, now, leaver)

    def lose(self, peer: bytes, now: float) -> None:
        """A connection has ended: an acknowledgement after the outcome, a death before it."""
        if peer in self._waiting:
            gathering, member = self._waiting[peer]
            reason = f"{member} died, or its host fell silent, while it waited in init"
            self._fail(gathering, RankLostError(reason, [member.rank]), now)
        if delivery := self._unacknowledged.pop(peer, None):
            delivery.acknowledge(peer)

    def lose_with_their_root(self, peers: list[bytes], now: float) -> None:
        """The connection to another root has ended."""
        for peer in peers:
            if peer in self._waiting:
                gathering, member = self._waiting[peer]
                self._fail(gathering, _loss_of_root(gathering, member), now)
            self.lose(peer, now)

    def deliver(self, now: float) -> float:
        """Send the outcomes that may go now, and return when to be called again at the latest."""
        self._deliveries = [delivery for delivery in self._deliveries if not delivery.is_over]
        return min((delivery.advance(now) for delivery in self._deliveries), default=math.inf)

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

    def _check_in(
        self, name: bytes, reusable: bool, member: _Member, n_roots: int, now: float
    ) -> None:
        gathering = self._gatherings.get(name) or _Gathering(name, member.nranks)
        self._gatherings[name] = gathering
        if error := self._refusal_of(gathering, member, n_roots):
            self._fail(gathering, error, now, member)
            return
        gathering.members[member.rank] = member
        gathering.progress_at = now
        self._waiting[member.peer] = gathering, member
        if len(gathering.members) == gathering.nranks:
            self._hand_out_table(gathering)
            if not reusable:
                self._spend(name)
            elif caveat := gathering.caveat():
                self._earlier_caveat = name, f"Another process has already joined here. {caveat}"
        else:
            self._name_hosts(gathering, member)

    def _name_hosts(self, gathering: _Gathering, new: _Member) -> None:
        """So that the end of a root can be blamed on its rank."""
        host_ranks, receivers = gathering.host_ranks, [new]
        hosted = {b""} if new.process[:2] == self._process else set()
        for via in (hosted | {new.via} if new.hosts_root else hosted) - host_ranks.keys():
            host_ranks[via] = new.rank
            receivers = [each for each in gathering.members.values() if via in (b"", each.via)]
        for member in receivers:
            if (ranks := [host_ranks.get(member.via), host_ranks.get(b"")]) != [None, None]:
                self._send(member.peer, pack([Kind.HOST, *ranks]))

    def _hand_out_table(self, gathering: _Gathering) -> None:
        members = [gathering.members[rank] for rank in range(gathering.nranks)]
        places = [member.place for member in members if member.place]
        packed = pack_table(places, [member.entry for member in members])
        message, relays = pack([Kind.TABLE, packed]), [member.relay for member in members]
        if not any(relays):
            self._finish(gathering, message)
            return
        lingers = [self._delivery_stage(member) > 0 for member in members]
        routes = relay.plan_routes(packed, os.urandom(KEY_BYTES), relays, lingers)
        for member, route in zip(members, routes, strict=True):
            self._send(member.peer, pack([Kind.ROUTE, route]))
        quiet_s = max(route.patience_s for route in routes) + relay.PATIENCE_S
        self._finish(gathering, message, None, pack([Kind.RELEASE]), quiet_s)

    def _refusal_of(self, gathering: _Gathering, new: _Member, n_roots: int) -> Error | None:
        if not gathering.members:
            if self._make_room_for(n_connections := -(-new.nranks // n_roots) + n_roots - 1):
                return None
            return TransportError(
                f"the root ({self._process[0]}) needs a file descriptor for each of "
                f"{n_connections} ranks; raise its hard limit (`ulimit -Hn`), or use more roots"
            )
        first = next(iter(gathering.members.values()))
        if (new.nranks, new.agreed) != (first.nranks, first.agreed) and (
            error := _disagreement(first, new, gathering)
        ):
            return error
        return _duplicate_rank(new, gathering)

    def _answer(self, peer: bytes, timeout_s: float, now: float) -> None:
        gathering, _ = self._waiting[peer]
        idle_s = now - gathering.progress_at
        missing = gathering.name_missing(now, is_final=idle_s >= timeout_s)
        if idle_s < timeout_s:
            self._send(peer, pack([Kind.WAITING, idle_s, missing]))
            return
        reason = (
            f"init: {missing} of {gathering.nranks} did not check in, and nobody has for "
            f"{timeout_s:g} s. Check that every rank starts and reaches init with the same id "
            "(or list of ids, in the same order), or raise init_timeout"
        )
        self._fail(gathering, WaitTimeoutError(reason, gathering.missing()[:MAX_BLAMED_RANKS]), now)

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

    def _finish(
        self,
        gathering: _Gathering,
        message: bytes,
        extra: _Member | None = None,
        release: bytes | None = None,
        quiet_s: float = 0.0,
    ) -> int:
        """Queue the outcome for the members and for `extra`, and return how many they are."""
        self._gatherings.pop(gathering.name, None)
        receivers = [*gathering.members.values(), *([extra] if extra else [])]
        stages: list[list[bytes]] = [[], [], []]
        for member in receivers:
            stages[self._delivery_stage(member)].append(member.peer)
        self._deliveries.append(delivery := Delivery(self._send, message, stages, release, quiet_s))
        for member in receivers:
            self._waiting.pop(member.peer, None)
            self._unacknowledged[member.peer] = delivery
        return len(receivers)

    def _delivery_stage(self, member: _Member) -> int:
        """Ranks that run another root are told later, and those that run this one last."""
        return 2 if member.process[:2] == self._process else int(member.hosts_root)

    def _spend(self, name: bytes) -> None:
        self._spent[name] = None
        if len(self._spent) > MAX_SPENT_IDS:
            self._spent.popitem(last=False)

    def _update_needed_until(self, at_least: float = 0.0) -> None:
        times = [v.expected_until for v in self._verdicts.values() if v.untold_count > 0]
        self.needed_until = max([at_least, *times])


def _disagreement(first: _Member, new: _Member, gathering: _Gathering) -> Error | None:
    ours, theirs = ({"world size": m.nranks, **m.agreed} for m in (first, new))
    differences = [
        f"{key}: {name_ranks(gathering.members)} passed {ours.get(key)!r}, "
        f"but {new} passed {theirs.get(key)!r}"
        for key in ours | theirs
        if ours.get(key) != theirs.get(key)
    ]
    if not differences:
        return None
    return MismatchError(
        f"init: ranks disagree on {'; and on '.join(differences)}. Use the same on all", [new.rank]
    )


def _duplicate_rank(new: _Member, gathering: _Gathering) -> Error | None:
    if twin := gathering.members.get(new.rank):
        return MismatchError(
            f"init: two ranks claim to be rank {new.rank}: {twin.process[0]} and "
            f"{new.process[0]}. Give each a number of its own from 0 to {new.nranks - 1}",
            [new.rank],
        )
    return None


def _loss_of_root(gathering: _Gathering, member: _Member) -> Error:
    if (rank := gathering.host_ranks.get(member.via)) is not None:
        text = f"{gathering.members[rank]}, whose process ran a root, died or fell silent in init"
        return RankLostError(text, [rank])
    ranks = [each.rank for each in gathering.members.values() if each.via == member.via]
    return TransportError(
        f"the root of {name_ranks(ranks)} ended, or its host fell silent, during init. The "
        "process that made each id must run until init ends"
    )
