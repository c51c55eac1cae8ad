"""`ccl run` on one node: start the ranks, watch them, end them, and perhaps start again."""

import contextlib
import errno
import functools
import importlib.util
import math
import os
import resource
import signal
import socket
import time

from ccl import replacements
from ccl.abort import AbortFlag
from ccl.errors import AbortedError, ArgumentError, Error, RankLostError
from ccl.launch import signals
from ccl.launch.absence import Absence
from ccl.launch.cores import claim_cores, confined_to
from ccl.launch.loop import Loop
from ccl.launch.nodes import Nodes, join_nodes
from ccl.launch.output import Output
from ccl.launch.processes import Process, ProcessSet, cannot_start, describe_exit
from ccl.launch.spec import JobSpec
from ccl.launch.variables import rank_environments
from ccl.launch.verdict import Failure, Tail, explain, first_cause

_CAUSE_WAIT_S = 3.0  # For the failure behind a rank's complaint that a peer has gone.
_PATIENCE_S = 1.0  # Before we say that we are waiting for ranks to end.
_DESCRIPTORS_PER_RANK = 12


def run_job(spec: JobSpec) -> int:
    """Run this node's part of a job, in the main thread, and give the exit status."""
    _allow_descriptors(1024 + _DESCRIPTORS_PER_RANK * spec.local_size)
    signals.adopt_orphans()
    job = _Job(spec)
    with signals.handling(spec.signals, job.interrupt), signals.terminal_restored():
        try:
            return job.run()
        except Error:
            if not job.caught:
                raise
        if job.caught[0] != signal.SIGPIPE:
            job.output.say(f"ended by {job.caught[0].name}")
        return 128 + job.caught[0]


class _Job:
    """What lasts from one attempt to the next."""

    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec
        self.loop = Loop()
        self.caught: list[signal.Signals] = []
        self.output = Output(spec, lambda: self.caught)
        self._abort = AbortFlag()

    def interrupt(self, number: int) -> None:
        self.caught.append(signal.Signals(number))
        self._abort.set(AbortedError(f"a launcher was ended by {self.caught[0].name}"))

    def run(self) -> int:
        spec, say = self.spec, self.output.say
        binding = claim_cores(spec.local_size) if spec.bind else contextlib.nullcontext()
        with join_nodes(spec, say, self._abort) as nodes, binding as cores:
            restarts = 0
            while True:
                failures = _Attempt(self, restarts, nodes).run(cores)
                failures = nodes.end_attempt(failures, self.loop, say, self._abort)
                if failures and not (nodes.lost and first_cause(failures).is_consequence):
                    say(explain(failures))
                if nodes.lost:
                    raise RankLostError(f"the job has failed, as {nodes.lost}")
                if not failures:
                    return 0
                if restarts == spec.max_restarts:
                    return first_cause(failures).exit_status
                restarts += 1
                say(f"starting all ranks again: restart {restarts} of {spec.max_restarts}")


