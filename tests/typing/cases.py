"""What a type checker must make of each kind of call. It is checked, and never run."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import ccl
from ccl import npu

Floats = NDArray[np.float32]


def collectives(comm: ccl.Communicator, x: Floats, tensor: npu.Tensor, is_async: bool) -> None:
    assert_type(comm.all_reduce(x), Floats)
    assert_type(comm.all_reduce(tensor, "max", timeout=3), npu.Tensor)
    assert_type(comm.all_reduce(0.5), float)
    assert_type(comm.all_reduce(comm.rank), int)
    assert_type(comm.all_reduce(comm.rank, "avg"), float)
    assert_type(comm.all_reduce(tensor, out=x), Floats)
    assert_type(comm.all_reduce(x, async_op=True), ccl.Work[Floats])
    assert_type(comm.all_reduce(x, async_op=is_async), Any)
    assert_type(comm.reduce(x, root=1), Floats | None)
    assert_type(comm.scan(3, exclusive=True), int)
    assert_type(comm.broadcast(tensor, 1, async_op=True).wait(), npu.Tensor)
    assert_type(comm.all_gather(tensor), npu.Tensor)
    assert_type(comm.all_gather(0.5), NDArray[Any])
    assert_type(comm.all_gather(x, counts="auto", return_counts=True), tuple[Floats, list[int]])
    assert_type(comm.gather(x, out=tensor), npu.Tensor | None)
    assert_type(comm.reduce_scatter(x, np.maximum), Floats)
    assert_type(comm.scatter(None if comm.rank else x), Floats)
    assert_type(comm.all_to_all(x, send_counts=[1, 2]), Floats)
    assert_type(comm.all_to_all(x, send_counts=np.bincount([0, 1])), Floats)
    assert_type(comm.gather(x, np.int64(0), return_counts=True), tuple[Floats | None, list[int]])
    assert_type(comm.scatter(None), Any)
    assert_type(comm.barrier(async_op=True), ccl.Work[None])
    assert_type(ccl.wait_all([comm.all_reduce(0.5, async_op=True)]), list[float])


async def the_rest(comm: ccl.Communicator, x: Floats, any_work: ccl.Work) -> None:
    assert_type(await comm.recv(x, ccl.ANY, return_envelope=True, async_op=True), ccl.Envelope)
    assert_type(comm.recv_array(0), NDArray[Any])
    assert_type(comm.all_gather_object("name"), list[str])
    assert_type(comm.broadcast_object(None if comm.rank else {"a": 1}), dict[str, int])
    assert_type(comm.split(comm.rank % 2), ccl.Communicator)
    assert_type(comm.split(None if comm.rank else 0), ccl.Communicator | None)
    assert_type(comm.window(4, np.int64).fetch_add(1, 0), int)
    assert_type(any_work.wait(), Any)


def mistakes(comm: ccl.Communicator, x: Floats) -> None:
    comm.all_reduce(x, roots=0)  # type: ignore[call-overload]
    comm.all_gather(x, x)  # type: ignore[call-overload]
    comm.all_reduce(x).wait()  # type: ignore[attr-defined]
    comm.Get_rank()  # type: ignore[attr-defined]
