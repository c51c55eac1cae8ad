"""Communicators, and the ways to make one from another."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from ccl.comm.layering import close_when_idle
from ccl.engine.sites import call_site, show_call_site
from ccl.MPI import constants
from ccl.MPI.attributes import Attributes
from ccl.MPI.collectives import Collectives
from ccl.MPI.constants import PROC_NULL, ROOT, UNDEFINED
from ccl.MPI.context import WORLD, Context
from ccl.MPI.ending import exit_now
from ccl.MPI.errors import MpiError, lacking, refuse
from ccl.MPI.groups import Group
from ccl.MPI.handles import predefined
from ccl.MPI.info import INFO_NULL, Info
from ccl.MPI.messages import Messages
from ccl.MPI.objects import Combine, Objects, fold, one_for_each
from ccl.MPI.ops import SUM, Op
from ccl.MPI.reductions import Reductions
from ccl.MPI.requests import Request, completed
from ccl.MPI.specs import block_of


class Comm(Attributes, Messages, Collectives, Reductions, Objects):
    def Get_rank(self) -> int:
        self._live()
        return self._rank

    def Get_size(self) -> int:
        self._live()
        return self._size

    def Get_group(self) -> Group:
        return self._group_of(self._context.local)

    def Is_inter(self) -> bool:
        return self._context.remote is not None

    def Is_intra(self) -> bool:
        return not self.Is_inter()

    def Get_topology(self) -> int:
        return constants.CART if self._context.grid else UNDEFINED

    rank, size, group = property(Get_rank), property(Get_size), property(Get_group)
    is_inter, is_intra, topology = property(Is_inter), property(Is_intra), property(Get_topology)
    is_topo = property(lambda self: self.topology != UNDEFINED)

    def _group_of(self, ranks: range) -> Group:
        return Group._with(self._context.world_ranks[ranks.start : ranks.stop])

    def Compare(self, comm: "Comm") -> int:
        if self._context is comm._context:
            return constants.IDENT
        if self._remote != comm._remote:
            return constants.UNEQUAL
        ours, theirs = (Group._with(each._context.world_ranks) for each in (self, comm))
        return max(ours.Compare(theirs), constants.CONGRUENT)

    # ---- Others from this one ----

    def Dup(self, info: Info | None = None) -> Self:
        old = self._context
        kept = {"local": old.local, "remote": old.remote, "grid": old.grid}
        context = old.subgroup(range(len(old.world_ranks)), errhandler=old.errhandler, **kept)
        context.attributes = self._copy_attributes()
        return self._of(context)

    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        return self.Dup(), completed()  # A subgroup waits for nobody.

    Clone, Dup_with_info, Idup_with_info = Dup, Dup, Idup

    def Create(self, group: Group) -> "Intracomm":
        if self._remote:
            refuse("Create on an intercommunicator")
        if group.Get_rank() == UNDEFINED:
            return Intracomm()
        return Intracomm._of(self._context.subgroup(self._context.ranks_of(group._members)))

    def Split(self, color: int = 0, key: int = 0) -> "Intracomm":
        child = self._collectives.split(None if color == UNDEFINED else int(color), int(key))
        if child is None:
            return Intracomm()
        world_ranks = self._context.world_ranks
        return Intracomm._of(
            Context.of(child, [world_ranks[r or 0] for r in child.parent_ranks or ()])
        )

    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> "Intracomm":
        """The only part of the hardware that it tells apart is the host."""
        hosts = self._collectives.topology
        is_by_host = split_type == constants.COMM_TYPE_SHARED or (
            hosts.n_hosts > 1
            if split_type == constants.COMM_TYPE_HW_UNGUIDED
            else split_type != UNDEFINED and info.get("mpi_hw_resource_type") == "mpi_shared_memory"
        )
        return Comm.Split(self, hosts.host_of(self._rank) if is_by_host else UNDEFINED, key)

    # ---- The end ----

    def Free(self) -> None:
        """Calls that are under way go on."""
        context = self._context
        if self.is_predefined:
            raise MpiError(constants.ERR_COMM, "a predefined communicator cannot be freed")
        self._delete_attributes()
        for duplicate in context.private:
            duplicate.Free()
        self._bind(None)
        close_when_idle(context.calls)

    Disconnect = Free

    def Abort(self, errorcode: int = 0) -> NoReturn:
        """The status is never 0, for which a launcher would let the other ranks go on."""
        where = f" at {show_call_site()}" if call_site() else ""
        exit_now(errorcode & 255 or 1, f"rank {WORLD._rank} called Abort({errorcode}){where}")

    @classmethod
    def Get_parent(cls) -> "Intercomm":
        return Intercomm()

    Join = lacking("connecting to other jobs (Join)")
    Revoke = Is_revoked = Get_failed = Ack_failed = lacking("MPI's fault tolerance")
    Agree = Iagree = Shrink = Ishrink = Revoke


class Intracomm(Comm):
    def Create_group(self, group: Group, tag: int = 0) -> "Intracomm":
        return Comm.Create(self, group)

    @classmethod
    def Create_from_group(cls, group: Group, *args: object, **named: object) -> "Intracomm":
        return Comm.Create(COMM_WORLD, group)

    def Create_intercomm(
        self, local_leader: int, peer_comm: "Intracomm", remote_leader: int, tag: int = 0
    ) -> "Intercomm":
        ours, theirs = [*self._context.world_ranks], None
        if self._rank == local_leader:
            theirs = Comm.sendrecv(peer_comm, ours, remote_leader, tag, None, remote_leader, tag)
        theirs = Comm.bcast(self, theirs, local_leader)
        first, second = sorted([ours, theirs])
        sides = range(len(first)), range(len(first), len(first) + len(second))
        local, remote = sides if first is ours else sides[::-1]
        return Intercomm._of(WORLD._context.subgroup(first + second, local=local, remote=remote))

    def Cart_map(self, dims: Sequence[int], periods: object = None) -> int:
        return self._rank if self._rank < math.prod(dims) else UNDEFINED

    def Create_cart(
        self,
        dims: Sequence[int],
        periods: Sequence[bool] | bool | None = None,
        reorder: bool = False,
    ) -> "Cartcomm":
        dims = [int(length) for length in dims]
        wraps = (
            [bool(each) for each in periods]
            if isinstance(periods, Iterable)
            else [bool(periods)] * len(dims)
        )
        if len(wraps) != len(dims):
            raise ValueError(f"got {len(wraps)} periods for {len(dims)} dimensions")
        if not 0 < (size := math.prod(dims)) <= self.size or min(dims, default=1) < 1:
            raise MpiError(constants.ERR_DIMS, f"a grid of {dims} does not fit {self._size} ranks")
        if self._rank >= size:
            return Cartcomm()
        return Cartcomm._of(self._context.subgroup(range(size), grid=(dims, wraps)))

    Create_graph = Graph_map = Create_dist_graph = lacking("graph topologies")
    Create_dist_graph_adjacent = Create_graph

    def Spawn(self, *args: object, **named: object) -> NoReturn:
        text = (
            "ccl's MPI layer lacks starting processes (Spawn). Start a pool of mpi4py.futures as: "
            "ccl run -n 4 --replace mpi4py -m mpi4py.futures script.py"
        )
        if sys._getframe(1).f_globals.get("__name__", "").startswith("mpi4py.futures"):
            exit_now(1, text)  # Its thread would end alone, and the program wait for ever.
        raise NotImplementedError(text)

    Spawn_multiple = Spawn
    Accept = Connect = lacking("connecting to other jobs (ports)")


class Topocomm(Intracomm):
    def __new__(cls, comm: Comm | None = None) -> Self:
        if isinstance(comm, Comm) and comm and not comm.is_topo:
            raise TypeError("expected a communicator with a topology")
        return super().__new__(cls, comm)

    def __getattr__(self, name: str) -> Any:
        if "eighbor_" not in name:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return lacking(f"neighbourhood collectives ({name})")


class Cartcomm(Topocomm):
    """Its ranks lie in the grid in row-major order."""

    def Get_topo(self) -> tuple[list[int], list[bool], list[int]]:
        return self.dims, self.periods, self.Get_coords(self._rank)

    def Get_dim(self) -> int:
        return len(self.dims)

    def Get_coords(self, rank: int) -> list[int]:
        if not 0 <= rank < self.size:
            raise MpiError(
                constants.ERR_RANK, f"rank {rank}, expected one of the grid's {self._size}"
            )
        return [int(at) for at in np.unravel_index(rank, self.dims)]

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        if (rank := self._rank_at(coords)) == PROC_NULL:
            raise MpiError(constants.ERR_ARG, f"{[*coords]} lies outside the grid of {self.dims}")
        return rank

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        before, after = self.coords, self.coords
        before[direction] -= disp
        after[direction] += disp
        return self._rank_at(before), self._rank_at(after)

    def Sub(self, remain_dims: Sequence[bool]) -> "Cartcomm":
        axes = list(zip(remain_dims, *self.topo, strict=True))
        index = tuple(slice(None) if remains else at for remains, _, _, at in axes)
        ranks = np.arange(self._size).reshape(self.dims)[index].ravel().tolist()
        grid = [axis[1] for axis in axes if axis[0]], [axis[2] for axis in axes if axis[0]]
        return Cartcomm._of(self._context.subgroup(ranks, grid=grid))

    def _rank_at(self, coords: Sequence[int]) -> int:
        rank = 0
        for at, length, wraps in zip(coords, self.dims, self.periods, strict=True):
            if not (wraps or 0 <= at < length):
                return PROC_NULL
            rank = rank * length + int(at) % length
        return rank

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)
    dims = property(lambda self: [*self._context.grid[0]])
    periods = property(lambda self: [*self._context.grid[1]])
    coords = property(lambda self: self.Get_coords(self.rank))
    inedges = outedges = property(
        lambda self: [r for n in range(self.dim) for r in self.Shift(n, 1)]
    )
    inoutedges = property(lambda self: (self.inedges, self.outedges))
    indegree = outdegree = property(lambda self: 2 * self.dim)
    degrees = property(lambda self: (self.indegree, self.outdegree))


class Intercomm(Comm):
    """Each of its collectives is an exchange of objects between the two groups."""

    def Get_remote_group(self) -> Group:
        return self._group_of(self._context.remote or range(0))

    def Get_remote_size(self) -> int:
        return len(self._context.remote or ())

    remote_group, remote_size = property(Get_remote_group), property(Get_remote_size)
    Create_from_groups = lacking("Create_from_groups, but has Create_intercomm")

    def Merge(self, high: bool = False) -> Intracomm:
        highs = self._calls.allgather(bool(high))
        return Intracomm._of(
            self._context.subgroup(sorted(range(len(highs)), key=highs.__getitem__))
        )

    def _exchange(self, objs: Iterable[Any] | None) -> list[Any]:
        """One for each remote rank, or None."""
        remote, sent = self._context.remote or range(0), list[object]([None] * self._calls.size)
        sent[remote.start : remote.stop] = one_for_each(objs, len(remote))
        return list(self._calls.alltoall(sent)[remote.start : remote.stop])

    def _is_remote_root(self, root: int) -> bool:
        if root not in (ROOT, PROC_NULL, *range(self.remote_size)):
            raise MpiError(
                constants.ERR_ROOT, f"root={root}, expected ROOT, PROC_NULL or a remote rank"
            )
        return root >= 0

    def alltoall(self, sendobj: Iterable[Any] | None) -> Any:
        return self._exchange(sendobj)

    def allgather(self, sendobj: Any) -> Any:
        return self._exchange([sendobj] * self.remote_size)

    def scatter(self, sendobj: Iterable[Any] | None, root: int = 0) -> Any:
        receives = self._is_remote_root(root)
        arrived = self._exchange(sendobj if root == ROOT else None)
        return arrived[root] if receives else None

    def bcast(self, obj: Any, root: int = 0) -> Any:
        return Intercomm.scatter(self, [obj] * self.remote_size, root)

    def gather(self, sendobj: Any, root: int = 0) -> Any:
        sends = self._is_remote_root(root)
        arrived = self._exchange(
            [sendobj if sends and n == root else None for n in range(self.remote_size)]
        )
        return arrived if root == ROOT else None

    def reduce(self, sendobj: Any, op: Combine = SUM, root: int = 0) -> Any:
        terms = Intercomm.gather(self, sendobj, root)
        return terms and fold(op, terms)

    def allreduce(self, sendobj: Any, op: Combine = SUM) -> Any:
        return fold(op, Intercomm.allgather(self, sendobj))

    def Bcast(self, buf: Any, root: int = 0, _is_async: bool = False) -> None:
        part = block_of(None if root == PROC_NULL else buf, root != ROOT).part
        if (arrived := Intercomm.bcast(self, part.packed(), root)) is not None:
            part.store(arrived)

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, _is_async: bool = False) -> None:
        terms = Intercomm.allgather(self, block_of(sendbuf, False).part.packed())
        received = block_of(recvbuf, True)
        received.part.store(op._fold(terms, received.count, received.datatype))


COMM_NULL = predefined("COMM_NULL", Comm())
COMM_WORLD = predefined("COMM_WORLD", Intracomm())
COMM_SELF = predefined("COMM_SELF", Intracomm())
