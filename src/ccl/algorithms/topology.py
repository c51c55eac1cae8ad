"""Which ranks share a host, and the ring and the trees that follow from that."""

import collections
import functools
import itertools
import operator
from array import array
from collections.abc import Hashable, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ccl.errors import ArgumentError, show

LinkKind = Literal["shm", "tcp", "network"]


class TreeNode(NamedTuple):
    """One member's neighbours in a tree.

    Example:
        >>> from ccl.algorithms import Topology
        >>> Topology("aaaa").trees(2)[0]
        TreeNode(parent=0, children=(1, 3))
    """

    parent: int | None
    """The member above this one, or None at the root."""
    children: tuple[int, ...]
    """The members below this one."""


@dataclass(frozen=True, init=False, repr=False)
class Topology:
    """Which ranks share a host, and the ring and the trees that follow from that.

    `comm.topology` is a communicator's own. It is immutable, and the same on all ranks. Make one
    yourself to check an algorithm on a cluster that you do not have.

    Args:
        host_ids: One hashable entry for each rank, equal for the ranks of one host. A string will
            do: "aabb" is two hosts of two ranks.

    Raises:
        ArgumentError: `host_ids` is empty, or `ranks_per_core` is not above 0. The methods raise
            it for a rank that does not exist.

    Example:
        >>> from ccl.algorithms import Topology
        >>> topology = Topology("abab")
        >>> topology.hosts, topology.ring
        (((0, 2), (1, 3)), (0, 2, 1, 3))
        >>> topology.successor(2), topology.link_kind(2, 1)
        (1, 'network')
    """

    size: int
    """The number of ranks."""
    ranks_per_core: float
    """Above 1, ranks take turns on the cores of the most crowded machine."""
    network_only: bool
    """Whether shared memory is out of use, so that even the ranks of one host talk by TCP."""
    n_hosts: int
    """The number of hosts."""
    _placement: bytes
    _hosts_by_rank: Sequence[int] = field(compare=False)
    _ring: Sequence[int] = field(compare=False)
    _positions: Sequence[int] = field(compare=False)
    _host_starts: Sequence[int] = field(compare=False)  # Positions on the ring, and its end.

    def __init__(
        self, host_ids: Sequence[Hashable], ranks_per_core: float = 1.0, network_only: bool = False
    ) -> None:
        if not isinstance(host_ids, Sized) or len(host_ids) == 0:
            given = "empty" if isinstance(host_ids, Sized) else show(host_ids)
            raise ArgumentError(
                f"Topology: host_ids is {given}, expected one entry per rank, as 'aaaa' for four "
                "ranks on one host"
            )
        if not 0 < ranks_per_core < float("inf"):
            raise ArgumentError(f"Topology: ranks_per_core={ranks_per_core!r}, expected above 0")
        numbers = dict(zip(dict.fromkeys(host_ids), itertools.count()))
        hosts_by_rank = array("i", map(numbers.__getitem__, host_ids))
        ring = array("i", sorted(range(len(host_ids)), key=hosts_by_rank.__getitem__))
        host_sizes = collections.Counter(hosts_by_rank).values()
        vars(self).update(
            size=len(ring),
            ranks_per_core=float(ranks_per_core),
            network_only=network_only,
            n_hosts=len(numbers),
            _placement=hosts_by_rank.tobytes(),
            _hosts_by_rank=hosts_by_rank,
            _ring=ring,
            _positions=array("i", sorted(range(len(ring)), key=ring.__getitem__)),
            _host_starts=array("i", itertools.accumulate(host_sizes, initial=0)),
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of every release have these three."""
        fields = state["_hosts_by_rank"], state["ranks_per_core"], state["network_only"]
        vars(self).update(vars(Topology(*fields)))

    def __repr__(self) -> str:
        return (
            f"Topology(size={self.size}, hosts={show(self.hosts)}, "
            f"ranks_per_core={self.ranks_per_core}, network_only={self.network_only})"
        )

    @functools.cached_property
    def hosts(self) -> tuple[tuple[int, ...], ...]:
        """The ranks of each host. Hosts are numbered in the order of their lowest ranks."""
        return tuple(map(self.ranks_of, range(self.n_hosts)))

    @functools.cached_property
    def ring(self) -> tuple[int, ...]:
        """All ranks, in an order that enters and leaves each host once."""
        return tuple(self._ring)

    @functools.cached_property
    def host_sizes(self) -> range:
        """The range from the number of ranks on the smallest host to that on the largest."""
        sizes = set(map(operator.sub, self._host_starts[1:], self._host_starts))
        return range(min(sizes), max(sizes) + 1)

    def ranks_of(self, host: int) -> tuple[int, ...]:
        """The ranks of one host: `hosts[host]`, without building all of `hosts`."""
        return tuple(self._ring[self._host_starts[host] : self._host_starts[host + 1]])

    def rank_at(self, position: int) -> int:
        """The rank at one place on the ring: `ring[position]`, without building all of `ring`."""
        return self._ring[position]

    def host_of(self, rank: int) -> int:
        """The index in `hosts` of the rank's host."""
        return self._hosts_by_rank[self._checked(rank)]

    def position(self, rank: int) -> int:
        """The rank's index in `ring`."""
        return self._positions[self._checked(rank)]

    def local_rank(self, rank: int) -> int:
        """The rank's index among those of its host."""
        return self.position(rank) - self._host_starts[self.host_of(rank)]

    def successor(self, rank: int) -> int:
        """The next rank on the ring."""
        return self._ring[(self.position(rank) + 1) % self.size]

    def predecessor(self, rank: int) -> int:
        """The previous rank on the ring."""
        return self._ring[self.position(rank) - 1]

    def link_kind(self, rank: int, peer: int) -> LinkKind:
        """What the cost model takes the link between two ranks to be.

        It is "shm" or "tcp" within a host, and "network" between hosts. For the transport that is
        really in use, ask `Communicator.transport_to`.
        """
        if self.host_of(rank) != self.host_of(peer):
            return "network"
        return "tcp" if self.network_only else "shm"

    def trees(self, rank: int) -> tuple[TreeNode, TreeNode]:
        """The rank's neighbours in the two trees of the double binary tree.

        The trees span hosts. A host's first rank stands for it in one and its last rank in the
        other, with the host's other ranks as further children. On one host, they span its ranks.
        """
        host = self.host_of(rank)
        if self.n_hosts == 1:
            return double_binary_tree(self.size, rank)

        def among_ranks(node: TreeNode, end: int) -> TreeNode:
            if rank != (leader := self.ranks_of(host)[end]):
                return TreeNode(leader, ())
            parent = None if node.parent is None else self.ranks_of(node.parent)[end]
            remote = [self.ranks_of(child)[end] for child in node.children]
            return TreeNode(parent, (*remote, *(r for r in self.ranks_of(host) if r != rank)))

        first, second = double_binary_tree(self.n_hosts, host)
        return among_ranks(first, 0), among_ranks(second, -1)

    def _checked(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise ArgumentError(f"topology: rank={rank!r}, expected 0..{self.size - 1}")
        return rank


def double_binary_tree(n_members: int, member: int) -> tuple[TreeNode, TreeNode]:
    """Find a member's neighbours in each tree of NCCL's double binary tree.

    The inner nodes of one tree are leaves in the other, so that each can carry half of the data.
    Members are numbered from 0. `Topology.trees` applies this to hosts and their ranks.

    Raises:
        ArgumentError: `member` is not in `range(n_members)`.

    Example:
        >>> from ccl.algorithms import double_binary_tree
        >>> double_binary_tree(4, 2)
        (TreeNode(parent=0, children=(1, 3)), TreeNode(parent=1, children=()))
    """
    if not 0 <= member < n_members:
        raise ArgumentError(f"double_binary_tree: member={member!r}, expected 0..{n_members - 1}")
    # The second tree is the first under other labels: shifted for an odd count, else mirrored.
    sign, offset = (1, 1) if n_members % 2 else (-1, -1)
    twin = _binary_tree(n_members, sign * (member - offset) % n_members)
    parent = None if twin.parent is None else (sign * twin.parent + offset) % n_members
    children = tuple((sign * child + offset) % n_members for child in twin.children)
    return _binary_tree(n_members, member), TreeNode(parent, children)


def _binary_tree(n_members: int, member: int) -> TreeNode:
    """The in-order tree under member 0, in which a member's lowest set bit gives its height."""
    if member == 0:
        return TreeNode(None, (floor_power_of_two(n_members - 1),) if n_members > 1 else ())
    bit = member & -member
    parent = member - bit if member & 2 * bit or member + bit >= n_members else member + bit
    children = [member - bit // 2] if bit > 1 else []
    if room := min(bit // 2, n_members - 1 - member):
        children.append(member + floor_power_of_two(room))
    return TreeNode(parent, tuple(children))


def floor_power_of_two(number: int) -> int:
    """The largest power of two that is not above `number`."""
    return 1 << number.bit_length() - 1
