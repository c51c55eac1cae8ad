"""Times rivals in alternate batches, so that they meet the same states of the machine."""

import time
from collections.abc import Callable

import numpy as np

import ccl


def time_us(
    comm: ccl.Communicator, calls: list[Callable[[], object]], n_batches: int, repeats: int
) -> np.ndarray:
    """For each call, the median batch of the slowest rank."""
    samples_s = np.empty((n_batches, len(calls)))
    for batch in range(n_batches):
        for index, call in enumerate(calls):
            call()
            comm.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            samples_s[batch, index] = (time.perf_counter() - start) / repeats
    return 1e6 * np.median(comm.all_reduce(samples_s, "max"), axis=0)
