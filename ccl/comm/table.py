"""The table of ranks: what each says of itself at init, and what follows from all of it."""

import collections
import dataclasses
import functools
import hashlib
import math
import operator
import os
import socket
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ccl import machine, settings
from ccl.algorithms.topology import Topology
from ccl.bootstrap.control import Contact, hosts, pack_message


class Member(NamedTuple):
    """One row of the table."""

    contact: Contact
    connections_id: bytes
    """Stands for its process's data connections."""
    host_id: str
    """`CCL_HOSTID`. Failing that it is empty, until `read_table` has found the host."""
    hostname: str
    kernel_id: str
    cores: bytes
    """The cores that the rank may run on, as a bit mask."""
    quota_cores: float | None

    @classmethod
    def of_this_process(cls, contact: Contact, connections_id: bytes) -> "Member":
        mask = sum(1 << core for core in os.sched_getaffinity(os.getpid()))
        cores = mask.to_bytes(-(-mask.bit_length() // 8), "little")
        host_id, kernel_id = settings.read("CCL_HOSTID") or "", machine.kernel_id()
        return cls(
            contact,
            connections_id,
            host_id,
            socket.gethostname(),
            kernel_id,
            cores,
            machine.quota_cores(),
        )

    def pack(self) -> dict[str, Any]:
        return {"member": [self.contact.pack(), *self[1:]]}

    @classmethod
    def unpack(cls, entry: dict[str, Any]) -> "Member":
        contact, *rest = entry["member"]
        return cls(Contact.unpack(contact), *rest)

    def __str__(self) -> str:
        return f"pid {self.contact.pid} on {self.hostname}"


def read_table(entries: Sequence[dict[str, Any]], rank: int) -> list[Member]:
    """The rows that came from the root, each with its host."""
    members = [Member.unpack(entry) for entry in entries]
    whereabouts = [entry["whereabouts"] for entry in entries]
    contacts, numbers = hosts.locate([member.contact for member in members], whereabouts, rank)
    first_by_network: dict[str, int] = {}
    for index, (member, contact, number) in enumerate(zip(members, contacts, numbers, strict=True)):
        # Containers share a kernel's cores. Clones, whose networks have one name too, do not.
        is_clone = first_by_network.setdefault(contact.network, number) != number
        members[index] = member._replace(
            contact=contact,
            host_id=member.host_id or f"\0{number}",
            kernel_id=f"\0{number}" if is_clone else member.kernel_id,
        )
    return members


@dataclasses.dataclass(eq=False)
class Identity:
    """Which rank of which communicator this is."""

    secret: bytes = dataclasses.field(repr=False)
    rank: int
    size: int

    @property
    def hash(self) -> int:
        return int.from_bytes(hashlib.blake2b(self.secret, digest_size=8, person=b"ccl").digest())

    @property
    def others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]


@dataclasses.dataclass(eq=False)
class Membership(Identity):
    """The same, with all that the table says."""

    members: Sequence[Member]
    topology: Topology
    device: int
    parent_ranks: tuple[int | None, ...] | None
    addresses: Sequence[int]
    """What stands for each rank in mailboxes and links."""
    nonce: int
    """Drawn at the root, since an id may serve one communicator after another."""
    terms: dict[str, object] | None
    """What the ranks must agree on, if they have not compared that."""

    def __post_init__(self) -> None:
        self.context = (self.hash ^ self.nonce) >> 1
        """What stands for the communicator on a connection."""
        self.seed = zlib.crc32(pack_message(self.terms)) if self.terms else 0
        """Goes into every collective's signature, so that none ends between ranks that differ."""


def topology_of(
    members: Sequence[Member], least_ranks_per_core: float, network_only: bool
) -> Topology:
    places = tuple([(m.host_id, m.kernel_id, m.cores, m.quota_cores) for m in members])
    return _topology_of(places, least_ranks_per_core, network_only)


_Place = tuple[str, str, bytes, float | None]


@functools.lru_cache(64)
def _topology_of(places: tuple[_Place, ...], least_crowding: float, network_only: bool) -> Topology:
    crowding = max(_ranks_per_core(places), least_crowding)
    return Topology([host_id for host_id, *_ in places], crowding, network_only)


def _ranks_per_core(places: Sequence[_Place]) -> float:
    """How crowded the most crowded machine is, by its ranks' affinities and quotas."""
    by_kernel = collections.defaultdict(list)
    for _, kernel_id, cores, quota_cores in places:
        by_kernel[kernel_id].append((int.from_bytes(cores, "little"), quota_cores or math.inf))

    def crowding(neighbours: list[tuple[int, float]]) -> float:
        masks, quotas_cores = zip(*neighbours, strict=True)
        n_cores = functools.reduce(operator.or_, masks).bit_count()
        return len(neighbours) / float(min(n_cores, max(1.0, *quotas_cores)))

    return max(map(crowding, by_kernel.values()))
