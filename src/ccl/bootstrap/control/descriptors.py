"""Descriptors that a forked child must drop, or it would hide its parent's death from peers."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar


class Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=Closable)

# Held across a fork, so that no child sees a descriptor that is open but not on the list.
_fork_lock = threading.RLock()
_tracked: weakref.WeakSet[Closable] = weakref.WeakSet()


class Descriptor:
    """Owns a bare descriptor, and closes it with the last reference at the latest."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        _tracked.add(self)

    def fileno(self) -> int:
        return self._fd

    def detach(self) -> int:
        """Hand the descriptor to the caller."""
        fd, self._fd = self._fd, -1
        return fd

    def close(self) -> None:
        if (fd := self.detach()) >= 0:
            os.close(fd)

    __del__ = close


def close_in_forked_child(resource: Closable) -> None:
    """Have every child that is forked from now on close its copy. The reference is weak."""
    _tracked.add(resource)


def open_tracked(opener: Callable[[], _C]) -> _C:
    """Open something that no forked child keeps. `opener` must not block."""
    with _fork_lock:
        resource = opener()
        _tracked.add(resource)
    return resource


def close_tracked(resource: Closable) -> None:
    """Close it between forks: a socket forgets its descriptor just before it lets go of it."""
    with _fork_lock, contextlib.suppress(OSError):
        resource.close()


def _drop_all() -> None:
    _fork_lock.release()
    for resource in list(_tracked):
        close_tracked(resource)
    _tracked.clear()


os.register_at_fork(
    before=_fork_lock.acquire, after_in_parent=_fork_lock.release, after_in_child=_drop_all
)
