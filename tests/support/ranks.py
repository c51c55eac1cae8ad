"""Jobs of real processes, on each mix of transports."""

import numpy as np

import ccl
from support.forked import run_forked
from support.launching import launchers_environments

PLACEMENTS = ["shm", "tcp", "mixed"]
JOB_DEADLINE_S = 100


def placement_env(placement, nranks):
    """Each rank's variables. 'mixed' fakes two hosts whose ranks are not in rank order.

    A list in place of a name gives each rank's host.
    """
    if isinstance(placement, list):
        return [{"CCL_HOSTID": host} for host in placement]
    if placement == "mixed":
        return [{"CCL_HOSTID": "b" if rank % 3 == 1 else "a"} for rank in range(nranks)]
    return [{"CCL_TRANSPORT": "tcp"} if placement == "tcp" else {} for _ in range(nranks)]


def run(function, nranks, *args, placement="shm", config=None, deadline_s=JOB_DEADLINE_S):
    """The results of `function(comm, *args)`, like `ccl.spawn` but with the imports made."""

    def run_rank(_):
        with ccl.init(config) as comm:
            return function(comm, *args)

    with launchers_environments(nranks) as environments:
        for environment, env in zip(environments, placement_env(placement, nranks), strict=True):
            environment |= env
        return run_forked(run_rank, (), environments, deadline_s)


def values(rank, shape, dtype=np.float32, seed=0):
    """Whole numbers that differ by rank and element, and whose sums are exact in float32."""
    generator = np.random.default_rng([seed, rank])
    return generator.integers(1, 1 << 18, shape).astype(dtype)
