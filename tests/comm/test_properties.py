"""Every collective against numpy, for arguments that hypothesis draws."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ccl
from support import oracle
from support.layouts import LAYOUTS
from support.oracle import CUT, assert_same
from support.threads import config, each

quickly = settings(
    max_examples=200,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
worlds_drawn = st.tuples(st.integers(1, 5), st.sampled_from(["shm", "tcp"]), st.booleans())
row_shapes = st.lists(st.integers(0, 4), max_size=2) | st.tuples(st.integers(1, 6000))
dtypes, layouts = st.sampled_from(oracle.all_dtypes()), st.sampled_from(LAYOUTS)


@pytest.fixture(scope="module")
def world():
    """Gives the ranks for a count, a transport and determinism, which later examples use again."""
    made = {}

    def ranks_of(*key):
        if key not in made or any(comm.error for comm in made[key]):
            made[key] = ccl.comm_init_all(key[0], config(transport=key[1], deterministic=key[2]))
        return made[key]

    yield ranks_of
    for comms in made.values():
        each(lambda comm: comm.close(), comms)


def per_rank(strategy, nranks):
    return st.lists(strategy, min_size=nranks, max_size=nranks)


@quickly
@given(worlds_drawn, st.sampled_from(oracle.COLLECTIVES), dtypes, row_shapes, st.data())
def test_collectives(world, key, name, dtype, row_shape, data):
    nranks, _, deterministic = key
    op = data.draw(st.sampled_from(oracle.ops_of(dtype)))
    root, n_rows = data.draw(st.integers(0, nranks - 1)), data.draw(st.integers(0, 3))
    out_layouts = layouts if data.draw(st.booleans()) else st.none()
    lays = data.draw(per_rank(st.tuples(layouts, out_layouts), nranks))
    shape = (n_rows * nranks if name in CUT else n_rows, *row_shape)
    generator = np.random.default_rng(data.draw(st.integers(0, 99)))
    inputs = [oracle.random_array(generator, shape, dtype) for _ in range(nranks)]
    is_rounded = (
        name in oracle.REDUCTIONS and op in ("sum", "prod", "avg") and "float" in dtype.name
    )
    if is_rounded and not deterministic:  # Then only these are the same in any order.
        inputs = [generator.integers(-1, 2, shape).astype(dtype) for _ in range(nranks)]
    each(lambda comm: oracle.check(comm, name, inputs, op, root, *lays[comm.rank]), world(*key))


@settings(quickly, max_examples=40)
@given(worlds_drawn, dtypes, row_shapes, st.booleans(), st.data())
def test_ragged_calls(world, key, dtype, row_shape, knows_counts, data):
    nranks, generator = key[0], np.random.default_rng(0)
    table = np.array(data.draw(per_rank(per_rank(st.integers(0, 3), nranks), nranks)))
    lays = data.draw(per_rank(layouts, nranks))
    shares = [
        [oracle.random_array(generator, (n, *row_shape), dtype) for n in row] for row in table
    ]
    inputs = [np.concatenate(row) for row in shares]

    def compare(comm):
        rank, x = comm.rank, lays[comm.rank](inputs[comm.rank])
        received, totals = (table[:, rank], table.sum(axis=1)) if knows_counts else (None, "auto")
        exchanged = comm.all_to_all(x, send_counts=table[rank], recv_counts=received)
        assert_same(exchanged, np.concatenate([row[rank] for row in shares]))
        assert_same(comm.all_gather(x, counts=totals), np.concatenate(inputs))
        out = lays[rank](np.zeros_like(shares[0][rank])) if knows_counts else None
        assert_same(comm.scatter(None if rank else x, out=out, counts=table[0]), shares[0][rank])
        reduced = comm.reduce_scatter(lays[rank](inputs[0]), "max", counts=table[0])
        assert_same(reduced, shares[0][rank])

    each(compare, world(*key))
