"""A call gives the same bits, wherever links cut its messages, and in every release."""

import hashlib

import numpy as np
import pytest

from support.ranks import run
from support.threads import on_threads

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


def digest_of_sums(comm):
    digest = hashlib.sha256()
    for length in 1, 47, 1000, 4099, 70_001, 300_007:
        index = np.arange(length)
        for dtype in np.float16, np.float32, np.float64:
            x = ((index * (comm.rank + 3) * 7919 % 2003 - 1001) / 997).astype(dtype)
            digest.update(comm.all_reduce(x, "avg" if length % 2 else "sum").tobytes())
    return digest.hexdigest()[:16]


# What release 7a6d08b gives. Where chunks begin decides in which order a ring adds.
RELEASED_DIGESTS = {
    "ring": "5bf5a69ef4371c6f",
    "tree": "7328d38f6196c1e4",
    "direct": "e600dc7106e9b2c5",
    "star": "e600dc7106e9b2c5",
}


@pytest.mark.parametrize("algorithm", RELEASED_DIGESTS)
def test_sums_have_the_bits_of_the_first_release(algorithm):
    digests = on_threads(digest_of_sums, 3, algorithm=f"all_reduce:{algorithm}")
    assert digests == [RELEASED_DIGESTS[algorithm]] * 3
