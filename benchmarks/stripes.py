"""A long send on one channel and on the automatic count, between hosts 10 ms apart. Needs root.

Over such a distance the kernel's largest TCP window limits a single connection.
"""

import multiprocessing
import os
import statistics
import sys
import time

import numpy as np
from delayed_network import INTERFACE, address_of, delayed_hosts, enter

import ccl

DELAY_S, NBYTES, N_ROUNDS = 0.01, 64 << 20, 5


def round_trip_s(comm, x):
    began = time.perf_counter()
    for move in (comm.recv, comm.send) if comm.rank else (comm.send, comm.recv):
        move(x, 1 - comm.rank)
    return time.perf_counter() - began


def run_rank(rank, namespace):
    enter(namespace)
    x = np.ones(NBYTES, np.uint8)
    with ccl.comm_init_rank(2, ccl.get_unique_id(), rank) as striped:
        single = striped.split(0, config=ccl.Config(max_channels=1))
        rounds = [[round_trip_s(comm, x) for comm in (single, striped)] for _ in range(N_ROUNDS)]
    if rank == 0:
        single_s, striped_s = map(statistics.median, zip(*rounds, strict=True))
        print(f"one channel {single_s:.3f} s, striped {striped_s:.3f} s, for a round trip")
        print(f"gain {single_s / striped_s:.2f}")


def main():
    os.environ.update(
        CCL_COMM_ID=f"{address_of(0)}:29400",
        CCL_TOKEN=os.urandom(16).hex(),
        CCL_SOCKET_IFNAME=INTERFACE,
        CCL_TIMEOUT="60",
    )
    context = multiprocessing.get_context("fork")
    with delayed_hosts(2, DELAY_S) as paths:
        ranks = [context.Process(target=run_rank, args=place) for place in enumerate(paths)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    return any(process.exitcode for process in ranks)


if __name__ == "__main__":
    sys.exit(main())
