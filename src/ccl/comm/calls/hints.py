"""Says what to write in place of a name or an argument from mpi4py or torch.distributed.

A class with `__getattr__` would lose the interpreter's fast path for all its method calls. So each
foreign name is a descriptor that raises, in a base class, and `dir` leaves those out.
"""

import abc
import contextlib
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from ccl.engine._engine import BY_INDEX, Operation
from ccl.errors import ArgumentError
from ccl.tracebacks import name_rank

# What to write, and the names that it stands for.
_COMMUNICATOR_NAMES = {
    "comm.rank": "Get_rank get_rank",
    "comm.size": "Get_size get_size get_world_size world_size nranks",
    "comm.local_rank": "get_local_rank get_node_local_rank",
    "comm.config.name": "Get_name",
    "comm.transport_to(peer)": "get_backend",
    "comm.all_reduce(x), or comm.all_reduce(x, out=out)": "Allreduce allReduce",
    "comm.all_reduce(x), which also takes a number": "allreduce",
    "comm.reduce(x, root=root, out=out)": "Reduce",
    "comm.scan(x, out=out)": "Scan",
    "comm.scan(x, exclusive=True)": "Exscan exscan",
    "comm.all_gather_object(obj) and combine the results, or reduce an array": (
        "all_reduce_object reduce_object scan_object"
    ),
    "comm.broadcast(x, root)": "Bcast",
    "comm.broadcast_object(obj, root), or comm.broadcast(x, root) for an array": "bcast",
    "objs = comm.broadcast_object(objs, root)": "broadcast_object_list",
    "comm.all_gather(x, out=out)": "Allgather allGather all_gather_into_tensor all_gather_single",
    "comm.all_gather_object(obj), or comm.all_gather(x) for an array": "allgather",
    "comm.all_gather(x, counts=counts)": "Allgatherv",
    "comm.gather(x, root, out=out)": "Gather",
    "comm.gather(x, root, counts=counts)": "Gatherv",
    "comm.scatter(x, root, out=out)": "Scatter",
    "comm.scatter(x, root, counts=counts)": "Scatterv",
    "comm.scatter_object(objs, root)": "scatter_object_list",
    "comm.reduce_scatter(x, out=out)": (
        "Reduce_scatter_block reduceScatter reduce_scatter_tensor reduce_scatter_single"
    ),
    "comm.reduce_scatter(x, counts=counts)": "Reduce_scatter",
    "comm.all_to_all(x, out=out)": "Alltoall all_to_all_single alltoall_base",
    "comm.all_to_all_object(objs), or comm.all_to_all(x) for an array": "alltoall",
    "comm.all_to_all(x, send_counts=counts)": "Alltoallv Alltoallw",
    "comm.barrier()": "Barrier",
    "comm.barrier(timeout=seconds)": "monitored_barrier",
    "comm.send(x, dst)": "Send Bsend Rsend",
    "comm.send(x, dst, synchronous=True)": "Ssend",
    "comm.send_object(obj, dst)": "send_object_list ssend bsend",
    "comm.recv(x, src)": "Recv",
    "comm.recv_object(src)": "recv_object_list",
    "comm.sendrecv(x, dst, out, src)": "Sendrecv Sendrecv_replace",
    "comm.send(x, dst, async_op=True), or send_object for an object": "isend",
    "comm.recv(x, src, async_op=True), or recv_object for an object": "irecv",
    "the sends and receives inside `with ccl.group():`": "batch_isend_irecv",
    "comm.probe(src)": "Probe",
    "comm.probe(src, timeout=0)": "Iprobe iprobe",
    "comm.split(color, key)": "Split Split_type",
    "comm.split(0)": "Dup Clone dup",
    "comm.subgroup(ranks)": "Create Create_group new_group",
    "comm.shrink()": "Shrink shrink_group",
    "comm.abort(reason)": "Abort Revoke",
    "comm.close()": "Free free Disconnect destroy destroy_process_group shutdown",
}
_NONBLOCKING = (
    "Allreduce Reduce Scan Exscan Bcast Allgather Allgatherv Gather Gatherv Scatter Scatterv "
    "Reduce_scatter Reduce_scatter_block Alltoall Alltoallv Barrier Send Ssend Recv"
)
_WORK_NAMES = {
    "work.wait(), which gives the result": "Wait result synchronize get_result exception",
    "work.done()": "Test test is_completed is_success Get_status",
    "work.cancel()": "Cancel",
    "ccl.wait_all(works)": "Waitall waitall",
    "ccl.wait_any(works)": "Waitany waitany Waitsome waitsome",
    "`await work`, or work.wait()": "get_future",
    "work.wait(), which gives a receive's sender": "source_rank",
}
_WINDOW_NAMES = {
    "window.put(x, dst, offset)": "Put Rput",
    "window.get(out, src, offset)": "Get Rget",
    "window.fetch_add(value, dst, offset)": "Fetch_and_op",
    "window.flush(dst)": "Flush",
    "window.fence()": "Fence",
    "window.view(rank)": "Shared_query",
    "window.local": "tomemory",
    "window.close()": "Free free",
}
# A foreign keyword, and ours: the first that the call has.
_KEYWORDS = {
    "dest": "dst",
    "source": "src",
    "src": "root",
    "dst": "root",
    "sendtag": "tag",
    "recvtag": "recv_tag",
    "input_split_sizes": "send_counts",
    "output_split_sizes": "recv_counts",
    "recvcounts": "counts",
    "status": "return_envelope",
    **dict.fromkeys(("tensor", "input", "input_tensor", "buf", "sendbuf", "sendobj"), "x obj"),
    **dict.fromkeys(("output", "output_tensor", "recvbuf", "tensor_list", "gather_list"), "out"),
}


