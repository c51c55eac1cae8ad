"""Random calls, sizes and delays, with a kill and a new communicator every so often.

    python tests/faults/chaos.py --calls 1000000 --kills 500 [--seed 0]

Every element of every result is checked, and every survivor must name the rank that was killed.
A call counts once, however many ranks make it. The seed fixes the calls and victims; the moment at
which a kill lands is the machine's.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import resource
import sys
import time
import traceback
from typing import NamedTuple

import numpy as np

import ccl
import ccl.comm.create  # Imported before the forks, so that a replacement starts at once.

SIZES = [2, 2, 2, 3, 3, 4]
DTYPES = ["float32", "float64", "int32", "int64"]
N_OFFSETS = 4093
MOST_ELEMS = 1 << 17
N_SHAPES = 16  # For each communicator, so that calls are repeated as they are in programs.
PATIENCE_S = 100


class Round(NamedTuple):
    """The life of one communicator."""

    seed: str
    size: int
    placement: str
    n_calls: int
    victim: int | None


class Data:
    """What every rank passes in one call. It differs by rank, element and step."""

    def __init__(self, comm, table, n, root, step):
        self.rank, self.size, self.n, self.root = comm.rank, comm.size, n, root
        self.step, self.is_root, self.inputs = step, comm.rank == root, []
        self.rows = table[:, step % N_OFFSETS :]
        self.all = self.rows[:, :n]
        self.right, self.left = (self.rank + 1) % self.size, (self.rank - 1) % self.size

    def x(self, n=None):
        self.inputs.append(self.rows[self.rank, : self.n if n is None else n].copy())
        return self.inputs[-1]

    def blank(self):
        return np.zeros(self.n, self.rows.dtype)

    def shares(self):
        return self.rows[:, self.rank * self.n : (self.rank + 1) * self.n]

    def count(self, sender, receiver=0):
        return self.n * ((sender + 2 * receiver + self.root) % 3) // 2

    def counts(self):
        return [self.count(rank) for rank in range(self.size)]

    def label(self, rank):
        return {"step": self.step, "rank": rank}


# Each gives a call's result or Work, and the expected result. `o` holds async_op.


def all_reduce(comm, d, o):
    return comm.all_reduce(d.x(), out=d.blank(), **o), np.add.reduce(d.all, dtype=d.all.dtype)


def all_reduce_in_place(comm, d, o):
    return comm.all_reduce(d.all[d.rank].copy(), "max", **o), np.maximum.reduce(d.all)


def all_reduce_strided(comm, d, o):
    return comm.all_reduce(d.all[d.rank].repeat(2)[::2], "min", **o), np.minimum.reduce(d.all)


def reduce(comm, d, o):
    expected = np.add.reduce(d.all, dtype=d.all.dtype) if d.is_root else None
    return comm.reduce(d.x(), root=d.root, out=d.blank() if d.is_root else None, **o), expected


def scan(comm, d, o):
    expected = np.add.reduce(d.all[: d.rank + 1], dtype=d.all.dtype)
    return comm.scan(d.x(), out=d.blank(), **o), expected


def broadcast(comm, d, o):
    return comm.broadcast(d.all[d.rank].copy(), d.root, **o), d.all[d.root]


def all_gather(comm, d, o):
    return comm.all_gather(d.x(), **o), d.all


def all_gather_ragged(comm, d, o):
    expected = np.concatenate([row[:n] for row, n in zip(d.rows, d.counts(), strict=True)])
    return comm.all_gather(d.x(d.count(d.rank)), counts="auto", **o), expected


def gather(comm, d, o):
    return comm.gather(d.x(), d.root, **o), d.all if d.is_root else None


def reduce_scatter(comm, d, o):
    expected = np.add.reduce(d.shares(), dtype=d.all.dtype)
    return comm.reduce_scatter(d.x(d.n * d.size), **o), expected


def scatter(comm, d, o):
    x = d.x(d.n * d.size) if d.is_root else None
    return comm.scatter(x, d.root, out=d.blank(), **o), d.shares()[d.root]


def all_to_all(comm, d, o):
    return comm.all_to_all(d.x(d.n * d.size), **o), d.shares()


def all_to_all_ragged(comm, d, o):
    counts = [[d.count(sender, to) for to in range(d.size)] for sender in range(d.size)]
    parts = [row[sum(c[: d.rank]) :][: c[d.rank]] for row, c in zip(d.rows, counts, strict=True)]
    sent = counts[d.rank]
    return comm.all_to_all(d.x(sum(sent)), send_counts=sent, **o), np.concatenate(parts)


def barrier(comm, d, o):
    return comm.barrier(**o), None


def sendrecv(comm, d, o):
    d.received = d.blank()
    return comm.sendrecv(d.x(), d.right, d.received, d.left, tag=d.root, **o), d.all[d.left]


def send_and_receive_from_any(comm, d, o):
    d.received = d.blank()
    if d.left == d.root:
        return comm.recv(d.received, ccl.ANY, tag=d.step + 10, **o), d.all[d.root]
    return comm.send(d.x(), d.right if d.is_root else ccl.NOBODY, tag=d.step + 10, **o), None


def objects(comm, d, _):
    everybody = [d.label(rank) for rank in range(d.size)]
    match d.step % 5:
        case 0:
            return comm.broadcast_object(d.label(d.rank), d.root), d.label(d.root)
        case 1:
            return comm.all_gather_object(d.label(d.rank)), everybody
        case 2:
            return comm.gather_object(d.label(d.rank), d.root), everybody if d.is_root else None
        case 3:
            return comm.scatter_object(everybody, d.root), d.label(d.rank)
    if d.left == d.root:
        return comm.recv_object(d.root, tag=9), d.label(d.root)
    return comm.send_object(d.label(d.rank), d.right if d.is_root else ccl.NOBODY, tag=9), None


def split(comm, d, _):
    try:
        with contextlib.closing(comm.split(0, key=-d.rank)) as child:
            return child.all_gather(d.x()), d.all[::-1]
    except ccl.RankLostError:  # The child may be first to know, and numbers its ranks otherwise.
        comm._core.life.abort.wait(PATIENCE_S)
        raise comm.error from None


ARRAY_CALLS = [
    *(all_reduce, all_reduce_in_place, all_reduce_strided, reduce, scan, broadcast, all_gather),
    *(all_gather_ragged, gather, reduce_scatter, scatter, all_to_all, all_to_all_ragged, barrier),
    *(sendrecv, send_and_receive_from_any),
]


def verify(call, d, result, expected):
    for x in d.inputs:
        x[...] = -1  # A peer that is still reading it will be caught.
    if isinstance(expected, np.ndarray):
        result = getattr(d, "received", result)
        is_right = result.tobytes() == expected.tobytes()
    else:
        is_right = result == expected
    if not is_right:
        where = f"{call.__name__} of {d.n} {d.all.dtype}, step {d.step}, rank {d.rank}"
        raise AssertionError(f"wrong result in {where}: {result}, not {expected}")


def make_calls(comm, seed, tables):
    """Go on for ever, and yield the number of calls after each batch."""
    shared, own = random.Random(seed), random.Random(f"{seed} {comm.rank}")

    def shape(call, most_elems):
        n = int(most_elems ** shared.random()) - 1
        return call, tables[shared.choice(DTYPES)][: comm.size], n, shared.randrange(comm.size)

    usual = [shape(call, 2000) for call in shared.choices(ARRAY_CALLS, k=N_SHAPES)]
    step = 0
    while True:
        if own.random() < 0.005:
            time.sleep(own.random() * 0.003)
        luck, n_calls, way = shared.random(), 1, "blocking"
        if luck < 0.001:
            shapes = [shape(split, 100)]
        elif luck < 0.02:
            shapes = [shape(objects, 1)]
        elif luck < 0.04:
            shapes = [shape(shared.choice(ARRAY_CALLS), MOST_ELEMS)]
        else:
            if luck < 0.4:  # Ranks need not group alike.
                n_calls, way = shared.randint(1, 12), own.choice(["group", "group", "async"])
            shapes = shared.choices(usual, k=n_calls)
        batch = [(call, Data(comm, *rest, step + i)) for i, (call, *rest) in enumerate(shapes)]
        if way == "group":
            with ccl.group():
                outcomes = [call(comm, d, {}) for call, d in batch]
        else:
            outcomes = [call(comm, d, {"async_op": way == "async"}) for call, d in batch]
        for (call, d), (result, expected) in zip(batch, outcomes, strict=True):
            verify(call, d, result if way == "blocking" else result.wait(), expected)
        step += n_calls
        yield step


def play(pipe, round_, rank, unique_id, tables):
    """The number of calls that were verified, and the ranks that were named as lost."""
    os.environ["CCL_HOSTID"] = str(rank % 2 if round_.placement == "mixed" else 0)
    config = ccl.Config(transport="tcp" if round_.placement == "tcp" else None, timeout=PATIENCE_S)
    n_calls, has_asked = 0, False
    comm = ccl.comm_init_rank(round_.size, unique_id, rank, config)
    pipe.send("ready")
    pipe.recv()
    try:
        for n_calls in make_calls(comm, round_.seed, tables):
            if n_calls >= round_.n_calls and round_.victim is None:
                break
            if n_calls >= round_.n_calls and rank == round_.victim and not has_asked:
                pipe.send("kill me")
                has_asked = True
    except ccl.RankLostError as error:
        return n_calls, error.ranks, str(error)
    finally:
        comm.close()
    return n_calls, (), ""


def serve(pipe, tables):
    try:
        while True:
            order = pipe.recv()
            pipe.send(ccl.get_unique_id() if order == "id" else play(pipe, *order, tables))
    except BaseException:
        pipe.send(RuntimeError(traceback.format_exc()))


class Worker:
    def __init__(self, tables):
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, tables), daemon=True)
        self.process.start()
        theirs.close()

    def answer(self):
        if not self.pipe.poll(2 * PATIENCE_S):
            raise TimeoutError(f"process {self.process.pid} hangs")
        if isinstance(answer := self.pipe.recv(), Exception):
            raise answer
        return answer

    def kill(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def run_round(round_, workers, tables):
    """The number of calls that every survivor verified."""
    players = workers[: round_.size]
    players[0].pipe.send("id")
    unique_id = players[0].answer()
    for rank, worker in enumerate(players):
        worker.pipe.send((round_, rank, unique_id))
    for worker in players:
        worker.answer()
    for worker in players:
        worker.pipe.send("go")
    lost = () if round_.victim is None else (round_.victim,)
    for rank in lost:
        players[rank].answer()
        players.pop(rank).kill()
    outcomes = [worker.answer() for worker in players]
    if any(named != lost for _, named, _ in outcomes):
        raise AssertionError(f"{round_}: the survivors said {outcomes}")
    for rank in lost:
        workers[rank] = Worker(tables)
    return min(n_calls for n_calls, *_ in outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    shape = (max(SIZES), N_OFFSETS + max(SIZES) * MOST_ELEMS)
    table = np.random.default_rng(args.seed).integers(1, 1 << 20, shape)
    tables = {dtype: table.astype(dtype) for dtype in DTYPES}
    workers = [Worker(tables) for _ in range(max(SIZES))]
    chance, n_calls, n_kills, began = random.Random(args.seed), 0, 0, time.monotonic()
    try:
        for number in itertools.count():
            size, placement = chance.choice(SIZES), ["shm", "tcp", "mixed"][number % 3]
            is_last = n_kills == args.kills
            quota = max(1, args.calls - n_calls if is_last else args.calls // (args.kills + 1))
            victim = None if is_last else chance.randrange(size)
            round_ = Round(f"{args.seed} {number}", size, placement, quota, victim)
            n_calls += run_round(round_, workers, tables)
            if is_last:
                break
            n_kills += 1
            if n_kills % 25 == 0:
                print(f"{n_calls} calls, {n_kills} kills so far", file=sys.stderr, flush=True)
    finally:
        for worker in workers:
            worker.kill()
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(f"{n_calls} calls and {n_kills} kills: no wrong element, no hang")
    print(f"{time.monotonic() - began:.0f} s, and {cpu_s:.0f} s of CPU")


if __name__ == "__main__":
    main()
