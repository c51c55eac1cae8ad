"""What the members of a grow tell each other. It takes no collective, so it cannot fail the parent.

Calls are paired by counting *rounds*. Each member makes an offer, which may hold the id, and later
votes: it got the table, or it did not. Any failure is such a veto, so it keeps the call's place. A
member that the others gave up waiting for skips that round, so that its next call meets theirs.

What is known of a round spreads along a tree, from control thread to control thread, so a member
passes it on whether or not it has called. While a member waits, neighbours probe each other, and
route round those that do not answer.
"""

import dataclasses
import hashlib
import itertools
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from ccl.bootstrap.checkin import first_warning_s
from ccl.bootstrap.unique_id import UniqueId
from ccl.comm.control.masks import Mask, everybody, has, mask_of, pack_mask, ranks_in, unpack_mask
from ccl.comm.control.peers import Peers
from ccl.comm.control.tree import Tree
from ccl.comm.lifecycle import Lifecycle
from ccl.comm.table import Membership
from ccl.errors import Error, WaitTimeoutError, name_ranks, pack_error, unpack_error
from ccl.log import logger

_NONCE_BYTES = 16
_LAZY_S = 0.05  # News that completes nothing waits so long, to go with more.
_PROBES_PER_WAIT = 8
_LONGEST_PROBE_S = 1.0
_MOST_IDS = 16
_N_KEPT_ROUNDS = 64


@dataclasses.dataclass(eq=False)
class _Round:
    offered: Mask = 0
    voted: Mask = 0
    gone: Mask = 0
    skipping: Mask = 0
    ids: dict[int, UniqueId] = dataclasses.field(default_factory=dict)
    """The first rank that is known to have passed each."""
    veto: Error | None = None
    on_veto: Callable[[Error], object] | None = None
    told: dict[int, tuple[object, object]] = dataclasses.field(default_factory=dict)
    """The stage and the state that each neighbour last got."""
    is_due: bool = False
    probed_at: float = -math.inf
    unanswered: Mask = 0
    mute: Mask = 0
    """Those that have left a probe unanswered until the next."""


