"""The table of ranks, as the root packs it once for all. A reader decodes only what it asks for.

It holds a few columns of numbers, which say who shares what, and then each rank's own entry. An
*allowance* is the cores that a process may run on, together with its cgroup's quota. In all,
a rank takes about 180 bytes.
"""

import bisect
import functools
import itertools
import os
import re
import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from ccl import machine, settings
from ccl.bootstrap import protocol

_HEADER = struct.Struct("<II")  # The number of ranks, and the bytes of the allowances.
_N_COLUMNS = 6


class Place(NamedTuple):
    """Where a process runs, in its own words."""

    source_ip: str
    interfaces: str
    """These two are what `address.whereabouts` gives."""
    ip: str
    network: str
    host_id: str
    """`CCL_HOSTID`, or empty."""
    kernel_id: str
    cores: bytes
    """Those that it may run on, as a bit mask."""
    quota_cores: float | None
    flags: int
    """The caller's own, for what every rank must know of all."""

    @classmethod
    def of_this_process(cls, whereabouts: tuple[str, str], ip: str, flags: int) -> Self:
        mask = sum(1 << core for core in os.sched_getaffinity(os.getpid()))
        cores = mask.to_bytes(-(-mask.bit_length() // 8), "little")
        names = machine.namespace_id("net"), settings.read("CCL_HOSTID") or "", machine.kernel_id()
        return cls(*whereabouts, ip, *names, cores, machine.quota_cores(), flags)

    @classmethod
    def unpack(cls, data: object) -> Self | None:
        """None for anything malformed."""
        match data:
            case [str(), str(), str(), str(), str(), str(), bytes(), float() | None, int(flags)]:
                return cls(*data) if 0 <= flags < 1 << 32 else None  # type: ignore[arg-type]
        return None


def pack_table(places: Sequence[Place], entries: Sequence[bytes]) -> bytes:
    """The entries are packed already."""
    machines = _locate(places)
    first_by_network: dict[str, int] = {}
    hosts: dict[object, int] = {}
    kernels: dict[object, int] = {}
    allowances: dict[tuple[bytes, float | None], int] = {}
    host_column, kernel_column, allowance_column = array("I"), array("I"), array("I")
    for place, number in zip(places, machines, strict=True):
        # Containers share a kernel's cores. Clones, whose networks have one name too, do not.
        is_clone = first_by_network.setdefault(place.network, number) != number
        kernel, allowance = (
            number if is_clone else place.kernel_id,
            (place.cores, place.quota_cores),
        )
        host_column.append(hosts.setdefault(place.host_id or number, len(hosts)))
        kernel_column.append(kernels.setdefault(kernel, len(kernels)))
        allowance_column.append(allowances.setdefault(allowance, len(allowances)))
    flags = array("I", [place.flags for place in places])
    ends = array("I", itertools.accumulate(map(len, entries)))
    columns = array("I", machines), host_column, kernel_column, allowance_column, flags, ends
    packed = protocol.pack(list(allowances))
    return b"".join([_HEADER.pack(len(places), len(packed)), *columns, packed, *entries])


def _locate(places: Sequence[Place]) -> list[int]:
    """For each process the first that it shares a machine with, and so its Unix sockets.

    What the kernel says of itself will not do. Machines cloned from one snapshot say the same, and
    processes of one gVisor sandbox do not. But each process has really connected to the root, and
    two whose routes to it begin at one address, and which listen on one address, are on one machine
    or could never meet. The kernel is believed only where the addresses bear it out.
    """
    first_by_sign: dict[tuple[str, str], int] = {}
    firsts = []
    for index, (source_ip, interfaces, ip, network, *_) in enumerate(places):
        # Processes of one machine may listen on different interfaces, or take different routes.
        signs = (source_ip, ip), (source_ip, network), (interfaces, network)
        known = [first_by_sign[sign] for sign in signs if sign in first_by_sign]
        firsts.append(first := known[0] if known else index)
        for sign in signs if len(known) < len(signs) else ():
            first_by_sign.setdefault(sign, first)
    return firsts


class Table:
    """`table[rank]` is that rank's entry. Ranks share what has one number in a column."""

    def __init__(self, packed: Any) -> None:
        """`packed` has the buffer protocol, and is not copied."""
        memory = memoryview(packed)
        size, allowances_bytes = _HEADER.unpack_from(memory)
        end = _HEADER.size + 4 * _N_COLUMNS * size
        numbers = memory[_HEADER.size : end].cast("I")
        columns = [numbers[index * size : (index + 1) * size] for index in range(_N_COLUMNS)]
        self.machines, self.hosts, self.kernels, self.allowances, self.flags, self._ends = columns
        self._allowances = memory[end : end + allowances_bytes]
        self._entries = memory[end + allowances_bytes :]

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, rank: int) -> Any:
        start = self._ends[rank - 1] if rank else 0
        return protocol.unpack(self._entries[start : self._ends[rank]])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    @functools.cached_property
    def cores_by_allowance(self) -> list[tuple[int, float | None]]:
        """A mask of cores, and a quota."""
        rows = protocol.unpack(self._allowances)
        return [(int.from_bytes(cores, "little"), quota_cores) for cores, quota_cores in rows]

    def ranks_with(self, token: bytes) -> list[int]:
        """Those in whose entries these bytes stand."""
        found = re.finditer(re.escape(token), self._entries)
        return [bisect.bisect(self._ends, match.start()) for match in found]
