"""A rank's side of the rendezvous: check in at the root, and wait for the table of all ranks."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ccl.abort import AbortFlag
from ccl.bootstrap import protocol, relay, sockets
from ccl.bootstrap.address import ANYWHERE, Address, local_ip, namespace_of, resolve, whereabouts
from ccl.bootstrap.connection import Connection, State
from ccl.bootstrap.hosting import try_to_host
from ccl.bootstrap.protocol import Kind
from ccl.bootstrap.server import FirstRoot
from ccl.bootstrap.table import Place, Table
from ccl.bootstrap.unique_id import Hosting, UniqueId, derive_key, fields_of, name_of
from ccl.errors import (
    AbortedError,
    ArgumentError,
    Error,
    RankLostError,
    TransportError,
    WaitTimeoutError,
    pack_error,
    unpack_error,
)
from ccl.log import logger
from ccl.settings import MAX_RANKS

MOST_DIRECT_RANKS = 128
"""The root sends so many ranks the table itself. More pass it on to each other."""
FIRST_WARNING_S = 10.0
"""After this long without progress, or half the timeout, the missing ranks are named."""
REACH_S = 10.0
"""How long to dial a root that should be running."""
ANSWER_S = 2.0
"""How long the root may take over a question before it counts as the cause of the wait."""
WITHDRAW_S = 0.5
"""How long a rank that failed before check-in tries to tell the root."""
_GOODBYE_S = 0.1  # The same during check-in, where an abort must act at once.
_MAX_REJECTIONS = 3  # A root that ends during the handshake looks like one with another key.

Warn = Callable[[float, str | None], None]
"""Takes the seconds waited, and `name_ranks` of the missing, or None if the root is silent."""


def check_in(
    uid: UniqueId | Sequence[UniqueId],
    rank: int,
    nranks: int,
    make_entry: Callable[[str], dict[str, Any]],
    agreed: Mapping[str, object],
    timeout_s: float,
    abort: AbortFlag,
    warn: Warn | None = None,
    caveat: str = "",
    flags: int = 0,
) -> Table:
    """Block until all ranks have checked in, and return the table of their entries and `flags`.

    With several ids, the root of each serves a block of the ranks.
    `make_entry` is called once, with the IP address at which the others can reach this rank.
    `agreed` must be equal on all ranks. `timeout_s` counts from the latest arrival. Whatever ends
    this rank's wait ends the others' too; an abort that comes too late for that is left to the
    caller. A rank whose process runs the root returns last. `warn` replaces the log's warnings.
    `caveat` is a sentence on why this process may not be the rank that it takes itself for.
    """
    if not 0 <= rank < nranks <= MAX_RANKS:
        raise ArgumentError(
            f"rank={rank}, nranks={nranks}: expected 0 <= rank < nranks <= {MAX_RANKS}"
        )
    return _Visit(uid, rank, nranks, timeout_s, abort, warn, caveat).run(make_entry, agreed, flags)


def withdraw(
    uid: UniqueId | Sequence[UniqueId], rank: int, nranks: int, error: BaseException
) -> None:
    """Tell the root, if it is quick to reach, that this rank will not come. The id is spent.

    The others get AbortedError, or RankLostError if that is what a launcher passes for a death.
    """
    _Visit(uid, rank, nranks, math.inf, AbortFlag()).withdraw(error, WITHDRAW_S)


def first_warning_s(timeout_s: float) -> float:
    """How long a wait for ranks lasts before it names them. With no timeout, it never does."""
    return math.inf if timeout_s == math.inf else min(FIRST_WARNING_S, timeout_s / 2)


class _Visit:
    """One rank's check-in or withdrawal, at the root of its block of ranks."""

    def __init__(
        self,
        uid: UniqueId | Sequence[UniqueId],
        rank: int,
        nranks: int,
        timeout_s: float,
        abort: AbortFlag,
        warn: Warn | None = None,
        caveat: str = "",
    ) -> None:
        self._warn, self._caveat = warn, caveat
        self._ids = ids = [uid] if isinstance(uid, UniqueId) else uid
        block = min(max(rank, 0) * len(ids) // max(nranks, 1), len(ids) - 1)
        self._name = name_of(ids[0])
        self._first, self._fields = fields_of(ids[0]), fields_of(ids[block])
        self._root = Address(self._fields.host, self._fields.port)
        self._first_root = Address(self._first.host, self._first.port)
        self._rank, self._nranks = rank, nranks
        self._timeout_s, self._abort = float(timeout_s), abort
        self._should_host = rank == 0 and self._fields.hosting is Hosting.RANK_0
        self._host_rank: int | None = None
        self._first_host_rank: int | None = None
        self._relay: relay.Relay | None = None
        self._resolved: Address | None = None
        self._progress_at = time.monotonic()
        self._warn_after_s = first_warning_s(timeout_s)

    def run(
        self, make_entry: Callable[[str], dict[str, Any]], agreed: Mapping[str, object], flags: int
    ) -> Table:
        resolved = self._locate()
        with contextlib.ExitStack() as held:
            try:
                ip = self._local_ip(resolved)
                if self._nranks > MOST_DIRECT_RANKS:
                    self._relay = held.enter_context(relay.Relay(ip))
                first = self._locate_first()
                place = Place.of_this_process(whereabouts(self._first_root, first), ip, flags)
                request = self._request(make_entry(ip), agreed, place)
            except BaseException as error:
                self.withdraw(error, _GOODBYE_S)
                raise
            return self._visit(resolved, request)

    def _visit(self, resolved: Address, request: list[object]) -> Table:
        rejections = 0
        while True:
            port_taken = self._should_host and not try_to_host(self._root, self._fields.root_key)
            with self._dial(resolved) as connection:
                try:
                    outcome = self._await_outcome(connection, request, port_taken)
                except BaseException as error:
                    outcome = self._say_goodbye(connection, error, _GOODBYE_S)
                    # If the others have the table, they can hear of an abort only from this rank.
                    if not (outcome and self._abort.error):
                        raise
            match outcome:
                case [Kind.TABLE, packed]:
                    return Table(packed)
                case [Kind.FIRST_ROOT_LOST, str(reason)]:
                    raise self._root_lost(self._first_root, self._first_host_rank, reason)
                case [Kind.VERDICT, packed]:
                    raise unpack_error(packed)
            if connection.state is not State.LOST:
                rejections += 1
                if connection.is_pending or rejections == _MAX_REJECTIONS:
                    failure = self._explain(connection, port_taken)
                    if self._root != self._first_root:  # Or the other blocks would wait for us.
                        withdraw(self._ids[0], self._rank, self._nranks, failure)
                    raise failure
            elif self._host_rank is not None or self._fields.hosting is not Hosting.RANK_0:
                raise self._root_lost(self._root, self._host_rank)
            # Else that was the root of an earlier program, and rank 0 will start another.

    def withdraw(self, error: BaseException, limit_s: float) -> None:
        with contextlib.suppress(Error):
            resolved = self._locate()
            if self._should_host:
                try_to_host(self._root, self._fields.root_key)
            with self._dial(resolved) as connection:
                self._say_goodbye(connection, error, limit_s)

    def _locate(self) -> Address:
        if self._resolved is None:
            sockets.require_descriptors()
            self._resolved = resolve(self._root, self._abort)
        return self._resolved

    def _locate_first(self) -> Address:
        is_own = self._root == self._first_root
        return self._locate() if is_own else resolve(self._first_root, self._abort)

    def _local_ip(self, resolved: Address) -> str:
        try:
            return local_ip(self._root, resolved)
        except TransportError as error:
            raise self._foreign_loopback_error() or error from None

    def _request(
        self, entry: dict[str, Any], agreed: Mapping[str, object], place: Place
    ) -> list[object]:
        packed, agreed = protocol.pack(entry), dict(agreed)
        if len(self._ids) > 1:
            digest = derive_key(b"".join(map(name_of, self._ids)), "list", 4).hex()
            agreed["the list of ids"] = f"{len(self._ids)} with digest {digest}"
        request = [Kind.CHECK_IN, self._name, self._first.reusable, self._rank, self._nranks]
        request += [protocol.this_process(self._caveat), agreed, packed]
        request += [place, self._relay and self._relay.address]
        # ZeroMQ would drop the connection over an oversize message, which looks like a death.
        for what, nbytes, limit in [
            ("table entry", len(packed), protocol.MAX_ENTRY_BYTES),
            (
                "check-in, settings included,",
                len(protocol.pack(request)),
                protocol.MAX_REQUEST_BYTES,
            ),
        ]:
            if nbytes > limit:
                raise ArgumentError(
                    f"rank {self._rank}: its {what} takes {nbytes} bytes and the limit is {limit}; "
                    "shorten the names in its settings"
                )
        return request

    def _dial(self, resolved: Address) -> Connection:
        patient = self._fields.hosting is not Hosting.RUNNING and not self._should_host
        nranks = min(max(self._nranks, 1), MAX_RANKS)
        via = None
        if self._root != self._first_root:
            may_be_late = self._first.hosting is not Hosting.RUNNING
            via = FirstRoot(*self._locate_first(), self._first.root_key, may_be_late)
        connection = Connection(resolved, self._fields.root_key, nranks=nranks, patient=patient)
        if via:
            connection.send(Kind.VIA, via, -(-nranks // len(self._ids)))
        return connection

    def _await_outcome(
        self, connection: Connection, request: list[object], port_taken: bool
    ) -> object:
        """The root's last word, or None if the connection gave out first."""
        self._await_welcome(connection, port_taken)
        if connection.state is not State.WELCOMED:
            return None
        self._abort.check()
        n_roots = len({fields_of(uid)[:2] for uid in self._ids})
        connection.send(*request, connection.is_to_own_process, n_roots)
        self._progress_at = time.monotonic()
        asked_at = None
        while connection.state is State.WELCOMED:
            self._abort.check()
            due = self._progress_at + min(self._warn_after_s, self._timeout_s)
            if asked_at is None and time.monotonic() >= due:
                connection.send(Kind.ASK, self._timeout_s)
                asked_at = time.monotonic()
            match message := connection.poll(due if asked_at is None else math.inf):
                case [Kind.TABLE | Kind.VERDICT | Kind.FIRST_ROOT_LOST, _]:
                    return message
                case [Kind.ROUTE, list(fields)]:
                    return self._follow_route(relay.Route(*fields), connection)
                case [Kind.HOST, host_rank, first_host_rank]:
                    self._first_host_rank, self._host_rank = first_host_rank, host_rank
                case [Kind.WAITING, float(idle_s), str(missing)]:
                    self._progress_at, asked_at = time.monotonic() - idle_s, None
                    self._warn_if_due(f"{missing} of {self._nranks} to check in", missing)
                case None if asked_at and time.monotonic() > asked_at + ANSWER_S:
                    self._warn_or_time_out("to answer; is it stopped?", self._host_rank)
        return None

    def _follow_route(self, route: relay.Route, connection: Connection) -> object:
        """Get the table and pass it on. An abort skips that, since ranks below can ask the root."""
        packed, is_released = None, not route.lingers
        if route.source is not None:
            packed = relay.fetch(route, lambda: self._abort.error)
        if packed is None:
            self._progress_at = time.monotonic()
            connection.send(Kind.FETCH)
        while packed is None:
            self._abort.check()
            match connection.poll():
                case [Kind.TABLE, bytes(packed)]:
                    pass
                case [Kind.RELEASE]:
                    is_released = True
                case message if message or connection.state is not State.WELCOMED:
                    return self._blame_source(route) or message
                case _ if time.monotonic() > self._progress_at + ANSWER_S:
                    self._warn_or_time_out("to send the table; is it stopped?", self._host_rank)
        if self._relay and route.n_takers:
            packed = self._relay.serve(packed, self._rank, route, lambda: self._abort.error)
        while not (is_released or self._abort.error) and connection.state is State.WELCOMED:
            is_released = bool(connection.poll())
        return [Kind.TABLE, packed]

    def _blame_source(self, route: relay.Route) -> object:
        if route.source is None:
            return None
        text = (
            f"rank {self._rank} got no table in init: rank {route.source}, which was to pass it "
            f"on, died or fell silent, and the root at {self._root} has ended too"
        )
        return [Kind.VERDICT, pack_error(RankLostError(text, [route.source]))]

    def _await_welcome(self, connection: Connection, port_taken: bool) -> None:
        # However short the timeout, a root that is there gets its time before it takes the blame.
        answer_by = time.monotonic() + ANSWER_S
        limit_s = (
            0 if port_taken or self._foreign_loopback_error() else min(REACH_S, self._timeout_s)
        )
        give_up_at = max(answer_by, time.monotonic() + limit_s)
        host_rank = 0 if self._fields.hosting is Hosting.RANK_0 and self._rank else None
        while connection.is_pending:
            self._abort.check()
            dialing = connection.state is State.DIALING
            if port_taken or (dialing and self._fields.hosting is Hosting.RUNNING):
                if time.monotonic() >= give_up_at:
                    return
            elif dialing and not self._should_host:
                self._warn_or_time_out("to start; is it running, and the address right?", host_rank)
            elif time.monotonic() >= answer_by:
                self._warn_or_time_out(
                    "to answer; is it stopped, or the port another's?", host_rank
                )
            connection.poll()

    def _warn_or_time_out(self, to_do: str, host_rank: int | None) -> None:
        whose = "the" if host_rank is None else f"rank {host_rank}'s"
        behind = f", or the first at {self._first_root}," * (self._root != self._first_root)
        awaited = f"{whose} root at {self._root}{behind} {to_do}"
        if time.monotonic() - self._progress_at >= self._timeout_s:
            raise WaitTimeoutError(
                f"rank {self._rank}: init timed out after {self._timeout_s:g} s of waiting for "
                f"{awaited}",
                [] if host_rank is None else [host_rank],
            )
        self._warn_if_due(awaited)

    def _warn_if_due(self, awaited: str, missing: str | None = None) -> None:
        idle_s = time.monotonic() - self._progress_at
        if idle_s >= self._warn_after_s:
            self._warn_after_s = 3 * idle_s
            if self._warn:
                self._warn(idle_s, missing)
                return
            awaited += self._caveat and f"\n{self._caveat}"
            logger.warning("rank %d: init has waited %.3g s for %s", self._rank, idle_s, awaited)

    def _say_goodbye(self, connection: Connection, error: BaseException, limit_s: float) -> object:
        """Withdraw. If the root had already sent the table, return that message."""
        reason, is_lost = str(error), isinstance(error, RankLostError)
        if not is_lost and not isinstance(error, AbortedError):
            reason = f"rank {self._rank} gave up init: {type(error).__name__}: {reason}"
        reason = reason.removesuffix(": ")[: protocol.MAX_REASON_CHARS]
        rank, nranks = (max(-1, min(number, MAX_RANKS)) for number in (self._rank, self._nranks))
        until = time.monotonic() + limit_s
        with contextlib.suppress(Error):
            if connection.greet(until):
                process = protocol.this_process()
                connection.send(Kind.WITHDRAW, self._name, rank, nranks, process, reason, is_lost)
            while connection.state is State.WELCOMED and time.monotonic() < until:
                match message := connection.poll(until):
                    case [Kind.TABLE, _]:
                        return message
                    case [Kind.VERDICT, _]:
                        break
        return None

    def _explain(self, connection: Connection, port_taken: bool) -> TransportError:
        if port_taken:
            return TransportError(
                f"rank 0: cannot start the root at {self._root}: another program, or a job with "
                "another token, has that port. Set CCL_COMM_ID=host:port to a free one on all ranks"
            )
        reason = connection.explain(self._root)
        return self._foreign_loopback_error() or TransportError(f"rank {self._rank}: {reason}")

    def _foreign_loopback_error(self) -> TransportError | None:
        """The error for an id that was made for the loopback of another network namespace.

        It only explains a failure and never causes one, since gVisor misreports namespaces.
        """
        if self._fields.namespace in (ANYWHERE, namespace_of(self._root)):
            return None
        return TransportError(
            f"rank {self._rank}: this unique id is for a root on the loopback address "
            f"({self._root}) of another machine or network namespace. Make it with "
            'ccl.get_unique_id("auto"), or set CCL_SOCKET_IFNAME where it is made'
        )

    def _root_lost(self, root: Address, host_rank: int | None, reason: str = "") -> Error:
        if host_rank is not None:
            return RankLostError(
                f"rank {host_rank}, whose process ran the root at {root}, died or fell silent "
                "during init",
                [host_rank],
            )
        reason = reason or (
            f"the root at {root} ended, or its host fell silent, during init. The process that "
            "made the id must run until init ends"
        )
        return TransportError(f"rank {self._rank}: {reason}")
