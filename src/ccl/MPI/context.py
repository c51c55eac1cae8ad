"""What the handles of one communicator share, and the engine's calls under MPI's names."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any, NoReturn, cast

from ccl.comm.communicator import Communicator
from ccl.comm.layering import as_bytes, as_elements, make_raw
from ccl.errors import show
from ccl.MPI import constants
from ccl.MPI.errors import MpiError, refuse
from ccl.MPI.handles import Handle
from ccl.MPI.info import ERRORS_RETURN, Errhandler
from ccl.MPI.translation import MpiEvents

_OF = Communicator


class Calls(Communicator):
    """Errors show these names, and ranks must agree on them."""

    __slots__ = ()

    Send = as_bytes("Send", _OF.send)
    Recv = as_bytes("Recv", _OF.recv)
    Sendrecv = as_bytes("Sendrecv", _OF.sendrecv)
    Probe = as_bytes("Probe", _OF._probe)
    send_pickle = as_bytes("send", _OF.send)
    recv_pickle = as_bytes("recv", _OF.recv_array)

    Barrier = as_bytes("Barrier", _OF.barrier)
    Bcast = as_bytes("Bcast", _OF.broadcast)
    Gather = as_bytes("Gather", _OF.gather)
    Gatherv = as_bytes("Gatherv", _OF.gather)
    Scatter = as_bytes("Scatter", _OF.scatter)
    Scatterv = as_bytes("Scatterv", _OF.scatter)
    Allgather = as_bytes("Allgather", _OF.all_gather)
    Allgatherv = as_bytes("Allgatherv", _OF.all_gather)
    Alltoall = as_bytes("Alltoall", _OF.all_to_all)
    Alltoallv = as_bytes("Alltoallv", _OF.all_to_all)
    Alltoallw = as_bytes("Alltoallw", _OF.all_to_all)

    Reduce = as_elements("Reduce", _OF.reduce)
    Allreduce = as_elements("Allreduce", _OF.all_reduce)
    Scan = as_elements("Scan", _OF.scan)
    Reduce_scatter = as_elements("Reduce_scatter", _OF.reduce_scatter)

    # For the ops and datatypes that the engine lacks.
    Reduce_terms = as_bytes("Reduce in Python", _OF.gather)
    Allreduce_terms = as_bytes("Allreduce in Python", _OF.all_gather)
    Scan_terms = as_bytes("Scan in Python", _OF.all_gather)
    Exscan_terms = as_bytes("Exscan in Python", _OF.all_gather)
    Reduce_scatter_terms = as_bytes("Reduce_scatter in Python", _OF.all_gather)

    bcast = as_bytes("bcast", _OF.broadcast_object)
    gather_objects = as_bytes("gather", _OF.gather_object)
    scatter_objects = as_bytes("scatter", _OF.scatter_object)
    allgather = as_bytes("allgather", _OF.all_gather_object)
    alltoall = as_bytes("alltoall", _OF.all_to_all_object)
    reduce_objects = as_bytes("reduce", _OF.gather_object)
    allreduce = as_bytes("allreduce", _OF.all_gather_object)
    allocate_window = as_bytes("Win.Allocate", _OF.all_gather_object)
    scan_objects = as_bytes("scan", _OF.all_gather_object)


@dataclasses.dataclass(eq=False)
class Context:
    """An intercommunicator's `calls` has both sides, which are `local` and `remote`."""

    calls: Calls
    world_ranks: Sequence[int]
    local: range
    remote: range | None = None
    grid: tuple[list[int], list[bool]] | None = None
    name: str = ""
    errhandler: Errhandler = dataclasses.field(default_factory=lambda: ERRORS_RETURN)
    info: dict[str, str] = dataclasses.field(default_factory=dict)
    attributes: dict[int, Any] = dataclasses.field(default_factory=dict)
    send_buffer: object = None
    locks: dict[object, threading.Lock] = dataclasses.field(default_factory=dict)
    private: list[Any] = dataclasses.field(default_factory=list)
    """The handles of the duplicates that mpi4py's own modules ask for."""

    @classmethod
    def of(cls, comm: Communicator, world_ranks: Sequence[int], **fields: Any) -> "Context":
        fields.setdefault("local", range(comm.size))
        title = fields.get("name") or f"the communicator of world ranks {show(list(world_ranks))}"
        return cls(make_raw(comm, Calls, MpiEvents, title), world_ranks, **fields)

    def subgroup(self, ranks: Sequence[int], **fields: Any) -> "Context":
        return Context.of(
            self.calls.subgroup(ranks), [self.world_ranks[r] for r in ranks], **fields
        )

    def ranks_of(self, world_ranks: Sequence[int]) -> list[int]:
        own = {world_rank: rank for rank, world_rank in enumerate(self.world_ranks)}
        if not own.keys() >= set(world_ranks):
            raise MpiError(constants.ERR_GROUP, "the group has ranks that the communicator lacks")
        return [own[world_rank] for world_rank in world_ranks]


class _NoCalls:
    def __getattr__(self, name: str) -> NoReturn:
        text = "this communicator is null, or was freed, or MPI is not initialized"
        raise MpiError(constants.ERR_COMM, text)


class _NotBetweenGroups:
    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"this form of {name} on an intercommunicator")


class CommHandle(Handle):
    """The base of `Comm`. It keeps copies of what each call needs from its context, for speed."""

    _null_error = constants.ERR_COMM
    _calls = _collectives = cast(Calls, _NoCalls())
    _rank = _size = 1
    _remote: range | None = None

    def _bind(self, state: Context | None) -> None:
        self._state, self._remote = state, state.remote if state else None
        self._calls = self._collectives = state.calls if state else CommHandle._calls
        if state:
            self._rank, self._size = state.calls.rank - state.local.start, len(state.local)
        if self._remote:
            self._collectives = cast(Calls, _NotBetweenGroups())

    @property
    def _context(self) -> Context:
        context: Context = self._live()
        return context

    def _across(self, rank: int) -> int:
        """The engine's number for a rank on the other side of an intercommunicator."""
        assert self._remote
        if rank >= len(self._remote):
            text = f"rank {rank}, expected one of the remote group's {len(self._remote)}"
            raise MpiError(constants.ERR_RANK, text)
        return rank if rank < 0 else self._remote[rank]


WORLD = CommHandle()
"""Null until MPI is initialized, and once it is finalized."""
