import os
import time

import numpy as np
import pytest

import ccl
from support.tools import wait_for_calls


def every_kind_of_call(comm):
    rank, following, preceding = comm.rank, (comm.rank + 1) % 3, (comm.rank - 1) % 3
    x, whole = np.ones((6, 5), np.float32), np.zeros(12, np.int64)
    comm.barrier()
    comm.all_reduce(x, "max")
    comm.all_reduce(x[:, 0], np.logaddexp, out=np.empty(6, np.float32))
    comm.all_reduce(123.456)
    comm.reduce(x, ccl.premul_sum(3), 1)
    comm.scan(whole, exclusive=True, timeout=25)
    comm.broadcast(np.array(["ab", "cd"]), root=np.int64(2))
    comm.all_gather(whole[4 * rank :][:4], out=whole)
    comm.gather(whole[: rank + 1], counts="auto")
    comm.reduce_scatter(x, counts=np.array([1, 2, 3]))
    comm.scatter(x if rank == 0 else None)
    comm.all_to_all(x, send_counts=[3, 2, 1])
    comm.sendrecv(x, following, np.empty_like(x), preceding, tag=7)
    with pytest.raises(ccl.ArgumentError):
        comm.all_reduce([1, 2])
    work = comm.all_reduce(whole, async_op=True)
    with ccl.group():
        comm.send(np.zeros(100_000), ccl.NOBODY)
        comm.send(np.zeros(100_000), following)
        with ccl.group():
            comm.recv(np.zeros(100_000), ccl.ANY)
    work.wait()
    comm.broadcast_object("confidential" * 100)
    comm.scatter_object([1, "two", 3.0] if rank == 1 else None, 1)
    comm.all_gather_object(rank)
    if rank == 0:
        comm.send_object({}, 2)
    if rank == 2:
        comm.recv_object(ccl.ANY)
    if pair := comm.split(None if rank == 1 else 5, -rank, config=ccl.Config(name="p\x1b[2Jair")):
        pair.all_reduce(x)
        pair.close()
    if rank != 0:
        with comm.shrink([0]) as rest:
            rest.barrier()
    weights = ccl.npu.ones(64, np.float16, device=comm.device, name="weights")
    comm.all_reduce(weights)
    with ccl.npu.stream(stream := ccl.npu.Stream()):
        comm.broadcast(weights)
    stream.synchronize()
    with ccl.npu.graph(graph := ccl.npu.Graph()):
        comm.all_reduce(weights, "min")
    graph.replay()
    graph.replay()
    ccl.npu.synchronize()


def with_rank_2_slow(comm):
    """Rank 0 waits only for rank 1, which is late only because it waits for rank 2."""
    x = np.zeros(4)
    for step in range(2):
        if comm.rank == 2:
            wait_for_calls(os.environ["CCL_TRACE"], "recv", 2 * (step + 1))
            time.sleep(0.6)
        else:
            comm.recv(x, comm.rank + 1)
        if comm.rank:
            comm.send(x, comm.rank - 1)
        comm.barrier()


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    """Two traces, made by one set of processes."""
    folder = tmp_path_factory.mktemp("traces")
    programs = {"everything": every_kind_of_call, "slow": with_rank_2_slow}

    def record(_):
        for name, program in programs.items():
            os.environ["CCL_TRACE"] = str(folder / name)
            with ccl.init() as comm:
                program(comm)

    ccl.spawn(record, 3, env={"CCL_TRACE": None, "CCL_TOKEN": "confidential" * 3}, timeout=100)
    return folder
