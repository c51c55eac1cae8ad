import subprocess
import sys

import pytest

from ccl.algorithms import Topology
from ccl.algorithms.catalog import BUILT_IN, find
from ccl.algorithms.collectives import COLLECTIVES, chunk_counts
from ccl.algorithms.cost import Figures, LinkFigures, profile
from ccl.algorithms.model import MAX_TILED_BYTES, Model
from ccl.algorithms.selection import Selector, check_settings
from ccl.errors import ArgumentError

KIB, MIB = 1 << 10, 1 << 20


def blocks(n_hosts, ranks_per_host, **options):
    return Topology([h for h in range(n_hosts) for _ in range(ranks_per_host)], **options)


def modelled_us(collective, name, topology, nbytes, **figures):
    model = Model(topology, Figures(**figures))
    return model.estimate_exactly(find(collective, name, "test"), nbytes).time_us


@pytest.mark.parametrize("host_ids", ["a", "aaa", "abacabcaabd"])
def test_all_ranks_choose_alike_whatever_they_were_asked_before(host_ids):
    topology = Topology(host_ids, 1.5)
    calls = [(c, nbytes) for c in COLLECTIVES for nbytes in (0, 9000, 9001, 3 * MIB, 1 << 33)]
    answers = []
    for rank in range(topology.size):
        selector = Selector(topology, rank)
        choices = {call: selector.choose(*call) for call in calls[:: 1 if rank % 2 else -1]}
        assert all(all(choice.schedule.rounds) for choice in choices.values())
        answers.append({call: choice._replace(schedule=None) for call, choice in choices.items()})
    assert all(answer == answers[0] for answer in answers)


@pytest.mark.parametrize(
    ("topology", "nbytes", "expected"),
    [
        (blocks(1, 2), 8, "direct"),
        (blocks(1, 2), MIB, "direct_scatter"),
        (blocks(1, 32), 8, "recursive_doubling"),
        (blocks(1, 32, ranks_per_core=16), 8, "star"),
        (blocks(4, 2, ranks_per_core=4), 8, "two_level_leader"),
        (blocks(4, 2, ranks_per_core=4), 64 * MIB, "two_level"),
    ],
)
def test_all_reduce_suits_the_size_and_the_cluster(topology, nbytes, expected):
    assert Selector(topology, 0).choose("all_reduce", nbytes).algorithm == expected


def test_model_gives_the_textbook_times_where_the_network_is_all_that_counts():
    def time_us(collective, name, nbytes, network):
        return modelled_us(collective, name, blocks(16, 1), nbytes, network=network)

    far, thin = LinkFigures(1e5, 3), LinkFigures(30, 1e-3)  # The second takes 1 us for a byte.
    for collective, name, n_flights, buffers in [
        ("all_reduce", "ring", 30, 30 / 16),
        ("all_reduce", "halving_doubling", 8, 30 / 16),
        ("all_reduce", "recursive_doubling", 4, 4),
        ("all_reduce", "direct", 1, 15),
        ("all_gather", "bruck", 4, 15 / 16),
        ("broadcast", "tree", 4, 4),
    ]:
        assert time_us(collective, name, 0, far) == pytest.approx(n_flights * 1e5, rel=0.01)
        assert time_us(collective, name, MIB, thin) == pytest.approx(buffers * MIB, rel=0.01)
    assert time_us("broadcast", "ring", 0, far) == pytest.approx(15e5, rel=0.01)
    assert time_us("broadcast", "ring", 1 << 30, thin) == pytest.approx(1 << 30, rel=0.01)


def test_model_knows_that_a_ring_meets_the_network_only_between_hosts():
    time_us = modelled_us("all_reduce", "ring", blocks(8, 8), 0, network=LinkFigures(1e5, 3))
    assert time_us == pytest.approx(2 * 63 / 8 * 1e5, rel=0.01)


def test_model_knows_that_ranks_share_a_port_unless_on_a_mesh():
    def time_us(**figures):
        return modelled_us("all_to_all", "direct", blocks(2, 4), MIB, **figures)

    thin = LinkFigures(30, 1e-3)
    assert time_us(network=thin) == pytest.approx(4 * time_us(network=thin, mesh=True), rel=0.01)


@pytest.mark.parametrize("topology", [blocks(1, 37), blocks(13, 3), Topology("abbbbbbbbbcdcdcde")])
def test_tiles_keep_every_rank_within_the_bound_on_memory(topology):
    for algorithm in BUILT_IN:
        collective, root = algorithm.collective, 2
        selector = Selector(topology, 0, algorithm=f"{collective}:{algorithm.name}")
        tile_bytes = selector.choose(collective, 1 << 36, root=root).tile_bytes
        assert tile_bytes > 0 == tile_bytes % 64
        for rank in range(topology.size):
            schedule = algorithm.schedule(rank, topology, root)
            counts = chunk_counts(collective, topology.size, schedule.n_chunks, rank, root)
            assert (sum(counts) + len(schedule.scratch)) * tile_bytes <= MAX_TILED_BYTES, algorithm


