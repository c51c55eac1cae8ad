"""What torch offers round a backend, on 2 ranks. Before 2.14, what cannot work must say why."""

import contextlib
import os
import unittest
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.testing._internal.distributed.fake_pg
from harness import HAS_PYTHON_BACKENDS, case, run_on_world, same, values
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode

import ccl
import ccl.torch

RANK = int(os.environ["RANK"])


def works_from_2_14():
    if HAS_PYTHON_BACKENDS:
        return contextlib.nullcontext()
    return pytest.raises(ccl.ArgumentError, match=r"Upgrade to torch 2\.14")


def check_sum(group=None):
    dist.all_reduce(x := values(RANK, 4), group=group)
    same(x, values(0, 4) + values(1, 4))


@case
def profiler():
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(3))
        dist.all_gather_single(torch.ones(2, 5), torch.ones(5), async_op=True).wait()
        dist.recv(torch.ones(7), 0) if RANK else dist.send(torch.ones(7), 1)
    events = [event for event in profile.events() if event.name.startswith("ccl:")]
    assert [(event.name, event.input_shapes) for event in events] == [
        ("ccl:all_reduce", [[3]]),
        ("ccl:all_gather", [[5]]),
        ("ccl:recv" if RANK else "ccl:send", [[7]]),
    ]
    assert all(event.time_range.elapsed_us() > 0 for event in events)


@case
def counting_calls():
    with CommDebugMode() as mode:
        functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD).wait()
        with works_from_2_14():
            dist.broadcast(torch.ones(2), 0)
    assert mode.get_total_counts() == 1 + HAS_PYTHON_BACKENDS
    check_sum()


@case
def tensors_without_data():
    with works_from_2_14():
        dist.all_reduce(torch.ones(2, device="meta"))
    with FakeTensorMode(), works_from_2_14():
        dist.all_reduce(torch.ones(2))
    check_sum()


@case
def another_backend_for_another_device():
    logs = (
        unittest.TestCase().assertNoLogs if HAS_PYTHON_BACKENDS else unittest.TestCase().assertLogs
    )
    with logs("ccl", "WARNING") as logged:
        check_sum(
            group := dist.new_group(
                backend="cuda:fake,cpu:ccl" if HAS_PYTHON_BACKENDS else "cpu:ccl,cuda:fake"
            )
        )
    assert ccl.torch.communicator(group).size == 2
    if HAS_PYTHON_BACKENDS:
        assert group._get_backend(torch.device("cuda")).name() == "fake"
    else:
        assert "only ccl is in use" in logged.output[0]
        with pytest.raises(RuntimeError, match=r"Upgrade to torch 2\.14"):
            group._get_backend(torch.device("cuda"))


@case
def monitored_barrier():
    group = dist.new_group()
    if not HAS_PYTHON_BACKENDS:  # Torch itself refuses any name but "gloo".
        barrier = group.monitored_barrier
    else:
        barrier = lambda timeout: dist.monitored_barrier(group, timeout)  # noqa: E731
    barrier(timedelta(minutes=1))
    dist.barrier()
    if RANK == 0:
        with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier in 200 ms"):
            barrier(timedelta(seconds=0.2))
    dist.barrier()


@case
def gloos_works_are_as_they_were():
    gloo = dist.new_group(backend="gloo")
    work = dist.all_reduce(x := values(RANK, 4), group=gloo, async_op=True)
    assert work.wait() and work.is_completed() and gloo.name() == "gloo"
    same(work.result(), [x])
    assert dist.recv(x, group=gloo) == 0 if RANK else dist.send(x, 1, gloo) is None


@case
def torchs_checking_wrapper():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    check_sum(group := dist.new_group())
    assert ccl.torch.communicator(group).size == 2
    assert (
        dist.recv(torch.ones(1), group=group) == 0
        if RANK
        else not dist.send(torch.ones(1), 1, group)
    )
    dist.set_debug_level(dist.DebugLevel.OFF)


run_on_world()
