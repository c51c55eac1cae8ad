"""The roots that this process runs for its own ranks: one for each address, kept until it ends."""

import os
import threading

from ccl import exiting
from ccl.bootstrap.address import Address, AddressInUse
from ccl.bootstrap.root import Root

_lock = threading.Lock()
_roots: dict[tuple[Address, bytes | None], Root] = {}


def own_root(address: Address, key: bytes | None = None) -> Root:
    """This process's root at the address, started on first use."""
    with _lock:
        if (address, key) not in _roots:
            _roots[address, key] = Root(address, key=key)
        return _roots[address, key]


def try_to_host(address: Address, key: bytes) -> bool:
    """Whether this process now runs the root of a computed id. False if the address is taken."""
    try:
        own_root(address, key)
    except AddressInUse:
        return False
    return True


def _wait_for_late_comers() -> None:
    for root in list(_roots.values()):
        root.wait_for_late_comers()


def _forget_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    _roots.clear()


exiting.at_exit(_wait_for_late_comers)
os.register_at_fork(after_in_child=_forget_in_child)
