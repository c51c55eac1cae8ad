"""What a child communicator costs: `python benchmarks/children.py [--ranks 2] [--transport tcp]`.

`python benchmarks/peers patterns --collectives subgroup` has the same beside MPI.
"""

import argparse
import gc
import os
import time
from pathlib import Path

import numpy as np
from batches import time_us

import ccl

N_LIVE, N_BATCHES = 1000, 15


def holdings() -> np.ndarray:
    """Threads, descriptors and resident KiB."""
    gc.collect()
    n_pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = [len(os.listdir(f"/proc/self/{folder}")) for folder in ("task", "fd")]
    return np.array([*counts, n_pages * os.sysconf("SC_PAGE_SIZE") / 1024])


def measure(comm: ccl.Communicator, n_cycles: int) -> list[str]:
    x, everybody = np.zeros(16, np.float32), range(comm.size)

    def used(child: ccl.Communicator) -> ccl.Communicator:
        child.all_reduce(x)
        return child

    def small_call_us() -> float:
        return time_us(comm, [lambda: comm.all_reduce(x)], 1, 20_000)[0]

    def beside_siblings() -> float:
        siblings = [used(comm.subgroup(everybody)) for _ in range(N_LIVE)]
        time.sleep(0.5)  # A new child begins to watch its neighbours a moment later.
        crowded_us = small_call_us()
        for sibling in siblings:
            sibling.close()
        time.sleep(0.1)
        return crowded_us / small_call_us()

    cycles = {
        "split": lambda: used(comm.split(0)).close(),
        "subgroup": lambda: used(comm.subgroup(everybody)).close(),
    }
    times_us = time_us(comm, list(cycles.values()), N_BATCHES, 400)
    lines = [
        f"{name}, one all_reduce and close: {median_us:.0f} us"
        for name, median_us in zip(cycles, times_us, strict=True)
    ]
    before = holdings()
    time_us(comm, [cycles["split"]], 1, n_cycles)
    closed = holdings()
    live = [used(comm.split(0)) for _ in range(N_LIVE)]
    time.sleep(0.5)
    for what, (n_threads, n_fds, kib) in {
        f"{n_cycles:,} children, made and closed, leave": closed - before,
        f"each of {N_LIVE:,} live ones adds": (holdings() - closed) / N_LIVE,
    }.items():
        lines.append(f"{what} {n_threads:g} threads, {n_fds:g} descriptors and {kib:.0f} KiB")
    for child in live:
        child.close()
    ratio = np.median([beside_siblings() for _ in range(7)])
    return [*lines, f"a small all_reduce beside {N_LIVE:,} idle children, over alone: {ratio:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--transport")
    parser.add_argument("--cycles", type=int, default=100_000)
    args = parser.parse_args()
    config = ccl.Config(transport=args.transport)
    print(*ccl.spawn(measure, args.ranks, args.cycles, config=config)[0], sep="\n")


if __name__ == "__main__":
    main()
