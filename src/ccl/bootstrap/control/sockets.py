"""Opening sockets, their options, and what their errors say about the other side."""

import errno
import fcntl
import ipaddress
import os
import socket
import struct
import termios
from collections.abc import Iterator

from ccl.bootstrap.control.contact import Contact, own_network
from ccl.bootstrap.control.descriptors import close_tracked, open_tracked
from ccl.bootstrap.control.handshake import Handshake

SILENCE_LIMIT_S = 8
"""A first write during a silence restarts the kernel's clock, so it may show in twice this."""

SILENT_HOST = frozenset({errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.EHOSTDOWN})
ENDED_OR_CLOSED = "its process ended, or closed its last communicator"
_BACKLOG = 4096
_CREDENTIALS = struct.Struct("iII")


class UnreachableError(OSError):
    """Trying again will not help."""


def new_socket(family: int) -> socket.socket:
    sock = open_tracked(lambda: socket.socket(family, socket.SOCK_STREAM))
    sock.setblocking(False)
    return sock


def listen(address: str | tuple[str, int]) -> socket.socket:
    family, resolved = _resolve(address)
    sock = new_socket(family)
    try:
        sock.bind(resolved)
        sock.listen(_BACKLOG)
    except OSError:
        close_tracked(sock)
        raise
    return sock


def accept(listener: socket.socket) -> socket.socket:
    sock = open_tracked(lambda: listener.accept()[0])
    sock.setblocking(False)
    return sock


def start_connecting(contact: Contact, *, local: bool) -> socket.socket:
    """A socket that becomes writable once it has connected or failed.

    Raises BlockingIOError if a Unix listener's queue is full.
    """
    if local and not contact.is_local:
        raise UnreachableError("it is on another host, or in another network namespace")
    if not contact.is_local and ipaddress.ip_address(contact.ip).is_loopback:
        raise UnreachableError(
            f"it listens on loopback ({contact.ip}) on another host or in another network "
            "namespace; give the job an address that all ranks can reach, with "
            "get_unique_id('auto') or CCL_SOCKET_IFNAME"
        )
    family, resolved = _resolve(contact.socket_name if local else (contact.ip, contact.port))
    sock = new_socket(family)
    try:
        detect_silence(sock, True)
        if (code := sock.connect_ex(resolved)) not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))
    except OSError:
        close_tracked(sock)
        raise
    return sock


def retry_delays_s() -> Iterator[float]:
    """Pauses between calls to a listener that hangs up: it may be shedding strays."""
    return (min(0.005 * 2**attempt, 1.0) for attempt in range(30))


def detect_silence(sock: socket.socket, enabled: bool) -> None:
    """Have the kernel probe an idle TCP connection, and end one whose host stops answering."""
    if is_unix(sock):
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, max(1, SILENCE_LIMIT_S // 4))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, enabled * SILENCE_LIMIT_S * 1000)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, enabled)


def receive(sock: socket.socket, most_bytes: int) -> bytes:
    """Like `recv`, but an end-of-file is an error."""
    if data := sock.recv(most_bytes):
        return data
    raise ConnectionResetError(errno.ECONNRESET, "it hung up")


def send_step(sock: socket.socket, data: bytes) -> None:
    """Send a few bytes of a handshake, for which a fresh socket always has room."""
    if data and sock.send(data, socket.MSG_NOSIGNAL) < len(data):
        raise ConnectionResetError(errno.ECONNRESET, "the socket took only part of a handshake")


def advance(handshake: Handshake, sock: socket.socket) -> None:
    """Finish the handshake, or raise BlockingIOError when it is the other side's turn."""
    while handshake.wanted:
        send_step(sock, handshake.feed(receive(sock, handshake.wanted)))


def is_unix(sock: socket.socket) -> bool:
    return sock.family == socket.AF_UNIX


def peer_pid_and_uid(sock: socket.socket) -> tuple[int, int]:
    """As this process's namespaces number them: the pid is 0 if it cannot be seen from here."""
    data = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(data)
    return pid, uid


def has_unacknowledged_bytes(sock: socket.socket) -> bool:
    return not is_unix(sock) and any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))


def explain(error: OSError) -> str:
    text = error.strerror or str(error)
    return f"{text}; raise the limit with `ulimit -n`" if error.errno == errno.EMFILE else text


def explain_refusal(contact: Contact) -> str:
    if contact.is_local and contact.network != own_network():
        return f"{ENDED_OR_CLOSED}, or it is on another host that also has the address {contact.ip}"
    if contact.is_local:
        return ENDED_OR_CLOSED
    return f"{ENDED_OR_CLOSED}, or a firewall refuses {contact.address}"


def _resolve(address: str | tuple[str, int]) -> tuple[int, str | tuple[object, ...]]:
    if isinstance(address, str):
        return socket.AF_UNIX, address
    ip, port = address
    if ":" not in ip:
        return socket.AF_INET, address
    # Only this call turns the scope of a link-local address into its number.
    return socket.AF_INET6, socket.getaddrinfo(ip.encode(), port, flags=socket.AI_NUMERICHOST)[0][4]
