"""Asking this user's endpoints on this host what their communicators are doing."""

import os
import re
import selectors
import socket
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import msgpack

from ccl.bootstrap.control import sockets
from ccl.bootstrap.control.contact import PROCESS_ID_BYTES, SOCKET_PREFIX
from ccl.bootstrap.control.descriptors import close_tracked
from ccl.bootstrap.control.frames import Message
from ccl.bootstrap.control.handshake import Purpose, call
from ccl.errors import TransportError

_MAX_ANSWER_BYTES = 64 << 20
_READ_BYTES = 256 << 10


class ProcessStatus(NamedTuple):
    pid: int
    mailboxes: list[Message] | None
    """Each started mailbox's `status()`, or None if the process did not answer in time."""


def query_local_processes(
    timeout_s: float, pids: Collection[int] | None = None
) -> list[ProcessStatus]:
    """Ask all endpoints of this user in this network namespace, or those of `pids`, at once."""
    deadline = time.monotonic() + timeout_s
    answers: dict[str, ProcessStatus] = {}
    try:
        with selectors.PollSelector() as selector:
            try:
                for name, pid in _list_endpoints().items():
                    if (pids is None or pid in pids) and _ask(name, selector):
                        answers[name] = ProcessStatus(pid, None)
                while selector.get_map() and (left_s := deadline - time.monotonic()) > 0:
                    for key, _ in selector.select(min(left_s, 3600)):
                        sock, name, received = key.data
                        if not _read_more(sock, received):
                            answers[name] = answers[name]._replace(mailboxes=_unpack(received))
                            selector.unregister(sock)
                            close_tracked(sock)
            finally:
                for key in selector.get_map().values():
                    close_tracked(key.data[0])
    except OSError as error:
        raise TransportError(f"cannot ask local processes: {sockets.explain(error)}") from None
    return sorted(answers.values(), key=lambda status: status.pid)


def _list_endpoints() -> dict[str, int]:
    table = Path("/proc/net/unix").read_text("ascii", "replace")
    pattern = rf" @({SOCKET_PREFIX}/{os.geteuid()}/(\d{{1,10}})/[0-9a-f]+)$"
    return {f"\0{name}": int(pid) for name, pid in re.findall(pattern, table, re.MULTILINE)}


def _ask(name: str, selector: selectors.BaseSelector) -> bool:
    """False if no endpoint of ours is there: it has just ended, or another user took the name."""
    sock = sockets.new_socket(socket.AF_UNIX)
    try:
        sock.connect(name)
        if sockets.peer_pid_and_uid(sock)[1] != os.geteuid():
            raise PermissionError
        sockets.send_step(sock, call(Purpose.STATUS, bytes(PROCESS_ID_BYTES)))
    except OSError as error:
        close_tracked(sock)
        return isinstance(error, BlockingIOError)  # There, but its queue is full.
    selector.register(sock, selectors.EVENT_READ, (sock, name, bytearray()))
    return True


def _read_more(sock: socket.socket, received: bytearray) -> bool:
    try:
        received += sockets.receive(sock, _READ_BYTES)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return len(received) <= _MAX_ANSWER_BYTES


def _unpack(received: bytearray) -> list[Message] | None:
    try:
        answer = msgpack.unpackb(bytes(received), strict_map_key=False)
    except (TypeError, ValueError, msgpack.UnpackException):
        return None
    is_valid = isinstance(answer, list) and all(isinstance(item, dict) for item in answer)
    return answer if is_valid else None
