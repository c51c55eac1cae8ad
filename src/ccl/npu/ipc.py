"""Passing a tensor to another process of the same user and machine, without a copy.

The receiver opens the owner's memory file through /proc. Who still uses what is kept in a ledger,
a memory file with one byte for each handle. A receiver marks its byte as opened and holds a shared
lock on it, which the kernel drops however the receiver ends.
"""

import fcntl
import itertools
import os
import struct
import threading
from typing import Any, NamedTuple

import numpy as np

from ccl import machine
from ccl._os import Mapping, memory_file
from ccl.errors import ArgumentError, UsageError
from ccl.npu import jobs
from ccl.npu.identity import IdKind, id_generator
from ccl.npu.pointers import DataPtr
from ccl.npu.runtime import DeviceLike, runtime
from ccl.npu.storage import Storage
from ccl.npu.tensors import Tensor
from ccl.tracebacks import entry_point

_OPENED, _COLLECTED = b"\1", b"\2"
_LEDGER_BYTES = 1 << 40  # Sparse. Slots are never reused, so an old handle cannot name a new block.
_FLOCK = struct.Struct("hhqqi4x")


class _File(NamedTuple):
    """A descriptor of the owner. The inode tells whether its number has been reused."""

    fd: int
    inode: int


class IpcHandle(NamedTuple):
    """What `ipc_handle` gives and `from_ipc_handle` takes. It pickles; its fields are private."""

    id: int
    label: str
    namespace: str
    pid: int
    ledger: _File
    slot: int
    segment: _File
    storage_span: tuple[int, int]
    layout: tuple[tuple[int, ...], np.dtype[Any], tuple[int, ...], int]
    name: str | None


_lock = threading.Lock()
_ledger_fd: int | None = None
_slots = itertools.count()
_exported: dict[int, DataPtr] = {}


@entry_point
def ipc_handle(tensor: Tensor) -> IpcHandle:
    """Wait for a tensor, and make a handle with which another process can share its memory.

    The receiver must be of the same user and machine. Make one handle for each receiver, and keep
    this process alive until the handle has been opened. The memory stays allocated until the
    receiver has dropped it or ended, and this process has called `ipc_collect` or `empty_cache`.

    Raises:
        ArgumentError: The tensor is empty, or its memory was not allocated here.

    Example:
        >>> mine = npu.full(2, comm.rank)
        >>> handles = comm.all_gather_object(npu.ipc_handle(mine))
        >>> npu.from_ipc_handle(handles[1 - comm.rank]).tolist()
        [1, 1]
        >>> comm.barrier()  # Both handles have been opened.
    """
    global _ledger_fd
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"ipc_handle of a {type(tensor).__name__}: expected a ccl.npu.Tensor")
    pointer = tensor._storage._pointer
    if pointer._block is None:
        raise ArgumentError(
            f"{tensor!r} is empty, or its memory was not allocated here; pickle it, or pass a clone"
        )
    jobs.wait_for_host_access("ipc_handle", tensor)
    ipc_collect()
    with _lock:
        if _ledger_fd is None:
            _ledger_fd = memory_file("ccl-ipc-ledger", _LEDGER_BYTES)
        slot = next(_slots)
        _exported[slot] = pointer
    return IpcHandle(
        id_generator(IdKind.LOGICAL_TENSOR).new_id(),
        tensor._describe(),
        machine.namespace_id("pid"),
        os.getpid(),
        _identify(_ledger_fd),
        slot,
        _identify(pointer._block.segment.fd),
        (pointer._start, tensor._storage.nbytes),
        (tensor.shape, tensor.dtype, tensor.stride(), tensor.storage_offset()),
        tensor.name,
    )


@entry_point
def from_ipc_handle(handle: IpcHandle, device: DeviceLike = None) -> Tensor:
    """Make a tensor on the memory that a handle names, which stays its owner's.

    Raises:
        UsageError: The owner has ended, or is of another user or machine, or has collected the
            memory since the handle was last used.

    Example:
        >>> owned = npu.zeros(2)
        >>> shared = npu.from_ipc_handle(npu.ipc_handle(owned))  # Usually in another process.
        >>> shared[0] = 5
        >>> owned.tolist()
        [5.0, 0.0]
    """
    if not isinstance(handle, IpcHandle):
        raise ArgumentError(f"from_ipc_handle({handle!r}): expected the result of ipc_handle")
    index = runtime.device(device).index
    try:
        ledger, mapping = _open_and_map(handle)
    except OSError as error:
        raise UsageError(
            f"cannot open handle {handle.id} of process {handle.pid}, for {handle.label}: {error}. "
            "Its owner must be alive, on this machine and the same user, and a handle serves once"
        ) from error
    start, nbytes = handle.storage_span
    pointer = DataPtr(mapping.address + start, index, lambda _: os.close(ledger), mapping)
    tensor = Tensor.from_storage(Storage(pointer, nbytes, received=True), *handle.layout)
    tensor.name = handle.name
    return tensor


def ipc_collect() -> None:
    """Let go of the memory behind handles whose receivers have dropped it, or have ended.

    Example:
        >>> shared = npu.from_ipc_handle(npu.ipc_handle(npu.zeros(2)))
        >>> del shared
        >>> npu.ipc_collect()
    """
    runtime.start()
    with _lock:
        if _ledger_fd is None:
            return
        for slot in [slot for slot in _exported if os.pread(_ledger_fd, 1, slot) == _OPENED]:
            try:
                _lock_slot(_ledger_fd, slot, fcntl.F_WRLCK)
            except BlockingIOError:
                continue
            os.pwrite(_ledger_fd, _COLLECTED, slot)
            _lock_slot(_ledger_fd, slot, fcntl.F_UNLCK)
            del _exported[slot]


def _open_and_map(handle: IpcHandle) -> tuple[int, Mapping]:
    try:
        ledger = _open(handle.pid, handle.ledger)
    except OSError:
        if handle.namespace == machine.namespace_id("pid"):
            raise
        raise OSError("it comes from another machine or container") from None
    try:
        _lock_slot(ledger, handle.slot, fcntl.F_RDLCK)
        if os.pread(ledger, 1, handle.slot) == _COLLECTED:
            raise OSError("it has been used and collected")
        segment = _open(handle.pid, handle.segment)
        try:
            mapping = Mapping(segment, writable=True)
        finally:
            os.close(segment)
        os.pwrite(ledger, _OPENED, handle.slot)
    except BaseException:
        os.close(ledger)
        raise
    return ledger, mapping


def _identify(fd: int) -> _File:
    return _File(fd, os.fstat(fd).st_ino)


def _open(pid: int, file: _File) -> int:
    # By O_PATH first, so that a stranger's file under a reused number is never really opened.
    found = os.open(f"/proc/{pid}/fd/{file.fd}", os.O_PATH)
    try:
        path = f"/proc/self/fd/{found}"
        if os.fstat(found).st_ino != file.inode or not os.readlink(path).startswith("/memfd:ccl-"):
            raise OSError("its memory is gone")
        return os.open(path, os.O_RDWR)
    finally:
        os.close(found)


def _lock_slot(fd: int, slot: int, kind: int) -> None:
    # This kind of lock belongs to the open file, so it also holds within one process.
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, slot, 1, 0))
