"""What the simulated device costs: a cached allocation, and a collective on a tensor.

    python benchmarks/device.py [--ranks N]

The targets are under 10 us to make and drop a tensor, and at most 1 us more for a collective on a
tensor than on a numpy array. The two are timed in alternate batches, and the median is shown.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import ccl
from ccl import npu

BATCHES = 31
COLLECTIVE_BYTES = (8, 1 << 10, 1 << 16, 1 << 20, 1 << 24)


def time_us(calls: list[Callable[[], object]], repeats: int) -> list[float]:
    """The median time of each call, over batches that take turns."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(BATCHES):
        for call, times in zip(calls, samples, strict=True):
            call()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            times.append((time.perf_counter() - start) / repeats * 1e6)
    return [statistics.median(times) for times in samples]


def time_all_reduce(comm: ccl.Communicator) -> list[list[float]]:
    rows = []
    for nbytes in COLLECTIVE_BYTES:
        array = np.zeros(nbytes // 4, np.float32)
        calls = [partial(comm.all_reduce, x) for x in (array, npu.tensor(array))]
        rows.append(time_us(calls, repeats=max(2, min(500, (1 << 24) // nbytes))))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    nranks = parser.parse_args().ranks

    print(f"{'empty, then drop':>18} {'us':>10}")
    for shape in (1, (32, 32), (1024, 1024)):
        print(f"{shape!s:>18} {time_us([partial(npu.empty, shape)], 1000)[0]:10.2f}")

    print(f"\n{'all_reduce bytes':>18} {'numpy us':>10} {'tensor us':>10} {'difference':>10}")
    rows = ccl.spawn(time_all_reduce, nranks)[0]
    for nbytes, (array_us, tensor_us) in zip(COLLECTIVE_BYTES, rows, strict=True):
        print(f"{nbytes:18} {array_us:10.2f} {tensor_us:10.2f} {tensor_us - array_us:+10.2f}")


if __name__ == "__main__":
    main()
