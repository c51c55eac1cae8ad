"""Collectives and parallel training on npu tensors, on 2 ranks, against the same on the CPU."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
import torch_npu
from harness import batch, case, network, race, run_on_world, same, values, world_on_hosts
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import ccl.torch
from ccl.segment import SPANS

RANK, CHECKED = int(os.environ["RANK"]), "CCL_NPU_CHECK" in os.environ
PEER = 1 - RANK


def on_both(run):
    """Compares the tensors that `run(device)` gives."""
    same([x.cpu() for x in run("npu")], [*run("cpu")])


def whole(model):
    return [
        (p.full_tensor() if hasattr(p, "full_tensor") else p).detach() for p in model.parameters()
    ]


def trained(model, device, data_rank=RANK):
    optimizer = torch.optim.Adam(model.parameters(), 0.01, foreach=False)
    for step in range(4):
        optimizer.zero_grad()
        model(batch(step, data_rank).to(device)).float().square().mean().backward()
        optimizer.step()
    return whole(model)


@case
def init_leaves_the_device_to_the_script():
    assert dist.get_backend() == "hccl" and torch.npu.current_device() == 0
    torch_npu.npu.set_device(RANK)
    dist.barrier(device_ids=[RANK])
    dist.barrier(dist.new_group(device_id=torch.device("npu", RANK)))


@case
def every_collective():
    def run(device):
        def new(*shape):
            return values(RANK, *shape).to(device)

        for is_async in False, True:
            for call, outputs, *rest in [
                (dist.all_reduce, new(4, 6).T),
                (dist.broadcast, new(5), 1),
                (dist.reduce, new(5), 0),
                (dist.all_gather, [new(3), new(3)], new(3) + 1),
                (dist.all_gather_single, new(6), new(3)),
                (dist.reduce_scatter, new(3), [new(3), new(3) * 2]),
                (dist.reduce_scatter_single, new(3), new(6)),
                (dist.all_to_all_single, new(4), new(4)),
                (dist.scatter, new(2), None if RANK else [new(2), new(2) + 1], 0),
            ]:
                if work := call(outputs, *rest, async_op=is_async):
                    work.wait()
                yield from outputs if isinstance(outputs, list) else [outputs]
        yield functional.all_reduce(new(7), "max", dist.group.WORLD) + 0
        messages = [dist.P2POp(dist.isend, new(9) * 3, PEER), dist.P2POp(dist.irecv, new(9), PEER)]
        for work in dist.batch_isend_irecv(messages):
            work.wait()
        yield messages[1].tensor

    on_both(run)
    dist.all_gather_object(names := [None, None], f"rank {RANK}")
    assert names == ["rank 0", "rank 1"]


@case
def peers_read_the_devices_own_memory():
    x = values(RANK, 1 << 20).npu()
    assert any(start <= x.data_ptr() < end for start, end, _ in SPANS)
    with open("/proc/self/maps") as maps:
        before = maps.read().count("ccl-segment")
    dist.all_reduce(x)
    with open("/proc/self/maps") as maps:
        assert maps.read().count("ccl-segment") > before
    same(x.cpu(), values(0, 1 << 20) + values(1, 1 << 20))


@case
def synchronize_covers_calls_that_nobody_waits_for():
    outputs = [torch.zeros(3, device="npu") for _ in range(2)]
    if RANK:
        dist.recv(torch.empty(1), 0)  # So the call cannot be over when rank 0 has made it.
    dist.all_gather(outputs, values(RANK, 3).npu(), async_op=True)
    if not RANK:
        dist.send(torch.empty(1), 1)
    torch.npu.synchronize()
    same([x.cpu() for x in outputs], [values(0, 3), values(1, 3)])
    held = torch.npu.memory_allocated()
    dist.all_reduce(torch.ones(9, device="npu"), async_op=True).wait()
    assert torch.npu.memory_allocated() == held


@case
def tensors_on_two_devices_are_refused():
    group = dist.new_group()
    with pytest.raises(RuntimeError, match="cpu and npu"):
        dist.all_gather_single(torch.empty(2, device="npu"), torch.ones(1), group)


@case
def missing_waits_are_reported():
    if not CHECKED:
        return
    x, side = values(RANK, 4).npu(), torch.npu.Stream()
    work = dist.all_reduce(x, async_op=True)  # earlier 1
    with race(1, "Call wait()"):
        x.sum()  # later 1
    with side:
        work.wait()
        dist.all_reduce(x)  # earlier 2
    with race(2, "wait_stream"):
        dist.broadcast(x, 0, async_op=True)  # later 2
    torch.npu.synchronize()
    if RANK:
        dist.send(x, 0)
    else:
        work = dist.irecv(x, 1)  # earlier 3
        with race(3, "Call wait()"):
            x.cpu()  # later 3
        work.wait()
    halved = dist.all_reduce(x, async_op=True).get_future().then(lambda f: f.value()[0].div_(2))
    same(halved.wait().cpu(), 2 * (values(0, 4) + values(1, 4)))


@case
def data_parallel():
    def run(device, hook=None, **options):
        model = DistributedDataParallel(network().to(device), bucket_cap_mb=0.001, **options)
        if hook is powerSGD_hook.powerSGD_hook:
            model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), hook)
        elif hook:
            model.register_comm_hook(options.get("process_group"), hook)
        return trained(model, device)

    apart = world_on_hosts(2)  # There, buckets travel while backward goes on.
    for options in (
        {},
        {"find_unused_parameters": True},
        {"gradient_as_bucket_view": True, "static_graph": True},
        {"hook": default_hooks.fp16_compress_hook},
        # It has a real race, which it avoids on CUDA alone, by waiting for the device.
        *([] if CHECKED else [{"hook": powerSGD_hook.powerSGD_hook}]),
        {"process_group": apart},
        {"process_group": apart, "hook": ccl.torch.bfloat16_hook},
    ):
        on_both(lambda device, options=options: run(device, **options))


@case
def synchronized_batch_norm():
    x, weights = (torch.randn(5, 3, 4, generator=torch.manual_seed(seed)) for seed in (0, 1))
    mine = slice(2, 5) if RANK else slice(2)
    joint, shared = torch.nn.BatchNorm1d(3), torch.nn.SyncBatchNorm(3).npu()
    own = x[mine].npu().requires_grad_()
    (y := joint(x.requires_grad_())).backward(weights)
    (own_y := shared(own)).backward(weights[mine].npu())
    for parameter in shared.parameters():
        dist.all_reduce(parameter.grad)
    torch.testing.assert_close(
        [own_y, own.grad, shared.weight.grad, shared.bias.grad, *shared.buffers()],
        [y[mine], x.grad[mine], joint.weight.grad, joint.bias.grad, *joint.buffers()],
        check_device=False,
    )


def sharded(device, **options):
    model, mesh = network(), init_device_mesh(device, (2,))
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


@case
def fully_sharded():
    for options in {}, {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}:
        on_both(lambda device, options=options: trained(sharded(device, **options), device))
    offloaded = trained(sharded("npu", offload_policy=CPUOffloadPolicy()), "npu")
    same([x.cpu() for x in offloaded], trained(sharded("cpu"), "cpu"))


@case
def distributed_tensors():
    def run(device):
        mesh = init_device_mesh(device, (2,))
        x = distribute_tensor(values(0, 6, 4).to(device), mesh, [Shard(0)])
        product = x.T @ x
        assert product.placements == (Partial(),)
        yield product.redistribute(mesh, [Replicate()]).to_local()
        yield x.redistribute(mesh, [Shard(1)]).full_tensor()
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        yield from trained(parallelize_module(network().to(device), mesh, plan), device, 0)

    on_both(run)


@case
def shards_draw_different_numbers_and_replicas_the_same():
    torch.manual_seed(3)
    mesh = init_device_mesh("npu", (2,))
    x, y = (
        torch.distributed.tensor.randn(4, 8, device_mesh=mesh, placements=[Shard(0)]) for _ in "xy"
    )
    assert len({*torch.cat([x.full_tensor(), y.full_tensor()]).flatten().tolist()}) == 64
    replica = torch.distributed.tensor.rand(5, device_mesh=mesh).to_local()
    dist.all_gather(replicas := [replica.clone(), replica.clone()], replica)
    same(*replicas)


@case
def pipeline():
    def run(device):
        part = (network()[:2], network()[2:])[RANK].to(device)
        stage = PipelineStage(part, RANK, 2, torch.empty(0, device=device).device)
        schedule = Schedule1F1B(stage, 2, torch.nn.functional.mse_loss)
        x = batch(0, 0).to(device)
        schedule.step(target=x) if RANK else schedule.step(x)
        return [p.grad for p in part.parameters()]

    on_both(run)


@case
def checkpoints():
    saved, restored = sharded("npu"), sharded("npu")
    expected = trained(saved, "npu")
    dcp.save(saved.state_dict(), checkpoint_id="checkpoint")
    dcp.load(restored.state_dict(), checkpoint_id="checkpoint")
    same(whole(restored), expected)


run_on_world("hccl")
