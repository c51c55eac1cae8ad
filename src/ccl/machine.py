"""Facts about the machine that this process runs on."""

import collections
import contextlib
import os
import socket
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ccl.errors import UsageError

MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def kernel_id() -> str:
    """Equal for processes under one running kernel, which therefore compete for its cores."""
    return _read(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()


def namespace_id(kind: str) -> str:
    """What the kernel calls a namespace, such as 'net'. It is only a hint: machines cloned from one
    snapshot give the same, and gVisor may give each process another."""
    try:
        return f"{kernel_id()}/{os.stat(f'/proc/self/ns/{kind}').st_ino}"
    except OSError:
        return kernel_id()


def quota_cores() -> float | None:
    """How many cores' worth of time the cgroup allows, or None if it sets no limit."""
    folders = {_CGROUP_ROOT, _CGROUP_ROOT / "cpu"}
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            folder = _CGROUP_ROOT / controllers / path.lstrip("/")
            folders.update(f for f in (folder, *folder.parents) if f.is_relative_to(_CGROUP_ROOT))
    quotas = []
    for folder in folders:
        fields = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if all(field.isdigit() for field in fields):
            quotas.append(int(fields[0]) / int(fields[1]))
    return min(quotas, default=None)


def usable_cores() -> int:
    """How many cores this process can keep busy, by its affinity and its quota."""
    allowed = len(os.sched_getaffinity(0))
    return max(1, min(allowed, int(quota_cores() or allowed)))


def bind_to(cpus: set[int]) -> None:
    """Confine this thread, unless the system forbids that: it is only for speed."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)


def fill_standard_descriptors() -> None:
    """After `>&-`, one of our sockets would become descriptor 1, and get what is printed."""
    with contextlib.suppress(OSError):  # With none to spare, none of the three is free either.
        while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(fd, True)
        os.close(fd)


def require_gil() -> None:
    """A free-threaded Python turns it on when it loads our C, unless it is told not to."""
    if sys.version_info >= (3, 13) and not sys._is_gil_enabled():
        raise UsageError("ccl needs the GIL, which is off; leave out PYTHON_GIL=0 and -X gil=0")


class ProcessStat(NamedTuple):
    """What the kernel says of a process."""

    state: str
    """One letter, such as T for stopped or Z for a zombie."""
    parent: int
    group: int
    n_threads: int
    started_ticks: int
    """Since boot. It tells apart the processes that have had one pid."""

    @property
    def is_alive(self) -> bool:
        return self.state != "Z" or self.n_threads > 1  # A zombie may have threads left.


def process_stat(pid: int) -> ProcessStat | None:
    """None if the process is gone, or hidden from us."""
    try:
        with open(f"/proc/{pid}/stat", "rb", 0) as file:
            fields = file.read().rpartition(b")")[2].split()  # Its name may hold any bytes.
        return ProcessStat(fields[0].decode(), *(int(fields[i]) for i in (1, 2, 17, 19)))
    except (OSError, IndexError):
        return None


def process_table() -> dict[int, ProcessStat]:
    """Every process that we can see, by pid."""
    pids = map(int, filter(str.isdigit, os.listdir("/proc")))
    return {pid: stat for pid in pids if (stat := process_stat(pid))}


def with_descendants(pids: Iterable[int], table: Mapping[int, ProcessStat]) -> list[int]:
    """These pids and then their descendants in a `process_table`, each once."""
    children = collections.defaultdict(list)
    for pid, stat in table.items():
        children[stat.parent].append(pid)
    found = list(pids)
    for pid in found:  # Grows as it goes.
        found += children.pop(pid, ())
    return list(dict.fromkeys(found))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
