"""Notices a process that has its rank only because a rank started it.

A launcher's variables pass to every descendant. That is right for the child of a wrapper, and wrong
for a tool that a rank runs, and nothing tells the two apart. But a process that imports ccl is
seldom a mere wrapper, so it leaves its pid in the environment for its descendants to find.

`import ccl` runs this, so it imports next to nothing.
"""

import os
import zlib

_VARIABLE = "CCL_RANK_HOLDER"
_RANK_NAMES = (
    *("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "SLURM_PROCID"),
    *("MV2_COMM_WORLD_RANK", "MPI_RANKID", "PALS_RANKID", "ALPS_APP_PE"),
)
# A launcher that a rank starts changes some of these, and its ranks inherit nothing.
_JOB_NAMES = (
    *("CCL_JOB_ID", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"),
    *("PMIX_NAMESPACE", "PMI_FD", "PMI_PORT", "SLURM_STEP_ID"),
)


def claim_rank() -> int | None:
    """Take the rank that the environment gives, unless a live ancestor has: then give its pid."""
    # A set, since scripts copy their launcher's variable to RANK after their imports.
    if not (ranks := {os.environ[name] for name in _RANK_NAMES if name in os.environ}):
        return None
    place = zlib.crc32(ascii([sorted(ranks), *map(os.environ.get, _JOB_NAMES)]).encode())
    pid, _, its_place = os.environ.get(_VARIABLE, "").partition(":")
    is_held = its_place == str(place) and pid.isdecimal() and os.path.exists(f"/proc/{pid}")
    if is_held and int(pid) != os.getpid():
        return int(pid)
    os.environ[_VARIABLE] = f"{os.getpid()}:{place}"
    return None


def describe(rank: int, pid: int, holder_pid: int) -> str:
    """For the warning, and for every error that may follow from it."""
    return (
        f"Rank {rank} is pid {pid}, which inherited its rank from its ancestor, pid {holder_pid}, "
        "though that process has itself imported ccl. If it is a tool that should run alone, start "
        "it with CCL_ALONE=1"
    )
