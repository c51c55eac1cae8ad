"""`MPI.Win`, on a window of bytes. Each call ends before it returns, so epochs need no record."""

import dataclasses
import operator
import sys
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy import ndarray

from ccl import exiting
from ccl._os import Exporter
from ccl.comm.layering import as_bytes, window_of_bytes
from ccl.comm.window import Window
from ccl.log import logger
from ccl.MPI import constants
from ccl.MPI.comms import COMM_SELF, Comm
from ccl.MPI.constants import PROC_NULL
from ccl.MPI.context import Context
from ccl.MPI.datatypes import Datatype
from ccl.MPI.errors import MpiError, lacking, refuse
from ccl.MPI.groups import Group
from ccl.MPI.handles import Handle, predefined
from ccl.MPI.info import INFO_NULL, Errhandler, Info
from ccl.MPI.layouts import Array, Layout
from ccl.MPI.locks import Locks
from ccl.MPI.memory import buffer
from ccl.MPI.ops import NO_OP, SUM, Op
from ccl.MPI.requests import Request, completed
from ccl.MPI.specs import Block, block_of
from ccl.MPI.translation import translating


class _Calls(Window):
    __slots__ = ()
    Put = as_bytes("Put", Window.put)
    Get = as_bytes("Get", Window.get)
    Add = as_bytes("Fetch_and_op", Window.fetch_add)
    Flush = as_bytes("Flush", Window.flush)


@dataclasses.dataclass(eq=False)
class _State:
    context: Context
    """Its own, since the program may free the communicator first."""
    calls: _Calls
    locks: Locks
    units_bytes: list[int]
    flavor: int
    held: dict[int, bool | None] = dataclasses.field(default_factory=dict)
    """Whether each lock of this rank's is exclusive; None if taken with MODE_NOCHECK."""

    def free(self) -> None:
        del _open[self]
        with translating():
            self.calls.close()
            self.locks.table.close()
            self.context.calls.close()


_open: dict[_State, None] = {}


def free_all() -> None:
    """Free the windows that span hosts, which waits: a rank there may still need this one's."""
    for state in list(_open):
        if any(state.calls.view(rank) is None for rank in state.context.local):
            state.free()


