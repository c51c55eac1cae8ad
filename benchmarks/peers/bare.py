"""What the machine allows in each cell: loops in C, with the knobs that suit it best.

ccl only starts the ranks and collects their times.
"""

import importlib
import mmap
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
from libraries import Ccl

HERE = Path(__file__).parent
STAGED, STREAMED, PULLED, MAPPED, PUSHED, PUSHED_MAPPED = range(6)
ARRAY_BYTES = 2 << 30
"""Addresses for one array in shared memory. They cost nothing until they are touched."""


def compile_loops(name):
    includes = (
        sysconfig.get_path("include"),
        np.get_include(),
        HERE.parent.parent / "src/ccl/transports/c",
    )
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-shared", "-fPIC", *(f"-I{path}" for path in includes)]
        subprocess.run(["cc", *flags, HERE / f"{name}.c", "-o", f"{folder}/_{name}.so"], check=True)
        sys.path.append(folder)
        return importlib.import_module(f"_{name}")


class Loops(Ccl):
    """`knobs` has the positions of each argument of the loops' `tune`."""

    def __init__(self, name, **knobs):
        super().__init__()
        self.loops = compile_loops(name)
        self.knobs = {"scatters": (True, False), "bypasses_cache": (False, True), **knobs}
        self.loops.tune(*(positions[0] for positions in self.knobs.values()))

    def tune(self, time_calls):
        """Turn one knob after another to its best position, twice, as they depend on each other."""
        best = {knob: positions[0] for knob, positions in self.knobs.items()}
        for knob, positions in [*self.knobs.items()] * 2:
            times_s = {}
            for position in positions:
                best[knob] = position
                self.loops.tune(*best.values())
                times_s[position] = min(time_calls(), time_calls())
            best[knob] = min(times_s, key=times_s.get)
        self.loops.tune(*best.values())

    def all_reduce(self, x):
        call = self.loops.call
        return lambda: call(x)

    def broadcast(self, x, root):
        call = self.loops.call
        return lambda: call(x, root)

    def all_gather(self, x, out):
        call = self.loops.call
        return lambda: call(x, out)


class BareTcp(Loops):
    def __init__(self):
        super().__init__("bare_tcp", piece_bytes=(1 << 20, 256 << 10, 4 << 20))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = self.comm.broadcast_object(listener.getsockname())
            connection = socket.create_connection(address) if self.rank else listener.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        self.loops.join(connection.detach(), self.rank)


class Bare(Loops):
    ways = (STAGED, STREAMED, PULLED, PUSHED)

    def __init__(self):
        pieces_bytes = 64 << 10, 16 << 10, 256 << 10, 1 << 20
        super().__init__("bare", uses_memcpy=(True, False), way=self.ways, piece_bytes=pieces_bytes)
        self.shared = self._share(self.size * (self.loops.QUEUE_BYTES + 2 * ARRAY_BYTES))
        cpus = set().union(*self.comm.all_gather_object(os.sched_getaffinity(0)))
        self.loops.join(self.shared, self.rank, self.size, self.size > len(cpus))

    def _share(self, nbytes):
        with open(os.memfd_create("bare"), "r+b") as own:
            own.truncate(nbytes)
            path = self.comm.broadcast_object(f"/proc/{os.getpid()}/fd/{own.fileno()}")
            with open(path, "r+b") as first:
                self.barrier()
                return mmap.mmap(first.fileno(), nbytes)


class BareShared(Bare):
    """Its arrays lie in shared memory, as `ccl.empty`'s and device tensors do."""

    ways = (MAPPED, STAGED, STREAMED, PUSHED_MAPPED)
    n_arrays = 0

    def array(self, values):
        self.n_arrays += 1
        place = 2 * self.rank + self.n_arrays % 2
        offset = self.size * self.loops.QUEUE_BYTES + place * ARRAY_BYTES
        array = np.frombuffer(self.shared, values.dtype, len(values), offset)
        array[:] = values
        return array, array
