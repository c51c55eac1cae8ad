"""What narrow floats cost, and what a group saves.

    python benchmarks/calls.py [--ranks N] [--batches N]

The targets: an all_reduce of bfloat16 or float16 takes at most 1.3 times as long as one of float32
for the same bytes, and 200 grouped all_reduces of 1 KiB take at most half as long as ungrouped ones
over TCP. The rivals are timed in alternate batches. A figure is the median of the slowest rank's.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

import ccl

DTYPES = (np.float32, ml_dtypes.bfloat16, np.float16)
SIZES_BYTES = (1 << 10, 1 << 16, 1 << 20, 1 << 24)
N_GROUPED, GROUPED_BYTES = 200, 1 << 10


def time_us(
    comm: ccl.Communicator, calls: list[Callable[[], object]], n_batches: int, repeats: int
) -> np.ndarray:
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


def time_dtypes(comm: ccl.Communicator, n_batches: int) -> list[np.ndarray]:
    generator, rows = np.random.default_rng(comm.rank), []
    for nbytes in SIZES_BYTES:
        inputs = [generator.normal(size=nbytes // np.dtype(t).itemsize).astype(t) for t in DTYPES]
        # Not in place, where repeated sums would soon be all infinities.
        calls = [partial(comm.all_reduce, x, out=np.empty_like(x)) for x in inputs]
        rows.append(time_us(comm, calls, n_batches, min(500, (1 << 25) // nbytes)))
    return rows


def time_groups(comm: ccl.Communicator, n_batches: int) -> np.ndarray:
    arrays = list(np.zeros((N_GROUPED, GROUPED_BYTES // 4), np.float32))

    def ungrouped() -> None:
        for x in arrays:
            comm.all_reduce(x)

    def grouped() -> None:
        with ccl.group():
            ungrouped()

    return time_us(comm, [ungrouped, grouped], n_batches, repeats=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batches", type=int, default=21)
    args = parser.parse_args()

    print(f"all_reduce on {args.ranks} ranks over shared memory, us (ratio to float32)")
    print(f"{'bytes':>10}" + "".join(f"{np.dtype(dtype).name:>18}" for dtype in DTYPES))
    rows = ccl.spawn(time_dtypes, args.ranks, args.batches)[0]
    for nbytes, row in zip(SIZES_BYTES, rows, strict=True):
        print(f"{nbytes:>10}" + "".join(f"{us:>11.1f} ({us / row[0]:.2f})" for us in row))

    print(f"\n{N_GROUPED} all_reduces of {GROUPED_BYTES} bytes, us in all")
    print(f"{'transport':>10}{'ungrouped':>12}{'grouped':>12}{'ratio':>8}")
    for transport in "tcp", "shm":
        config = ccl.Config(transport=transport)
        alone, together = ccl.spawn(time_groups, args.ranks, args.batches, config=config)[0]
        print(f"{transport:>10}{alone:>12.0f}{together:>12.0f}{together / alone:>8.2f}")


if __name__ == "__main__":
    main()
