"""The calls of real programs, each written as a user of ccl and a user of mpi4py would write it.

`ccl` and `mpi` give a function that makes one step and returns its result. `is_right` makes a step
on fresh data and checks it. Where lengths change, they follow a long cycle that all ranks share.
"""

import itertools

import numpy as np
from libraries import ramp

N_STEPS = 4096
"""No length, or set of counts, comes back sooner."""


class Pattern:
    def __init__(self, rank, size):
        self.rank, self.size = rank, size
        self.before, self.after = (rank - 1) % size, (rank + 1) % size
        self.random = np.random.default_rng(0)
        self.prepare()

    def total(self, n_elems):
        return sum(ramp(rank, n_elems) for rank in range(self.size))

    def sums_in_place(self, step, arrays):
        """Afterwards they hold zeros, which repeated sums cannot overflow."""
        for x in arrays:
            x[:] = ramp(self.rank, x.size)
        step()
        is_right = all(np.array_equal(x, self.total(x.size)) for x in arrays)
        for x in arrays:
            x[:] = 0
        return is_right


class NewLength(Pattern):
    def prepare(self):
        self.memory = np.zeros(6000, np.float32)
        lengths = self.random.permutation(np.arange(64, 6001))
        self.views = itertools.cycle([self.memory[:length] for length in lengths])

    def ccl(self, ccl, comm):
        views = self.views
        return lambda: comm.all_reduce(next(views))

    def mpi(self, MPI, comm):
        views = self.views

        def step():
            comm.Allreduce(MPI.IN_PLACE, x := next(views))
            return x

        return step

    def is_right(self, step):
        self.memory[:] = ramp(self.rank, self.memory.size)
        x = step()
        is_right = np.array_equal(x, self.total(x.size))
        self.memory[:] = 0
        return is_right


class Routing(Pattern):
    WIDTH = 64

    def prepare(self):
        self.tables = self.random.integers(0, 201, (N_STEPS, self.size, self.size))
        tokens = self.tokens(self.rank)
        self.steps = itertools.cycle(
            [(tokens[: table[self.rank].sum()], table[self.rank], table) for table in self.tables]
        )

    def tokens(self, rank):
        return ramp(rank, 200 * self.size * self.WIDTH).reshape(-1, self.WIDTH)

    def ccl(self, ccl, comm):
        def step():
            x, sent, table = next(self.steps)
            return comm.all_to_all(x, send_counts=sent), table

        return step

    def mpi(self, MPI, comm):
        received, width = np.empty(self.size, np.int64), self.WIDTH

        def step():
            x, sent, table = next(self.steps)
            comm.Alltoall(sent, received)
            out = np.empty((sum(received.tolist()), width), np.float32)
            comm.Alltoallv([x, sent * width], [out, received * width])
            return out, table

        return step

    def is_right(self, step):
        out, table = step()
        shares = [
            np.split(self.tokens(rank), sent.cumsum())[self.rank] for rank, sent in enumerate(table)
        ]
        return np.array_equal(out, np.concatenate(shares))


class RaggedGather(Pattern):
    def prepare(self):
        mine = ramp(self.rank, 2000)
        tables = self.random.integers(1, 2001, (N_STEPS, self.size))
        self.steps = itertools.cycle([(mine[: table[self.rank]], table) for table in tables])

    def ccl(self, ccl, comm):
        def step():
            x, table = next(self.steps)
            return comm.all_gather(x, counts="auto"), table

        return step

    def mpi(self, MPI, comm):
        mine, counts = np.empty(1, np.int64), np.empty(self.size, np.int64)

        def step():
            x, table = next(self.steps)
            mine[0] = len(x)
            comm.Allgather(mine, counts)
            lengths = counts.tolist()
            comm.Allgatherv(x, [out := np.empty(sum(lengths), np.float32), lengths])
            return out, table

        return step

    def is_right(self, step):
        out, table = step()
        return np.array_equal(out, np.concatenate([ramp(*each) for each in enumerate(table)]))


class Halo(Pattern):
    def prepare(self):
        self.edges = ramp(self.rank, 2048).reshape(2, 1024)
        self.halos = np.zeros_like(self.edges)

    def ccl(self, ccl, comm):
        (top, bottom), (above, below) = self.edges, self.halos
        before, after = self.before, self.after

        def step():
            with ccl.group():
                comm.recv(above, before, tag=0)
                comm.recv(below, after, tag=1)
                comm.send(bottom, after, tag=0)
                comm.send(top, before, tag=1)

        return step

    def mpi(self, MPI, comm):
        (top, bottom), (above, below) = self.edges, self.halos
        before, after = self.before, self.after
        return lambda: MPI.Request.Waitall(
            [
                comm.Irecv(above, before, 0),
                comm.Irecv(below, after, 1),
                comm.Isend(bottom, after, 0),
                comm.Isend(top, before, 1),
            ]
        )

    def is_right(self, step):
        self.halos[:] = 0
        step()
        wanted = ramp(self.before, 2048)[1024:], ramp(self.after, 1024)
        return np.array_equal(self.halos, wanted)


class HaloAsync(Halo):
    def ccl(self, ccl, comm):
        (top, bottom), (above, below) = self.edges, self.halos
        before, after = self.before, self.after

        def step():
            for work in (
                comm.recv(above, before, tag=0, async_op=True),
                comm.recv(below, after, tag=1, async_op=True),
                comm.send(bottom, after, tag=0, async_op=True),
                comm.send(top, before, tag=1, async_op=True),
            ):
                work.wait()

        return step


