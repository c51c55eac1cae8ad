"""Facts about the machine that this process runs on."""

import os
import socket
from pathlib import Path
from typing import NamedTuple

from ccl import settings

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def kernel_id() -> str:
    """Equal for processes under one running kernel, which therefore compete for its cores."""
    return _read(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()


def namespace_id(kind: str) -> str:
    """Equal for processes of one kernel in the same 'net' or 'pid' namespace."""
    try:
        return f"{kernel_id()}/{os.stat(f'/proc/self/ns/{kind}').st_ino}"
    except OSError:
        return kernel_id()


def host_id() -> str:
    """Equal for ranks that count as one host: by default, those that can share memory."""
    return settings.read("CCL_HOSTID") or namespace_id("net")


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


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
