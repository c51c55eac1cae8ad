"""This process's place in a job, from the variables that its launcher set.

Nothing here waits for another process. Every rank computes the same id from what it was given,
and `check_in` does the waiting. Call `discover` in the caller's thread, so that calls keep their
order.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ccl import inheritance
from ccl.bootstrap.address import LOOPBACK, WILDCARDS, Address, parse_address
from ccl.bootstrap.hosting import own_root
from ccl.bootstrap.ids import computed_id, id_from_comm_id, one_host_id
from ccl.bootstrap.unique_id import UniqueId, derive_id
from ccl.errors import ArgumentError
from ccl.log import logger
from ccl.machine import process_stat
from ccl.settings import MAX_RANKS, parse_bool, parse_int, read

JOB_PORTS = range(21000, 26000)
"""A job on several nodes has its root on one of these, which the kernel does not hand out."""
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps: no tasks of srun.
_PMI_NAMES, _SLURM_NAMES = ("PMI_RANK", "PMI_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
_SHELLS = (b"sh", b"bash", b"dash", b"zsh", b"ksh", b"csh", b"tcsh", b"fish")

_calls = itertools.count()


class Doubt(NamedTuple):
    """Why a process may not be the rank that its variables say."""

    text: str = ""
    is_inherited: bool = False


NO_DOUBT = Doubt()


class Placement(NamedTuple):
    """The arguments for `comm_init_rank`."""

    rank: int
    nranks: int
    unique_id: UniqueId
    doubt: Doubt = NO_DOUBT


class _Family(NamedTuple):
    rank_name: str
    size_name: str | None
    """None for a launcher that does not tell."""
    job_id: Callable[[int], UniqueId]


def discover(draw: Callable[[Iterator[int]], int] = next) -> Placement | None:
    """None without a launcher. The nth call on every rank gives the same, fresh id.

    `draw` takes that n from a counter.
    """
    if parse_bool(read("CCL_ALONE") or "0", "CCL_ALONE") or not (family := _find_family()):
        return None
    rank, nranks = _read_place(family)
    if nranks == 1:
        return Placement(0, 1, own_root(Address(LOOPBACK)).new_id())
    # `ccl run` has a root already, and a fixed port would keep its jobs from running side by side.
    comm_id = None if read("CCL_JOB_ID") else read("CCL_COMM_ID")
    job_id = id_from_comm_id(comm_id) if comm_id else family.job_id(nranks)
    return Placement(rank, nranks, id_of_call(job_id, draw(_calls)), _doubt_about(family, rank))


def id_of_call(job_id: UniqueId, number: int) -> UniqueId:
    """The id that each rank of the job computes in this call of `discover`, counting from 0."""
    # Reusable, since a rank may be a shell script that runs one program after another.
    return derive_id(job_id, f"init {number}", reusable=True)


def launcher_pid() -> int | None:
    """The ancestor that started this host's ranks, if that is one of ours or torchrun."""
    pid = os.getppid()
    if named := read("CCL_LAUNCHER_PID"):  # There may be wrappers in between, or a container.
        while str(pid) != named and (stat := process_stat(pid)):
            pid = stat.parent
        return pid if str(pid) == named else None
    try:  # torchrun's variables alone may have been inherited.
        is_torchrun = re.search(
            rb"torchrun|torch\.distributed", Path(f"/proc/{pid}/cmdline").read_bytes()
        )
    except OSError:
        return None
    return pid if is_torchrun and read("TORCHELASTIC_RUN_ID") else None


def first_host(node_list: str) -> str:
    """The first name in a Slurm node list such as 'gpu[07-09,12],login1'."""
    first_only = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list)
    return first_only.partition(",")[0].strip()


def _find_family() -> _Family | None:
    """Launchers nest, so one whole family of variables is taken: the innermost that is likely."""
    torchrun = _Family("RANK", "WORLD_SIZE", _torchrun_id)
    if read("CCL_JOB_ID"):
        _require("CCL_JOB_ID", "RANK", "WORLD_SIZE")
        return torchrun._replace(job_id=_ccl_run_id)
    if read("RANK"):
        return torchrun
    for family in _mpi_families():
        if read(family.rank_name) or (family.size_name and read(family.size_name)):
            return family
    if _in_slurm_step() and not _is_in_interactive_shell():
        return _Family(*_SLURM_NAMES, _slurm_id)
    if read("WORLD_SIZE"):  # Last, since batch scripts export it for the launcher that follows.
        return torchrun
    # Some frameworks set these for a lone process too, but then to values that say so.
    for name, when_alone in [("LOCAL_RANK", ("0", "-1")), ("LOCAL_WORLD_SIZE", ("1",))]:
        if read(name) not in (None, *when_alone):
            _require(name, "RANK", "WORLD_SIZE")
    return None


