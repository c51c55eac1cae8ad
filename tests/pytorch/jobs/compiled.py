"""`torch.compile` round models and round every call, on 2 ranks. `COMPILER` names its backend."""

import functools
import os
import warnings

import torch
import torch.distributed as dist
from harness import case, network, run_on_world, same, train, values
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

RANK, RANKS = int(os.environ["RANK"]), range(2)
compiled = functools.partial(torch.compile, backend=os.environ.get("COMPILER", "aot_eager"))
warnings.simplefilter("ignore", FutureWarning)


@case
def data_parallel():
    expected = list(train(network(), RANKS).parameters())
    wrap = DistributedDataParallel
    for model in compiled(wrap(network())), wrap(compiled(network())):
        assert_close(list(train(model, [RANK]).parameters()), expected)


@case
def fully_sharded():
    model, mesh = network(), init_device_mesh("cpu", (2,))
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    trained = [each.full_tensor() for each in train(compiled(model), [RANK]).parameters()]
    assert_close(trained, list(train(network(), RANKS).parameters()))


def all_reduce(x):
    dist.all_reduce(x)


def all_reduce_later(x):
    work = dist.all_reduce(x, async_op=True)
    work.wait()
    assert work.is_completed()


def all_reduce_by_future(x):
    dist.all_reduce(x, async_op=True).get_future().wait()


def broadcast(x):
    dist.broadcast(x, 1)


def reduce_and_wait(x):
    dist.reduce(x, 0)
    dist.barrier()


def all_gather(x):
    outs = [torch.zeros(4), torch.zeros(4)]
    dist.all_gather(outs, x)
    x.copy_(outs[0] - outs[1])


def gather_and_reduce_scatter(x):
    whole = torch.zeros(8)
    dist.all_gather_single(whole, x)
    dist.reduce_scatter_single(x, whole)


def gather_and_scatter(x):
    outs = [torch.zeros(4), torch.zeros(4)] if RANK == 0 else None
    dist.gather(x, outs, 0)
    dist.scatter(x, outs[::-1] if outs else None, 0)


def all_to_all(x):
    dist.all_to_all_single(x, x.clone())
    dist.all_to_all(list(x.chunk(2)), list((x + RANK).chunk(2)))


def send_and_receive(x):
    dist.send(x, 1) if RANK == 0 else dist.recv(x)


def exchange(x):
    ops = [dist.P2POp(dist.isend, x.clone(), 1 - RANK), dist.P2POp(dist.irecv, x, 1 - RANK)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()


@case
def every_call():
    calls = [all_reduce, all_reduce_later, all_reduce_by_future, broadcast]
    calls += [reduce_and_wait, all_gather, gather_and_reduce_scatter, gather_and_scatter]
    for call in [*calls, all_to_all, send_and_receive, exchange]:

        def step(x, call=call):
            x = x * 2
            call(x)
            return x + 1

        torch.compiler.reset()
        for seed in (RANK, RANK + 2):
            same(compiled(step)(values(seed, 4)), step(values(seed, 4)))


run_on_world()
