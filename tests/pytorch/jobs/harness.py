"""What the jobs share. A job runs its cases in order on every rank, or those that argv names."""

import contextlib
import os
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import ccl

CASES = []
HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14"

# Their names before torch 2.13.
vars(dist).setdefault("all_gather_single", dist.all_gather_into_tensor)
vars(dist).setdefault("reduce_scatter_single", dist.reduce_scatter_tensor)


def case(function):
    CASES.append(function)
    return function


def run_cases(speaks=True):
    chosen = [each for each in CASES if each.__name__ in sys.argv[1:] or not sys.argv[1:]]
    for function in chosen:
        began = time.monotonic()
        function()
        if speaks:
            print(f"{function.__name__}: {time.monotonic() - began:.1f} s", flush=True)
    if speaks:
        print(f"all {len(chosen)} cases passed")


def run_on_world(backend="ccl"):
    dist.init_process_group(backend)
    run_cases(speaks=dist.get_rank() == 0)
    dist.destroy_process_group()


def world_on_hosts(n_hosts):
    """A second world, made as RLHF frameworks make theirs. A subgroup would keep the hosts."""
    c10d, rank, size = dist.distributed_c10d, dist.get_rank(), dist.get_world_size()
    with mock.patch.dict(os.environ, CCL_HOSTID=f"host{rank % n_hosts}"):
        store, timeout = c10d._get_default_store(), dist.default_pg_timeout
        group, _ = c10d._new_process_group_helper(
            size, rank, [], "ccl", store, "second", timeout=timeout
        )
    c10d._world.pg_group_ranks[group] = {each: each for each in range(size)}
    return group


def values(rank, *shape, dtype=torch.float32, high=1000):
    """Whole numbers that differ by rank and by element."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, high, shape, generator=generator).to(dtype)


def same(actual, expected):
    """Exactly. `assert_close` would cost each rank seconds of imports."""
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            same(*pair)
    elif actual is not expected:
        assert actual.dtype == expected.dtype and actual.equal(expected), (actual, expected)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)
    )


def batch(step, rank):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * step + rank))


def train(model, ranks, n_steps=3):
    """SGD on the batches of these ranks together."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(n_steps):
        optimizer.zero_grad()
        model(torch.cat([batch(step, rank) for rank in ranks])).square().mean().backward()
        optimizer.step()
    return model


@contextlib.contextmanager
def race(number, words):
    """Expects a RaceError that cites the script's lines `# earlier N` and `# later N`."""
    try:
        yield
    except ccl.npu.RaceError as error:
        lines = list(enumerate(Path(sys.argv[0]).read_text().splitlines(), 1))
        for mark in f"# earlier {number}", f"# later {number}":
            (line,) = (at for at, text in lines if text.endswith(mark))
            assert f"{Path(sys.argv[0]).name}:{line} " in str(error), error
        assert words in str(error), error
    else:
        raise AssertionError(f"race {number} was not reported")