class _ForeignName:
    def __init__(self, base: type[Any], name: str, remedy: str) -> None:
        self._base, self._name, self._remedy = base, name, remedy

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        with contextlib.suppress(AttributeError):  # A later base of a user's class may have it.
            return getattr(super(self._base, owner if instance is None else instance), self._name)
        kind = self._base.__name__.removesuffix("Hints")
        text = f"{kind!r} object has no attribute {self._name!r}; write {self._remedy}"
        raise AttributeError(text, name=self._name)  # With a name, Python adds no guess.


def _without_foreign(names: Iterable[str], owner: type) -> list[str]:
    return [n for n in names if type(inspect.getattr_static(owner, n, None)) is not _ForeignName]


class _Unlisting(type(Protocol)):  # type: ignore[misc]
    """With that base, a user's subclass may also have abstract bases and protocols."""

    __instancecheck__ = abc.ABCMeta.__instancecheck__  # A protocol's check is slow.

    def __dir__(cls) -> list[str]:
        return _without_foreign(super().__dir__(), cls)


class _Hints(metaclass=_Unlisting):
    __slots__ = ()

    def __dir__(self) -> list[str]:
        return _without_foreign(super().__dir__(), type(self))


class CommunicatorHints(_Hints):
    __slots__ = ()


class WorkHints(_Hints):
    __slots__ = ()


class WindowHints(_Hints):
    __slots__ = ()


def _add_names(base: type, names_by_remedy: Mapping[str, str]) -> None:
    for remedy, names in names_by_remedy.items():
        for name in names.split():
            setattr(base, name, _ForeignName(base, name, remedy))
            if name in _NONBLOCKING.split():
                later, call = f"I{name.lower()}", remedy.replace(")", ", async_op=True)")
                setattr(base, later, _ForeignName(base, later, call.replace("(, ", "(")))


_add_names(CommunicatorHints, _COMMUNICATOR_NAMES)
_add_names(WorkHints, _WORK_NAMES)
_add_names(WindowHints, _WINDOW_NAMES)


def explain_signature(
    error: TypeError, rank: int | None, function: Any, args: Sequence[object]
) -> None:
    """Add to Python's own error for arguments that do not suit a call. `args` are by position."""
    name, parameters = function.__name__, inspect.signature(function).parameters
    keyword = re.search(r"unexpected keyword argument '(\w+)'", str(error))
    hint = ""
    if keyword and keyword[1] == "group":
        hint = f"call it on the group's own communicator, as comm.subgroup(ranks).{name}(...)"
    elif keyword:
        ours = [each for each in _KEYWORDS.get(keyword[1], "").split() if each in parameters]
        hint = f"write {ours[0]}= in its place" if ours else ""
    elif name == "recv" and "missing" in str(error):
        hint = "write comm.recv(x, src) to fill x, or get a new value by recv_array or recv_object"
    elif len(args) > function.__code__.co_argcount:
        hint = _hint_at_surplus(name, parameters, args[2:])
    text = str(error).replace(function.__qualname__, name, 1)  # Users know nothing of its class.
    error.args = (f"{text.partition('. Did you mean')[0]}; {hint}" if hint else text,)
    name_rank(error, rank)


def _hint_at_surplus(
    name: str, parameters: Mapping[str, inspect.Parameter], after_first: Sequence[object]
) -> str:
    if "out" in parameters and name not in ("sendrecv", "get") and any(map(_is_data, after_first)):
        return _pass_output_by_name(name)
    if "gather_object" in name or name in ("scatter_object", "all_to_all_object"):
        return _take_result(name)
    by_name = [f"{key}=" for key, each in parameters.items() if each.kind is each.KEYWORD_ONLY]
    return f"pass these by name: {', '.join(by_name)}"


def explain_misplaced(error: Exception, operation: Operation, op: object, root: object) -> None:
    """Reword the refusal of an op or a root that is really another argument."""
    if not isinstance(error, ArgumentError) or operation.intake != BY_INDEX:
        return
    name, what = operation.name, str(error).partition("=")[0]
    value = {"op": op, "root": root}.get(what)
    if _is_data(value):
        if name == "broadcast":
            hint = "it overwrites x, so write comm.broadcast(x, root)"
        else:
            hint = _take_result(name) if name.endswith("_object") else _pass_output_by_name(name)
        error.args = (f"{what} is {'a list' if isinstance(value, list) else 'an array'}; {hint}",)
    elif name == "reduce" and what == "op" and type(op) is int:
        error.args = (f"op={op} is a number; for the root, write comm.reduce(x, root={op})",)


def _pass_output_by_name(name: str) -> str:
    return f"pass the input first and the output by name, as comm.{name}(x, out=out)"


def _take_result(name: str) -> str:
    first = "objs" if name in ("scatter_object", "all_to_all_object") else "obj"
    return f"it takes no output and returns the result, as in result = comm.{name}({first})"


def _is_data(value: object) -> bool:
    return isinstance(value, list | bytearray | memoryview) or bool(getattr(value, "ndim", 0))
