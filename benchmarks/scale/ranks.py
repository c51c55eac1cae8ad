"""Real ranks, as threads: 8 to a process, and each process with a `CCL_HOSTID` of its own.

    python benchmarks/scale/ranks.py [RANKS ...]

They init and make a first all_reduce; shrink while all are healthy; split; and then the second
process is killed, and the rest shrink and reduce again. The figures are CPU time for each rank.
"""

import argparse
import gc
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import ccl
import ccl.comm.create
from ccl.bootstrap.sockets import make_room_for

RANKS_PER_PROCESS = 8
VICTIM = 1
DEADLINE_S = 600


def init(rank, nranks, uid):
    comm = ccl.comm_init_rank(nranks, uid, rank)
    assert comm.all_reduce(1) == nranks
    return comm


def shrink(comm):
    child = comm.shrink()
    assert child.size == comm.size
    return child


def split(comm):
    return comm.split(comm.rank % 2)


def recover(comm):
    try:
        comm.all_reduce(1)
    except ccl.RankLostError:
        child = comm.shrink()
        assert child.all_reduce(1) == comm.size - RANKS_PER_PROCESS
        return child
    raise AssertionError("the call did not fail")


def host(index, nranks, pipe):
    """Runs each stage when it is told to, and answers with its CPU time so far."""
    os.environ["CCL_HOSTID"] = f"host{index}"
    make_room_for(2000)
    ranks = range(index * RANKS_PER_PROCESS, (index + 1) * RANKS_PER_PROCESS)
    with ThreadPoolExecutor(len(ranks)) as pool:
        ccl.init().close()  # A world of one, for the imports that are put off.
        kept = []
        while stage := pipe.recv():
            if isinstance(stage, ccl.UniqueId):
                comms = list(pool.map(init, ranks, [nranks] * len(ranks), [stage] * len(ranks)))
            elif stage != "report":
                kept += pool.map(globals()[stage], comms)
            pipe.send((time.process_time(), len(os.listdir("/proc/self/fd"))))


def measure(nranks):
    context, pipes, processes = multiprocessing.get_context("fork"), [], []
    gc.freeze()
    for index in range(nranks // RANKS_PER_PROCESS):
        ours, theirs = context.Pipe()
        pipes.append(ours)
        processes.append(context.Process(target=host, args=(index, nranks, theirs)))
        processes[-1].start()
        theirs.close()

    def ask(stage):
        for pipe in pipes:
            pipe.send(stage)
        assert all(pipe.poll(DEADLINE_S) for pipe in pipes), f"{stage} did not end"
        cpus_s, descriptors = zip(*(pipe.recv() for pipe in pipes), strict=True)
        return sum(cpus_s) + time.process_time(), max(descriptors)

    def run(name, stage):
        before_s, began = ask("report")[0], time.perf_counter()
        ask(stage)
        elapsed_s = time.perf_counter() - began
        time.sleep(0.3)  # For what a stage leaves to the control threads.
        after_s, n_descriptors = ask("report")
        each_ms = (after_s - before_s) / nranks * 1e3
        print(
            f"{nranks:>6} {name:<28} {each_ms:>8.2f} {elapsed_s:>8.2f} {n_descriptors:>12}",
            flush=True,
        )

    try:
        run("init and a first all_reduce", ccl.get_unique_id())
        run("shrink, all healthy", "shrink")
        run("split", "split")
        os.kill(processes[VICTIM].pid, signal.SIGKILL)
        del pipes[VICTIM]
        run("a kill, shrink, all_reduce", "recover")
    finally:
        for process in processes:
            process.kill()
            process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="*", default=[32, 256, 1024])
    print(f" ranks {'stage':<28}   CPU ms   wall s  descriptors")
    for nranks in parser.parse_args().ranks:
        measure(nranks)


main()
