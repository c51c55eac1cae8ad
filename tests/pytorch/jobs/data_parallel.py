"""DistributedDataParallel on 2 ranks, against Gloo or one process."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from harness import batch, case, network, run_on_world, train, world_on_hosts
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

import ccl.torch
from ccl.segment import SPANS

RANK, RANKS = int(os.environ["RANK"]), range(2)
SMALL_BUCKETS = {"bucket_cap_mb": 0.0005}


@functools.cache
def our_groups():
    """The world, and a group on two hosts, where futures complete beside backward."""
    apart = world_on_hosts(2)
    assert ccl.torch.communicator(apart).local_size == 1
    return dist.group.WORLD, apart


@functools.cache
def gloo():
    return dist.new_group(backend="gloo")


def wrap(module, group, **options):
    return DistributedDataParallel(module, process_group=group, **SMALL_BUCKETS | options)


def check(model, expected, **tolerances):
    assert_close(list(model.parameters()), list(expected.parameters()), **tolerances)


def like_gloo(function):
    @functools.wraps(function)
    def run():
        expected = function(gloo())
        for group in our_groups():
            check(function(group), expected)

    return run


def is_on_device(tensor):
    return any(start <= tensor.data_ptr() < end for start, end, _ in SPANS)


@case
def like_one_process():
    expected = train(network(), RANKS)
    for group in our_groups():
        for options in ({}, {"gradient_as_bucket_view": True}, {"static_graph": True}):
            module = network()
            module[0].bias.data += RANK  # DDP starts from rank 0's.
            check(train(wrap(module, group, **options), [RANK]), expected)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(network() for _ in range(3))

    def forward(self, x):
        return self.branches[RANK](x)


@case
@like_gloo
def unused_parameters(group):
    return train(wrap(Branches(), group, find_unused_parameters=True), [RANK])


@case
@like_gloo
def join(group):
    model = wrap(network(), group)
    with model.join():
        return train(model, [RANK], n_steps=2 + 2 * RANK)


@case
@like_gloo
def sparse_embeddings(group):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Embedding(20, 8, sparse=True), network()), group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(3):
        optimizer.zero_grad()
        model(torch.arange(step, 9 + RANK, 1 + RANK)).square().mean().backward()
        optimizer.step()
    return model


@case
@like_gloo
def float16_hook(group):
    model = wrap(network(), group)
    model.register_comm_hook(group, default_hooks.fp16_compress_hook)
    return train(model, [RANK])


@case
def bfloat16_hook():
    for group in our_groups():
        model = wrap(network(), group)
        model.register_comm_hook(group, ccl.torch.bfloat16_hook)
        check(train(model, [RANK]), train(network(), RANKS), atol=1e-3, rtol=0)
        for parameter in model.parameters():
            assert parameter.grad.equal(parameter.grad.bfloat16().float())


@case
def power_sgd():
    def run(group, **options):
        model = wrap(network(), group, **options)
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return train(model, [RANK], n_steps=12)

    world, apart = our_groups()
    expected = run(gloo(), bucket_cap_mb=25)
    for group in (world, apart):
        check(run(group, bucket_cap_mb=25), expected)
    # With several buckets, the callbacks' collectives race with the next bucket's.
    check(run(apart), run(world))


@case
def gradients_on_device():
    expected = train(network(), RANKS)
    for group in our_groups():
        model = wrap(network(), group, gradient_as_bucket_view=True)
        if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
            with pytest.raises(ccl.UsageError, match="cannot move DDP's buckets"):
                ccl.torch.keep_gradients_on_device(model)
            continue
        ccl.torch.keep_gradients_on_device(model)
        check(train(model, [RANK]), expected)
        assert all(is_on_device(parameter.grad) for parameter in model.parameters())
    ccl.torch.keep_gradients_on_device(model := network())
    check(train(model, RANKS), expected)
    assert all(is_on_device(parameter.grad) for parameter in model.parameters())


@case
def data_loader_with_workers():
    rows = torch.cat([batch(0, rank) for rank in RANKS])
    loader = DataLoader(rows, 4, sampler=DistributedSampler(rows), num_workers=2)
    model = wrap(network(), our_groups()[1])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for x in loader:
        model(x).square().mean().backward()
        optimizer.step()
    check(model, train(network(), RANKS, n_steps=1))
    for group in our_groups():
        dist.barrier(group)  # The workers' exit was not taken for this rank's.


run_on_world()
