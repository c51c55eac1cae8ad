"""Timing and checking, on one rank."""

import functools
import gc
import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import ccl
from ccl.comm.calls.kinds import Array
from ccl.config import checked_int
from ccl.engine._engine import view_of
from ccl.errors import ArgumentError
from ccl.tools.bench.options import Options
from ccl.tools.bench.values import DTYPES, Values, library_op
from ccl.tools.bench.workloads import WORKLOADS, Call, Setting

_POISON = 0xFF  # As bytes, NaN or -1.


class Case(NamedTuple):
    """One row of the table."""

    nbytes: int
    dtype: str
    op: str
    root: int


class Bench:
    def __init__(self, comm: ccl.Communicator, options: Options) -> None:
        self._comm, self._options = comm, options
        self._workload = WORKLOADS[options.collective]
        if options.root is not None:
            checked_int(options.root, "-r", 0, comm.size - 1)
        if options.collective == "hypercube" and comm.size.bit_count() != 1:
            raise ArgumentError(f"hypercube needs a power of two of ranks, and has {comm.size}")
        if options.collective == "hypercube" and options.n_aggregated > 1:
            raise ArgumentError("hypercube's exchanges follow one another; leave out -m")
        self._buffers = functools.lru_cache(1)(self._allocate)
        self._values = functools.lru_cache(4)(Values)

    def cases(self) -> Iterator[tuple[Case, float]]:
        """Each row, with the fraction of the work that comes before it."""
        options, workload = self._options, self._workload
        roots = range(self._comm.size) if options.root is None else [options.root]
        kinds = [
            *itertools.product(
                options.dtypes,
                options.ops if workload.reduces else ["none"],
                roots if workload.is_rooted else [-1],
            )
        ]
        n_rows = len(kinds) * len(options.sizes)
        n_rows_in_all = n_rows * max(1, options.n_cycles)
        done = itertools.count()
        for _ in range(options.n_cycles) if options.n_cycles else itertools.count():
            for kind, nbytes in itertools.product(kinds, options.sizes):
                yield Case(nbytes, *kind), next(done) % n_rows_in_all / n_rows_in_all

    def measure(self, case: Case) -> dict[str, Any]:
        """The row, as it is saved. It is the same on every rank."""
        comm, dtype = self._comm, np.dtype(DTYPES[case.dtype])
        n_shares = self._workload.n_shares(comm.size)
        count = case.nbytes // dtype.itemsize // n_shares
        size_bytes = count * n_shares * dtype.itemsize
        row = {"size": size_bytes, "count": count, "type": case.dtype}
        row |= {"redop": case.op, "root": case.root}
        op = library_op(case.op, comm.rank)
        for half, in_place in ("out_of_place", False), ("in_place", True):
            setting = Setting(comm, comm.rank, comm.size, count, op, case.root, in_place)
            row[half] = self._measure_half(setting, dtype, case.op, size_bytes)
        return row

    def _measure_half(
        self, setting: Setting, dtype: np.dtype[Any], op: str, size_bytes: int
    ) -> dict[str, Any]:
        options, workload, nranks = self._options, self._workload, setting.nranks
        x, out = self._operands(setting, dtype)
        call = workload.bind(setting, x, out)
        iteration = call if options.n_aggregated == 1 else _grouped(call, options.n_aggregated)

        def refill(seed: int) -> Values:
            values = self._values(dtype, op, nranks, seed)
            _on_host(out).view(np.uint8).fill(_POISON)
            _on_host(x)[...] = values.of(setting.rank, 0, len(x))
            return values

        refill(0)
        for _ in range(options.n_warmups):
            iteration()
        time_us = float(self._across_ranks(self._time_together(iteration)))
        if options.collective == "hypercube":
            size_bytes -= size_bytes // nranks
        gb_s = size_bytes / time_us / 1e3
        half: dict[str, Any] = {"time": time_us, "alg_bw": gb_s}
        half |= {"bus_bw": gb_s * workload.bus_factor(nranks), "nwrong": None}
        if options.percentiles:
            times_us = self._across_ranks(self._time_each(iteration))
            half["p50_us"], half["p99_us"] = np.percentile(times_us, [50, 99]).tolist()
        if options.n_checks:
            n_wrong = 0
            for seed in range(1, options.n_checks + 1):
                values = refill(seed)
                call()
                if (expected := workload.expected(setting, values)) is not None:
                    n_wrong += values.count_wrong(_on_host(out), expected)
            half["nwrong"] = self._comm.all_reduce(n_wrong)
        return half

    def _allocate(self, dtype: np.dtype[Any]) -> list[Any]:
        nbytes = self._options.sizes[-1]
        empty: Any = np.empty
        if self._options.memory == "device":
            empty = functools.partial(ccl.npu.empty, device=self._comm.device)
        try:
            return [empty(nbytes // dtype.itemsize, dtype) for _ in range(2)]
        except (MemoryError, ccl.npu.OutOfMemoryError) as error:
            raise ArgumentError(f"no room for two buffers of {nbytes} bytes; lower -e") from error

    def _operands(self, setting: Setting, dtype: np.dtype[Any]) -> tuple[Any, Any]:
        workload, count = self._workload, setting.n_elems
        n_all = count * workload.n_shares(setting.nranks)
        source, target = self._buffers(dtype)
        out = target[: n_all if workload.output_has_shares else count]
        x = source[: n_all if workload.input_has_shares else count]
        if not setting.in_place or len(x) > len(out):  # A scatter never writes into its input.
            return x, out
        return out if len(x) == len(out) else out[setting.rank * count :][:count], out

    def _time_together(self, iteration: Call) -> Array:
        """Microseconds a call, of iterations back to back."""
        n_iterations = self._options.n_iterations
        gc.disable()
        try:
            self._comm.barrier()
            began = time.perf_counter()
            for _ in range(n_iterations):
                iteration()
            elapsed_s = time.perf_counter() - began
        finally:
            gc.enable()
        return np.array(1e6 * elapsed_s / n_iterations / self._options.n_aggregated)

    def _time_each(self, iteration: Call) -> Array:
        """A run of its own, since reading the clock would show in the mean of a small call."""
        stamps = np.empty(self._options.n_iterations + 1)
        self._comm.barrier()
        stamps[0] = time.perf_counter()
        for index in range(1, len(stamps)):
            iteration()
            stamps[index] = time.perf_counter()
        return 1e6 * np.diff(stamps) / self._options.n_aggregated

    def _across_ranks(self, times_us: Array) -> Any:
        average = self._options.average
        if average == "rank 0":
            return self._comm.broadcast(times_us)
        return self._comm.all_reduce(times_us, "avg" if average == "mean" else average)


def _grouped(call: Call, n_calls: int) -> Call:
    def iteration() -> None:
        with ccl.group():
            for _ in range(n_calls):
                call()

    return iteration


def _on_host(operand: Any) -> Array:
    """A writable view. All calls here are on the default stream, so none is still running."""
    return view_of(operand, "buffer")
