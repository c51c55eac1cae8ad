import dataclasses
import pickle
from pathlib import Path

import pytest

from ccl.algorithms import Topology, TreeNode, double_binary_tree
from ccl.errors import ArgumentError


def test_trees_are_nccls():
    lines = (Path(__file__).parent / "nccl_trees.txt").read_text().splitlines()[2:]
    assert len(lines) == 44
    for n_members, tree, *entries in map(str.split, lines):
        assert len(entries) == int(n_members)
        for member, entry in enumerate(entries):
            parent, children = entry.split(":")
            expected = TreeNode(
                None if parent == "-" else int(parent),
                tuple(int(child) for child in children.split(",") if child),
            )
            assert double_binary_tree(int(n_members), member)[int(tree)] == expected


def test_hosts_and_ring_with_ranks_in_any_order():
    topology = Topology("zazbab")
    assert topology.hosts == ((0, 2), (1, 4), (3, 5))
    assert topology.ring == (0, 2, 1, 4, 3, 5)
    assert [topology.host_of(rank) for rank in range(6)] == [0, 1, 0, 2, 1, 2]
    assert [topology.local_rank(rank) for rank in range(6)] == [0, 0, 1, 0, 1, 1]
    assert [topology.successor(rank) for rank in range(6)] == [2, 4, 1, 5, 3, 0]
    assert [topology.predecessor(rank) for rank in range(6)] == [5, 2, 0, 4, 1, 3]


def test_link_kinds():
    assert [Topology("aab").link_kind(0, peer) for peer in (1, 2)] == ["shm", "network"]
    assert Topology("aab", network_only=True).link_kind(0, 1) == "tcp"


@pytest.mark.parametrize("host_ids", ["a", "aaaaa", "abcde", "abacabb", "aabbccddee"])
@pytest.mark.parametrize("tree", [0, 1])
def test_trees_span_the_ranks_and_enter_each_host_once(host_ids, tree):
    topology = Topology(host_ids)
    nodes = [topology.trees(rank)[tree] for rank in range(topology.size)]
    reached = [rank for rank, node in enumerate(nodes) if node.parent is None]
    assert len(reached) == 1
    for rank in reached:
        assert all(nodes[child].parent == rank for child in nodes[rank].children)
        reached += nodes[rank].children
    assert sorted(reached) == list(range(topology.size))
    crossings = [r for r in reached[1:] if host_ids[r] != host_ids[nodes[r].parent]]
    assert len(crossings) == len(topology.hosts) - 1


def test_is_an_immutable_value():
    topology = Topology("aab", 1.5)
    assert topology == Topology([7, 7, 3], 1.5) != Topology("aba", 1.5)
    assert pickle.loads(pickle.dumps(topology)).successor(1) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        topology.size = 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Topology([]), "empty, expected one entry per rank"),
        (lambda: Topology("a", float("nan")), "ranks_per_core=nan"),
        (lambda: Topology("ab").successor(-1), r"rank=-1, expected 0\.\.1"),
        (lambda: Topology("ab").trees(2), r"rank=2, expected 0\.\.1"),
        (lambda: double_binary_tree(4, 4), r"member=4, expected 0\.\.3"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


def test_a_pickle_of_the_first_release_opens():
    state = {"size": 3, "hosts": ((0, 2), (1,)), "ranks_per_core": 1.5, "network_only": False}
    state |= {"ring": (0, 2, 1), "_hosts_by_rank": (0, 1, 0), "_positions": (0, 2, 1)}
    old = object.__new__(Topology)
    vars(old).update(state)
    opened = pickle.loads(pickle.dumps(old))
    assert opened == Topology("aba", 1.5) and opened.successor(0) == 2