class Growth:
    """One rank's part in all the grows of one communicator. Its lock guards the rounds."""

    def __init__(self, membership: Membership, life: Lifecycle, peers: Peers) -> None:
        self.numbers = itertools.count()
        """Each call takes the next."""
        self._membership, self._life, self._peers = membership, life, peers
        self._rank = membership.rank
        self._rounds: dict[int, _Round] = {}
        self._lock = threading.RLock()
        peers.on("grow", self._on_news)

    def exchange(
        self, number: int, own_id: UniqueId | None, timeout_s: float, child: Lifecycle
    ) -> tuple[int, dict[int, UniqueId]]:
        """Wait for every member's offer, and give the round with the ids. From now until the vote,
        a veto fails the child. A failure has been told to the others."""
        try:
            while not self._await_offers(number, own_id, timeout_s, child):
                number = next(self.numbers)
        except Error as error:
            self.veto(number, error)
            raise
        return number, dict(self._round_at(number).ids)

    def veto(self, number: int, error: Error) -> None:
        """Say that this rank fails in that round."""
        with self._lock:
            this_round = self._round_at(number)
            this_round.on_veto = None
            if isinstance(error, WaitTimeoutError) and not this_round.veto:
                this_round.skipping |= self._all_but(this_round.offered)
            this_round.veto = this_round.veto or error
            this_round.voted |= 1 << self._rank
            self._spread(number)

    def confirm(self, number: int, child: Lifecycle) -> None:
        """Say that it got the table, and raise if another did not. The lost or mute have no say."""
        this_round = self._round_at(number)

        def is_settled() -> bool:
            with self._lock:
                this_round.voted |= 1 << self._rank
                self._spread(number)
                is_complete = not self._all_but(this_round.voted | this_round.gone)
            return is_complete or bool(this_round.veto) or child.fate.is_known

        self._wait(number, is_settled, child.config.init_timeout)
        this_round.on_veto = None
        if this_round.veto:
            raise this_round.veto

    def _await_offers(
        self, number: int, own_id: UniqueId | None, timeout_s: float, child: Lifecycle
    ) -> bool:
        """False if the others have given that round up without us."""
        rank, peers, this_round = self._rank, self._peers, self._round_at(number)
        with self._lock:
            this_round.on_veto = child.abort.set
            this_round.offered |= 1 << rank
            _add_ids(this_round, {rank: own_id} if own_id else {})

        def missing() -> Mask:
            with self._lock:
                self._spread(number)
                ranks = self._all_but(this_round.offered)
                if has(this_round.skipping, rank):
                    return 0
                if this_round.veto:
                    raise this_round.veto
            child.abort.check()
            self._life.abort.check()
            if left := [other for other in peers.left if has(ranks, other)]:
                raise peers.departure(left[0], "waited for it in grow")
            return ranks

        began, limit_s = time.monotonic(), min(first_warning_s(timeout_s), timeout_s)
        while not self._wait(number, lambda: not missing(), began + limit_s - time.monotonic()):
            late = ranks_in(missing())
            text = f"rank {rank} of {self._life.label} has waited {limit_s:g} s for "
            text += f"{name_ranks(late)} to call grow"
            if late and limit_s >= timeout_s:
                raise WaitTimeoutError(f"{text}. Every member must; or raise timeout=", late)
            if late:
                logger.warning("%s", text)
            limit_s = min(2 * limit_s, timeout_s)
        return not has(this_round.skipping, rank)

    def _wait(self, number: int, condition: Callable[[], bool], timeout_s: float) -> bool:
        period_s = min(max(timeout_s / _PROBES_PER_WAIT, _LAZY_S), _LONGEST_PROBE_S)
        deadline, news = time.monotonic() + timeout_s, self._peers.news
        while not news.wait_until(condition, min(period_s, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                return False
            with self._lock:
                self._probe(number, period_s)
        return True

    def _all_but(self, ranks: Mask) -> Mask:
        return everybody(self._membership.size) & ~ranks

    def _round_at(self, number: int) -> _Round:
        with self._lock:
            self._rounds.pop(number - _N_KEPT_ROUNDS, None)
            return self._rounds.setdefault(number, _Round())

    # ---- Gossip ----

    def _spread(self, number: int, is_lazy: bool = True) -> None:
        """Tell the superior at once when this rank's subtree is complete, and the subordinates when
        all ranks are."""
        this, size = self._round_at(number), self._membership.size
        this.gone |= mask_of([*self._peers.lost, *self._peers.left])
        tree = Tree(range(size), self._rank)
        _, superior, subordinates, _ = tree.place((this.gone | this.mute) & ~(1 << self._rank))
        state = this.offered, this.voted, this.gone, this.skipping, bool(this.veto)
        for rank in {superior, *subordinates, *this.told} - {None}:
            assert rank is not None
            scope = tree.subtree if rank == superior else everybody(size)
            is_complete = not scope & ~this.offered, not scope & ~(this.voted | this.gone)
            stage = *is_complete, this.skipping, bool(this.veto)
            told_stage, told_state = this.told.get(rank, (None, None))
            if stage != told_stage or (state != told_state and not is_lazy):
                this.told[rank] = stage, state
                self._tell(rank, number, this)
            elif state != told_state and not this.is_due:
                this.is_due = True
                self._peers.mailbox.call_later(_LAZY_S, lambda: self._catch_up(number))

    def _probe(self, number: int, period_s: float) -> None:
        """A rank that is probed does the same, so this lasts as long as any member waits."""
        this = self._round_at(number)
        if time.monotonic() >= this.probed_at + period_s:
            this.probed_at, this.mute = time.monotonic(), this.mute | this.unanswered
            self._spread(number)
            this.unanswered = mask_of(this.told) & ~(this.gone | this.mute)
            for rank in ranks_in(this.unanswered):
                self._tell(rank, number, this, period_s)

    def _catch_up(self, number: int) -> None:
        with self._lock:
            self._round_at(number).is_due = False
            self._spread(number, is_lazy=False)

    def _tell(self, rank: int, number: int, this: _Round, probe_s: float = 0.0) -> None:
        masks = [*map(pack_mask, (this.offered, this.voted, this.gone, this.skipping))]
        ids = [[r, self._seal(os.urandom(_NONCE_BYTES), bytes(uid))] for r, uid in this.ids.items()]
        veto = this.veto and pack_error(this.veto)
        self._peers.send(
            rank, "grow", number=number, masks=masks, ids=ids, veto=veto, probe_s=probe_s
        )

    def _seal(self, nonce: bytes, data: bytes) -> bytes:
        """Control messages are signed but not encrypted, and an id is a secret. Its own inverse."""
        mask = hashlib.shake_256(self._membership.secret + nonce).digest(len(data))
        return nonce + bytes(a ^ b for a, b in zip(data, mask, strict=True))

    def _unseal(self, sealed: bytes) -> UniqueId:
        return UniqueId(self._seal(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:])[_NONCE_BYTES:])

    def _on_news(self, rank: int, message: dict[str, Any], _: list[int]) -> None:
        offered, voted, gone, skipping = map(unpack_mask, message["masks"])
        with self._lock:
            this = self._round_at(message["number"])
            this.offered, this.voted = this.offered | offered, this.voted | voted
            this.gone, this.skipping = this.gone | gone, this.skipping | skipping
            _add_ids(this, {each: self._unseal(sealed) for each, sealed in message["ids"]})
            this.veto = this.veto or (message["veto"] and unpack_error(message["veto"]))
            this.told.setdefault(rank, (None, None))
            this.unanswered &= ~(1 << rank)
            self._spread(message["number"])
            if message["probe_s"]:
                self._tell(rank, message["number"], this)
                if not this.veto and self._all_but(this.voted | this.gone):
                    self._probe(message["number"], message["probe_s"])
            on_veto = None if has(this.skipping, self._rank) else this.on_veto
        if this.veto and on_veto:
            on_veto(this.veto)
        self._peers.news.announce()


def _add_ids(this_round: _Round, ids: dict[int, UniqueId]) -> None:
    """Every member may pass the id, so only enough are kept to show that some differ."""
    for rank, unique_id in ids.items():
        if unique_id not in this_round.ids.values() and len(this_round.ids) < _MOST_IDS:
            this_round.ids[rank] = unique_id
