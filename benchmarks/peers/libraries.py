"""Each library behind one small interface, called as its own users would call it.

A method returns a function of no arguments, so that the timed loop holds nothing but the call.
"""

import functools
import json
import os
import sys
from pathlib import Path

import numpy as np


def ramp(rank, n_elems):
    """Values that differ by rank and element, and whose sums are exact."""
    return np.resize(np.arange(1021, dtype=np.float32) + 3 * rank + 1, n_elems)


def bind_as_ccl_run_would():
    if cpus := json.loads(os.environ.get("RANKS_CPUS", "null")):
        os.sched_setaffinity(
            0, cpus[int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])]
        )


class Library:
    rank: int
    size: int

    def array(self, values):
        """A buffer of the library's own kind, and a numpy view of it."""
        return values, values

    def window(self, values):
        """It replaces the last one."""
        self.close_window()
        self._window = self.Window(self, values)
        self.barrier()
        return self._window

    def close_window(self):
        if window := vars(self).pop("_window", None):
            window.close()


class CclWindow:
    def __init__(self, library, values):
        self._bytes = win = library.comm.window(values.nbytes, np.uint8)
        self.local, self.close = win.local.view(values.dtype), win.close
        self.local[:] = values

    def put_signal(self, x, peer):
        call, x = self._bytes.put, x.view(np.uint8)
        return lambda: call(x, peer, signal=True)

    def wait_signal(self, peer):
        call = self._bytes.wait_signal
        return lambda: call(peer)

    def get(self, out, peer):
        call, out = self._bytes.get, out.view(np.uint8)
        return lambda: call(out, peer)

    def fetch_add(self, peer):
        call, dtype = self._bytes.fetch_add, np.dtype(np.int64)
        return lambda: call(1, peer, dtype=dtype)


class MpiWindow:
    """It stays in one passive epoch. MPI has no signal, so an empty message stands for one."""

    def __init__(self, library, values):
        self._comm, self._win = (
            library.comm,
            library.mpi.Win.Allocate(values.nbytes, comm=library.comm),
        )
        self.local = np.frombuffer(self._win.tomemory(), values.dtype)
        self.local[:] = values
        self._win.Lock_all()

    def close(self):
        self._win.Unlock_all()
        self._win.Free()

    def put_signal(self, x, peer):
        put, flush, send = self._win.Put, self._win.Flush, self._comm.Send
        return lambda: put(x, peer) or flush(peer) or send(b"", peer)

    def wait_signal(self, peer):
        call, nothing = self._comm.Recv, bytearray()
        return lambda: call(nothing, peer)

    def get(self, out, peer):
        get, flush = self._win.Get, self._win.Flush_local
        return lambda: get(out, peer) or flush(peer)

    def fetch_add(self, peer):
        add, flush = self._win.Fetch_and_op, self._win.Flush_local
        one, old = np.ones(1, np.int64), np.zeros((), np.int64)
        return lambda: add(one, old, peer) or flush(peer) or old


class Ccl(Library):
    Window = CclWindow

    def __init__(self):
        import ccl

        bind_as_ccl_run_would()
        self.ccl, self.comm = ccl, ccl.init()
        self.rank, self.size = self.comm.rank, self.comm.size

    def step_of(self, pattern):
        return pattern.ccl(self.ccl, self.comm)

    def barrier(self):
        self.comm.barrier()

    def slowest(self, seconds):
        return self.comm.all_reduce(np.array(seconds), "max")

    def all_reduce(self, x):
        call = self.comm.all_reduce
        return lambda: call(x)

    def broadcast(self, x, root):
        call = self.comm.broadcast
        return lambda: call(x, root)

    def all_gather(self, x, out):
        call = self.comm.all_gather
        return lambda: call(x, out=out)

    def reduce(self, x, out, root):
        call = self.comm.reduce
        return lambda: call(x, "sum", root, out=out)

    def reduce_scatter(self, x, out):
        call = self.comm.reduce_scatter
        return lambda: call(x, out=out)

    def all_to_all(self, x, out):
        call = self.comm.all_to_all
        return lambda: call(x, out=out)

    def send(self, x, peer):
        call = self.comm.send
        return lambda: call(x, peer)

    def recv(self, x, peer):
        call = self.comm.recv
        return lambda: call(x, peer)


class CclRefused(Ccl):
    """As in a sandbox that lets no process copy from another."""

    def __init__(self):
        sys.path.append(str(Path(__file__).parents[2] / "tests"))
        from support.seccomp import forbid

        forbid("process_vm_readv")
        forbid("process_vm_writev")
        super().__init__()


class CclShareable(Ccl):
    def array(self, values):
        array = self.ccl.empty(values.shape, values.dtype)
        array[:] = values
        return array, array


class CclDevice(Ccl):
    def array(self, values):
        tensor = self.ccl.npu.tensor(values)
        return tensor, np.from_dlpack(tensor)


class Mpi(Library):
    Window = MpiWindow

    def __init__(self):
        bind_as_ccl_run_would()  # Unless mpiexec has.
        from mpi4py import MPI

        self.mpi, self.comm = MPI, MPI.COMM_WORLD
        self.rank, self.size = self.comm.rank, self.comm.size

    def step_of(self, pattern):
        return pattern.mpi(self.mpi, self.comm)

    def barrier(self):
        self.comm.Barrier()

    def slowest(self, seconds):
        seconds = np.array(seconds)
        self.comm.Allreduce(self.mpi.IN_PLACE, seconds, self.mpi.MAX)
        return seconds

    def all_reduce(self, x):
        call, in_place = self.comm.Allreduce, self.mpi.IN_PLACE
        return lambda: call(in_place, x)

    def broadcast(self, x, root):
        call = self.comm.Bcast
        return lambda: call(x, root)

    def all_gather(self, x, out):
        call = self.comm.Allgather
        return lambda: call(x, out)

    def reduce(self, x, out, root):
        call, add = self.comm.Reduce, self.mpi.SUM
        return lambda: call(x, out, add, root)

    def reduce_scatter(self, x, out):
        call = self.comm.Reduce_scatter_block
        return lambda: call(x, out)

    def all_to_all(self, x, out):
        call = self.comm.Alltoall
        return lambda: call(x, out)

    def send(self, x, peer):
        call = self.comm.Send
        return lambda: call(x, peer)

    def recv(self, x, peer):
        call = self.comm.Recv
        return lambda: call(x, peer)


class Gloo(Library):
    def __init__(self):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        self.torch, self.dist = torch, dist
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def array(self, values):
        return self.torch.from_numpy(values), values

    def barrier(self):
        self.dist.barrier()

    def slowest(self, seconds):
        seconds = self.torch.from_numpy(np.array(seconds))
        self.dist.all_reduce(seconds, self.dist.ReduceOp.MAX)
        return seconds.numpy()

    def all_reduce(self, x):
        return functools.partial(self.dist.all_reduce, x)

    def broadcast(self, x, root):
        return functools.partial(self.dist.broadcast, x, root)

    def all_gather(self, x, out):
        return functools.partial(self.dist.all_gather_single, out, x)