class Win(Handle, Exporter):
    _null_error = constants.ERR_WIN

    @classmethod
    def Allocate(
        cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF
    ) -> Self:
        return cls._allocate(size, disp_unit, comm, constants.WIN_FLAVOR_ALLOCATE)

    @classmethod
    def Allocate_shared(
        cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF
    ) -> Self:
        win = cls._allocate(size, disp_unit, comm, constants.WIN_FLAVOR_SHARED)
        if any(win._state.calls.view(rank) is None for rank in range(comm.size)):
            win.Free()
            remedy = "use comm.Split_type(MPI.COMM_TYPE_SHARED), and leave CCL_TRANSPORT unset"
            raise MpiError(constants.ERR_RMA_SHARED, f"the ranks do not all share memory; {remedy}")
        return win

    @classmethod
    def _allocate(cls, size: int, disp_unit: int, comm: Comm, flavor: int) -> Self:
        if (disp_unit := operator.index(disp_unit)) < 1:
            raise MpiError(constants.ERR_DISP, f"disp_unit={disp_unit}, expected 1 or more")
        units_bytes = comm._collectives.allocate_window(disp_unit)
        context = comm._context.subgroup(range(comm.size))
        with translating():
            is_shared = flavor == constants.WIN_FLAVOR_SHARED
            calls = window_of_bytes(context.calls, size, _Calls, is_contiguous=is_shared)
            state = _State(context, calls, Locks(context.calls), units_bytes, flavor)
        _open[state] = None
        exiting.at_exit(_free_at_exit)
        return cls._of(state)

    Create = Create_dynamic = lacking("windows on the program's own memory (use Win.Allocate)")

    def Free(self) -> None:
        state = self._live()
        self._bind(None)
        state.free()

    # ---- What it is ----

    def Shared_query(self, rank: int) -> tuple[buffer, int]:
        """The buffer is empty for a rank whose memory cannot be reached."""
        state = self._live()
        if rank == PROC_NULL:
            views = map(state.calls.view, state.context.local)
            rank = next((n for n, view in enumerate(views) if view is not None and view.size), 0)
        unit_bytes = self._unit_bytes(rank)
        return buffer(state.calls.view(rank)), unit_bytes

    def tomemory(self) -> buffer:
        return buffer(self._live().calls.local)

    def Get_attr(self, keyval: int) -> Any:
        keyvals = constants.WIN_BASE, constants.WIN_SIZE, constants.WIN_DISP_UNIT
        values = dict(zip(keyvals, self.attrs, strict=True))
        values |= {constants.WIN_CREATE_FLAVOR: self.flavor, constants.WIN_MODEL: self.model}
        return values.get(keyval)

    @property
    def attrs(self) -> tuple[int, int, int]:
        memory = self.tomemory()
        return memory.address, memory.size, self._unit_bytes(self.group_rank)

    def Get_group(self) -> Group:
        return Group._with(self._live().context.world_ranks)

    def Get_name(self) -> str:
        return str(self._live().context.name)

    def Set_name(self, name: str) -> None:
        self._live().context.name = name

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(self._live().context.errhandler)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        self._live().context.errhandler = Errhandler(errhandler)

    group, name = property(Get_group), property(Get_name, Set_name)
    group_rank = property(lambda self: self._live().context.calls.rank)
    group_size = property(lambda self: self._live().context.calls.size)
    flavor, model = property(lambda self: self._live().flavor), constants.WIN_UNIFIED

    # ---- Data ----

    def Put(self, origin: Any, target_rank: int, target: Any = None) -> None:
        put = self._live().calls.Put
        if type(origin) is ndarray and (target is None or type(target) is int):
            put(origin, target_rank, (target or 0) * self._unit_bytes(target_rank))
        elif target_rank != PROC_NULL:
            block = block_of(origin, False)
            layout, _ = self._place(block, target_rank, target)
            for offset_bytes, piece in _pieces(layout, block.part.packed()):
                put(piece, target_rank, offset_bytes)

    def Get(self, origin: Any, target_rank: int, target: Any = None) -> None:
        get = self._live().calls.Get
        if type(origin) is ndarray and (target is None or type(target) is int):
            get(origin, target_rank, (target or 0) * self._unit_bytes(target_rank))
        elif target_rank != PROC_NULL:
            block = block_of(origin, True)
            layout, _ = self._place(block, target_rank, target, may_be_shorter=True)
            packed, then = block.part.staged()
            for offset_bytes, piece in _pieces(layout, packed[: layout.nbytes]):
                get(piece, target_rank, offset_bytes)
            if then:
                then(None)

    def Fetch_and_op(
        self, origin: Any, result: Any, target_rank: int, target_disp: int = 0, op: Op = SUM
    ) -> None:
        self._add(origin, result, target_rank, target_disp, op, most_elems=1)

    def Get_accumulate(
        self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM
    ) -> None:
        self._add(origin, result, target_rank, target, op)

    def Accumulate(self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM) -> None:
        self._add(origin, None, target_rank, target, op)

    def Rput(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        self.Put(origin, target_rank, target)
        return completed()

    def Rget(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        self.Get(origin, target_rank, target)
        return completed()

    Get_info = Set_info = Attach = Detach = lacking("hints and attached memory on a window")
    Set_attr = Delete_attr = Create_keyval = Free_keyval = lacking("attributes on a window")
    Create_errhandler = Call_errhandler = lacking("error handlers of the program's own")
    Raccumulate = Rget_accumulate = lacking("accumulating with a request")
    Compare_and_swap = lacking("Win.Compare_and_swap")

    def _add(
        self,
        origin: Any,
        result: Any,
        rank: int,
        target: Any,
        op: Op,
        most_elems: int | None = None,
    ) -> None:
        add = self._live().calls.Add
        if rank == PROC_NULL:
            return
        fetched = None if result is None else block_of(result, True)
        block = fetched if fetched and op == NO_OP else block_of(origin, False)
        layout, datatype = self._place(block, rank, target)
        dtype = datatype._map.element
        if op not in (SUM, NO_OP) or dtype is None or dtype.kind not in "iu" or dtype.itemsize < 4:
            refuse("atomic ops on a window, but for SUM and NO_OP on integers of 32 or 64 bits")
        if fetched and fetched.datatype._map.element != dtype:
            raise MpiError(constants.ERR_TYPE, f"the result must be of {dtype}, like the target")
        old_values = [
            add(
                0 if op == NO_OP else value,
                rank,
                offset_bytes + index * dtype.itemsize,
                dtype=dtype,
            )
            for offset_bytes, piece in _pieces(layout, block.part.packed())
            for index, value in enumerate(piece.view(dtype)[:most_elems].tolist())
        ]
        if fetched:
            fetched.part.store(np.array(old_values, dtype).view(np.uint8))

    def _unit_bytes(self, rank: int) -> int:
        units_bytes: list[int] = self._state.units_bytes
        if 0 <= rank < len(units_bytes):
            return units_bytes[rank]
        if rank == PROC_NULL:
            return 0
        raise MpiError(constants.ERR_RANK, f"rank={rank}, expected one of {len(units_bytes)}")

    def _place(
        self, origin: Block, rank: int, target: Any, may_be_shorter: bool = False
    ) -> tuple[Layout, Datatype]:
        """`target` is a displacement, or a list of that, a count and a datatype."""
        if not isinstance(target, (list, tuple)):
            if target is not None and not hasattr(target, "__index__"):
                raise ValueError(f"target={target!r}, expected a displacement, or a list with one")
            target = [target or 0]
        if len(target) > 3:
            raise ValueError(f"target is a list of {len(target)} items, expected 3 at most")
        defaults: list[Any] = [0, origin.count, origin.datatype]
        disp, count, datatype = list(target) + defaults[len(target) :]
        layout = datatype._map.layout.repeated(operator.index(count), datatype._map.extent)
        spare_bytes = origin.part.layout.nbytes - layout.nbytes
        if spare_bytes < 0 or (spare_bytes and not may_be_shorter):
            text = (
                f"the origin has {origin.part.layout.nbytes} bytes, and the target {layout.nbytes}"
            )
            raise MpiError(constants.ERR_TYPE, f"{text}; check their counts and datatypes")
        return layout.shifted(operator.index(disp) * self._unit_bytes(rank)), datatype

    # ---- Synchronisation ----

    def Fence(self, assertion: int = 0) -> None:
        self._live().calls.fence()

    def Lock(
        self, rank: int, lock_type: int = constants.LOCK_EXCLUSIVE, assertion: int = 0
    ) -> None:
        state = self._live()
        if not self._unit_bytes(rank):
            return
        if rank in state.held:
            raise MpiError(
                constants.ERR_RMA_SYNC, f"rank {rank} is locked already; Unlock it first"
            )
        if lock_type not in (constants.LOCK_EXCLUSIVE, constants.LOCK_SHARED):
            text = f"lock_type={lock_type}, expected LOCK_EXCLUSIVE or LOCK_SHARED"
            raise MpiError(constants.ERR_ARG, text)
        if assertion & constants.MODE_NOCHECK:
            state.held[rank] = None
        else:
            state.locks.acquire(rank, lock_type == constants.LOCK_EXCLUSIVE)
            state.held[rank] = lock_type == constants.LOCK_EXCLUSIVE

    def Unlock(self, rank: int) -> None:
        state = self._live()
        if not self._unit_bytes(rank):
            return
        if rank not in state.held:
            raise MpiError(constants.ERR_RMA_SYNC, f"rank {rank} is not locked; Lock it first")
        state.calls.Flush(rank)
        if (is_exclusive := state.held.pop(rank)) is not None:
            state.locks.release(rank, is_exclusive)

    def Lock_all(self, assertion: int = 0) -> None:
        for rank in range(self.group_size):
            self.Lock(rank, constants.LOCK_SHARED, assertion)

    def Unlock_all(self) -> None:
        for rank in range(self.group_size):
            self.Unlock(rank)

    def Flush(self, rank: int) -> None:
        self._live().calls.Flush(rank)

    def Flush_all(self) -> None:
        for rank in range(self.group_size):
            self.Flush(rank)

    def Sync(self) -> None:
        """Any access orders this rank's loads and stores."""
        self._live().calls.Put(b"", self.group_rank)

    def Flush_local(self, rank: int) -> None:
        self._live()

    def Flush_local_all(self) -> None:
        self._live()

    Start = Complete = Post = Wait = Test = lacking("Post, Start, Complete and Wait on a window")


WIN_NULL = predefined("WIN_NULL", Win())


def _pieces(layout: Layout, packed: Array) -> Iterator[tuple[int, Array]]:
    """Each stretch of the layout's bytes, with its offset and its share of `packed`."""
    if layout.is_dense:
        yield layout.offset_bytes, packed
        return
    starts, unit_bytes = layout.starts(), layout.unit_bytes
    firsts = np.flatnonzero(np.diff(starts) != unit_bytes) + 1
    pieces = np.split(packed, firsts * unit_bytes)
    yield from zip(starts[[0, *firsts]].tolist(), pieces, strict=True)


def _free_at_exit() -> None:
    if not hasattr(sys, "last_value"):
        try:
            free_all()
        except MpiError as error:
            logger.warning("a window was never freed, and has failed: %s", error)
