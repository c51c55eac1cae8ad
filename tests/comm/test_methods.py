"""Every method of crossing shared memory gives one result, whichever the other ranks use."""

import itertools

import numpy as np
import pytest

import ccl
from ccl import npu
from ccl.comm.plane import methods
from ccl.engine._engine import Autotuner
from support.ranks import run, values

MOST_METHODS = 5


@pytest.mark.parametrize(("nranks", "n_elems"), [(3, 5_003), (3, 70_001), (2, 300_007)])
@pytest.mark.parametrize("kind", [np.array, npu.tensor])
def test_every_method_gives_the_same(kind, nranks, n_elems):
    def job(world):
        rank, size = world.rank, world.size
        everybody = [values(peer, n_elems) for peer in range(size)]

        def placed(array):
            return np.array(array) if kind is np.array else npu.tensor(array, device=world.device)

        for step in range(MOST_METHODS**2):
            index = step + rank * (step // MOST_METHODS)
            methods.Autotuner = lambda ways, *rest, i=index: Autotuner(
                (ways[i % len(ways)],), *rest
            )
            comm = world.split(0)
            x, joined = placed(everybody[rank] + step), placed(np.zeros(size * n_elems, np.float32))
            expected = [each + step for each in everybody]
            comm.all_gather(x, out=joined)
            assert np.array_equal(np.from_dlpack(joined), np.concatenate(expected))
            y = placed(np.zeros(n_elems, np.float32))
            comm.sendrecv(x, (rank + 1) % size, y, (rank - 1) % size)
            assert np.array_equal(np.from_dlpack(y), expected[rank - 1])
            comm.broadcast(y, step % size)
            assert np.array_equal(np.from_dlpack(y), expected[step % size - 1])
            assert np.array_equal(np.from_dlpack(comm.all_reduce(x)), sum(expected))
            comm.close()

    run(job, nranks)


@pytest.mark.parametrize("algorithm", ["direct", "ring", "reduce_scatter:pairwise"])
def test_reductions_that_bypass_the_cache(algorithm):
    def job(comm):
        methods._MIN_UNCACHED_BYTES = 0
        for n_elems, op in itertools.product([3 * 5_003, 3 * 150_001], ["sum", "avg"]):
            everybody = [3 * values(rank, n_elems) for rank in range(3)]
            x, expected = everybody[comm.rank], sum(everybody) / (3 if op == "avg" else 1)
            assert np.array_equal(comm.reduce_scatter(x, op), np.split(expected, 3)[comm.rank])
            padded = np.zeros(n_elems + 2, np.float32)
            comm.reduce(x, op, 0, out=padded[1:-1] if comm.rank == 0 else None)
            comm.reduce(x, op, 1)
            assert comm.rank != 0 or np.array_equal(padded, np.r_[0, expected, 0])
            assert comm.rank != 1 or np.array_equal(x, expected)

    run(job, 3, config=ccl.Config(algorithm=algorithm))