class Column(Pattern):
    def prepare(self):
        self.grid = self.grid_of(self.rank)

    def grid_of(self, rank):
        return ramp(rank, 512 * 66).astype(np.float64).reshape(512, 66)

    def ccl(self, ccl, comm):
        grid, before, after = self.grid, self.before, self.after
        return lambda: comm.sendrecv(grid[:, -2], after, grid[:, 0], before)

    def mpi(self, MPI, comm):
        grid, before, after, arrived = self.grid, self.before, self.after, np.empty(512)

        def step():
            comm.Sendrecv(grid[:, -2].copy(), after, 0, arrived, before)
            grid[:, 0] = arrived

        return step

    def is_right(self, step):
        self.grid[:, 0] = 0
        step()
        return np.array_equal(self.grid[:, 0], self.grid_of(self.before)[:, -2])


class Shift(Pattern):
    def prepare(self):
        self.x, self.out = ramp(self.rank, 256), np.zeros(256, np.float32)

    def ccl(self, ccl, comm):
        x, out, before, after = self.x, self.out, self.before, self.after
        return lambda: comm.sendrecv(x, after, out, before)

    def mpi(self, MPI, comm):
        x, out, before, after = self.x, self.out, self.before, self.after
        return lambda: comm.Sendrecv(x, after, 0, out, before)

    def is_right(self, step):
        self.out[:] = 0
        step()
        return np.array_equal(self.out, ramp(self.before, 256))


class AsyncReduce(Pattern):
    def prepare(self):
        self.x = np.zeros(256, np.float32)

    def ccl(self, ccl, comm):
        x = self.x
        return lambda: comm.all_reduce(x, async_op=True).wait()

    def mpi(self, MPI, comm):
        x = self.x
        return lambda: comm.Iallreduce(MPI.IN_PLACE, x).Wait()

    def is_right(self, step):
        return self.sums_in_place(step, [self.x])


class Gradients(Pattern):
    def prepare(self):
        lengths = self.random.permutation(np.geomspace(16, 16 << 10, 60).astype(int))
        self.gradients = [np.zeros(length, np.float32) for length in lengths]

    def ccl(self, ccl, comm):
        def step():
            with ccl.group():
                for x in self.gradients:
                    comm.all_reduce(x)

        return step

    def mpi(self, MPI, comm):
        gradients = self.gradients
        return lambda: MPI.Request.Waitall([comm.Iallreduce(MPI.IN_PLACE, x) for x in gradients])

    def is_right(self, step):
        return self.sums_in_place(step, self.gradients)


class Number(Pattern):
    def prepare(self):
        self.loss = self.rank + 0.5

    def ccl(self, ccl, comm):
        return lambda: comm.all_reduce(self.loss)

    def mpi(self, MPI, comm):
        return lambda: comm.allreduce(self.loss)

    def is_right(self, step):
        return step() == self.size**2 / 2


class SmallObject(Pattern):
    def prepare(self):
        tables = self.random.integers(0, 200, (N_STEPS, self.size)).tolist()
        self.steps = itertools.cycle([(self.metrics(self.rank, t), t) for t in tables])

    def metrics(self, rank, table):
        return {"rank": rank, "loss": 0.25 * rank, "note": "n" * table[rank]}

    def ccl(self, ccl, comm):
        return self.stepping(comm.all_gather_object)

    def mpi(self, MPI, comm):
        return self.stepping(comm.allgather)

    def stepping(self, all_gather):
        def step():
            mine, table = next(self.steps)
            return all_gather(mine), table

        return step

    def is_right(self, step):
        gathered, table = step()
        return gathered == [self.metrics(rank, table) for rank in range(self.size)]


class Task(Pattern):
    """Rank 0 hands each other rank a task, and takes the answers as they come."""

    def prepare(self):
        self.task = {"name": "square", "arguments": (1.5, 2, "three")}

    def ccl(self, ccl, comm):
        return self.stepping(comm.send_object, comm.recv_object, ccl.ANY)

    def mpi(self, MPI, comm):
        return self.stepping(comm.send, comm.recv, None)  # No buffer, and by default any source.

    def stepping(self, send, recv, anybody):
        workers = range(1, self.size)

        def hand_out():
            for worker in workers:
                send(self.task, worker)
            return [recv(anybody) for _ in workers]

        return (lambda: send((self.rank, recv(anybody)), 0)) if self.rank else hand_out

    def is_right(self, step):
        answers = step()
        return bool(self.rank) or sorted(answers) == [(n, self.task) for n in range(1, self.size)]


class Weights(Pattern):
    def prepare(self):
        self.weights = {f"layer{n}": ramp(n, 1 << 18) for n in range(16)}
        self.mine = None if self.rank else self.weights

    def ccl(self, ccl, comm):
        return lambda: comm.broadcast_object(self.mine)

    def mpi(self, MPI, comm):
        return lambda: comm.bcast(self.mine)

    def is_right(self, step):
        arrived = step()
        return all(np.array_equal(arrived[name], x) for name, x in self.weights.items())


class Subgroup(Pattern):
    def prepare(self):
        self.x = np.zeros(16, np.float32)

    def ccl(self, ccl, comm):
        def step():
            with comm.split(0) as child:
                child.all_reduce(self.x)

        return step

    def mpi(self, MPI, comm):
        def step():
            child = comm.Split(0)
            child.Allreduce(MPI.IN_PLACE, self.x)
            child.Free()

        return step

    def is_right(self, step):
        return self.sums_in_place(step, [self.x])


PATTERNS = {
    "new_length": NewLength,
    "routing": Routing,
    "ragged_gather": RaggedGather,
    "halo": Halo,
    "halo_async": HaloAsync,
    "column": Column,
    "shift": Shift,
    "async_reduce": AsyncReduce,
    "gradients": Gradients,
    "number": Number,
    "small_object": SmallObject,
    "task": Task,
    "weights": Weights,
    "subgroup": Subgroup,
}
