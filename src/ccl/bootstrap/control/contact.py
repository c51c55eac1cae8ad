"""How to reach a process."""

import functools
import ipaddress
import os
from dataclasses import dataclass, field

from ccl import machine
from ccl.bootstrap.unique_id import join_address
from ccl.errors import TransportError

PROCESS_ID_BYTES = 16
KEY_BYTES = 32
SOCKET_PREFIX = "ccl-control"


@dataclass(frozen=True, slots=True)
class Contact:
    """Where an endpoint listens, and the key that it asks of callers: as secret as a unique id."""

    process_id: bytes
    pid: int
    uid: int
    network: str
    """What its kernel calls its network namespace."""
    ip: str
    port: int
    key: bytes = field(repr=False)
    is_local: bool = field(default=True, compare=False)
    """Whether its Unix socket can be reached from this process, which the table says."""

    @property
    def socket_name(self) -> str:
        return socket_name(self.uid, self.pid, self.process_id)

    @property
    def address(self) -> str:
        return join_address(self.ip, self.port)

    def pack(self) -> list[object]:
        """The contact as plain data, key included."""
        return [self.process_id, self.pid, self.uid, self.network, self.ip, self.port, self.key]

    @classmethod
    def unpack(cls, data: object) -> "Contact":
        """The inverse of `pack`."""
        match data:
            case [bytes(process), int(pid), int(uid), str(network), str(ip), int(port), bytes(key)]:
                sizes_fit = len(process) == PROCESS_ID_BYTES and len(key) == KEY_BYTES
                if sizes_fit and 0 < port < 65536 and is_host_ip(ip):
                    return cls(process, pid, uid, network, ip, port, key, network == own_network())
        raise TransportError("a rank's address came in a form that this version cannot read")


def socket_name(uid: int, pid: int, process_id: bytes) -> str:
    """An endpoint's abstract Unix address, from which `ccl status` reads the uid and pid."""
    return f"\0{SOCKET_PREFIX}/{uid}/{pid}/{process_id.hex()}"


@functools.lru_cache(maxsize=64)  # A table repeats each host's address.
def is_host_ip(ip: str) -> bool:
    """Whether this is one address in numbers: neither a name to look up nor a wildcard."""
    try:
        return not ipaddress.ip_address(ip).is_unspecified
    except ValueError:
        return False


@functools.cache
def own_network() -> str:
    return machine.namespace_id("net")


os.register_at_fork(after_in_child=own_network.cache_clear)  # A child may change namespace.
