"""The choice of algorithm on many ranks."""

import pytest

from ccl.algorithms import catalog, cost, scaling
from ccl.algorithms.collectives import COLLECTIVES
from ccl.algorithms.model import Demands, Model
from ccl.algorithms.selection import Selector
from ccl.algorithms.topology import Topology


def hosts_of(n_hosts, per_host, ranks_per_core=1):
    return Topology([rank // per_host for rank in range(n_hosts * per_host)], ranks_per_core)


@pytest.mark.parametrize("shape", [(17, 8), (130, 1), (1, 130)], ids=str)
def test_the_formula_is_near_the_schedules_of_all_ranks(shape):
    topology, figures = hosts_of(*shape), cost.Figures()
    for algorithm in catalog.BUILT_IN:
        if algorithm.name in ("ring", "bruck", "pairwise"):
            exact = cost.profile(algorithm, topology, figures, every_rank=True)
            guess = scaling.profile(algorithm, topology, figures)
            assert guess.n_chunks == exact.n_chunks, algorithm
            for nbytes in 8, 1 << 30:
                ratio = guess.time_us(nbytes, 1 << 18) / exact.time_us(nbytes, 1 << 18)
                assert 0.7 < ratio < 1.4, (algorithm, nbytes)


@pytest.mark.parametrize("collective", ["all_reduce", "broadcast", "reduce", "barrier", "scan"])
def test_a_small_call_builds_nothing_of_the_jobs_size(collective):
    topology = hosts_of(12_500, 8)
    schedule = Selector(topology, 54_321).choose(collective, 8).schedule
    assert sum(map(len, schedule.rounds)) < 100 and not {"hosts", "ring"} & vars(topology).keys()


@pytest.mark.parametrize("ranks_per_core", [1, 64])
@pytest.mark.parametrize("n_hosts", [8, 31])
def test_a_small_call_needs_few_links(n_hosts, ranks_per_core):
    model = Model(hosts_of(n_hosts, 8, ranks_per_core), cost.Figures())
    for collective in COLLECTIVES:
        cheapest = model.table(collective, 1024, Demands()).cheapest
        profile = model.profile(cheapest)
        assert (profile.most_peers if ranks_per_core == 1 else profile.mean_peers) <= 24, cheapest
