"""One rank of one library: checks and times each cell that it is asked for, and sleeps between.

Usage: cells.py LIBRARY SOCKET, where the requests come from. A pattern is a cell of no size.
"""

import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Client
from typing import NamedTuple

import numpy as np
from bare import Bare, BareShared, BareTcp, Loops
from libraries import Ccl, CclDevice, CclRefused, CclShareable, Gloo, Mpi, ramp
from patterns import PATTERNS

LIBRARIES = {"ccl": Ccl, "ccl-empty": CclShareable, "ccl-device": CclDevice}
LIBRARIES |= {"ccl-refused": CclRefused}
LIBRARIES |= {
    "mpi": Mpi,
    "gloo": Gloo,
    "bare": Bare,
    "bare-shared": BareShared,
    "bare-tcp": BareTcp,
}
N_BATCHES = 5
BATCH_S = 0.02
MOST_SINGLE_CALLS = 2000


class Cell(NamedTuple):
    calls: list[Callable]
    """Made in turn: one for each root, or the two halves of a ping-pong."""
    source: np.ndarray
    check: Callable[[], bool]
    """Whether the first call gave the right result."""


def make_cell(library, collective, nbytes):
    rank, size = library.rank, library.size
    n_elems = nbytes // 4
    share = max(1, n_elems // size)
    if collective in ("all_gather", "reduce_scatter", "all_to_all"):
        n_elems = share * size
    mine = slice(rank * share, (rank + 1) * share)
    x, source = library.array(ramp(rank, share if collective == "all_gather" else n_elems))

    def total():
        return ramp(0, n_elems) * size + 3 * sum(range(size))

    def into(length):
        return library.array(np.ones(length, np.float32))

    def cell(calls, result, expected):
        return Cell(calls, source, lambda: np.array_equal(result, expected()))

    if collective == "all_reduce":
        return cell([library.all_reduce(x)], source, total)
    if collective == "broadcast":
        calls = [library.broadcast(x, root) for root in range(size)]
        return cell(calls, source, lambda: ramp(0, n_elems))
    if collective == "ping_pong":
        calls = [library.send(x, 1 - rank), library.recv(x, 1 - rank)]
        return cell(calls[::-1] if rank else calls, source, lambda: ramp(0, n_elems))
    out, result = into(share if collective == "reduce_scatter" else n_elems)
    if collective == "reduce":
        calls = [library.reduce(x, out, root) for root in range(size)]
        return cell(calls, result, (lambda: result) if rank else total)
    if collective == "reduce_scatter":
        return cell([library.reduce_scatter(x, out)], result, lambda: total()[mine])
    if collective == "all_gather":
        shares = (ramp(peer, share) for peer in range(size))
    else:
        shares = (ramp(peer, n_elems)[mine] for peer in range(size))
    call = getattr(library, collective)(x, out)
    return cell([call], result, lambda: np.concatenate(list(shares)))


def make_access(library, access, nbytes):
    """A put with a signal goes back and forth. The other two leave rank 1 out of it."""
    rank, n_elems = library.rank, nbytes // 4
    window, x = library.window(ramp(rank, n_elems)), ramp(rank + 2, n_elems)
    if access == "put_signal":
        calls = [window.put_signal(x, 1 - rank), window.wait_signal(1 - rank)]
        return Cell(
            calls[::-1] if rank else calls,
            x,
            lambda: not rank or np.array_equal(window.local, ramp(2, n_elems)),
        )
    if rank:
        return Cell([lambda: None], x, lambda: True)
    call = window.get(x, 1) if access == "get" else window.fetch_add(1)
    if access == "get":
        return Cell([call], x, lambda: np.array_equal(x, ramp(1, n_elems)))
    return Cell([call], x, lambda: int(call()) == ramp(1, 2).view(np.int64)[0] + 1)


def time_batch(library, cell, calls, rewrite):
    """The slowest rank's mean seconds per call, less the time of any rewriting."""
    clock, rewriting_s = time.perf_counter, 0.0
    library.barrier()
    began = clock()
    if rewrite:
        for call in calls:
            paused = clock()
            cell.source.fill(1.0)
            rewriting_s += clock() - paused
            call()
    else:
        for call in calls:
            call()
    return float(library.slowest([(clock() - began - rewriting_s) / len(calls)])[0])


def time_singly(library, calls):
    """Each call's seconds on its slowest rank."""
    stamps = [time.perf_counter()]
    for call in calls:
        call()
        stamps.append(time.perf_counter())
    return library.slowest(np.diff(stamps))


def checked_pattern(library, name):
    pattern = PATTERNS[name](library.rank, library.size)
    step = library.step_of(pattern)
    if not all([pattern.is_right(step) for _ in range(3)]):  # noqa: C419
        sys.exit(f"wrong result on rank {library.rank}: the pattern {name}")
    return Cell([step], None, None)


def checked_cell(library, collective, nbytes):
    if collective in PATTERNS:
        return checked_pattern(library, collective)
    make = make_access if collective in ("put_signal", "get", "fetch_add") else make_cell
    cell = make(library, collective, nbytes)
    cell.calls[0]()
    if not cell.check():
        sys.exit(f"wrong result on rank {library.rank}: {collective} of {nbytes} B")
    for call in cell.calls[1:]:
        call()
    # Repeated sums would overflow, and some processors are slow on what is not finite.
    cell.source.fill(0.0)
    return cell


def measure(library, collective, nbytes, rewrite):
    cell = checked_cell(library, collective, nbytes)
    calls = cell.calls
    n_long_batches = 0
    while n_long_batches < 2:  # This is also the warm-up. One batch may be long by mischance.
        each_s = time_batch(library, cell, calls, rewrite)
        n_long_batches += 1
        if each_s * len(calls) < BATCH_S / 2:
            calls, n_long_batches = calls * 2, 0
    if isinstance(library, Loops):  # Libraries run with their defaults.
        library.tune(lambda: time_batch(library, cell, calls, rewrite))
    calls = cell.calls * max(1, round(BATCH_S / each_s / len(cell.calls)))
    means_s = [time_batch(library, cell, calls, rewrite) for _ in range(N_BATCHES)]
    singles_s = time_singly(
        library, calls[: MOST_SINGLE_CALLS // len(cell.calls) * len(cell.calls)]
    )
    checked_cell(library, collective, nbytes)  # Again, now that it may have chosen another method.
    library.barrier()  # Over TCP, an MPI serves a window only inside a call.
    return {"median_s": float(np.median(means_s)), "p99_s": float(np.percentile(singles_s, 99))}


def main():
    library = LIBRARIES[sys.argv[1]]()
    with Client(sys.argv[2]) as requests:
        while request := requests.recv():
            requests.send(measure(library, *request))
    library.close_window()
    library.barrier()


main()
