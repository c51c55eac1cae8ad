"""Hands a unique id round through torch's store.

The store outlives restarts and `destroy_process_group`, with its old keys, and group names repeat.
So a rank believes only what appears under its key after it has overwritten that itself:

    rank r: "here <a socket of its own>"    rank 0: the id    rank r: a receipt for that very id
"""

import os
import socket
import time
from collections.abc import Callable, Sequence

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from ccl import settings
from ccl.bootstrap.address import LOOPBACK, Address, local_ip, resolve
from ccl.bootstrap.checkin import first_warning_s
from ccl.bootstrap.ids import get_unique_id
from ccl.bootstrap.unique_id import UniqueId, name_of
from ccl.config import Config
from ccl.errors import WaitTimeoutError, name_ranks
from ccl.log import logger
from ccl.threads import POLL_INTERVAL_S

ADVICE = "every member must make the same groups, in the same order"
_NAMING = (
    "With use_local_synchronization, torch names a group by how many each rank has made before, so "
    "members that have made different numbers of groups cannot meet."
)
_HERE = "here "
_FIRST_PAUSE_S = 0.0005


def exchange_id(store: Store, rank: int, size: int, config: Config) -> UniqueId:
    """The same fresh id on every rank."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as marker:
        name = f"ccl-torch-{os.urandom(16).hex()}"
        marker.bind(f"\0{name}")
        rendezvous = _Rendezvous(store, rank, size, config, name)
        return rendezvous.take_id() if rank else rendezvous.give_id()


class _Rendezvous:
    def __init__(self, store: Store, rank: int, size: int, config: Config, marker: str) -> None:
        self._store, self._rank, self._size, self._config = store, rank, size, config
        self._write(rank, _HERE + marker)

    def give_id(self) -> UniqueId:
        """Rank 0's part. It ends when every other rank has the id."""
        are_local = set()

        def has_come(rank: int) -> bool:
            if is_here := (value := self._read(rank)).startswith(_HERE):
                are_local.add(_is_on_this_host(value.removeprefix(_HERE)))
            return is_here

        def has_id(rank: int) -> bool:
            if (value := self._read(rank)).startswith(_HERE):
                self._store.compare_set(_key(rank), value, str(uid))
            return value == _receipt(uid)

        self._wait(range(self._size), has_come)
        uid = get_unique_id(LOOPBACK if all(are_local) else _outward_address(self._store))
        self._wait(range(1, self._size), has_id)
        self._write(0, _receipt(uid))
        return uid

    def take_id(self) -> UniqueId:
        """Any other rank's part."""
        self._wait([0], lambda _: not self._read(self._rank).startswith(_HERE))
        uid = UniqueId(self._read(self._rank))
        self._write(self._rank, _receipt(uid))
        return uid

    def _read(self, rank: int) -> str:
        return self._store.get(_key(rank)).decode() if self._store.check([_key(rank)]) else ""

    def _write(self, rank: int, value: str) -> None:
        self._store.set(_key(rank), value)

    def _wait(self, ranks: Sequence[int], is_done: Callable[[int], bool]) -> None:
        """Polls, since the store's own waits cannot be interrupted and name nobody."""
        timeout_s = self._config.init_timeout
        began, pause_s = time.monotonic(), _FIRST_PAUSE_S
        warn_after_s = first_warning_s(timeout_s)
        while ranks := [rank for rank in ranks if not is_done(rank)]:
            waited_s = time.monotonic() - began
            if waited_s >= min(warn_after_s, timeout_s):
                missing = self._missing(ranks)
                text = (
                    f"rank {self._rank} has waited {waited_s:.3g} s for {name_ranks(missing)} to "
                    f"join {self._config.name!r}; {ADVICE}"
                )
                if waited_s >= timeout_s:
                    raise WaitTimeoutError(f"{text}. {_NAMING}", missing)
                logger.warning("%s", text)
                warn_after_s = 3 * waited_s
            time.sleep(pause_s)
            pause_s = min(1.2 * pause_s, POLL_INTERVAL_S)

    def _missing(self, awaited: Sequence[int]) -> Sequence[int]:
        """Whom to blame. A rank waits for rank 0, which may itself be waiting for others."""
        if self._rank == 0:
            return awaited
        return [r for r in range(self._size) if not self._read(r).startswith(_HERE)] or awaited


def _is_on_this_host(marker: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(f"\0{marker}") == 0


def _key(rank: int) -> str:
    return f"ccl/{rank}"


def _receipt(uid: UniqueId) -> str:
    return f"got {name_of(uid).hex()}"


def _outward_address(store: Store) -> str:
    """For ranks on several hosts: the interface that leads to the store, which they all reach."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if isinstance(store, TCPStore) and not settings.read("CCL_SOCKET_IFNAME"):
        server = Address(store.host, store.port)
        if not Address(ip := local_ip(server, resolve(server))).is_loopback:
            return ip
    return "auto"
