"""Which methods of crossing shared memory are worth trying, for a call of some size."""

from ccl.algorithms.collectives import REDUCING, ROOTED
from ccl.engine._engine import BYPASS_CACHE, WAY_MAPPED, WAY_PULLED, WAY_STAGED, WAY_STREAMED, Trial

_MIN_TRIED_BYTES = 16 << 10
"""Below this, a loan's round trip or a fence costs more than any copy."""
_MIN_PULLED_BYTES = 256 << 10
_MAX_TILES_PER_SAMPLE = 8
_MIN_UNCACHED_BYTES = 8 << 20
"""From here results bypass the cache. No trial can tell: a cached write is paid for much later."""


def sizes_alike(nbytes: int) -> range:
    """The sizes that have the same trials. Every threshold here is a power of two."""
    if nbytes < _MIN_TRIED_BYTES:
        return range(_MIN_TRIED_BYTES)
    return range(1 << nbytes.bit_length() - 1, 1 << nbytes.bit_length())


def trials_for(collective: str | None, nbytes: int, nranks: int) -> tuple[Trial, ...] | None:
    """For buffers in private memory, and in segments. With no collective, for sends."""
    if nbytes < _MIN_TRIED_BYTES:
        return None
    reduces = collective in REDUCING
    has_one_buffer = collective in (None, "broadcast")  # So twice the size fits the cache.
    # A reduction mostly writes where it has just read, so those lines are in the cache already.
    bypass = BYPASS_CACHE if nbytes >= _MIN_UNCACHED_BYTES << has_one_buffer and not reduces else 0
    copied = (WAY_STAGED | bypass, WAY_STREAMED | bypass)
    pulled = (WAY_PULLED | bypass,) if nbytes >= _MIN_PULLED_BYTES else ()
    # Ranks may take turns as the root or the sender, and a sample should see every turn.
    takes_turns = collective is None or collective in ROOTED
    tiles_per_sample = min(nranks, _MAX_TILES_PER_SAMPLE if takes_turns else 2)
    # Noise must not decide. A send sees only its own half of the cost, so it needs more proof.
    margin = 0.6 if collective is None else 0.95
    choices = (*copied, *pulled), (WAY_MAPPED | bypass, *copied)
    return tuple(Trial(methods, tiles_per_sample, margin) for methods in choices)
