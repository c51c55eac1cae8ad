"""The calls that carry pickles. Only ranks that hold the communicator's secret can send one."""

import pickle
import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ccl.comm import collectives, messages, ragged
from ccl.comm.call import Call
from ccl.comm.collectives import checked_root
from ccl.comm.intake import Array
from ccl.comm.messages import NOBODY
from ccl.comm.request import Arguments, Operation, Part, Request
from ccl.engine._engine import Run
from ccl.errors import ArgumentError, UsageError

if TYPE_CHECKING:
    from ccl.comm.core import Core

MAX_OBJECT_BYTES = 2 << 30


def _dumps(obj: object) -> bytes:
    data: bytes
    try:
        try:
            data = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError):  # A lambda, or a local class.
            import cloudpickle

            data = cloudpickle.dumps(obj)
    except MemoryError:
        raise
    except Exception as error:  # An object's own __reduce__ may raise anything.
        raise ArgumentError(
            f"obj={reprlib.repr(obj)} cannot be pickled ({error}); send plain data instead"
        ) from error
    if len(data) > MAX_OBJECT_BYTES:
        raise ArgumentError(
            f"obj pickles to {len(data)} bytes, and the limit is {MAX_OBJECT_BYTES}; "
            "send its bulk as arrays"
        )
    return data


def _loads(core: "Core", name: str, data: bytes | memoryview, sender: int) -> Any:
    try:
        return pickle.loads(data)
    except MemoryError:
        raise
    except Exception as error:  # Not an ArgumentError, which promises that nothing was sent.
        raise UsageError(
            f"rank {core.rank}: {name}: the object from rank {sender} cannot be unpickled "
            f"({type(error).__name__}: {error}); make its class importable here, or send plain "
            "data. The call is over, and the communicator is usable",
            [sender],
        ) from error


def gather_objects(core: "Core", call: Call, obj: object) -> Request:
    """Every rank's object, on the call's root, or everywhere if it has none."""
    mine = np.frombuffer(_dumps(obj), np.uint8)
    first, lengths = ragged.all_gather_counts(core, call, mine.size)
    joined: Array | None = None

    def resolve() -> Part:
        nonlocal joined
        if call.root in (None, core.rank):
            joined = np.empty(lengths.sum(), np.uint8)
        return collectives.gather_part(core, call, mine, joined, tuple(lengths.tolist()), call.root)

    def finish(_: Sequence[Run]) -> list[Any] | None:
        if joined is None:
            return None
        pickles = np.split(joined, lengths.cumsum()[:-1])
        return [_loads(core, call.name, each.data, rank) for rank, each in enumerate(pickles)]

    return Request([first, ragged.deferred(core, call, resolve)], finish=finish)


def _all_gather(core: "Core", args: Arguments) -> Request:
    return gather_objects(core, Call("all_gather_object"), args.x)


def _gather(core: "Core", args: Arguments) -> Request:
    return gather_objects(core, Call("gather_object", root=checked_root(core, args.peer)), args.x)


def _broadcast(core: "Core", args: Arguments) -> Request:
    root = checked_root(core, args.peer)
    data = _dumps(args.x) if root == core.rank else None
    call = Call("broadcast_object", root=root)
    parts, received = ragged.broadcast_bytes(core, call, data, root)

    def finish(_: Sequence[Run]) -> Any:
        return args.x if root == core.rank else _loads(core, call.name, received().data, root)

    return Request(parts, finish=finish)


def _scatter(core: "Core", args: Arguments) -> Request:
    root = checked_root(core, args.peer)
    call, joined, lengths = Call("scatter_object", root=root), None, np.zeros(core.size, np.int64)
    if root == core.rank:
        if not isinstance(args.x, Sequence) or len(args.x) != core.size:
            raise ArgumentError(
                f"objs={reprlib.repr(args.x)}, expected a list of {core.size}, one for each rank"
            )
        pickles = [_dumps(obj) for obj in args.x]
        lengths[:] = [len(data) for data in pickles]
        joined = np.frombuffer(b"".join(pickles), np.uint8)
    received: list[Array] = []

    def resolve() -> Part:
        received.append(np.empty(lengths[core.rank], np.uint8))
        return collectives.scatter_part(core, call, joined, received[0], (*lengths.tolist(),), root)

    first = collectives.broadcast_part(core, call, lengths, root)
    parts = [first, ragged.deferred(core, call, resolve)]
    return Request(parts, finish=lambda _: _loads(core, call.name, received[0].data, root))


def _send(core: "Core", args: Arguments) -> Request:
    if args.peer is NOBODY:
        return Request([])
    data = np.frombuffer(_dumps(args.x), np.uint8)
    return Request([messages.send_part(core, data, args.peer, args.detail, pickled=True)])


def _recv(core: "Core", args: Arguments) -> Request:
    if args.peer is NOBODY:
        return Request([], (None, NOBODY))

    def finish(runs: Sequence[Run]) -> tuple[Any, int]:
        (run,) = runs
        return _loads(core, "recv_object", run.take_bytes(), run.peer), run.peer

    return Request([messages.receive_part(core, None, args.peer, args.detail)], finish=finish)


ALL_GATHER = Operation("all_gather_object", _all_gather, takes_objects=True)
GATHER = Operation("gather_object", _gather, takes_objects=True)
BROADCAST = Operation("broadcast_object", _broadcast, takes_objects=True)
SCATTER = Operation("scatter_object", _scatter, takes_objects=True)
SEND = Operation("send_object", _send, is_collective=False, takes_objects=True)
RECV = Operation("recv_object", _recv, is_collective=False, takes_objects=True)
