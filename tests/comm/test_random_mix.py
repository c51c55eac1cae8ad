"""Every kind of call, in every manner, at random, on several threads and communicators at once.

All ranks draw the same calls from the seed, and can therefore work out each other's values. How a
call is made (blocking, async or grouped; dense or strided) is each rank's own draw.
`pytest -m slow tests/comm/test_random_mix.py` runs it for long.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import ccl
from support.ranks import PLACEMENTS, run, values

N_THREADS = 2
DTYPES = [np.int32, np.int64, np.float64]
MAX_LENGTHS = [3, 40, 3_000, 3_000, 90_000]


class Draw:
    """One call's figures, which all ranks share. Each method gives the call and its result."""

    def __init__(self, comm, shared, own):
        self.comm, self.rank, self.size, self._own = comm, comm.rank, comm.size, own
        self.side_effects = []  # Buffers that are no call's result, and what they must hold.
        self.dtype, most = shared.choice(DTYPES), shared.choice(MAX_LENGTHS)
        self.counts = shared.integers(0, most, (self.size, self.size))
        self.length, self.seed = int(self.counts[0, 0]), shared.integers(1 << 30)
        self.root, self.tag = int(shared.integers(self.size)), int(shared.integers(3))
        self.destination, self.source = (
            (self.rank + d) % self.size for d in (self.root, -self.root)
        )

    def of(self, rank, length):
        return values(rank, length, self.dtype, self.seed)

    def of_all(self, length):
        return np.stack([self.of(rank, length) for rank in range(self.size)])

    def buffer(self, length):
        """This rank's values, with a stride of its own choice."""
        step = self._own.choice([1, 1, 2, -1])
        view = np.empty(length * abs(step), self.dtype)[::step]
        view[:] = self.of(self.rank, length)
        return view

    def maybe_out(self, length):
        return self.buffer(length) if self._own.random() < 0.5 else None

    def all_reduce(self):
        n = self.length
        call = partial(self.comm.all_reduce, self.buffer(n), out=self.maybe_out(n))
        return call, self.of_all(n).sum(0)

    def reduce(self):
        call = partial(self.comm.reduce, self.buffer(self.length), "max", self.root)
        return call, self.of_all(self.length).max(0) if self.rank == self.root else None

    def scan(self):
        call = partial(self.comm.scan, self.buffer(self.length))
        return call, self.of_all(self.length).cumsum(0)[self.rank]

    def broadcast(self):
        call = partial(self.comm.broadcast, self.buffer(self.length), self.root)
        return call, self.of(self.root, self.length)

    def barrier(self):
        return self.comm.barrier, None

    def all_gather(self):
        out = self.maybe_out(self.length * self.size)
        call = partial(self.comm.all_gather, self.buffer(self.length), out=out)
        return call, self.of_all(self.length).ravel()

    def ragged_gather(self):
        counts = self.counts[0]
        call = partial(self.comm.gather, self.buffer(counts[self.rank]), self.root, counts="auto")
        whole = np.concatenate([self.of(rank, count) for rank, count in enumerate(counts)])
        return call, whole if self.rank == self.root else None

    def ragged_reduce_scatter(self):
        counts = self.counts[0]
        call = partial(self.comm.reduce_scatter, self.buffer(counts.sum()), counts=counts)
        return call, np.split(self.of_all(counts.sum()).sum(0), counts.cumsum())[self.rank]

    def scatter(self):
        n = self.length * self.size
        x = self.buffer(n) if self.rank == self.root else None
        share = np.split(self.of(self.root, n), self.size)[self.rank]
        return partial(self.comm.scatter, x, self.root), share

    def ragged_all_to_all(self):
        own_counts = self.counts[self.rank]
        call = partial(self.comm.all_to_all, self.buffer(own_counts.sum()), send_counts=own_counts)
        return call, np.concatenate(
            [
                np.split(self.of(rank, counts.sum()), counts.cumsum())[self.rank]
                for rank, counts in enumerate(self.counts)
            ]
        )

    def sendrecv(self):
        x, out = self.buffer(self.length), self.buffer(self.length)
        call = partial(self.comm.sendrecv, x, self.destination, out, self.source, tag=self.tag)
        self.side_effects.append((out, self.of(self.source, self.length)))
        return call, self.source


ARRAY_CALLS = [
    *(Draw.all_reduce, Draw.reduce, Draw.scan, Draw.broadcast, Draw.barrier, Draw.all_gather),
    *(Draw.ragged_gather, Draw.ragged_reduce_scatter, Draw.scatter, Draw.ragged_all_to_all),
    *(Draw.sendrecv, Draw.sendrecv),
]


def run_batch(comms, shared, own):
    """Some calls on any of the communicators, all of which are over before the next batch."""
    manner, outcomes = own.choice(["blocking", "async", "mixed", "grouped"]), []
    with ccl.group() if manner == "grouped" else contextlib.nullcontext():
        for _ in range(shared.integers(1, 8)):
            draw = Draw(comms[shared.integers(len(comms))], shared, own)
            call, expected = shared.choice(ARRAY_CALLS)(draw)
            is_async = manner != "blocking" and (manner != "mixed" or own.random() < 0.5)
            outcomes.append((draw, call, call(async_op=is_async), expected))
    for index in own.permutation(len(outcomes)):
        draw, call, outcome, expected = outcomes[index]
        result = outcome.wait() if isinstance(outcome, ccl.Work) else outcome
        np.testing.assert_array_equal(result, expected, err_msg=f"{manner} {call}")
        for buffer, contents in draw.side_effects:
            np.testing.assert_array_equal(buffer, contents, err_msg=f"{manner} {call}")

    comm, length = comms[shared.integers(len(comms))], shared.choice(MAX_LENGTHS)
    objects = [{rank: "x" * (length + rank)} for rank in range(comm.size)]
    assert comm.all_gather_object(objects[comm.rank]) == objects


def run_mix(world, seed, n_batches):
    def run_thread(index, comms):
        shared, own = (np.random.default_rng([seed, index, who]) for who in (0, 1 + world.rank))
        try:
            for _ in range(n_batches):
                run_batch(comms, shared, own)
        except BaseException as error:
            for comm in comms:
                comm.abort(repr(error))
            raise

    pairs = [[world.split(0), world.subgroup(range(world.size)[::-1])] for _ in range(N_THREADS)]
    with ThreadPoolExecutor(N_THREADS) as pool:
        list(pool.map(run_thread, range(N_THREADS), pairs))


@pytest.mark.parametrize(
    ("nranks", "placement"), [(2, "shm"), (2, "tcp"), (3, "mixed"), (4, "shm")]
)
def test_a_random_mix_of_calls(nranks, placement):
    run(run_mix, nranks, 1, 40, placement=placement)


@pytest.mark.slow
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("nranks", [2, 3, 5])
def test_a_long_random_mix_of_calls(nranks, placement):
    run(run_mix, nranks, 2, 600, placement=placement)
