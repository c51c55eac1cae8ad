"""Every collective against numpy, on real processes, at the lengths where the data path changes."""

import itertools

import numpy as np
import pytest

import ccl
from ccl import npu
from support import oracle, ranks
from support.oracle import COLLECTIVES, CUT, assert_same, check
from support.threads import as_ranks

KIB = 1024
EDGES_BYTES = [
    32,  # What fits in a slot.
    64,  # Chunks are cut at cache lines.
    8 * KIB,  # A small message, the shortest fragment, and a piece of an n-way fold.
    16 * KIB,  # The read-ahead of a stream; from here, device memory goes by reference.
    64 * KIB,  # The longest fragment, a stream's outbox, and an eager send.
    128 * KIB,  # The bounce and packing buffers; from here, chunks are striped.
    256 * KIB,  # A tile, and a stream's inbox; from here, host memory may be pulled.
    1024 * KIB,  # The arena, and a piece of a long send.
]
LENGTHS = [0, 1, 2, *(edge // 4 + step for edge in EDGES_BYTES for step in (-1, 0, 1))]
MOST_ELEMS = 600_000  # In one buffer of one rank.


def compare_at_every_edge(comm):
    size, rank = comm.size, comm.rank
    pool = ranks.values(0, MOST_ELEMS + 1000)
    offsets = itertools.cycle(range(0, 900, 7))  # No call repeats the values of the last.
    roots, others = itertools.cycle(range(size)), itertools.cycle(COLLECTIVES[1:])

    def inputs(n_elems):
        first = next(offsets)
        return [pool[first + 13 * peer :][:n_elems] for peer in range(size)]

    def twice(name, n_elems, lay):  # The second goes through the engine's cache.
        root = next(roots)
        lay_out = lay if root % 2 else None
        for _ in range(2):
            result = check(comm, name, inputs(n_elems), root=root, lay=lay, lay_out=lay_out)
            assert result is None or type(result) is type(lay(pool[:0]))

    kinds = [np.array, npu.tensor]
    cases = itertools.product(LENGTHS, kinds) if size <= 3 else zip(LENGTHS, itertools.cycle(kinds))
    for length, lay in cases:
        twice("all_reduce", length, lay)
        if length * size <= MOST_ELEMS:
            twice("all_reduce", length * size, lay)  # Now the chunks are on the edge.
        # The other calls take turns, so that each meets every edge, just before, on or after it.
        for name in itertools.islice(others, 8 if length < 2 or size <= 2 else 3):
            if name in oracle.IN_PLACE or length * size <= MOST_ELEMS:
                twice(name, length * size if name in CUT else length, lay)
        for _ in range(2):
            sent, out, source = inputs(length), lay(np.zeros(length, np.float32)), (rank - 1) % size
            assert comm.sendrecv(lay(sent[rank]), (rank + 1) % size, out, source) == source
            assert_same(oracle.to_numpy(out), sent[source])
    comm.barrier()
    return {comm.transport_to(peer) for peer in range(size) if peer != rank}


QUICK = [(1, "shm"), (2, "shm"), (2, "tcp"), (3, "shm"), (3, "mixed"), (4, "tcp"), (7, "mixed")]
SLOW = [job for job in itertools.product([2, 3, 4, 7], ranks.PLACEMENTS) if job not in QUICK]


@pytest.mark.parametrize(
    ("nranks", "placement"), [*QUICK, *(pytest.param(*job, marks=pytest.mark.slow) for job in SLOW)]
)
def test_every_collective_at_every_edge(nranks, placement):
    transports = set().union(*ranks.run(compare_at_every_edge, nranks, placement=placement))
    mixed = {"shm", "tcp"} if nranks > 2 else {"tcp"}
    assert transports == (set() if nranks == 1 else mixed if placement == "mixed" else {placement})


def compare_long_calls(comm):
    n_rows = (2 << 20) + 2  # Past two of the longest tiles.
    inputs = [ranks.values(rank, n_rows) for rank in range(comm.size)]
    for name in COLLECTIVES:
        check(comm, name, inputs, root=1)


def test_calls_of_several_network_tiles_on_several_channels():
    ranks.run(compare_long_calls, 2, placement="mixed", config=ccl.Config(min_channels=3))


@as_ranks(2)
def test_the_avg_of_python_ints_may_go_into_a_float_out(comm):
    out = np.zeros(())
    assert comm.all_reduce(comm.rank, "avg", out=out) is out
    assert out == 0.5
