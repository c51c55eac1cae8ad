"""A call that is repeated goes through every method of crossing shared memory, with one result."""

import numpy as np
import pytest

import ccl
from ccl import npu
from support.ranks import values

N_CALLS = 50  # More than a trial has tiles.


@pytest.mark.parametrize("n_elems", [5_003, 70_001])
@pytest.mark.parametrize("kind", [np.array, npu.tensor])
def test_every_method_gives_the_same(kind, n_elems):
    def job(comm):
        rank, size = comm.rank, comm.size
        everybody = [values(peer, n_elems) for peer in range(size)]

        def placed(array):
            return np.array(array) if kind is np.array else npu.tensor(array, device=comm.device)

        for step in range(N_CALLS):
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

    ccl.spawn(job, 3)
