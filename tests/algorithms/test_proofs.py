"""The checker proves every built-in algorithm, and their shapes are what their names promise."""

import random

import pytest

from ccl.algorithms import Send, Topology, check
from ccl.algorithms.catalog import BUILT_IN, find
from ccl.algorithms.collectives import COLLECTIVES, ROOTED

each_algorithm = pytest.mark.parametrize(
    "algorithm", BUILT_IN, ids=lambda a: f"{a.collective}-{a.name}"
)


def placements(size):
    """One host; one rank to a host; even hosts in blocks; and uneven hosts in any order."""
    scattered = random.Random(size).choices(range(size // 2 + 1), k=size)
    return [[0] * size, range(size), [rank // 4 for rank in range(size)], scattered]


@each_algorithm
def test_proved_for_1_to_17_ranks_and_for_33(algorithm):
    for size in *range(1, 18), 33:
        # Small sizes take every placement, and the larger take them in turn.
        for index, host_ids in enumerate(placements(size)):
            if size <= 9 or index == size % 4:
                check(algorithm, Topology(host_ids), root=(size + index) // 3 % size)


@each_algorithm
def test_proved_for_every_root_of_uneven_hosts(algorithm):
    for root in range(6 if algorithm.collective in ROOTED else 1):
        check(algorithm, Topology("abacab"), root)


@pytest.mark.parametrize("name", ["two_level", "two_level_leader"])
@pytest.mark.parametrize("n_hosts", [8, 9, 11, 16])
def test_two_levels_with_many_hosts_and_several_rings(name, n_hosts):
    check(find("all_reduce", name, "test"), Topology([*range(n_hosts)] * 2 + [3]))


@pytest.mark.slow
@each_algorithm
def test_proved_for_every_placement(algorithm):
    for size in range(1, 34):
        for host_ids in placements(size):
            for root in {0, size - 1} if algorithm.collective in ROOTED else {0}:
                check(algorithm, Topology(host_ids), root)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_some_algorithm_meets_every_demand(collective):
    offered = [a for a in BUILT_IN if a.collective == collective]
    assert any(a.rank_order and a.compute_once and a.ragged for a in offered)


@pytest.mark.parametrize(
    ("name", "n_rounds", "buffers_sent", "buffers_across"),
    [
        ("ring", 30, 30, 7.5),
        ("direct", 1, 240, 192),
        ("direct_scatter", 2, 30, 24),
        ("star", 2, 30, 24),
        ("recursive_doubling", 4, 64, 32),
        ("halving_doubling", 8, 30, 6),
        ("tree", 6, 30, 6),
        ("two_level", 4, 30, 6),
        ("two_level_leader", 3, 36, 12),
    ],
)
def test_all_reduce_traffic_on_4_interleaved_hosts(name, n_rounds, buffers_sent, buffers_across):
    topology = Topology("abcd" * 4)
    schedules = [find("all_reduce", name, "test").schedule(rank, topology) for rank in range(16)]
    sends = [
        (index, step.source.count / schedule.n_chunks, topology.link_kind(rank, step.peer))
        for rank, schedule in enumerate(schedules)
        for index, steps in enumerate(schedule.rounds)
        for step in steps
        if isinstance(step, Send)
    ]
    assert len({index for index, _, _ in sends}) == n_rounds
    assert sum(share for _, share, _ in sends) == buffers_sent
    assert sum(share for _, share, kind in sends if kind == "network") == buffers_across
