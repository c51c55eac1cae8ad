"""How soon a fault ends the others' waits, and what waiting costs.

    python benchmarks/faults.py [--repeats 3]

Each time runs from the fault to the last error on any rank, and is the worst of the repeats.
The status is 1 if a target is missed.
"""

import argparse
import logging
import os
import signal
import sys
import threading
import time

import numpy as np

import ccl

N_RANKS, CULPRIT = 3, 1
ASLEEP_S = 0.15  # Long enough for a waiting rank to have gone to sleep.
IDLE_S = 2.0
PLACEMENTS = {
    "shm": None,
    "tcp": {"CCL_TRANSPORT": "tcp"},
    "mixed": [{"CCL_HOSTID": host} for host in "aba"],
}


def other_count(comm):
    comm.all_reduce(np.zeros(8 << 20 if comm.rank == CULPRIT else 1))


def other_root(comm):
    comm.reduce(np.zeros(1), root=(comm.rank + 1) % comm.size)
    comm.barrier()


def leave(comm):
    (comm.close if comm.rank == CULPRIT else comm.barrier)()


def abort(comm):
    comm.abort()


def press_ctrl_c(_):
    os.kill(os.getpid(), signal.SIGINT)


def ending_of(wait, kind):
    try:
        wait()
    except (kind, KeyboardInterrupt):
        return time.monotonic()
    return 0.0


def time_call(comm, call, kind):
    """The culprit makes its call when the others are asleep in theirs."""
    if comm.rank == CULPRIT:
        time.sleep(ASLEEP_S)
    return time.monotonic(), ending_of(lambda: call(comm), kind)


def time_interruption(comm, action, kind):
    """The culprit waits for a message, and the others in a barrier."""
    began = [0.0]
    if comm.rank != CULPRIT:
        return 0.0, ending_of(comm.barrier, kind)
    threading.Timer(ASLEEP_S, lambda: (began.append(time.monotonic()), action(comm))).start()
    ended = ending_of(lambda: comm.recv(np.zeros(1), 0), kind)
    return began[-1], ended


FAULTS = {
    "8 B against 64 MiB": (1.0, time_call, other_count, ccl.MismatchError),
    "roots differ": (1.0, time_call, other_root, ccl.MismatchError),
    "a rank leaves early": (1.0, time_call, leave, ccl.RankLostError),
    "abort from a thread": (0.2, time_interruption, abort, ccl.AbortedError),
    "Ctrl-C": (0.2, time_interruption, press_ctrl_c, ccl.AbortedError),
}


def time_cycle(world):
    """Until every rank has warned of a deadlock."""
    first, second, warned = world.split(0), world.split(0), threading.Event()
    handler = logging.Handler()
    handler.emit = lambda record: "deadlock" in record.getMessage() and warned.set()
    logging.getLogger("ccl").addHandler(handler)
    times = [time.monotonic()]

    def watch():
        warned.wait()
        times.append(time.monotonic())
        time.sleep(IDLE_S)  # For the others to warn. After a call here, it would be no deadlock.
        first.abort(), second.abort()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    ending_of((second if world.rank == CULPRIT else first).barrier, ccl.AbortedError)
    assert warned.is_set(), "a rank did not warn"
    watcher.join()
    return world.all_reduce(times[1] - times[0], "max")


def idle_share(world, n_receives):
    """Of one core, on the rank that uses the most."""
    if world.rank == CULPRIT:
        time.sleep(IDLE_S)
    works = [world.recv(np.zeros(1), ccl.ANY, tag=n, async_op=True) for n in range(n_receives)]
    began, used_s = time.monotonic(), time.process_time()
    world.barrier()
    share = (time.process_time() - used_s) / (time.monotonic() - began)
    for work in works:
        work.cancel()
    return world.all_reduce(0.0 if world.rank == CULPRIT else share, "max")


def measure(world, n_repeats):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rows = {}
    for name, (target_s, timer, *args) in FAULTS.items():
        spans_s = []
        for _ in range(n_repeats):
            comm = world.split(0)
            world.barrier()
            began, ended = world.all_reduce(np.array(timer(comm, *args)), "max")
            assert ended, f"{name}: no rank saw an error"
            spans_s.append(ended - began)
            comm.close()
        rows[f"{name} (ms)"] = 1e3 * target_s, 1e3 * max(spans_s)
    rows["warning of a cycle (ms)"] = 5000, 1e3 * time_cycle(world)
    rows["waiting (% of a core)"] = 2, 100 * idle_share(world, 0)
    rows["with 1,000 receives posted (%)"] = 2, 100 * idle_share(world, 1000)
    return rows


def kill_in_transfer(comm):
    x, when = np.zeros(1 << 20), comm.broadcast(time.monotonic() + ASLEEP_S, CULPRIT)
    if comm.rank == CULPRIT:
        threading.Timer(when - time.monotonic(), os.kill, (os.getpid(), signal.SIGKILL)).start()
    while not (ended := ending_of(lambda: comm.all_reduce(x), ccl.RankLostError)):
        pass
    return ended - when


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=3)
    n_repeats, columns = parser.parse_args().repeats, []
    for env in PLACEMENTS.values():
        kills = [
            ccl.spawn(kill_in_transfer, N_RANKS, env=env, return_exceptions=True)
            for _ in range(n_repeats)
        ]
        worst_s = max(s for kill in kills for rank, s in enumerate(kill) if rank != CULPRIT)
        rows = ccl.spawn(measure, N_RANKS, n_repeats, env=env)[0]
        columns.append({"SIGKILL in a transfer (ms)": (1000, 1e3 * worst_s)} | rows)
    print(f"{f'{N_RANKS} ranks':32}{'target':>8}" + "".join(f"{name:>8}" for name in PLACEMENTS))
    for name, (target, _) in columns[0].items():
        print(f"{name:32}{target:8g}" + "".join(f"{column[name][1]:8.1f}" for column in columns))
    return any(value > target for column in columns for target, value in column.values())


if __name__ == "__main__":
    sys.exit(main())
