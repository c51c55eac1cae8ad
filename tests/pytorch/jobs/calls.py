"""Every call of torch.distributed, on 3 ranks, against one process's arithmetic."""

import functools
import gc
import itertools
import os
import threading
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import HAS_PYTHON_BACKENDS, case, run_on_world, same, values
from torch.distributed import ReduceOp

import ccl
import ccl.torch
from ccl.segment import SPANS

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
RANKS, NEXT, PREVIOUS = range(SIZE), (RANK + 1) % SIZE, (RANK - 1) % SIZE
warnings.simplefilter("ignore", FutureWarning)


def strided(tensor):
    """The same values, transposed in memory and with gaps. Rank 1 keeps its plain layout."""
    if RANK == 1:
        return tensor
    room = tensor.new_zeros(*reversed(tensor.shape), 2)[..., 0]
    return room.permute(*reversed(range(tensor.ndim))).copy_(tensor)


def waited(function, *args, **kwargs):
    assert function(*args, **kwargs, async_op=True).wait()


def by_future(function, *args, **kwargs):
    function(*args, **kwargs, async_op=True).get_future().wait()


def polled(function, *args, **kwargs):
    work = function(*args, **kwargs, async_op=True)
    while not work.is_completed():
        os.sched_yield()


def blocking(function, *args, **kwargs):
    function(*args, **kwargs)


def in_every_way(function):
    @functools.wraps(function)
    def run():
        for way in itertools.product([blocking, waited, by_future, polled], [torch.clone, strided]):
            function(*way)

    return run


def total(*shape, **options):
    return sum(values(rank, *shape, **options) for rank in RANKS)


@case
def blocking_collectives_start_no_thread():
    dist.all_reduce(torch.ones(3))
    names = {thread.name for thread in threading.enumerate()}
    assert not names & {"ccl-progress", "ccl-notifier"}, names


@case
def ops_and_dtypes():
    folds = {ReduceOp.SUM: torch.add, ReduceOp.PRODUCT: torch.mul}
    folds |= {ReduceOp.MIN: torch.minimum, ReduceOp.MAX: torch.maximum}
    bitwise = {ReduceOp.BAND: torch.bitwise_and, ReduceOp.BOR: torch.bitwise_or}
    bitwise |= {ReduceOp.BXOR: torch.bitwise_xor}
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for dtype in [*floats, torch.int8, torch.uint8, torch.int32, torch.int64]:
        inputs = [values(rank, 37, dtype=dtype, high=6) for rank in RANKS]
        for op, fold in (folds if dtype in floats else folds | bitwise).items():
            dist.all_reduce(x := inputs[RANK].clone(), op)
            same(x, functools.reduce(fold, inputs))
    dist.all_reduce(x := values(RANK, 9), ReduceOp.AVG)
    assert x.allclose(total(9) / SIZE)
    for factor in (0.5, torch.tensor([0.25])):
        dist.all_reduce(x := values(RANK, 9), dist._make_nccl_premul_sum(factor))
        same(x, total(9) * factor)
    dist.all_reduce(x := values(RANK, 9) * (1 + 2j))
    same(x, total(9) * (1 + 2j))
    dist.all_reduce(x := torch.arange(5) == RANK)
    same(x, torch.arange(5) < SIZE)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float4_e2m1fn_x2):
        dist.broadcast(x := values(RANK, 9, dtype=torch.uint8, high=99).view(dtype), 2)
        same(x.view(torch.uint8), values(2, 9, dtype=torch.uint8, high=99))


@case
@in_every_way
def reductions_and_broadcast(call, lay):
    call(dist.all_reduce, x := lay(values(RANK, 5, 3)))
    same(x, total(5, 3))
    for root in RANKS:
        call(dist.reduce, x := lay(values(RANK, 5, 3)), root)
        same(x, total(5, 3) if root == RANK else values(RANK, 5, 3))
        call(dist.broadcast, x := lay(values(RANK, 5, 3)), root)
        same(x, values(root, 5, 3))
    call(dist.barrier)


