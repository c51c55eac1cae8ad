"""How the launchers of a job's nodes find each other: they check in at a root, as ranks do."""

import contextlib
import logging
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ccl.abort import AbortFlag
from ccl.bootstrap.address import Address, AddressInUse, local_ip, resolve
from ccl.bootstrap.checkin import check_in
from ccl.bootstrap.connection import Connection, State
from ccl.bootstrap.ids import computed_id
from ccl.bootstrap.root import Root
from ccl.bootstrap.unique_id import Hosting, UniqueId, derive_id, fields_of, secret_of
from ccl.config import Config
from ccl.errors import ArgumentError, Error, TransportError
from ccl.launch.spec import Rendezvous
from ccl.log import logger

_REACH_S = 30.0  # For the master to come up, unless the user gave a time.
_NOTICE_S = 3.0
_ANSWER_S = 5.0
_HOW_TO_WAIT_LONGER = "--rdzv-conf join_timeout=SECONDS"

# The root speaks of ranks and of init. Here its ranks are nodes.
_NODE_TERMS = {
    r"\brank(?=s?\b)": "node",
    "world size": "--nnodes",
    "reaches init with the same id": "has the same address and token",
    "init_timeout": _HOW_TO_WAIT_LONGER,
    r"\binit\b": "rendezvous",
    r"\broot\b": "master",
}


class Meeting:
    """One launcher's way into a job. Node 0 has a `root`, which the caller must close."""

    def __init__(self, plan: Rendezvous, say: Callable[[str], None], abort: AbortFlag) -> None:
        self._plan = plan
        self._say = say
        self._abort = abort
        self._address = Address(plan.host, plan.port)
        self._timeout_s = plan.timeout_s or Config().init_timeout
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
        with self._in_node_terms():
            self._reach_master()
            return self._plan.node_rank or self._claim_rank()

    def gather(
        self, node_rank: int, entry: dict[str, Any], agreed: Mapping[str, object]
    ) -> list[dict[str, Any]]:
        """Every node's entry, in order."""
        with self._in_node_terms():
            try:
                return self._check_in(self._uid, node_rank, self._plan.nnodes, entry, agreed)
            except ArgumentError:  # The id is spent.
                raise self._full() from None
            except Error:
                if self.root and not self._abort.error:
                    self.root.wait_for_late_comers()
                raise

    def _try_to_host(self) -> Root | None:
        if self._plan.is_host is False:
            return None
        try:
            return Root.serving(self._uid)
        except TransportError as error:
            if not self._plan.is_host:
                return None  # Another node's address, or another launcher here was quicker.
            if isinstance(error, AddressInUse):
                raise TransportError(
                    f"node 0 cannot listen at {self._address}: the port is in use. Choose another "
                    "on all nodes, and give --node-rank 0 to only one"
                ) from None
            raise

    def _reach_master(self) -> None:
        limit_s = self._plan.timeout_s or _REACH_S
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

    def _claim_rank(self) -> int:
        """Only the first to use an id succeeds, so an id per rank is a lock per rank."""
        ranks = range(1, self._plan.nnodes)
        for rank in random.sample(ranks, len(ranks)):  # In order, each would try all taken ones.
            with contextlib.suppress(ArgumentError):
                self._check_in(derive_id(self._uid, f"node {rank}"), 0, 1, {}, {})
                return rank
        raise self._full()

    def _check_in(
        self,
        uid: UniqueId,
        rank: int,
        size: int,
        entry: dict[str, Any],
        agreed: Mapping[str, object],
    ) -> list[dict[str, Any]]:
        return check_in(uid, rank, size, lambda _: entry, agreed, self._timeout_s, self._abort)

    def _full(self) -> ArgumentError:
        return ArgumentError(
            f"the job at {self._address} already has all its nodes; check --nnodes, and give each "
            "job a port of its own"
        )

    @contextlib.contextmanager
    def _in_node_terms(self) -> Iterator[None]:
        def relay(record: logging.LogRecord) -> bool:
            if record.levelno == logging.WARNING:
                self._say(_translate(record.getMessage()))
            return record.levelno != logging.WARNING

        logger.addFilter(relay)
        try:
            yield
        except Error as error:
            raise type(error)(_translate(str(error))) from None
        finally:
            logger.removeFilter(relay)


def _translate(text: str) -> str:
    for pattern, replacement in _NODE_TERMS.items():
        # Not inside a flag, a path, a host's name or a quoted value.
        text = re.sub(rf"(?<![-/.'])(?:{pattern})(?![-/']|\.\w)", replacement, text)
    return text
