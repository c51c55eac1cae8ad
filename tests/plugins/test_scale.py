"""64 real processes. They are forked from one interpreter, as starting each would take longer."""

import json
import subprocess
import sys

import pytest

JOB = """
import gc, json, multiprocessing, os, sys
import numpy as np
import ccl, ccl.comm.create

SIZE, N_HOSTS = 64, int(sys.argv[1])
inputs = np.random.default_rng(0).integers(1 << 40, size=(SIZE, 40_001))
total = inputs.sum(axis=0)


def run_rank(task):
    unique_id, rank = task
    os.environ["CCL_HOSTID"] = str(rank % N_HOSTS)
    with ccl.comm_init_rank(SIZE, unique_id, rank, ccl.Config(timeout=90)) as comm:
        is_right = all(
            (comm.all_reduce(inputs[rank, :n].copy()) == total[:n]).all() for n in (3, len(total))
        )
        return is_right, os.getpid(), len(comm._core.links.open)


gc.freeze()  # Or each rank's first collection would copy every page.
with multiprocessing.get_context("fork").Pool(SIZE) as pool:
    unique_id = ccl.get_unique_id()
    print(json.dumps(pool.map(run_rank, [(unique_id, rank) for rank in range(SIZE)], 1)))
"""


@pytest.mark.parametrize("n_hosts", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_64_ranks_init_and_all_reduce(n_hosts):
    output = subprocess.check_output([sys.executable, "-P", "-c", JOB, str(n_hosts)], timeout=110)
    are_right, pids, n_links = zip(*json.loads(output), strict=True)
    assert all(are_right) and len(set(pids)) == 64
    # On one crowded host the model may choose to send directly, which links every pair.
    assert sum(n_links) < 64 * 63 / 2 or n_hosts == 1