@case
@in_every_way
def gathers_and_scatters(call, lay):
    for rows in ([2, 2, 2], [3, 0, 1]):
        shares = [values(rank, rows[rank], 3) for rank in RANKS]
        outs = [lay(torch.zeros_like(share)) for share in shares]
        call(dist.all_gather, outs, lay(shares[RANK]))
        same(outs, shares)
        xs = [lay(values(10 * RANK + rank, rows[rank], 3)) for rank in RANKS]
        call(dist.reduce_scatter, out := lay(torch.zeros(rows[RANK], 3)), xs)
        same(out, sum(values(10 * rank + RANK, rows[RANK], 3) for rank in RANKS))
    shares = [values(rank, 2, 3) for rank in RANKS]
    for shape in ((2 * SIZE, 3), (SIZE, 2, 3)):
        call(dist.all_gather_single, out := lay(torch.zeros(shape)), lay(shares[RANK]))
        same(out, torch.cat(shares).view(shape))
        call(dist.reduce_scatter_single, out := lay(torch.zeros(2, 3)), lay(values(RANK, *shape)))
        same(out, total(SIZE, 2, 3)[RANK])
    for root in RANKS:
        outs = [lay(torch.zeros(2, 3)) for _ in RANKS] if root == RANK else None
        call(dist.gather, lay(shares[RANK]), outs, root)
        same(outs, shares if root == RANK else None)
        call(dist.scatter, out := lay(torch.zeros(2, 3)), outs, root)
        same(out, shares[RANK])


@case
@in_every_way
def exchanges(call, lay):
    for rows in (lambda src, dst: 2, lambda src, dst: (src + 2 * dst) % 4):
        xs = [values(10 * RANK + dst, rows(RANK, dst), 3) for dst in RANKS]
        expected = [values(10 * src + RANK, rows(src, RANK), 3) for src in RANKS]
        outs = [lay(torch.zeros_like(each)) for each in expected]
        call(dist.all_to_all, outs, [lay(x) for x in xs])
        same(outs, expected)
        out = lay(torch.zeros_like(torch.cat(expected)))
        sizes = [[*map(len, expected)], [*map(len, xs)]] if rows(0, 0) != 2 else []
        call(dist.all_to_all_single, out, lay(torch.cat(xs)), *sizes)
        same(out, torch.cat(expected))


@case
def in_place_forms():
    whole = torch.zeros(SIZE, 4)
    dist.all_gather_single(whole, whole[RANK].copy_(values(RANK, 4)))
    same(whole, torch.stack([values(rank, 4) for rank in RANKS]))
    whole = values(RANK, SIZE, 4)
    dist.reduce_scatter_single(whole[RANK], whole)
    same(whole[RANK], total(SIZE, 4)[RANK])


@case
def outputs_that_interleave():
    whole = torch.zeros(4, SIZE)
    dist.all_gather(list(whole.unbind(1)), values(RANK, 4))
    same(whole, torch.stack([values(rank, 4) for rank in RANKS], 1))


@case
def a_gather_into_one_tensor():
    out = torch.zeros(SIZE, 4)
    dist.group.WORLD.gather_single(out, values(RANK, 4), dist.GatherOptions()).wait()
    assert out.equal(torch.stack([values(rank, 4) for rank in RANKS])) == (RANK == 0)