class _Attempt:
    """One run of this node's ranks, from their start until none is left."""

    def __init__(self, job: _Job, restarts: int, nodes: Nodes) -> None:
        self._job = job
        self._spec, self._loop, self._output = job.spec, job.loop, job.output
        self._restarts = restarts
        self._nodes = nodes
        self._placement = nodes.begin_attempt()
        self._absence = Absence(self._placement.size, self._placement.job_id)
        self._processes = ProcessSet(job.loop, adopts=True)
        self._failures: list[Failure] = []
        self._stopped_at = math.inf

    def run(self, cores: list[set[int]] | None) -> list[Failure]:
        """Return this node's failures, once no process of the attempt is left."""
        with (
            self._processes,
            signals.handling([signal.SIGTSTP], lambda _: signals.suspend(self._processes.send)),
            signals.handling([signal.SIGWINCH], lambda _: self._output.resize()),
        ):
            for local_rank, env in enumerate(rank_environments(self._placement, cores)):
                with confined_to(cores[local_rank] if cores else None):
                    self._start(self._placement.first_rank + local_rank, local_rank, env)
            self._watch()
            if self._job.caught:
                self._nodes.leave(f"was ended by {self._job.caught[0].name}")
            elif self._placement.nnodes > 1 and not self._nodes.lost:
                self._absence.tell_root(at_once=True)
            self._stop()
        return self._failures

    def _start(self, rank: int, local_rank: int, env: dict[str, str]) -> None:
        spec, tail = self._spec, Tail()
        env.setdefault("PYTHONFAULTHANDLER", "1")  # A traceback for a segmentation fault too.
        env.setdefault("PYTHONUNBUFFERED", "1")  # No line is lost in a crash, under a wrapper too.
        env.pop("TORCHELASTIC_ERROR_FILE", None)
        if folders := replacements.search_path(self._redirected()):
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, env.get("PYTHONPATH")]))
        env |= {
            "CCL_REPLACE": ",".join(spec.replaced),
            "ROLE_NAME": spec.role,
            "ROLE_RANK": env["RANK"],
            "ROLE_WORLD_SIZE": env["WORLD_SIZE"],
            "TORCHELASTIC_RUN_ID": spec.run_id,
            "TORCHELASTIC_RESTART_COUNT": str(self._restarts),
            "TORCHELASTIC_MAX_RESTARTS": str(spec.max_restarts),
        }
        try:
            if folder := self._output.rank_folder(self._restarts, local_rank):
                env["TORCHELASTIC_ERROR_FILE"] = str(folder / "error.json")
            outlets = self._output.open_outlets(rank, local_rank, folder, tail)
            on_exit = functools.partial(self._exited, rank, tail)
            self._processes.start(spec.command, env, outlets, on_exit)
        except OSError as error:
            if error.errno in (errno.ENOEXEC, errno.ENOENT) and error.filename == spec.command[0]:
                raise ArgumentError(
                    f"cannot run {spec.command[0]} ({error.strerror}); a script needs a first line "
                    "such as #!/bin/sh that names a program that exists, with Unix line ends"
                ) from None
            raise cannot_start(rank, error) from None

    def _redirected(self) -> set[str]:
        """An mpi4py that is not replaced would make each rank a job of its own, so it must warn."""
        must_warn = self._placement.size > 1 and importlib.util.find_spec("mpi4py")
        return {*self._spec.replaced, *(["mpi4py"] if must_warn else [])}

    def _exited(self, rank: int, tail: Tail, process: Process) -> None:
        status = process.status or 0
        ending = f"rank {rank} on {socket.gethostname()} {describe_exit(status)}"
        if self._spec.keep_going or not status:
            self._absence.note(rank, ending)
        if status:
            self._failures.append(tail.failure(rank, process.pid, status, self._stopped_at))
            if self._spec.keep_going and self._stopped_at == math.inf:
                self._output.say(f"{ending}; any others go on")

    def _watch(self) -> None:
        """Return when the ranks have all exited, or must be stopped."""

        def over() -> bool:
            self._processes.reap_orphans()
            if self._output.reader_left() and not self._job.caught:
                self._job.interrupt(signal.SIGPIPE)
            return bool(self._job.caught) or not self._processes.running()

        def must_stop() -> bool:
            self._absence.tell_root()
            if self._failures and not self._spec.keep_going:
                # The peer that they blame, here or on another node, gets time to show its error.
                all_blame_peers = all(failure.blames_peer for failure in self._failures)
                self._nodes.announce_failure(_CAUSE_WAIT_S if all_blame_peers else 0)
            return self._nodes.must_stop() and not self._spec.keep_going

        self._loop.run_until(lambda: must_stop() or over())
        self._loop.run_until(over, self._spec.unwind_s)

    def _stop(self) -> None:
        """Ask whoever is left to end. Leaving `with` then kills those who did not."""
        self._stopped_at = time.time()
        caught = self._job.caught
        number = caught[0] if caught else signal.SIGTERM
        if number == signal.SIGPIPE:  # Python ignores it.
            number = signal.SIGTERM
        signals_so_far = max(1, len(caught))
        notice_at: float | None = time.monotonic() + _PATIENCE_S

        def hurry() -> bool:
            nonlocal notice_at
            if notice_at and time.monotonic() > notice_at:
                notice_at = None
                self._output.say(
                    f"giving the remaining processes {self._spec.grace_s:g} s to end after "
                    f"{number.name} (--shutdown-timeout)"
                )
            return len(caught) > signals_so_far

        self._processes.stop(number, self._spec.grace_s, hurry)


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count, hard)), hard))
