"""Which methods of crossing shared memory are worth trying, for a call of some size."""

from ccl.algorithms.collectives import ROOTED
from ccl.algorithms.topology import Topology
from ccl.engine._engine import (
    BYPASS_CACHE,
    USE_MEMCPY,
    WAY_MAPPED,
    WAY_PULLED,
    WAY_STAGED,
    WAY_STREAMED,
    WRITE_ALL,
    WRITE_PART,
    Autotuner,
)

_MIN_TRIED_BYTES = 16 << 10
"""Below this, a zero-copy message's round trip or a fence costs more than any copy."""
_MIN_PULLED_BYTES = 64 << 10
_MIN_PACED_BYTES = 2 << 20
"""A shorter send may fit the queue, so a copy of it sees only its own half of the cost."""
_MARGIN = 0.95
"""A method wins with less than this much of an earlier one's time. Noise must not decide."""
_MAX_TURNS = 8
_ONE_WAY = None, "broadcast", "gather", "scatter"
"""In these a sender has nothing else to do."""
_MOSTLY_IN_PLACE = "all_reduce", "scan", "exclusive_scan"
"""These write where they have just read, so those lines are in the cache already."""
_MIN_UNCACHED_BYTES = 8 << 20
"""From here results bypass the cache. No timing can tell: a cached write is paid for much later."""


def sizes_alike(nbytes: int) -> range:
    """The sizes that have the same autotuners. The thresholds apply to the least of them."""
    if nbytes < _MIN_TRIED_BYTES:
        return range(_MIN_TRIED_BYTES)
    return range(1 << nbytes.bit_length() - 1, 1 << nbytes.bit_length())


def _bypasses_cache(collective: str | None, nbytes: int, topology: Topology) -> bool:
    if collective in _MOSTLY_IN_PLACE:
        return False
    result_bytes = nbytes // topology.size if collective == "reduce_scatter" else nbytes
    least_bytes = _MIN_UNCACHED_BYTES / max(topology.ranks_per_core, 1)  # They share its cache.
    has_one_buffer = collective in (None, "broadcast")  # So twice the size fits.
    return result_bytes >= least_bytes * (2 if has_one_buffer else 1)


def autotuners_for(
    collective: str | None, nbytes: int, topology: Topology
) -> tuple[Autotuner, ...] | None:
    """For buffers in private memory, and in segments. With no collective, for sends."""
    if nbytes < _MIN_TRIED_BYTES:
        return None
    bypass = BYPASS_CACHE if _bypasses_cache(collective, nbytes, topology) else 0
    copied = (WAY_STAGED | bypass, WAY_STREAMED | bypass)
    pulled: tuple[int, ...] = (WAY_PULLED | bypass,) if nbytes >= _MIN_PULLED_BYTES else ()
    n_turns = min(topology.size, _MAX_TURNS) if collective in ROOTED else 1
    mapped: tuple[int, ...] = (WAY_MAPPED | bypass,)
    if topology.ranks_per_core <= 1:  # A sender that writes needs a core while its reader has one.
        writing = WRITE_PART if collective in _ONE_WAY else WRITE_ALL
        mapped = (mapped[0] | writing, *mapped)
        pulled = (*pulled, *(method | writing for method in pulled))
    underrated = copied if collective is None and nbytes < _MIN_PACED_BYTES else ()

    def autotuner(first: int, *others: int) -> Autotuner:
        """The first is the default, and needs no margin."""
        margins = [0.6 if each in underrated else _MARGIN for each in (first, first, *others)]
        return Autotuner((first, first | USE_MEMCPY, *others), n_turns, tuple(margins), USE_MEMCPY)

    return autotuner(*copied, *pulled), autotuner(*mapped, *copied)
