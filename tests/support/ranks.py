"""Jobs of real processes, on each mix of transports."""

import numpy as np

import ccl

PLACEMENTS = ["shm", "tcp", "mixed"]
JOB_DEADLINE_S = 100


def placement_env(placement, nranks):
    """Each rank's variables. 'mixed' fakes two hosts whose ranks are not in rank order."""
    if placement == "mixed":
        return [{"CCL_HOSTID": "b" if rank % 3 == 1 else "a"} for rank in range(nranks)]
    return [{"CCL_TRANSPORT": "tcp"} if placement == "tcp" else {} for _ in range(nranks)]


def run(function, nranks, *args, placement="shm", **options):
    """`ccl.spawn` under a deadline."""
    options.setdefault("timeout", JOB_DEADLINE_S)
    return ccl.spawn(function, nranks, *args, env=placement_env(placement, nranks), **options)


def values(rank, shape, dtype=np.float32, seed=0):
    """Whole numbers that differ by rank and element, and whose sums are exact in float32."""
    generator = np.random.default_rng([seed, rank])
    return generator.integers(1, 1 << 18, shape).astype(dtype)
