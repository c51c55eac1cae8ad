"""FSDP2, tensor parallelism, pipelining and checkpoints on 4 ranks, against one process."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from harness import HAS_PYTHON_BACKENDS, batch, case, network, run_on_world, same, train, values
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import ccl

RANK, RANKS = int(os.environ["RANK"]), range(4)


@functools.cache
def mesh(*shape):
    result = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])
    assert all(dist.get_backend(group) == "ccl" for group in result.get_all_groups())
    return result


def whole(model):
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def sharded(model, over):
    for module in (*model[::2], model):
        fully_shard(module, mesh=over)
    return model


def split(model, over):
    return parallelize_module(model, over, {"0": ColwiseParallel(), "2": RowwiseParallel()})


@case
def fully_sharded():
    expected = whole(train(network(), RANKS))
    for over in (mesh(4), mesh(2, 2)):
        assert_close(whole(train(sharded(network(), over), [RANK])), expected)


@case
def gradient_divide_factor():
    model, expected = fully_shard(network(), mesh=mesh(4)), network()
    model.set_gradient_divide_factor(8)
    model(batch(0, RANK)).sum().backward()
    (expected(torch.cat([batch(0, rank) for rank in RANKS])).sum() / 8).backward()
    assert_close(model[0].weight.grad.full_tensor(), expected[0].weight.grad)


@case
def tensor_parallel():
    assert_close(whole(train(split(network(), mesh(4)), [0])), whole(train(network(), [0])))


@case
def tensor_parallel_and_fully_sharded():
    model = fully_shard(split(network(), mesh(2, 2)["inner"]), mesh=mesh(2, 2)["outer"])
    assert_close(whole(train(model, [RANK // 2])), whole(train(network(), [0, 1])))


@case
def redistribution():
    rows = distribute_tensor(values(RANK, 7, 6), mesh(4), [Shard(0)])
    same(rows.redistribute(placements=[Shard(1)]).full_tensor(), values(0, 7, 6))
    product = rows.T @ rows
    assert product.placements == (Partial(),)
    for placement in (Shard(0), Replicate()):
        result = product.redistribute(placements=[placement]).full_tensor()
        assert_close(result, values(0, 7, 6).T @ values(0, 7, 6))
    if not HAS_PYTHON_BACKENDS:
        with pytest.raises(ccl.ArgumentError, match="to_local"):
            dist.group.WORLD.allreduce([rows])


@case
def functional_collectives():
    def twice(x):
        return functional.all_reduce(x, "sum", dist.group.WORLD) * 2

    total = sum(values(rank, 4) for rank in RANKS)
    same(torch.compile(twice, backend="aot_eager", fullgraph=True)(values(RANK, 4)), 2 * total)
    dist.all_reduce(unawaited := functional.all_reduce(values(RANK, 4), "sum", dist.group.WORLD))
    same(unawaited + 0, total * len(RANKS))


@case
def pipelining():
    def stages():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in RANKS))

    if torch.__version__.startswith("2.9."):  # It receives an int64 into a float32.
        return
    x, target, expected = batch(0, 0), batch(1, 0), stages()
    torch.nn.functional.mse_loss(expected(x), target).backward()
    for kind in (ScheduleGPipe, Schedule1F1B):
        module = stages()[RANK]
        stage = PipelineStage(module, RANK, len(RANKS), torch.device("cpu"))
        schedule = kind(stage, 4, loss_fn=torch.nn.functional.mse_loss)
        schedule.step(*[x] * (RANK == 0), target=target if RANKS[-1] == RANK else None)
        assert_close(module.weight.grad, expected[RANK].weight.grad)


@case
def checkpoints():
    saved = train(sharded(network(), mesh(4)), [RANK])
    dcp.save(saved.state_dict(), checkpoint_id="blocking")
    dcp.async_save(saved.state_dict(), checkpoint_id="background").result()
    for folder in ("blocking", "background"):
        loaded = split(network(), mesh(2, 2)["inner"])
        dcp.load(state := loaded.state_dict(), checkpoint_id=folder)
        loaded.load_state_dict(state)
        same(whole(loaded), whole(saved))


run_on_world()
