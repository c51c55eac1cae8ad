"""The processes of a job on this host: starting them, and seeing to it that none is left."""

import contextlib
import errno
import fcntl
import os
import signal
import subprocess
import termios
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from ccl import _os, machine
from ccl.errors import TransportError
from ccl.launch.loop import Loop
from ccl.threads import start_thread

_READ_BYTES = 1 << 16
_DRAIN_READS = 64  # More than a pipe holds. Bounded, since a grandchild may write for ever.
_KILL_WAIT_S = 5.0  # A process in uninterruptible sleep outlasts even SIGKILL.


class Outlet:
    """A pipe or pseudo-terminal from a rank. Each sink gets its bytes, and b"" at the end."""

    def __init__(
        self, sinks: Sequence[Callable[[bytes], object]], ends: tuple[int, int] | None = None
    ) -> None:
        self.our_end, self.their_end = ends or os.pipe()
        os.set_blocking(self.our_end, False)
        self._sinks = sinks
        self._loop: Loop | None = None

    @property
    def is_open(self) -> bool:
        return self._loop is not None

    def attach(self, loop: Loop) -> None:
        """Begin reading, now that the rank has its copy of the other end."""
        os.close(self.their_end)
        self._loop = loop
        loop.watch(self.our_end, self._read)

    def drain(self) -> None:
        """Pass on all that has been written so far."""
        for _ in range(_DRAIN_READS):
            if not self._loop or not self._read():
                return

    def close(self) -> None:
        if self._loop:
            self._loop.forget(self.our_end)
            self._loop = None
            os.close(self.our_end)
            self._pass_on(b"")

    def _read(self) -> bool:
        try:
            data = os.read(self.our_end, _READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # How a pseudo-terminal ends.
            data = b""
        if data:
            self._pass_on(data)
        else:
            self.close()
        return bool(data)

    def _pass_on(self, data: bytes) -> None:
        for sink in self._sinks:
            sink(data)


class Process:
    """One rank: the leader of a process group, which dies if we do."""

    def __init__(self, child: subprocess.Popen[bytes], outlets: Sequence[Outlet]) -> None:
        self.pid = child.pid
        self.outlets = outlets
        self.status: int | None = None
        """As in `subprocess`: negative for a signal, None while it runs."""
        self._child = child

    def reap(self) -> None:
        self.status = self._child.wait()
        for outlet in self.outlets:
            outlet.drain()


class ProcessSet:
    """Ranks and their descendants. Leaving `with` kills whatever `stop` has not ended.

    With `adopts`, every child of this process counts as a descendant: that is for a subreaper,
    to which the orphans of ranks are handed.
    """

    def __init__(self, loop: Loop, *, adopts: bool = False) -> None:
        self.processes: list[Process] = []
        self._loop = loop
        self._adopts = adopts
        self._cleanup = contextlib.ExitStack()
        self._seen: set[tuple[int, int]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self._loop.run_until(
                lambda: not self.send(signal.SIGKILL) and not self.running(), _KILL_WAIT_S
            )
            if self._adopts:
                self.reap_orphans()
            for process in self.processes:
                for outlet in process.outlets:
                    outlet.drain()

    def start(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        outlets: Sequence[Outlet],
        on_exit: Callable[[Process], object],
        *,
        stdin: int | None = None,
        pass_fds: Iterable[int] = (),
    ) -> Process:
        """Start a rank. `outlets` are its stdout, its stderr, and any others that it inherits."""
        try:
            child = subprocess.Popen(
                command,
                env=env,
                stdin=stdin,
                stdout=outlets[0].their_end,
                stderr=outlets[1].their_end,
                pass_fds=[*pass_fds, *(outlet.their_end for outlet in outlets[2:])],
                # Not a new session: the scheduler may group by session, and then a rank that
                # yields its core does not yield it to its peers.
                process_group=0,
                preexec_fn=_leave_job_control if stdin is None and os.isatty(0) else None,
            )
        finally:
            for outlet in outlets:
                outlet.attach(self._loop)
                self._cleanup.callback(outlet.close)
        process = Process(child, outlets)
        self.processes.append(process)
        self._kill_when_we_end(child.pid)
        exit_fd = _open_exit_descriptor(child.pid)
        self._cleanup.callback(os.close, exit_fd)
        self._cleanup.callback(self._loop.forget, exit_fd)

        def exited() -> None:
            self._loop.forget(exit_fd)
            process.reap()
            on_exit(process)

        self._loop.watch(exit_fd, exited)
        return process

    def running(self) -> bool:
        """Whether any rank has yet to exit."""
        return any(process.status is None for process in self.processes)

    def reap_orphans(self) -> None:
        """Collect adopted processes that have exited, which would pile up as zombies."""
        with contextlib.suppress(ChildProcessError):
            while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if any(p.pid == dead.si_pid and p.status is None for p in self.processes):
                    return
                os.waitpid(dead.si_pid, 0)

    def send(self, number: int) -> bool:
        """Signal every rank and descendant. False if there is none."""
        reached = False
        for pid in self._members():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
                reached = True
        return reached

    def stop(
        self, number: int, grace_s: float, hurry: Callable[[], object] = lambda: False
    ) -> None:
        """Signal everybody and wait for them to go, for `grace_s` at most or until `hurry()`."""
        if self.send(number):
            self.send(signal.SIGCONT)
            self._loop.run_until(lambda: hurry() or not (self.running() or self.send(0)), grace_s)

    def _kill_when_we_end(self, group: int) -> None:
        """Have the kernel kill the group when we end, in whatever way.

        When one end of a pipe closes, the owner of the other end is signalled, and both owner and
        signal can be chosen. Unlike PR_SET_PDEATHSIG, this reaches the rank's children, needs no
        code in the child, and does not fire when the starting thread ends.
        """
        for fd in os.pipe():
            self._cleanup.callback(os.close, fd)
            fcntl.fcntl(fd, fcntl.F_SETOWN, -group)
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)

    def _members(self) -> list[int]:
        """Live processes in the ranks' groups or descended from those, parents first."""
        table = machine.process_table()
        # The number of a rank that was reaped may have gone to a stranger.
        groups = {p.pid for p in self.processes if p.status is None or p.pid not in table}
        found = [p.pid for p in self.processes if p.status is None and p.pid in table]
        found += [
            pid
            for pid, entry in table.items()
            if entry.group in groups or (pid, entry.started_ticks) in self._seen
        ]
        if self._adopts:
            found += [pid for pid, entry in table.items() if entry.parent == os.getpid()]
        found = machine.with_descendants(found, table)
        # Remembered, since one that left its group is untraceable once its parent has died.
        self._seen = {(pid, table[pid].started_ticks) for pid in found}
        return [pid for pid in found if table[pid].is_alive]


def _open_exit_descriptor(pid: int) -> int:
    """It becomes readable when the child has exited, which is left for the caller to reap."""
    with contextlib.suppress(OSError):  # Linux before 5.3 and some sandboxes lack it.
        return _os.pidfd_open(pid)
    readable, writable = os.pipe()

    def watch() -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with open(writable, "wb", 0) as pipe, contextlib.suppress(BrokenPipeError):
            pipe.write(b"\0")  # Closing is not enough, as a fork of ours may hold this end too.

    start_thread("exit", watch)
    return readable


def _leave_job_control() -> None:
    """In the child: let it read the terminal, as a debugger does, from outside the foreground."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(0, termios.TIOCNOTTY)


def cannot_start(rank: int, error: OSError) -> TransportError:
    """The error for a rank that the system would not start."""
    is_limit = error.errno in (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)
    remedy = "; start fewer ranks, or raise `ulimit -n` and `-u`" if is_limit else ""
    return TransportError(f"cannot start rank {rank}: {error}{remedy}", [rank])


def describe_exit(status: int) -> str:
    """'exited with status 3' or 'was killed by SIGSEGV (Segmentation fault)'."""
    if status == 0 and signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        return "ended, with a status that is lost because this process ignores SIGCHLD"
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return (
            "was killed by SIGKILL; if nobody sent that, it was the out-of-memory killer "
            "(see `dmesg`, and the job's memory limit)"
        )
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')} ({signal.strsignal(-status)})"
