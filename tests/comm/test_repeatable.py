"""A repeated call gives the same bits, wherever links cut its messages."""

import numpy as np
import pytest

from support.ranks import run

# Each leaves one element over at the end of a rank's chunk, which some loops treat apart.
LENGTHS = [2 * 1024 + 2, 2 * 4096 + 9, 2 * 8192 + 9, 2 * 32768 + 9]


def distinct_results(comm):
    counts = []
    for length in LENGTHS:
        parts = np.random.default_rng([comm.rank, length]).normal(size=2 * length)
        factors = parts.astype(np.float32).view(np.complex64)
        zeros = np.copysign(0.0, parts[:length])
        for x, op in (factors, "prod"), (zeros, np.fmax):
            # Enough calls for the engine to have tried each of its methods.
            counts.append(len({comm.all_reduce(x.copy(), op).tobytes() for _ in range(64)}))
    return counts


@pytest.mark.parametrize("placement", ["shm", "tcp"])
def test_repeats_give_the_same_bits(placement):
    assert run(distinct_results, 2, placement=placement) == [[1] * 2 * len(LENGTHS)] * 2
