"""With Gloo replaced, on 2 ranks."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from harness import HAS_PYTHON_BACKENDS, case, run_on_world, same, values
from torch.distributed._shard import sharded_tensor, sharding_spec

import ccl.torch

RANK = int(os.environ["RANK"])


def check_carried(group):
    with torch.profiler.profile() as profile:
        dist.all_reduce(x := values(RANK, 4), group=group)
    same(x, values(0, 4) + values(1, 4))
    assert ccl.torch.communicator(group).size == 2
    assert "gloo:all_reduce" in {event.name for event in profile.events()}


@case
def every_way_to_ask_for_gloo():
    assert dist.get_backend() == "gloo"
    check_carried(None)
    for name in (None, "gloo", "GLOO", "cpu:gloo", "cpu:gloo,cuda:gloo"):
        check_carried(group := dist.new_group(backend=name))
        assert dist.get_backend(group) == (name or "gloo").lower()
        assert "cpu:gloo" in dist.get_backend_config(group)
    check_carried(dist.new_group(pg_options=dist.ProcessGroupGloo._Options()))
    assert (dist.new_group([0]) == dist.GroupMember.NON_GROUP_MEMBER) == bool(RANK)


@case
def other_backends_stay():
    assert dist.get_backend(dist.new_group(backend="ccl")) == "ccl"
    with pytest.raises(ccl.ArgumentError, match="made with the backend"):
        ccl.torch.communicator(dist.new_group(backend="fake"))
    if HAS_PYTHON_BACKENDS:
        check_carried(group := dist.new_group(backend="cpu:gloo,cuda:fake"))
        assert group._get_backend(torch.device("cuda")).name() == "fake"
    else:
        with pytest.raises(RuntimeError, match="cannot replace Gloo alone in 'cpu:gloo,cuda:fake'"):
            dist.new_group(backend="cpu:gloo,cuda:fake")


@case
def what_torch_allows_only_gloo():
    dist.monitored_barrier(timeout=timedelta(minutes=1), wait_all_ranks=True)
    spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    shards = sharded_tensor.full(spec, (4, 2), RANK + 1.0)
    shards.gather(0, whole := None if RANK else torch.zeros(4, 2))
    assert RANK or whole[:, 0].tolist() == [1, 1, 2, 2]


run_on_world("gloo")