def _mpi_families() -> Iterator[_Family]:
    """Slurm imitates PMI and PMIx for its tasks, and its own variables then say more."""
    yield _Family("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", _open_mpi_id)
    pmis, slurms = map(read, _PMI_NAMES), map(read, _SLURM_NAMES)
    if read("MPI_LOCALNRANKS") or list(pmis) != list(slurms):
        yield _Family(*_PMI_NAMES, _pmi_id)
    yield _Family("PMI_ID", None, _pmi_id)  # mpiexec -pmi-port
    if not (read("PMIX_NAMESPACE") or "").startswith("slurm."):
        yield _Family("PMIX_RANK", None, _any_master_id)  # prterun
    yield _Family("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", _any_master_id)  # MVAPICH
    yield _Family("MPI_RANKID", "MPI_NRANKS", _any_master_id)  # Platform MPI
    yield _Family("PALS_RANKID", None, _any_master_id)  # Cray's mpiexec
    yield _Family("ALPS_APP_PE", None, _any_master_id)  # Cray's aprun


def _read_place(family: _Family) -> tuple[int, int]:
    rank_name, size_name = family.rank_name, family.size_name or "WORLD_SIZE"
    if not family.size_name and not read(size_name):
        text = (
            f"{rank_name}={read(rank_name)} shows that a launcher started this process, but it "
            "does not say how many ranks there are. Export WORLD_SIZE as well, or start with "
            "`ccl run` or a plain mpiexec"
        )
        if read(rank_name) != "0":
            raise ArgumentError(text)
        # It may be the only one. If not, the others' errors make the launcher end the job.
        logger.warning("%s. This process goes on as a world of one", text)
        return 0, 1
    rank_text, size_text = _require(rank_name, size_name)
    rank, nranks = parse_int(rank_text, rank_name), parse_int(size_text, size_name)
    if not 1 <= nranks <= MAX_RANKS:
        raise ArgumentError(f"{size_name}={nranks}: expected 1 to {MAX_RANKS}")
    if not 0 <= rank < nranks:
        raise ArgumentError(
            f"{rank_name}={rank}: expected 0 to {nranks - 1}, as {size_name}={nranks}"
        )
    if (exported := read("WORLD_SIZE")) and parse_int(exported, "WORLD_SIZE") != nranks:
        raise ArgumentError(
            f"WORLD_SIZE={exported} is set without RANK, and the launcher's {size_name} is "
            f"{nranks}; make them agree, or unset WORLD_SIZE"
        )
    return rank, nranks


def _doubt_about(family: _Family, rank: int) -> Doubt:
    if holder_pid := inheritance.claim_rank():
        return Doubt(inheritance.describe(rank, os.getpid(), holder_pid), is_inherited=True)
    if family.job_id is _slurm_id and rank == 0 and read("SLURM_PTY_PORT"):
        return Doubt(
            "This may be an interactive shell (srun --pty), whose other tasks run nothing. To run "
            "a command alone, put CCL_ALONE=1 before it; to start ranks, use srun or `ccl run`"
        )
    return NO_DOUBT


def _require(*names: str) -> list[str]:
    values = {name: read(name) for name in names}
    if missing := [name for name in names if values[name] is None]:
        present = [name for name in names if name not in missing]
        raise ArgumentError(
            f"the launcher's variables are only partly set: {' and '.join(missing)} missing"
            + (f" beside {' and '.join(present)}" if present else "")
            + ". Set them all, or none for a world of one; or start with `ccl run`"
        )
    return [value for value in values.values() if value]


def _all_local(local_size_name: str, nranks: int) -> bool:
    text = read(local_size_name)
    return text is not None and parse_int(text, local_size_name) == nranks


def _job_key(*names: str) -> str:
    return " ".join(f"{name}={read(name)}" for name in names)


def _ccl_run_id(nranks: int) -> UniqueId:
    try:
        return UniqueId(os.environ["CCL_JOB_ID"])
    except ArgumentError:
        raise ArgumentError("CCL_JOB_ID is not as `ccl run` sets it; unset it") from None


