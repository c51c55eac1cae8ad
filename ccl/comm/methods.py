"""Which methods of crossing shared memory are worth trying, for a call of some size."""

from ccl.engine._engine import BYPASS_CACHE, WAY_MAPPED, WAY_PULLED, WAY_STAGED, WAY_STREAMED, Trial

MIN_TRIED_BYTES = 16 << 10
"""Below this, a loan's round trip or a fence costs more than any copy."""
_MIN_PULLED_BYTES = 256 << 10
_MIN_UNCACHED_BYTES = 8 << 20
"""From here results bypass the cache. No trial can tell: a cached write is paid for much later."""


def trials_for(nbytes: int) -> tuple[Trial, Trial]:
    """For buffers in private memory, and in segments. A send takes the first method."""
    bypass = BYPASS_CACHE if nbytes >= _MIN_UNCACHED_BYTES else 0
    copied = [WAY_STAGED | bypass, WAY_STREAMED | bypass]
    pulled = [WAY_PULLED | bypass] if nbytes >= _MIN_PULLED_BYTES else []
    return Trial(*copied, *pulled), Trial(WAY_MAPPED | bypass, *copied)
