"""How the launchers of a job's nodes find each other: they check in at a root, as ranks do."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ccl.abort import AbortFlag
from ccl.bootstrap.address import Address, AddressInUse, local_ip, resolve
from ccl.bootstrap.checkin import check_in, withdraw
from ccl.bootstrap.connection import Connection, State
from ccl.bootstrap.ids import computed_id
from ccl.bootstrap.root import Root
from ccl.bootstrap.table import Table
from ccl.bootstrap.tokens import token_path
from ccl.bootstrap.unique_id import Hosting, UniqueId, derive_id, fields_of, secret_of
from ccl.config import Config
from ccl.errors import (
    AbortedError,
    ArgumentError,
    Error,
    MismatchError,
    RankLostError,
    TransportError,
    WaitTimeoutError,
    name_ranks,
)
from ccl.launch.spec import RendezvousSpec
from ccl.threads import POLL_INTERVAL_S

_REACH_S = 30.0  # For the master to come up, unless the user gave a time.
_AFTER_WRONG_TOKEN_S = 10.0  # For the rest to come after all, unless the user gave a time.
_NOTICE_S = 3.0
_ANSWER_S = 5.0
_HOW_TO_WAIT_LONGER = "--rdzv-conf join_timeout=SECONDS"

Entry = dict[str, Any]


class Rendezvous:
    """One launcher's way into a job. Node 0 has a `root`, which the caller must close."""

    def __init__(self, spec: RendezvousSpec, say: Callable[[str], None], abort: AbortFlag) -> None:
        self._spec = spec
        self._say = say
        self._abort = abort
        self._address = Address(spec.host, spec.port)
        self._timeout_s = spec.timeout_s or Config().init_timeout
        self._uid = computed_id(self._address, "launchers", Hosting.LAUNCHER)
        self.secret = secret_of(self._uid)
        with self._in_node_terms():
            self._resolved = resolve(self._address, abort)
            self.local_ip = local_ip(self._address, self._resolved)
            self.root = self._try_to_host()

    def take_rank(self) -> int:
        """Wait until the master answers, and give this node's rank."""
        if self.root:
            return 0
        given, nnodes = self._spec.node_rank, self._spec.nnodes
        with self._in_node_terms():
            self._reach_master()
            # At random: in order, each node would try all the ranks that are taken.
            for rank in [given] if given else random.sample(range(1, nnodes), nnodes - 1):
                if self._claim(rank):
                    return rank
        if not given:
            raise self._job_is_full()
        twice = AbortedError(
            f"two launchers came to {self._address} with --node-rank {given}; give each node a "
            f"number of its own from 0 to {nnodes - 1}, and each job a port of its own"
        )
        withdraw(self._uid, given, nnodes, twice)  # Or the others would wait for the one it meant.
        raise twice

    def gather(self, node_rank: int, entry: Entry, agreed: Mapping[str, object]) -> Table:
        """Every node's entry, in order. `agreed` must be equal on all."""
        entry = entry | {"agreed": dict(agreed)}
        try:
            with self._in_node_terms(), self._watching_for_wrong_tokens():
                table = self._check_in(self._uid, node_rank, self._spec.nnodes, entry)
        except ArgumentError:  # The id is spent.
            raise self._job_is_full() from None
        except Error:
            if self.root and not self._abort.error:
                self.root.wait_for_late_comers()
            raise
        _check_agreement([node["agreed"] for node in table])
        return table

    def _try_to_host(self) -> Root | None:
        if self._spec.is_host is False:
            return None
        try:
            return Root.serving(self._uid)
        except TransportError as error:
            if not self._spec.is_host:
                return None  # Another node's address, or another launcher here was quicker.
            if isinstance(error, AddressInUse):
                raise TransportError(
                    f"node 0 cannot listen at {self._address}: the port is in use. Choose another "
                    "on all nodes, and give --node-rank 0 to only one"
                ) from None
            raise

    def _reach_master(self) -> None:
        limit_s = self._spec.timeout_s or _REACH_S
        began = dialed_until = time.monotonic()
        noticed = False
        with Connection(self._resolved, fields_of(self._uid).root_key, patient=True) as connection:
            while connection.is_pending and time.monotonic() < dialed_until + _ANSWER_S:
                self._abort.check()
                connection.poll()
                if connection.state is State.DIALING:
                    dialed_until = time.monotonic()
                    if dialed_until > began + limit_s:
                        raise TransportError(
                            f"nothing answered at {self._address} for {limit_s:g} s. Check that "
                            "the first node runs, the address and any firewall; to wait longer, "
                            f"add {_HOW_TO_WAIT_LONGER}"
                        )
                    if not noticed and (noticed := dialed_until > began + _NOTICE_S):
                        self._say(f"waiting up to {limit_s:g} s for the master at {self._address}")
            if connection.state is not State.WELCOMED:
                raise connection.explain(self._address)

    def _claim(self, rank: int) -> bool:
        """Only the first to use an id succeeds, so an id per rank is a lock per rank."""
        try:
            self._check_in(derive_id(self._uid, f"node {rank}"), 0, 1, {})
        except ArgumentError:
            return False
        return True

    def _check_in(self, uid: UniqueId, rank: int, size: int, entry: Entry) -> Table:
        def warn(waited_s: float, missing: str | None) -> None:
            awaited = as_nodes(missing) if missing else f"the master at {self._address}"
            self._say(f"has waited {waited_s:.3g} s for {awaited}")

        return check_in(uid, rank, size, lambda _: entry, {}, self._timeout_s, self._abort, warn)

    def _job_is_full(self) -> ArgumentError:
        return ArgumentError(
            f"the job at {self._address} already has all its nodes; check --nnodes, and give each "
            "job a port of its own"
        )

    @contextlib.contextmanager
    def _watching_for_wrong_tokens(self) -> Iterator[None]:
        """On node 0: cut the wait short for a node that was turned away, and so will not come.

        It has proved nothing, and may be of another job. So the rest still get a while to arrive.
        """
        over = threading.Event()
        problem = "a launcher with another token was turned away"

        def watch(root: Root) -> None:
            while not root.saw_wrong_key:
                if over.wait(POLL_INTERVAL_S):
                    return
            limit_s = self._spec.timeout_s or _AFTER_WRONG_TOKEN_S
            self._say(f"{problem}; waiting {limit_s:g} s more, in case it was of another job")
            if not self._spec.timeout_s and not over.wait(limit_s):
                verdict = AbortedError(
                    f"nodes are missing at {self._address}, and {problem}. Give all nodes the "
                    f"same CCL_TOKEN, or the same {token_path()}; if it was of another job, add "
                    f"{_HOW_TO_WAIT_LONGER}"
                )
                withdraw(self._uid, 0, self._spec.nnodes, verdict)

        with contextlib.ExitStack() as cleanup:
            if self.root:
                watcher = threading.Thread(target=watch, args=[self.root], name="ccl-tokens")
                watcher.start()
                cleanup.callback(watcher.join)
                cleanup.callback(over.set)
            yield

    @contextlib.contextmanager
    def _in_node_terms(self) -> Iterator[None]:
        """The root speaks of ranks and of init. Its errors' types and `ranks` say all we need."""
        nnodes = self._spec.nnodes
        try:
            yield
        except WaitTimeoutError as error:
            raise WaitTimeoutError(
                f"{as_nodes(name_ranks(error.ranks or [0]))} of {nnodes} did not come to "
                f"{self._address} within {self._timeout_s:g} s. Check that all start with that "
                f"address and the same token; to wait longer, add {_HOW_TO_WAIT_LONGER}"
            ) from None
        except MismatchError as error:
            raise MismatchError(
                f"nodes disagree on --nnodes: {as_nodes(name_ranks(error.ranks))} differs from "
                f"those that came before it (here it is {nnodes}). Use the same on all"
            ) from None
        except RankLostError as error:
            raise RankLostError(
                f"the launcher of {as_nodes(name_ranks(error.ranks))} died, or its host fell "
                "silent, before all nodes had come; start all of them again"
            ) from None
        except TransportError as error:
            raise TransportError(f"the nodes cannot meet: {error}") from None


def as_nodes(named_ranks: str) -> str:
    """'nodes 0-2' for what `name_ranks` calls 'ranks 0-2'."""
    return "node" + named_ranks.removeprefix("rank")


def _check_agreement(settings_by_node: Sequence[Mapping[str, object]]) -> None:
    for node, settings in enumerate(settings_by_node):
        for name, first in settings_by_node[0].items():
            if settings.get(name) != first:
                raise MismatchError(
                    f"nodes disagree on {name}: node 0 has {first!r}, but node {node} has "
                    f"{settings.get(name)!r}. Use the same on all"
                )