def _torchrun_id(nranks: int) -> UniqueId:
    return _master_id(one_host=_all_local("LOCAL_WORLD_SIZE", nranks))


def _master_id(*, one_host: bool = False) -> UniqueId:
    if not read("MASTER_ADDR") and not read("MASTER_PORT"):
        raise ArgumentError(
            "the ranks have no address to meet at; set CCL_COMM_ID=host:port on all of them, with "
            "rank 0's host and a free port (or set MASTER_ADDR and MASTER_PORT)"
        )
    host_text, port_text = _require("MASTER_ADDR", "MASTER_PORT")
    master = parse_address(host_text, "MASTER_ADDR")
    port = parse_int(port_text, "MASTER_PORT")
    if not 0 < port < 65536:
        raise ArgumentError(f"MASTER_PORT={port}: expected 1 to 65535")
    job_key = f"port {port} {_job_key('TORCHELASTIC_RUN_ID')}"
    if one_host or master.is_loopback or master.host in WILDCARDS:
        # Only on one node do all ranks agree on the count of restarts.
        restarts = read("TORCHELASTIC_RESTART_COUNT") if one_host else None
        return one_host_id(f"{job_key} restart {restarts}")
    # MASTER_PORT itself is torch's, now or later, and the next one is often another job's.
    return computed_id(Address(master.host, JOB_PORTS[port % len(JOB_PORTS)]), job_key)


def _any_master_id(nranks: int) -> UniqueId:
    return _master_id()


def _open_mpi_id(nranks: int) -> UniqueId:
    if not _all_local("OMPI_COMM_WORLD_LOCAL_SIZE", nranks):
        return _master_id()
    return one_host_id(_job_key("PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR", "OMPI_MCA_ess_base_jobid"))


def _pmi_id(nranks: int) -> UniqueId:
    if _all_local("MPI_LOCALNRANKS", nranks):  # MPICH has no job key.
        return one_host_id(f"started by {_ancestor_without(b'MPI_LOCALNRANKS')}")
    if not read("MPI_LOCALNRANKS") and _in_slurm_step():
        return _slurm_id(nranks)
    return _master_id()


def _ancestor_without(variable: bytes) -> int:
    """The process that set the variable: the launcher, even if scripts stand in between."""
    pid = os.getppid()
    try:
        while b"\0" + variable + b"=" in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
            if (stat := process_stat(pid)) is None:
                break
            pid = stat.parent
    except OSError:
        pass  # One that we may not read was not started as part of a rank.
    return pid


def _in_slurm_step() -> bool:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but is only one process.
    step = read("SLURM_STEP_ID")
    if step is None:
        return read("SLURM_STEP_NUM_TASKS") is not None
    return 0 <= parse_int(step, "SLURM_STEP_ID") < _FIRST_SPECIAL_STEP


def _is_in_interactive_shell() -> bool:
    """Whether the task of `srun --pty` is a shell with no script, which reads from its terminal.

    An srun from that shell passes SLURM_PTY_PORT on, but has tasks of its own.
    """
    if not (read("SLURM_PTY_PORT") and (pid := read("SLURM_TASK_PID"))):
        return False
    try:
        program, *words = Path(f"/proc/{pid}/cmdline").read_bytes().removesuffix(b"\0").split(b"\0")
        stdin = os.readlink(f"/proc/{pid}/fd/0")
    except OSError:
        return False
    is_shell = os.path.basename(program).lstrip(b"-") in _SHELLS
    has_only_options = all(word.startswith(b"-") for word in words)
    return is_shell and has_only_options and stdin.startswith("/dev/pts/")


def _slurm_id(nranks: int) -> UniqueId:
    job, step, nodes = _require("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NODELIST")
    job_key = _job_key("SLURM_JOB_ID", "SLURM_STEP_ID")
    host = first_host(nodes)
    if host == nodes or read("SLURM_STEP_NUM_NODES") == "1":
        return one_host_id(job_key)
    # The multiplier keeps the steps of neighbouring jobs apart.
    number = 97 * parse_int(job, "SLURM_JOB_ID") + parse_int(step, "SLURM_STEP_ID")
    first = parse_address(host, "the first host of SLURM_STEP_NODELIST")
    return computed_id(Address(first.host, JOB_PORTS[number % len(JOB_PORTS)]), job_key)
