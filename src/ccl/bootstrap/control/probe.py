"""Tells a lost process that has ended from one that may only have been cut off."""

import contextlib
import errno
import socket
import time
from collections.abc import Iterable

from ccl.bootstrap.control import sockets
from ccl.bootstrap.control.contact import Contact
from ccl.bootstrap.control.descriptors import close_tracked

_LIMIT_S = 0.5
_PAUSE_S = 0.002


def known_ended(lost: Iterable[Contact]) -> set[Contact]:
    """Those that are sure to have ended, of processes whose connections have. Takes up to 0.5 s.

    Nothing can cut a Unix socket. But a reset over TCP may also come from a live process that gave
    up on this one during a partition, so only a host that refuses a new call is believed.
    """
    contacts = set(lost)
    unsure = {contact for contact in contacts if not contact.is_local}
    calls: dict[Contact, socket.socket] = {}
    deadline = time.monotonic() + _LIMIT_S
    try:
        while unsure and time.monotonic() < deadline:
            unsure = {contact for contact in unsure if not _refuses(contact, calls)}
            time.sleep(_PAUSE_S if unsure else 0)
    finally:
        for sock in calls.values():
            close_tracked(sock)
    return contacts - unsure


def _refuses(contact: Contact, calls: dict[Contact, socket.socket]) -> bool:
    with contextlib.suppress(OSError):
        try:
            if contact not in calls:
                calls[contact] = sockets.start_connecting(contact, local=False)
        except ConnectionRefusedError:
            return True
        # A dying process may still listen for a moment. It then resets the call, never having
        # accepted it, and the next one is refused.
        if code := calls[contact].getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            close_tracked(calls.pop(contact))
            return code == errno.ECONNREFUSED
    return False
