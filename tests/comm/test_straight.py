"""A repeated small call runs straight through, and is finished by the queue if a peer is late."""

import time

import numpy as np
import pytest

import ccl
from support import faults
from support.ranks import PLACEMENTS, run, values

N_CALLS = 12


@pytest.mark.parametrize(("nranks", "placement"), [(2, "shm"), *((4, p) for p in PLACEMENTS)])
def test_it_gives_numpys_values_wherever_it_has_to_stop(nranks, placement):
    def check_calls(comm, n_elems):
        for step in range(N_CALLS):
            data = [values(peer, n_elems, seed=step) for peer in range(nranks)]
            x, root = data[comm.rank], step % nranks
            cases = [
                (comm.all_reduce, (), sum(data)),
                (comm.all_gather, (), np.concatenate(data)),
                (comm.broadcast, (root,), data[root]),
                (comm.scan, (), sum(data[: comm.rank + 1])),
            ]
            for call, arguments, expected in cases:
                if comm.rank == step % (nranks + 2):  # Each is late in turn, and then nobody.
                    time.sleep(0.002)
                np.testing.assert_array_equal(call(x.copy(), *arguments), expected)

    def job(world):
        for algorithm in ("direct", "direct_scatter", "ring"):
            with world.split(0, config=ccl.Config(algorithm=algorithm)) as comm:
                for n_elems in (1, 70, 2048, 2049):  # Inline, staged, multicast, and too long.
                    check_calls(comm, n_elems)

    run(job, nranks, placement=placement)


@pytest.mark.parametrize("placement", ["shm", "tcp"])
def test_it_takes_nothing_from_a_peer_in_another_repeated_call(placement):
    def job(me):
        comm = me.join()
        floats, integers = values(comm.rank, 4), values(comm.rank, 4, np.int32)
        for x in [floats, integers] * 2:
            comm.all_reduce(x.copy())
        x = (floats, integers)[comm.rank].copy()
        me.meet()
        if comm.rank == 0:
            faults.once_stalled(comm, lambda: me.post("sent"))
        else:
            me.expect("sent")  # So that it finds the other's message waiting.
        with pytest.raises(ccl.MismatchError):
            comm.all_reduce(x)
        np.testing.assert_array_equal(x, (floats, integers)[comm.rank])
        comm.abort()

    faults.run(job, 2, placement=placement)
