"""ZeroMQ sockets made safe for the rendezvous: keyed, watched, and let go of in a forked child."""

import contextlib
import os
import resource
import socket
import struct
from collections.abc import Iterator

import zmq
from zmq.utils import z85

from ccl import machine
from ccl.bootstrap.address import WILDCARDS, Address
from ccl.bootstrap.unique_id import derive_key
from ccl.errors import TransportError

SPARE_DESCRIPTORS = 16
"""libzmq aborts the process if it runs out while it starts, so this many must be free."""

_KEEPALIVE = {
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 4,
    zmq.TCP_KEEPALIVE_INTVL: 2,
    zmq.TCP_KEEPALIVE_CNT: 4,
}

_open: set["WatchedSocket"] = set()
_inherited: list["WatchedSocket"] = []  # A parent's: never to be used, closed or collected.


class WatchedSocket:
    """A socket in a context of its own, with the events of its connections. For one thread.

    `root` is the resolved address of the root, whichever end of the connections this is.
    """

    def __init__(self, kind: int, root: Address, events: int) -> None:
        require_descriptors()
        self.root = root
        self.endpoint = f"{'ipc' if root.is_unix else 'tcp'}://{root}"
        self._context = zmq.Context()
        try:
            self._context.setsockopt(zmq.LINGER, 0)
            self.socket = self._context.socket(kind)
            self.monitor = self._context.socket(zmq.PAIR)
            self.monitor.setsockopt(zmq.RCVHWM, 0)  # A full queue would block libzmq's thread.
            self.socket.monitor("inproc://events", events)
            self.monitor.connect("inproc://events")
        except zmq.ZMQError as error:
            self._context.destroy()
            raise _out_of_descriptors(error.strerror) from None
        for option, value in _KEEPALIVE.items():
            self.socket.setsockopt(option, value)
        self.socket.setsockopt(zmq.IPV6, root.family == socket.AF_INET6)
        _open.add(self)

    def events(self) -> Iterator[tuple[int, int]]:
        """The events so far, each with its value: for most, the connection's descriptor."""
        while has_input(self.monitor):
            yield struct.unpack("=HI", self.monitor.recv_multipart()[0])

    def close(self, linger_ms: int = 0) -> None:
        """Free every descriptor and thread before returning."""
        if self in _open:
            self.socket.monitor(None, 0)
            self.monitor.close()
            self.socket.close(linger_ms)
            self._context.term()
            _open.discard(self)


def has_input(source: "zmq.Socket[bytes]") -> bool:
    """Whether a receive would return at once."""
    return bool(int(source.getsockopt(zmq.EVENTS)) & zmq.POLLIN.value)


def curve_secret(root_key: bytes) -> bytes:
    """The root's CURVE key. Its public half is secret too: to know it is to be let in."""
    return bytes(z85.encode(derive_key(root_key, "curve", 32)))


def require_descriptors() -> None:
    """Raise TransportError unless there are descriptors to spare."""
    machine.fill_standard_descriptors()
    with contextlib.ExitStack() as held:
        try:
            for _ in range(SPARE_DESCRIPTORS):
                held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            raise _out_of_descriptors(error.strerror) from None


def make_room_for(connections: int) -> bool:
    """Raise the limit on descriptors if that many more need it. False if it cannot go so high."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(_descriptors()) + connections + SPARE_DESCRIPTORS
    if soft < needed <= hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2 * needed), hard))
    return connections + SPARE_DESCRIPTORS <= hard


def _out_of_descriptors(reason: str | None) -> TransportError:
    return TransportError(
        f"cannot open ZeroMQ's sockets ({reason}): {SPARE_DESCRIPTORS} file descriptors must "
        "be free; close some files, or raise `ulimit -n`"
    )


def _descriptors() -> list[int]:
    try:
        return [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        return list(range(min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1 << 16)))


def _ends(fd: int) -> list[Address]:
    """The addresses of a stream socket's own end, and of the other if it is connected."""
    ends = []
    with contextlib.suppress(OSError):
        # Told that it is non-blocking, Python leaves the descriptor's mode alone. The family only
        # sizes the buffer for addresses, and Unix ones are the longest.
        view = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, fd)
        try:
            if view.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM:
                for get_name in (view.getsockname, view.getpeername):
                    match get_name():
                        case (str(host), int(port), *_):
                            ends.append(Address(host, port))
                        case bytes(name):
                            ends.append(Address("@" + os.fsdecode(name[1:])))
        finally:
            view.detach()
    return ends


def cover_descriptors(addresses: set[Address]) -> None:
    """In a forked child: drop the sockets at these addresses, which would hide the parent's death.

    libzmq does not say which descriptors are its own, so they are picked out by address.
    """
    ports = {address.port for address in addresses if address.host in WILDCARDS}
    for fd in _descriptors():
        ends = _ends(fd)
        if addresses.intersection(ends) or (ends and ends[0].port in ports):
            os.close(fd)  # First, so that there is one to spare.
            cover = os.open(os.devnull, os.O_RDWR)
            if cover != fd:
                os.dup2(cover, fd, inheritable=False)
                os.close(cover)


def _let_go_in_child() -> None:
    if _open:
        _inherited.extend(_open)
        cover_descriptors({watched.root for watched in _open})
        _open.clear()


os.register_at_fork(after_in_child=_let_go_in_child)