@case
def coalesced_forms():
    dist.all_reduce_coalesced(xs := [values(RANK, n) for n in (1, 7)])
    same(xs, [total(1), total(7)])
    outs = [[torch.zeros(n) for n in (1, 7)] for _ in RANKS]
    dist.all_gather_coalesced(outs, [values(RANK, n) for n in (1, 7)], async_op=True).wait()
    same(outs, [[values(rank, n) for n in (1, 7)] for rank in RANKS])
    for device, is_async in itertools.product([None, torch.device("cpu")], [False, True]):
        outs = [torch.zeros(n * SIZE) for n in (1, 7)]
        shares = [torch.zeros(n) for n in (1, 7)]
        with dist._coalescing_manager(None, device, is_async) as gathering:
            for out in outs:
                dist.all_gather_single(out, values(RANK, len(out) // SIZE))
        with dist._coalescing_manager(None, device, is_async) as reducing:
            for share in shares:
                dist.reduce_scatter_single(share, values(RANK, len(share) * SIZE))
        gathering.wait()
        reducing.wait()
        same(outs, [torch.cat([values(rank, n) for rank in RANKS]) for n in (1, 7)])
        same(shares, [total(SIZE, n)[RANK] for n in (1, 7)])
    with dist._coalescing_manager(None, torch.device("cpu"), async_ops=True) as manager:
        dist.isend(values(RANK, 1 << 18), NEXT)
        dist.irecv(x := torch.zeros(1 << 18), PREVIOUS)
    manager.works[0].get_future().wait()
    same(x, values(PREVIOUS, 1 << 18))


@case
def odd_tensors():
    for shape in [(), (0,), (3, 0)]:
        dist.all_reduce(x := values(RANK, *shape))
        same(x, total(*shape))
    dist.broadcast(x := torch.tensor(7.0) if RANK == 0 else torch.zeros(1, 1), 0)
    assert x.item() == 7
    dist.all_reduce(x := torch.nn.Parameter(values(RANK, 4)))
    same(x.detach(), total(4))
    dist.all_reduce(x := values(RANK, 2, 3, 4, 5).to(memory_format=torch.channels_last))
    same(x, total(2, 3, 4, 5))
    dist.all_gather_single(out := torch.zeros(SIZE, 2, 4), values(RANK, 4).expand(2, 4))
    same(out, torch.stack([values(rank, 4).expand(2, 4) for rank in RANKS]))
    dist.all_reduce(x := values(RANK, 4))
    x.resize_(1000)  # Refused if numpy had been given the storage.


@case
def dropped_work_keeps_its_tensors():
    out = torch.zeros(SIZE, 1 << 18)
    if RANK:
        dist.recv(torch.zeros(1), 0)
    dist.all_gather_single(out, values(RANK, 1 << 18), async_op=True)
    gc.collect()
    torch.full((1 << 18,), -1.0)
    for rank in RANKS[1:] if RANK == 0 else ():
        dist.send(torch.zeros(1), rank)
    dist.barrier()
    same(out, torch.stack([values(rank, 1 << 18) for rank in RANKS]))


@case
def a_later_collective_vouches_for_dropped_work():
    def destroy(group):
        dist.barrier()
        dist.destroy_process_group(group)

    group = dist.new_group()
    for later in (dist.barrier, functools.partial(waited, dist.barrier), destroy):
        outs = [torch.zeros(5) for _ in RANKS]
        dist.all_gather(outs, values(RANK, 5), group, async_op=True)
        later(group)
        same(outs, [values(rank, 5) for rank in RANKS])


@case
def sparse_all_reduce():
    def mine(rank):
        rows = [[], [0, 4, 4], [4, 2]][rank]
        indices = torch.tensor([rows], dtype=torch.int64)
        return torch.sparse_coo_tensor(
            indices, values(rank, len(rows), 3), (6, 3), check_invariants=True
        )

    expected = sum(mine(rank).to_dense() for rank in RANKS)
    for call in (blocking, waited, by_future):
        call(dist.all_reduce, x := mine(RANK))
        same(x.to_dense(), expected)
    dist.all_reduce(x := mine(RANK).bfloat16(), ReduceOp.AVG)
    assert x.to_dense().float().allclose(expected / SIZE, rtol=0.02)


@case
def later_steps_keep_the_callers_mode():
    def modes(_):
        return torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    with torch.inference_mode():
        x, y = torch.eye(2).to_sparse(), torch.eye(2).to_sparse()
        if RANK:  # So rank 0's calls end after it has left the mode.
            dist.recv(torch.zeros(1), 0)
        future = dist.all_reduce(x, async_op=True).get_future().then(modes)
        work = dist.all_reduce(y, async_op=True)
    for rank in RANKS[1:] if RANK == 0 else ():
        dist.send(torch.zeros(1), rank)
    assert future.wait() == (True, False) and work.wait()
    same([x.to_dense(), y.to_dense()], [SIZE * torch.eye(2)] * 2)


@case
def a_receive_may_have_room_to_spare():
    work = dist.isend(values(RANK, 5), NEXT)
    dist.recv(x := torch.zeros(8), PREVIOUS)
    same(x, torch.cat([values(PREVIOUS, 5), torch.zeros(3)]))
    assert work.wait()


@case
def messages():
    big = 1 << 18
    sends = [dist.isend(strided(values(tag, big, 2)), NEXT, tag=tag) for tag in (1, 2)]
    for tag in (2, 1):
        x = strided(torch.zeros(big, 2))
        assert dist.recv(x, PREVIOUS, tag=tag) == PREVIOUS
        same(x, values(tag, big, 2))
    assert all(send.wait() for send in sends)
    if RANK == 0:
        first = dist.recv(x := torch.zeros(3), tag=9)
        same(x, values(first, 3))
        work = dist.irecv(x, tag=9)
        same(work.get_future().wait(), [values(3 - first, 3)])
        assert work._source_rank() == 3 - first
    else:
        dist.send(values(RANK, 3), 0, tag=9)
    for dst, src in ((NEXT, PREVIOUS), (RANK, RANK)):
        ops = [dist.P2POp(dist.isend, values(RANK, big), dst)]
        ops.append(dist.P2POp(dist.irecv, x := torch.zeros(big), src))
        assert all(work.wait() for work in dist.batch_isend_irecv(ops))
        same(x, values(src, big))


@case
def objects():
    things = [{"rank": rank, "text": "x" * 100 * rank} for rank in RANKS]
    dist.all_gather_object(got := [None] * SIZE, things[RANK])
    assert got == things
    dist.gather_object(things[RANK], got := [None] * SIZE if RANK == 1 else None, 1)
    assert got == (things if RANK == 1 else None)
    dist.broadcast_object_list(got := [things[RANK], RANK], 2)
    assert got == [things[2], 2]
    dist.scatter_object_list(got := [None], things, 0)
    assert got == [things[RANK]]
    if RANK == 2:
        dist.send_object_list(things, 0)
    elif RANK == 0:
        got = [None] * SIZE
        assert dist.recv_object_list(got, 2) == 2
        assert got == things


@case
def futures():
    def chain(done):
        again = dist.all_reduce(done.value()[0], async_op=True)
        return again.get_future().wait()[0]

    future = dist.all_reduce(values(RANK, 5), async_op=True).get_future().then(chain)
    same(future.wait(), total(5) * SIZE)
    work = dist.irecv(x := torch.zeros(1), PREVIOUS)
    with pytest.raises(ccl.WaitTimeoutError, match=f"rank {PREVIOUS}"):
        work.wait(timedelta(milliseconds=20))
    assert not work.is_completed() and not work.get_future().done()
    dist.barrier()
    dist.send(values(RANK, 1), NEXT)
    assert work.wait() and work.is_success()
    same(x, values(PREVIOUS, 1))


@case
def the_groups_own_methods():
    world = dist.group.WORLD
    same(world.allreduce([values(RANK, 4)]).result(), [total(4)])
    world.allreduce(x := torch.tensor(RANK), ReduceOp.MAX).wait()
    assert x == SIZE - 1
    world.broadcast(x := values(RANK, 4), 1).wait()
    same(x, values(1, 4))
    world.reduce(x := torch.tensor(RANK + 2), 0, op=ReduceOp.PRODUCT).wait()
    assert x == (24 if RANK == 0 else RANK + 2)
    outs = [torch.zeros(SIZE) for _ in RANKS]
    world.allgather(outs, values(RANK, SIZE), timeout=timedelta(minutes=1)).wait()
    same(outs, [values(rank, SIZE) for rank in RANKS])
    world.scatter(x := torch.zeros(SIZE), outs if RANK == 1 else [], 1).wait()
    same(x, values(RANK, SIZE))
    with pytest.raises(TypeError if HAS_PYTHON_BACKENDS else ccl.ArgumentError, match="root"):
        world.broadcast(x, src=0)
    with pytest.raises(ccl.UsageError, match="use new_group"):
        world.split_group([RANK])
    assert world.barrier().wait() and world.name() == dist.get_backend() == "ccl"


@case
def subgroups():
    ours = dist.new_group([0, 2], pg_options=ccl.Config(transport="tcp"))
    gloos = dist.new_group([0, 2], backend="gloo")
    if RANK == 1:
        with pytest.raises(ccl.ArgumentError, match="has this rank as a member"):
            ccl.torch.communicator(ours)
        return
    noise = torch.randn(1000, generator=torch.Generator().manual_seed(RANK))
    dist.all_reduce(x := noise.clone(), group=ours)
    dist.all_reduce(noise, group=gloos)
    same(x, noise)
    dist.broadcast(x := values(RANK, 3), 2, ours)
    same(x, values(2, 3))
    comm = ccl.torch.communicator(ours)
    assert (comm.rank, comm.size, comm.transport_to(1 - comm.rank)) == (RANK // 2, 2, "tcp")
    dist.destroy_process_group(ours)
    assert comm.state == "closed"
    with pytest.raises(ccl.UsageError, match=r"global ranks 0, 2.* is closed"):
        ours.allreduce([x])


@case
def refusals_leave_the_group_usable():
    x, three = torch.ones(2), [torch.ones(2) for _ in RANKS]
    room, world = torch.zeros(6), dist.group.WORLD
    for words, function, *args in [
        ("2 tensors, expected 3", dist.all_gather, three[:2], x),
        ("expected 6", dist.all_gather_single, torch.ones(5), x),
        ("float64", dist.all_gather_single, torch.ones(6).double(), x),
        ("share memory", dist.all_reduce, x.expand(2, 2)),
        ("share memory", dist.all_gather, [x[:1].expand(2)] * 3, x),
        ("output . shares memory", dist.all_gather, [x.clone()] * 3, x),
        ("output . shares memory", dist.all_to_all, [room[:2], room[3:5], room[1:3]], three),
        ("output . shares memory", dist.all_gather, [room[::3], room[1::3], room[2:4]], x),
        ("output . shares memory", dist.all_reduce_coalesced, [x, x[1:]]),
        ("list of 2, expected one", world.allreduce, three[:2]),
        ("list of 2, expected one", world.broadcast, three[:2]),
        ("list of 2, expected one", world.reduce, three[:2]),
        ("list of 2, expected one", world.allgather, [three * 2] * 2, three[:2]),
        ("SUM or AVG", dist.all_reduce, x.to_sparse(), ReduceOp.MAX),
        ("float32", dist.all_reduce, x, ReduceOp.BAND),
        ("input_split_sizes", dist.all_to_all_single, x, x.clone(), [1, 1, 0], [1, 1, 1]),
    ]:
        with pytest.raises(ccl.ArgumentError, match=f"rank {RANK}: .*{words}") as caught:
            function(*args)
        assert isinstance(caught.value, RuntimeError)
    with pytest.raises(RuntimeError, match=r"sparse_coo|SparseCPU"):  # Torch's own, from 2.14.
        dist.broadcast(x.to_sparse(), 0)
    dist.all_reduce(x := values(RANK, 4))
    same(x, total(4))


@case
def device_memory():
    source = values(RANK, 512, 1024).bfloat16().T
    x = ccl.torch.to_device_memory(source)
    same(x, source)
    assert x.stride() == source.stride() and ccl.torch.to_device_memory(x) is x
    x = ccl.torch.to_device_memory(values(RANK, 1 << 20))
    gc.collect()
    assert any(start <= x.data_ptr() < end for start, end, _ in SPANS)
    dist.all_reduce(x)
    same(x, total(1 << 20))
    assert ccl.torch.communicator()._core.parts.segments._mapped, (
        "no peer's memory was read in place"
    )
    del x
    assert ccl.npu.memory_allocated() == 0


run_on_world()
