"""Calls on gigabytes. They need about 10 GiB of memory."""

import re
from pathlib import Path

import numpy as np
import pytest

from support import ranks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MIB = 1 << 20
N_ELEMS = (1 << 31) + 17
PERIOD = 1_000_003  # A prime, so that data in the wrong place shows.


def blocks(x):
    return (x[first : first + PERIOD] for first in range(0, len(x), PERIOD))


def fill(x, pattern):
    for block in blocks(x):
        block[:] = pattern[: len(block)]
    return x


def repeats(x, pattern):
    return all(np.array_equal(block, pattern[: len(block)]) for block in blocks(x))


def move_and_reduce(comm):
    patterns = [ranks.values(rank, PERIOD, np.uint8) for rank in range(2)]
    x, mine = np.empty(N_ELEMS, np.uint8), patterns[comm.rank]
    assert repeats(comm.all_reduce(fill(x, mine)), sum(patterns))
    assert repeats(comm.broadcast(fill(x, mine), root=1), patterns[1])
    if comm.rank == 0:
        comm.send(fill(x, mine), 1)
    else:
        comm.recv(x[::-1], 0)
        assert repeats(x[::-1], patterns[0])
    gathered = comm.all_gather(fill(x, mine)[: 5 if comm.rank else None], counts="auto")
    assert repeats(gathered[:N_ELEMS], patterns[0])
    assert gathered[N_ELEMS:].tolist() == patterns[1][:5].tolist()


@pytest.mark.parametrize("placement", ["shm", "tcp"])
def test_more_than_2_to_the_31_elements(placement):
    ranks.run(move_and_reduce, 2, placement=placement, deadline_s=800)


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def extra_memory(comm, step):
    patterns = [ranks.values(rank, PERIOD) for rank in range(comm.size)]
    x = fill(np.ones(step << 28, np.float32)[::step], patterns[comm.rank])
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts afresh.
    before = peak_bytes()
    comm.all_reduce(x)
    extra_bytes = peak_bytes() - before
    assert repeats(x, sum(patterns))
    return extra_bytes


@pytest.mark.parametrize("placement", ["shm", "mixed"])
@pytest.mark.parametrize("step", [1, 2])
def test_a_gibibyte_all_reduce_needs_little_extra_memory(step, placement):
    extra_bytes = max(ranks.run(extra_memory, 3, step, placement=placement, deadline_s=800))
    print(f"{extra_bytes / MIB:.1f} MiB")
    assert extra_bytes < 64 * MIB
