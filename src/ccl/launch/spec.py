"""What `ccl run` was asked to do."""

import dataclasses
import signal
from collections.abc import Sequence

STDOUT, STDERR = 1, 2  # Descriptor numbers, and also the bits of --redirects and --tee.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RendezvousSpec:
    """How the launchers of several nodes find each other."""

    nnodes: int
    host: str
    port: int
    node_rank: int | None
    """None: ranks are handed out, and the first launcher that can listen at the address does."""
    is_host: bool | None
    """Whether this launcher is the one that listens, if the user said."""
    timeout_s: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """Where each local rank's streams go."""

    log_dir: str | None
    logged: Sequence[int]
    """Per local rank, the streams that go to a file."""
    shown: Sequence[int]
    """Per local rank, the streams that go to the console."""
    label: str
    """A template with ${rank}, ${local_rank}, ${role_name} and ${hostname}."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobSpec:
    """This node's part of a job."""

    command: Sequence[str]
    local_size: int
    rendezvous: RendezvousSpec | None
    """None for a job on this node alone."""
    master_addr: str | None
    master_port: int
    """For a job on one node; 0 takes a free one."""
    run_id: str
    role: str
    replaced: Sequence[str]
    """The libraries that ccl stands in for."""
    max_restarts: int
    keep_going: bool
    bind: bool
    signals: Sequence[signal.Signals]
    unwind_s: float
    """After a failure, for ranks to end by themselves, with their own account of what happened."""
    grace_s: float
    """Between asking ranks to end and SIGKILL."""
    output: OutputSpec
