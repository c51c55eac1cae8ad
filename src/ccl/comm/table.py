"""The ranks of a communicator: some rows of the root's table, and what follows from them."""

import collections
import dataclasses
import hashlib
import math
import socket
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from ccl.algorithms.topology import Topology
from ccl.bootstrap.control import Contact, pack_message
from ccl.bootstrap.table import Table

_MOST_TOPOLOGIES = 64
_T = TypeVar("_T")


class Member(NamedTuple):
    """One row of the table."""

    contact: Contact
    connections_id: bytes
    """Stands for its process's data connections."""
    hostname: str
    host: int
    """Equal for ranks that have one `CCL_HOSTID`, or else one machine."""

    def __str__(self) -> str:
        return f"pid {self.contact.pid} on {self.hostname}"


def own_entry(contact: Contact, connections_id: bytes) -> dict[str, Any]:
    return {"member": [contact.pack(), connections_id, socket.gethostname()]}


class _ByRank(Sequence[_T], Generic[_T]):
    def __init__(self, rows: Sequence[int], item_of_row: Callable[[int], _T]) -> None:
        self._rows, self._item_of_row = rows, item_of_row

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rank: Any) -> Any:
        return self._item_of_row(self._rows[rank])


class Reader:
    """One rank's use of a table, which its children share."""

    def __init__(self, table: Table, own_row: int) -> None:
        self.table, self._own_machine = table, table.machines[own_row]
        self._members: dict[int, Member] = {}
        self._topologies: dict[object, Topology] = {}

    def member(self, row: int) -> Member:
        if not (member := self._members.get(row)):
            packed, connections_id, hostname = self.table[row]["member"]
            is_local = self.table.machines[row] == self._own_machine
            contact = dataclasses.replace(Contact.unpack(packed), is_local=is_local)
            member = Member(contact, connections_id, hostname, self.table.hosts[row])
            self._members[row] = member
        return member

    def contact(self, row: int) -> Contact:
        return self.member(row).contact

    def topology(self, rows: Sequence[int], least_crowding: float, network_only: bool) -> Topology:
        if not (topology := self._topologies.get(key := (rows, least_crowding, network_only))):
            crowding = max(self._ranks_per_core(rows), least_crowding)
            topology = Topology([*map(self.table.hosts.__getitem__, rows)], crowding, network_only)
            if len(self._topologies) >= _MOST_TOPOLOGIES:
                self._topologies.clear()
            self._topologies[key] = topology
        return topology

    def _ranks_per_core(self, rows: Sequence[int]) -> float:
        """How crowded the most crowded machine is, by its ranks' affinities and quotas."""
        by_kernel = collections.defaultdict(list)
        for row in rows:
            by_kernel[self.table.kernels[row]].append(self.table.allowances[row])
        return max(map(self._crowding, set(map(tuple, by_kernel.values()))))

    def _crowding(self, allowances: Sequence[int]) -> float:
        all_cores, most_cores = 0, 1.0
        for cores, quota_cores in map(self.table.cores_by_allowance.__getitem__, set(allowances)):
            all_cores, most_cores = all_cores | cores, max(most_cores, quota_cores or math.inf)
        return len(allowances) / float(min(all_cores.bit_count(), most_cores))


class Members(_ByRank[Member]):
    """By rank. Each is decoded when it is first asked for."""

    def __init__(self, reader: Reader, rows: range | tuple[int, ...] | None = None) -> None:
        super().__init__(range(len(reader.table)) if rows is None else rows, reader.member)
        self.reader = reader

    @property
    def contacts(self) -> Sequence[Contact]:
        return _ByRank(self._rows, self.reader.contact)

    def select(self, ranks: tuple[int, ...]) -> "Members":
        is_whole = isinstance(self._rows, range)
        return Members(
            self.reader, ranks if is_whole else tuple(map(self._rows.__getitem__, ranks))
        )

    def topology(self, least_ranks_per_core: float, network_only: bool) -> Topology:
        return self.reader.topology(self._rows, least_ranks_per_core, network_only)

    def includes_process(self, process_id: bytes) -> bool:
        return any(map(self._rows.__contains__, self.reader.table.ranks_with(process_id)))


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

    members: Members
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
