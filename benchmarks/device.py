"""What the simulated device costs: a cached allocation, and a collective on a tensor.

    python benchmarks/device.py [--ranks N]

The targets are under 10 us to make and drop a tensor, and at most 1 us more for a collective on a
tensor than on a numpy array. The two are timed in alternate batches, and the median is shown.
"""

import argparse
from functools import partial

import numpy as np
from batches import time_us

import ccl
from ccl import npu

N_BATCHES = 31
COLLECTIVE_BYTES = (8, 1 << 10, 1 << 16, 1 << 20, 1 << 24)


def time_all_reduce(comm: ccl.Communicator) -> list[np.ndarray]:
    rows = []
    for nbytes in COLLECTIVE_BYTES:
        array = np.zeros(nbytes // 4, np.float32)
        calls = [partial(comm.all_reduce, x) for x in (array, npu.tensor(array))]
        rows.append(time_us(comm, calls, N_BATCHES, max(2, min(500, (1 << 24) // nbytes))))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    nranks = parser.parse_args().ranks

    print(f"{'empty, then drop':>18} {'us':>10}")
    shapes = 1, (32, 32), (1024, 1024)
    with ccl.init() as alone:
        times_us = time_us(alone, [partial(npu.empty, shape) for shape in shapes], N_BATCHES, 1000)
    for shape, each_us in zip(shapes, times_us, strict=True):
        print(f"{shape!s:>18} {each_us:10.2f}")

    print(f"\n{'all_reduce bytes':>18} {'numpy us':>10} {'tensor us':>10} {'difference':>10}")
    rows = ccl.spawn(time_all_reduce, nranks)[0]
    for nbytes, (array_us, tensor_us) in zip(COLLECTIVE_BYTES, rows, strict=True):
        print(f"{nbytes:18} {array_us:10.2f} {tensor_us:10.2f} {tensor_us - array_us:+10.2f}")


if __name__ == "__main__":
    main()
