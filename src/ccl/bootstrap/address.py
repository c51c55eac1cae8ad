"""A root's address: reading it, resolving it, listening on it, and the route to it.

The only names that are looked up are those that a user or a launcher gave.
"""

import contextlib
import errno
import hashlib
import ipaddress
import re
import socket
from typing import NamedTuple

from ccl import machine, settings, threads
from ccl.abort import AbortFlag
from ccl.bootstrap.interfaces import interface_ip, running_interfaces
from ccl.bootstrap.unique_id import MAX_HOST_BYTES, NAMESPACE_BYTES, derive_key, join_address
from ccl.errors import ArgumentError, TransportError
from ccl.threads import POLL_INTERVAL_S

LOOPBACK = "127.0.0.1"
WILDCARDS = ("0.0.0.0", "::")
ANYWHERE = bytes(NAMESPACE_BYTES)
BACKLOG = 1 << 14

_ADDRESS = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[\w.-]+))(?:\s*:\s*(?P<port>\d{1,5}))?")


class AddressInUse(TransportError):
    """Something already listens there: perhaps a root that will serve just as well."""


class Address(NamedTuple):
    """`host` is a name, an IP address, or '@' and the name of an abstract Unix socket."""

    host: str
    port: int = 0

    def __str__(self) -> str:
        return join_address(self.host, self.port)

    @property
    def is_unix(self) -> bool:
        return self.host.startswith("@")

    @property
    def is_loopback(self) -> bool:
        """Whether it is plain from the spelling that no other machine is meant to reach it."""
        ip = _as_ip(self.host)
        return ip.is_loopback if ip else self.is_unix or self.host == "localhost"

    @property
    def family(self) -> socket.AddressFamily:
        """The family of a resolved address."""
        if self.is_unix:
            return socket.AF_UNIX
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET


def parse_address(text: object, what: str, *, needs_port: bool = False) -> Address:
    """'host', 'host:port' or '[v6]:port'. `what` names the source for the error."""
    forms = "host:port or [v6]:port" if needs_port else "auto, host, host:port or [v6]:port"
    refusal = ArgumentError(f"{what}={text!r}: expected {forms}, with a port from 1 to 65535")
    if not isinstance(text, str):
        raise refusal
    clean = text.lstrip("\ufeff").strip().lower().removeprefix("tcp://")
    match = _ADDRESS.fullmatch(f"[{clean}]" if _as_ip(clean) else clean)
    if match is None or (match["v6"] and not _as_ip(match["v6"])):
        raise refusal
    host, port = match["v6"] or match["host"], int(match["port"] or 0)
    if port > 65535 or (needs_port and port == 0) or host.isdigit():
        raise refusal
    return Address(str(_as_ip(host) or host), port)


def fit_in_id(address: Address) -> Address:
    """A name stays a name if it fits, since each machine may resolve it in its own way."""
    return address if len(address.host.encode()) <= MAX_HOST_BYTES else resolve(address)


def namespace_of(address: Address) -> bytes:
    """A mark for the one network namespace in which the address holds, if there is only one."""
    if not address.is_loopback:
        return ANYWHERE
    return derive_key(machine.namespace_id("net").encode(), "namespace", NAMESPACE_BYTES)


def resolve(address: Address, abort: AbortFlag | None = None) -> Address:
    """The address with a number for its name, IPv4 if there is one."""
    if address.is_unix or _as_ip(address.host):
        return address
    if address.host == "localhost":
        return Address(LOOPBACK, address.port)
    ips: list[str] = []

    def look_up() -> None:
        with contextlib.suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(address.host, None, type=socket.SOCK_STREAM)
            ips.extend(str(sockaddr[0]) for *_, sockaddr in found)

    # A name server may take many seconds, and the look-up itself cannot be interrupted.
    threads.start(thread := threads.new_thread("resolve", look_up))
    while thread.is_alive():
        if abort:
            abort.check()
        thread.join(POLL_INTERVAL_S)
    if not ips:
        raise TransportError(
            f"cannot resolve the root's host name {address.host!r}; check it, or give an IP address"
        )
    return Address(min(ips, key=lambda ip: (ip.startswith("fe80:"), ":" in ip)), address.port)


def local_ip(root: Address, resolved: Address) -> str:
    """Where the other ranks can reach this one: the local end of the route to the root."""
    if settings.read("CCL_SOCKET_IFNAME") or _is_own_name(root, resolved):
        return interface_ip()
    return _source_ip(root, resolved)


def whereabouts(root: Address, resolved: Address) -> tuple[str, str]:
    """This host's address on the way to the root, and a digest of those of all its interfaces.

    On the root's own host the first is always loopback.
    """
    source = _source_ip(root, resolved)
    digest = hashlib.sha256(ascii(running_interfaces()).encode()).hexdigest()[:16]
    return LOOPBACK if resolved.is_loopback or source == resolved.host else source, digest


def _source_ip(root: Address, resolved: Address) -> str:
    if root.is_unix:
        return LOOPBACK
    try:
        with socket.socket(resolved.family, socket.SOCK_DGRAM) as probe:
            probe.connect(resolved)  # Picks a route, and sends nothing.
            return str(probe.getsockname()[0])
    except OSError as error:
        raise TransportError(
            f"no route to the root at {root} ({error.strerror}); check the address, and that "
            "this machine's interfaces are up"
        ) from None


def listen(address: Address) -> socket.socket:
    """A listening socket. Port 0 takes any that is free."""
    resolved = resolve(address)
    if _is_own_name(address, resolved):
        resolved = Address("::" if socket.has_dualstack_ipv6() else "0.0.0.0", address.port)
    try:
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(resolved.family))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if resolved.host == "::":
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            listener.bind(f"\0{address.host[1:]}" if address.is_unix else resolved)
            listener.listen(BACKLOG)
            on_failure.pop_all()
    except OSError as error:
        problem = f"cannot start a root at {address} ({error.strerror})"
        if error.errno == errno.EADDRINUSE:
            raise AddressInUse(f"{problem}; choose another port") from None
        raise TransportError(
            f"{problem}; it needs an address of this machine, such as {interface_ip()}, and a "
            "port above 1023"
        ) from None
    listener.setblocking(False)
    return listener


def _is_own_name(given: Address, resolved: Address) -> bool:
    # Debian maps a machine's own name to 127.0.1.1, while other machines find its real address.
    return resolved.is_loopback and not given.is_loopback


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
