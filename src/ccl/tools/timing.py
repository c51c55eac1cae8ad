"""Times algorithms against each other on a communicator's ranks, for `ccl tune`."""

import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ccl.algorithms import Topology, catalog
from ccl.algorithms.collectives import CHUNK_PER_RANK, ROOTED
from ccl.comm.communicator import Communicator

Call = Callable[[], object]

_N_PASSES = 5
_N_ROOTS = 4  # Taken in turn: with one root, a call would overlap the next.
_MOST_SLOWDOWN = 4.0  # An algorithm this many times slower than the best skips the later passes.
_ITEMSIZE = 4


def candidates(collective: str, topology: Topology) -> list[str]:
    """The algorithms that the automatic choice considers there."""
    return [a.name for a in catalog.BUILT_IN if a.collective == collective and a.suits(topology)]


def whole_sizes(collective: str, sizes: Sequence[int], nranks: int) -> list[int]:
    """The nearest sizes that the collective's whole buffer can have."""
    grain = _ITEMSIZE * (nranks if collective in CHUNK_PER_RANK else 1)
    return [0] if collective == "barrier" else sorted({max(1, n // grain) * grain for n in sizes})


def time_algorithms(
    world: Communicator,
    names_by_cell: Mapping[tuple[str, int], Sequence[str]],
    seconds: float,
) -> Iterator[tuple[tuple[str, int], dict[str, float]]]:
    """For each collective and size, the microseconds of a call by each name, which may be 'auto'.

    Every rank runs this, and gets the same figures. It takes about `seconds` if calls are short.
    """
    batch_s = seconds / (_N_PASSES * sum(map(len, names_by_cell.values())))
    with contextlib.ExitStack() as children:

        @functools.cache
        def forcing(name: str) -> Communicator:
            child = world.split(0, config=dataclasses.replace(world.config, algorithm=name))
            assert child is not None
            return children.enter_context(child)

        for (collective, nbytes), names in names_by_cell.items():
            make_calls = _call_maker(collective, nbytes, world.size)
            calls = {name: make_calls(forcing(name)) for name in names}
            yield (collective, nbytes), time_calls(world, calls, batch_s)


def time_calls(
    world: Communicator, calls: Mapping[str, Sequence[Call]], batch_s: float
) -> dict[str, float]:
    """The median batch's microseconds a call. Names take turns, so that noise falls on all."""
    latest_s = {}
    for name, cycle in calls.items():
        _time_batch(world, cycle, 1)  # Lowers the programs, and opens the links.
        latest_s[name] = _time_batch(world, cycle, 1)
    samples_s: dict[str, list[float]] = {name: [] for name in calls}
    for done in range(_N_PASSES):
        bound_s = _MOST_SLOWDOWN * min(latest_s.values())
        for name, cycle in calls.items():
            if done < 2 or min(samples_s[name]) < bound_s:
                n_cycles = max(1, round(batch_s / (latest_s[name] * len(cycle))))
                latest_s[name] = _time_batch(world, cycle, n_cycles)
                samples_s[name].append(latest_s[name])
    return {name: 1e6 * statistics.median_low(each) for name, each in samples_s.items()}


def _time_batch(world: Communicator, cycle: Sequence[Call], n_cycles: int) -> float:
    """Seconds a call, on the slowest rank."""
    batch = list(cycle) * n_cycles
    world.barrier()
    began = time.perf_counter()
    for call in batch:
        call()
    slowest_s: float = world.all_reduce(time.perf_counter() - began, "max")
    return slowest_s / len(batch)


def _call_maker(collective: str, nbytes: int, size: int) -> Callable[[Communicator], list[Call]]:
    # Zeros, so that repeated sums stay finite; written, so that each page is one of its own.
    whole, other = (np.full(nbytes // _ITEMSIZE, 0, np.float32) for _ in range(2))
    share = other[: len(whole) // size]
    roots = range(0, size, -(-size // _N_ROOTS)) if collective in ROOTED else [0]

    def make(comm: Communicator, root: int) -> Call:
        at_root = whole if comm.rank == root else None
        calls: dict[str, Call] = {
            "all_reduce": lambda: comm.all_reduce(whole),
            "reduce": lambda: comm.reduce(whole, root=root),
            "broadcast": lambda: comm.broadcast(whole, root),
            "all_gather": lambda: comm.all_gather(share, out=whole),
            "reduce_scatter": lambda: comm.reduce_scatter(whole, out=share),
            "gather": lambda: comm.gather(share, root, out=at_root),
            "scatter": lambda: comm.scatter(at_root, root, out=share),
            "all_to_all": lambda: comm.all_to_all(whole, out=other),
            "scan": lambda: comm.scan(whole),
            "exclusive_scan": lambda: comm.scan(whole, exclusive=True),
            "barrier": comm.barrier,
        }
        return calls[collective]

    return lambda comm: [make(comm, root) for root in roots]
