"""The table of ranks: what each says of itself at init, and what follows from all of it."""

import collections
import math
import os
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from ccl import machine
from ccl.bootstrap.control import Contact


class Member(NamedTuple):
    """One row of the table."""

    contact: Contact
    host_id: str
    hostname: str
    kernel_id: str
    cores: bytes
    """The cores that the rank may run on, as a bit mask."""
    quota_cores: float | None

    @classmethod
    def of_this_process(cls, contact: Contact) -> "Member":
        mask = sum(1 << core for core in os.sched_getaffinity(os.getpid()))
        cores = mask.to_bytes(-(-mask.bit_length() // 8), "little")
        host_id, kernel_id = machine.host_id(), machine.kernel_id()
        return cls(contact, host_id, socket.gethostname(), kernel_id, cores, machine.quota_cores())

    def pack(self) -> dict[str, Any]:
        return {"member": [self.contact.pack(), *self[1:]]}

    @classmethod
    def unpack(cls, entry: dict[str, Any]) -> "Member":
        contact, *rest = entry["member"]
        return cls(Contact.unpack(contact), *rest)

    def __str__(self) -> str:
        return f"pid {self.contact.pid} on {self.hostname}"


def ranks_per_core(members: Sequence[Member]) -> float:
    """How crowded the most crowded machine is, by its ranks' affinities and quotas."""
    by_kernel = collections.defaultdict(list)
    for member in members:
        by_kernel[member.kernel_id].append(member)

    def crowding(neighbours: list[Member]) -> float:
        mask = 0
        for member in neighbours:
            mask |= int.from_bytes(member.cores, "little")
        quota_cores = max(member.quota_cores or math.inf for member in neighbours)
        return len(neighbours) / min(mask.bit_count(), max(1.0, quota_cores))

    return max(map(crowding, by_kernel.values()))
