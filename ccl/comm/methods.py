"""Which methods of crossing shared memory are worth trying, for a call of some size."""

from ccl.engine._engine import BYPASS_CACHE, WAY_MAPPED, WAY_PULLED, WAY_STAGED, WAY_STREAMED, Trial

MIN_TRIED_BYTES = 16 << 10
"""Below this, a loan's round trip or a fence costs more than any copy."""
_MIN_PULLED_BYTES = 64 << 10
_MIN_UNCACHED_BYTES = 4 << 20


def trials_for(nbytes: int, is_message: bool) -> tuple[Trial, Trial]:
    """For buffers in private memory, and in segments. A message takes the first method."""
    private = [WAY_STAGED, WAY_STREAMED]
    mapped = [WAY_MAPPED]
    if nbytes >= _MIN_PULLED_BYTES:
        private.append(WAY_PULLED)
    if nbytes >= _MIN_UNCACHED_BYTES:
        private = [WAY_STAGED | BYPASS_CACHE, WAY_STREAMED | BYPASS_CACHE, *private]
        mapped.insert(0, WAY_MAPPED | BYPASS_CACHE)
    return Trial(*private), Trial(*mapped, *(way for way in private if way != WAY_PULLED))
