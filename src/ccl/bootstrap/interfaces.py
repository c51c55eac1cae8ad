"""Choosing a network interface, by NCCL's order and with its syntax for `CCL_SOCKET_IFNAME`."""

import fcntl
import ipaddress
import socket
import struct
from collections.abc import Mapping
from pathlib import Path

from ccl import settings
from ccl.errors import ArgumentError, TransportError

_SIOCGIFFLAGS = 0x8913
_SIOCGIFADDR = 0x8915
_IFF_RUNNING = 0x40
_IFA_F_UNUSABLE = 0x08 | 0x40  # Duplicate address detection has failed, or has not finished.
_LAST_RESORTS = ("docker", "lo", "virbr")


def interface_ip(*, ipv4_only: bool = False) -> str:
    """The address at which other machines are most likely to reach this one."""
    usable = {n: ip for n, ip in running_interfaces().items() if not (ipv4_only and ":" in ip)}
    return choose_ip(usable, settings.read("CCL_SOCKET_IFNAME"))


def choose_ip(ip_by_name: Mapping[str, str], wanted: str | None) -> str:
    """The address of the first interface that `wanted` allows, or else of the best one."""
    if wanted is None:
        if not ip_by_name:
            raise TransportError("no network interface is up; try `ip link set lo up`")
        return ip_by_name[min(ip_by_name, key=_preference)]
    exclude = wanted.startswith("^")
    listed = wanted.removeprefix("^").lstrip()
    exact = listed.startswith("=")
    patterns = [part.strip().lower() for part in listed.removeprefix("=").split(",")]
    prefixes = tuple(filter(None, patterns))
    for name, ip in ip_by_name.items():
        if (name.lower() in prefixes if exact else name.lower().startswith(prefixes)) != exclude:
            return ip
    found = ", ".join(f"{name} ({ip})" for name, ip in ip_by_name.items()) or "none"
    raise ArgumentError(
        f"CCL_SOCKET_IFNAME={wanted!r} matches no interface that is up; this machine has {found}"
    )


def running_interfaces() -> dict[str, str]:
    """One address for each interface that is up, IPv4 if it has one, in the kernel's order."""
    ipv6_by_name = _ipv6_addresses()
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            flags = _ask(probe, _SIOCGIFFLAGS, name)
            if flags is None or not struct.unpack_from("H", flags)[0] & _IFF_RUNNING:
                continue
            if sockaddr := _ask(probe, _SIOCGIFADDR, name):
                found[name] = socket.inet_ntoa(sockaddr[4:8])
            elif name in ipv6_by_name:
                found[name] = ipv6_by_name[name]
    return found


def _preference(name: str) -> int:
    if name.startswith("ib"):
        return -2
    return next((i for i, prefix in enumerate(_LAST_RESORTS) if name.startswith(prefix)), -1)


def _ask(probe: socket.socket, request: int, name: str) -> bytes | None:
    try:
        return fcntl.ioctl(probe, request, struct.pack("16s24x", name.encode()))[16:]
    except OSError:
        return None


def _ipv6_addresses() -> dict[str, str]:
    try:
        lines = Path("/proc/net/if_inet6").read_text().splitlines()
    except OSError:
        return {}
    found: dict[str, str] = {}
    for digits, _, _, _, flags, name in map(str.split, lines):
        ip = ipaddress.IPv6Address(int(digits, 16))
        # A link-local address needs a scope, which means nothing on another machine.
        if not ip.is_link_local and not int(flags, 16) & _IFA_F_UNUSABLE:
            found.setdefault(name, str(ip))
    return found
