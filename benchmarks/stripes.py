"""A long send on one channel and on the automatic count, between hosts 10 ms apart. Needs root.

Over such a distance the kernel's largest TCP window limits a single connection.
"""

import statistics
import time

import numpy as np
from delayed_network import run_on_hosts

import ccl

DELAY_S, NBYTES, N_ROUNDS = 0.01, 64 << 20, 5


def round_trip_s(comm, x):
    began = time.perf_counter()
    for move in (comm.recv, comm.send) if comm.rank else (comm.send, comm.recv):
        move(x, 1 - comm.rank)
    return time.perf_counter() - began


def run_rank(rank):
    x = np.ones(NBYTES, np.uint8)
    with ccl.comm_init_rank(2, ccl.get_unique_id(), rank) as striped:
        single = striped.split(0, config=ccl.Config(max_channels=1))
        rounds = [[round_trip_s(comm, x) for comm in (single, striped)] for _ in range(N_ROUNDS)]
    if rank == 0:
        single_s, striped_s = map(statistics.median, zip(*rounds, strict=True))
        print(f"one channel {single_s:.3f} s, striped {striped_s:.3f} s, for a round trip")
        print(f"gain {single_s / striped_s:.2f}")


if __name__ == "__main__":
    run_on_hosts(run_rank, 2, 1, DELAY_S)
