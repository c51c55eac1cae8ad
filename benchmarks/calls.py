"""What a call costs beside a plain, repeated one.

    python benchmarks/calls.py [--ranks N] [--batches N]

The rivals are timed in alternate batches. A figure is the median of the slowest rank's.
The targets:

- A small call with a new length, an allocated result or a torch tensor costs at most 1.5 us more.
- With 300,000 calls outstanding, or messages unmatched, each takes at most twice as long as with
  10,000.
- An all_reduce of bfloat16 or float16 takes at most 1.3 times as long as one of float32 for
  the same bytes.
- Over TCP, 200 grouped all_reduces of 1 KiB take at most half as long as ungrouped ones.
"""

import argparse
import importlib.util
import itertools
from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np
from batches import time_us

import ccl

DTYPES = (np.float32, ml_dtypes.bfloat16, np.float16)
SIZES_BYTES = (1 << 10, 1 << 16, 1 << 20, 1 << 24)
N_GROUPED, GROUPED_BYTES = 200, 1 << 10
BACKLOGS = (10_000, 300_000)


def time_variants(comm: ccl.Communicator, n_batches: int) -> dict[str, np.ndarray]:
    """For each variant, the time of a repeated call and its own."""
    x, out = np.zeros(16, np.float32), np.zeros(16 * comm.size, np.float32)

    def reducing(arrays: list[np.ndarray]) -> Callable[[], object]:
        cycle = itertools.cycle(arrays)
        return lambda: comm.all_reduce(next(cycle))

    # More lengths than any cache would hold. The repeated call moves as many bytes on average.
    memory = np.zeros(2048, np.int8)
    lengths = np.random.default_rng(0).permutation(memory.size) + 1
    rivals = {
        "a new length": [reducing([memory[:1024]]), reducing([memory[:n] for n in lengths])],
        "an allocated result": [lambda: comm.all_gather(x, out=out), lambda: comm.all_gather(x)],
    }
    if importlib.util.find_spec("torch"):
        import torch

        rivals["a torch tensor"] = [reducing([x]), reducing([torch.from_numpy(x)])]
    return {name: time_us(comm, calls, n_batches, 4096) for name, calls in rivals.items()}


def outstanding_collectives(comm: ccl.Communicator, rows: list[np.ndarray]) -> None:
    """Rank 0 makes all its calls before the others make any."""
    token = np.zeros(1)
    if comm.rank:
        comm.recv(token, 0)
    works = [comm.all_reduce(x, async_op=True) for x in rows]
    for peer in range(1, comm.size) if comm.rank == 0 else ():
        comm.send(token, peer)
    for work in works:
        work.wait()


def unmatched(comm: ccl.Communicator, rows: list[np.ndarray], early_rank: int) -> None:
    """One end posts all its calls, and then the other takes their tags in the opposite order."""
    call = partial(comm.recv, src=0) if comm.rank else partial(comm.send, dst=1)
    tagged = list(enumerate(rows)) if comm.rank < 2 else []
    is_early = comm.rank == early_rank
    works = [call(x, tag=tag, async_op=True) for tag, x in tagged] if is_early else []
    comm.barrier()
    if not is_early:
        works = [call(x, tag=tag, async_op=True) for tag, x in reversed(tagged)]
    for work in works:
        work.wait()


def time_backlogs(comm: ccl.Communicator) -> dict[str, np.ndarray]:
    """The time per call, at each of the backlogs."""
    programs = {
        "outstanding all_reduces": outstanding_collectives,
        "unmatched messages": partial(unmatched, early_rank=0),
        "unmatched receives": partial(unmatched, early_rank=1),
    }
    backlogs = [list(np.zeros((n_calls, 2), np.float32)) for n_calls in BACKLOGS]
    return {
        name: time_us(comm, [partial(program, comm, rows) for rows in backlogs], 5, 1) / BACKLOGS
        for name, program in programs.items()
    }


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

    print(f"{'a small call with, us':<24}{'repeated':>12}{'its own':>12}{'more':>8}")
    for name, (repeated, own) in ccl.spawn(time_variants, args.ranks, args.batches)[0].items():
        print(f"{name:<24}{repeated:>12.2f}{own:>12.2f}{own - repeated:>8.2f}")

    print(f"\n{'us per call, among':<24}{BACKLOGS[0]:>12,}{BACKLOGS[1]:>12,}{'ratio':>8}")
    for name, (few, many) in ccl.spawn(time_backlogs, args.ranks)[0].items():
        print(f"{name:<24}{few:>12.2f}{many:>12.2f}{many / few:>8.2f}")

    print(f"\nall_reduce on {args.ranks} ranks over shared memory, us (ratio to float32)")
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