@pytest.mark.parametrize("name", ["ring", "direct_scatter", "halving_doubling", "two_level"])
def test_a_sample_of_ranks_stands_for_all(name):
    arguments = find("all_reduce", name, "test"), blocks(8, 4), Figures()
    sampled, whole = profile(*arguments), profile(*arguments, every_rank=True)
    assert sampled.first_tile == pytest.approx(whole.first_tile, rel=0.05)


def test_setting_forces_in_general_and_by_collective():
    selector = Selector(blocks(1, 4), 1, algorithm="ring;all_reduce:tree;scan:auto")
    chosen = {collective: selector.choose(collective, 8).algorithm for collective in COLLECTIVES}
    automatic = Selector(blocks(1, 4), 1)
    assert (chosen["all_reduce"], chosen["broadcast"]) == ("tree", "ring")
    for collective in ("scan", "gather"):
        assert chosen[collective] == automatic.choose(collective, 8).algorithm != "ring"


def test_each_root_has_its_schedule():
    selector = Selector(blocks(1, 3), 1, algorithm="direct")
    steps = [str(selector.choose("reduce", 8, root=r).schedule.rounds[0][0]) for r in (0, 2)]
    assert steps == ["send input[0] to rank 0", "send input[0] to rank 2"]


def test_settings_as_people_type_them_agree():
    clean = check_settings("halving_doubling;reduce_scatter:ring", None)
    assert check_settings(" ReduceScatter : Ring ; Halving-Doubling; ", " ") == clean
    assert check_settings("ring", None) != clean
    assert check_settings("AUTO", None) == check_settings(None, None)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rign", "no algorithm 'rign'; there are bruck, direct, .*two_level"),
        ("gather:ring", "gather has no algorithm 'ring'; it has direct, tree"),
        ("all_reduc:ring", "no collective 'all_reduc'; there are all_reduce, "),
        ("all_reduce:", "no algorithm ''"),
        ("ring;tree", "both for every collective"),
    ],
)
def test_bad_settings_list_what_is_known(setting, message):
    with pytest.raises(ArgumentError, match=message):
        check_settings(setting, None)


@pytest.mark.parametrize("claim", ["rank_order", "compute_once", "ragged"])
@pytest.mark.parametrize("topology", [blocks(1, 8), blocks(4, 4), blocks(1, 300)])
def test_the_choice_makes_the_claim_that_the_call_needs(claim, topology):
    selector = Selector(topology, 1)
    for collective in ("all_reduce", "reduce", "reduce_scatter", "scan", "all_to_all"):
        for nbytes in (0, 64 * MIB):
            name = selector.choose(collective, nbytes, **{claim: True}).algorithm
            assert getattr(find(collective, name, "test"), claim)


def test_a_forced_algorithm_that_cannot_serve():
    selector = Selector(blocks(1, 4), 0, algorithm="recursive_doubling;all_to_all:bruck")
    assert selector.choose("all_reduce", 8, compute_once=True).algorithm != "recursive_doubling"
    assert selector.choose("all_to_all", 0, ragged=True).algorithm != "bruck"
    assert selector.choose("barrier", 0, rank_order=True).algorithm == "recursive_doubling"
    with pytest.raises(ArgumentError, match=r"rank order.* force direct or direct_scatter or star"):
        selector.choose("all_reduce", 8, rank_order=True)


@pytest.mark.parametrize(
    ("topology", "nbytes", "limits", "expected"),
    [
        (blocks(2, 1), 64 * MIB, {}, 4),
        (blocks(2, 1), 64 * MIB, {"max_channels": 2}, 2),
        (blocks(2, 1), 64 * MIB, {"min_channels": 8}, 8),
        (blocks(2, 1), KIB, {"min_channels": 8}, 1),
        (blocks(2, 1, ranks_per_core=2), 64 * MIB, {}, 1),
        (blocks(1, 2), 64 * MIB, {"min_channels": 8}, 1),
        (blocks(1, 2, network_only=True), 64 * MIB, {}, 1),
        (blocks(1, 2, network_only=True), 64 * MIB, {"min_channels": 3}, 3),
    ],
)
def test_channels(topology, nbytes, limits, expected):
    assert Selector(topology, 0, **limits).choose("all_reduce", nbytes).channels == expected


def test_built_in_names_import_nothing_slow():
    program = """
import sys
from ccl.algorithms.selection import Selector, Topology, check_settings
check_settings("ring", None)
Selector(Topology("aab"), 0, algorithm="ring").choose("barrier", 0)
print({"importlib.metadata", "numpy", "ccl.algorithms.checker"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
