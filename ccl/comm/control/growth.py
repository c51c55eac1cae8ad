"""What the members of a grow tell each other. It takes no collective, so it cannot fail the parent.

Calls are paired by counting *rounds*. Each member makes an offer, which may hold the id, and later
votes: it got the table, or it did not. Any failure is such a veto, so it keeps the call's place. A
member that the others gave up waiting for skips that round, so that its next call meets theirs.
"""

import hashlib
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

from ccl.bootstrap.checkin import first_warning_s
from ccl.bootstrap.unique_id import UniqueId
from ccl.comm.control.peers import Peers
from ccl.comm.lifecycle import Lifecycle
from ccl.comm.table import Membership
from ccl.errors import Error, WaitTimeoutError, name_ranks, pack_error, unpack_error
from ccl.log import logger

_NONCE_BYTES = 16


class _Round:
    def __init__(self) -> None:
        self.offers: dict[int, UniqueId | None] = {}
        self.voters: set[int] = set()
        self.veto: Error | None = None
        self.is_skipped = False
        self.on_veto: Callable[[Error], object] | None = None


class Growth:
    """One rank's part in all the grows of one communicator."""

    def __init__(self, membership: Membership, life: Lifecycle, peers: Peers) -> None:
        self.numbers = itertools.count()
        """Each call takes the next."""
        self._membership, self._life, self._peers = membership, life, peers
        self._rounds: dict[int, _Round] = {}
        self._over: set[int] = set()
        peers.on("offer", self._on_offer)
        peers.on("vote", self._on_vote)

    def exchange(
        self, number: int, own_id: UniqueId | None, timeout_s: float, child: Lifecycle
    ) -> tuple[int, dict[int, UniqueId | None]]:
        """Wait for every member's offer, and give the round with them. From now until the vote, a
        veto fails the child. A failure has been told to the others."""
        try:
            while not self._await_offers(number, own_id, timeout_s, child):
                self._forget(number)
                number = next(self.numbers)
        except Error as error:
            self.veto(number, error)
            raise
        return number, self._round_at(number).offers

    def veto(self, number: int, error: Error) -> None:
        """Say that this rank fails in that round."""
        offers = self._round_at(number).offers
        is_for_the_late = isinstance(error, WaitTimeoutError)
        for rank in self._membership.others:
            skips = is_for_the_late and rank not in offers
            self._peers.send(rank, "vote", number=number, error=pack_error(error), skips=skips)
        self._forget(number)

    def confirm(self, number: int, child: Lifecycle) -> None:
        """Say that it got the table, and raise if another did not. The lost or mute have no say."""
        peers, others, this_round = self._peers, {*self._membership.others}, self._round_at(number)
        for rank in others:
            peers.send(rank, "vote", number=number, error=None, skips=False)
        peers.news.wait_until(
            lambda: others <= {*this_round.voters, *peers.lost, *peers.left} or child.fate.is_known,
            child.config.init_timeout,
        )
        self._forget(number)
        if this_round.veto:
            raise this_round.veto

    def _await_offers(
        self, number: int, own_id: UniqueId | None, timeout_s: float, child: Lifecycle
    ) -> bool:
        """False if the others have given that round up without us."""
        rank, peers, this_round = self._membership.rank, self._peers, self._round_at(number)
        this_round.offers[rank], this_round.on_veto = own_id, child.abort.set
        sealed = own_id and self._seal(os.urandom(_NONCE_BYTES), bytes(own_id))
        for other in self._membership.others:
            peers.send(other, "offer", number=number, id=sealed)

        def missing() -> list[int]:
            if this_round.is_skipped:
                return []
            if this_round.veto:
                raise this_round.veto
            child.abort.check()
            self._life.abort.check()
            ranks = [other for other in self._membership.others if other not in this_round.offers]
            if left := [other for other in ranks if other in peers.left]:
                raise peers.departure(left[0], "waited for it in grow")
            return ranks

        began, limit_s = time.monotonic(), min(first_warning_s(timeout_s), timeout_s)
        while not peers.news.wait_until(lambda: not missing(), began + limit_s - time.monotonic()):
            late = missing()
            text = f"rank {rank} of {self._life.label} has waited {limit_s:g} s for "
            text += f"{name_ranks(late)} to call grow"
            if late and limit_s >= timeout_s:
                raise WaitTimeoutError(f"{text}. Every member must; or raise timeout=", late)
            if late:
                logger.warning("%s", text)
            limit_s = min(2 * limit_s, timeout_s)
        return not this_round.is_skipped

    def _forget(self, number: int) -> None:
        self._over.add(number)
        self._rounds.pop(number, None)

    def _round_at(self, number: int) -> _Round:
        """The same one for any thread. News of a round that is over here goes nowhere."""
        if number in self._over:
            return _Round()
        return self._rounds.setdefault(number, _Round())

    def _seal(self, nonce: bytes, data: bytes) -> bytes:
        """Control messages are signed but not encrypted, and an id is a secret. Its own inverse."""
        mask = hashlib.shake_256(self._membership.secret + nonce).digest(len(data))
        return nonce + bytes(a ^ b for a, b in zip(data, mask, strict=True))

    def _on_offer(self, rank: int, message: dict[str, Any], _: list[int]) -> None:
        sealed, unique_id = message["id"], None
        if sealed:
            nonce, data = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
            unique_id = UniqueId(self._seal(nonce, data)[_NONCE_BYTES:])
        self._round_at(message["number"]).offers[rank] = unique_id
        self._peers.news.announce()

    def _on_vote(self, rank: int, message: dict[str, Any], _: list[int]) -> None:
        this_round = self._round_at(message["number"])
        this_round.is_skipped |= message["skips"]
        if message["error"] and not (this_round.veto or this_round.is_skipped):
            this_round.veto = unpack_error(message["error"])
            if this_round.on_veto:
                this_round.on_veto(this_round.veto)
        this_round.voters.add(rank)
        self._peers.news.announce()
