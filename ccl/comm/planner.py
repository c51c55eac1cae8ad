"""Turns a checked call into a plan for the engine, and keeps the plans that were used lately."""

import dataclasses
import functools
from typing import Any, NamedTuple

from ccl.algorithms.selection import Selector
from ccl.algorithms.topology import Topology
from ccl.comm.call import Call
from ccl.comm.intake import Array
from ccl.comm.lowering import Buffers, cut, lower
from ccl.comm.methods import MIN_TRIED_BYTES, trials_for
from ccl.engine import _engine as native
from ccl.engine._engine import Engine, Plan, Trial
from ccl.engine.kernels import Kernel
from ccl.engine.steps import Layout, layout_of
from ccl.log import TRACE, logger

_N_CACHED_PLANS = 512


class Shape(NamedTuple):
    """What a schedule needs to know of a collective. Lengths count elements."""

    collective: str
    itemsize: int
    inputs: int | tuple[int, ...]
    """The buffer's length if the algorithm may cut it as it likes, else that of each chunk."""
    outputs: int | tuple[int, ...]
    root: int = 0
    kernel: Kernel | None = None
    is_ragged_exchange: bool = False
    """Ranks do not know each other's lengths, so nothing may be chosen by them."""
    input_is_overwritten: bool = False


class Planner:
    """The plans of one rank of one communicator."""

    def __init__(
        self, engine: Engine, selector: Selector, topology: Topology, rank: int, deterministic: bool
    ) -> None:
        self.deterministic = deterministic
        self._engine, self._selector, self._topology, self._rank = engine, selector, topology, rank
        self._collectives = functools.lru_cache(_N_CACHED_PLANS)(self._plan_collective)
        self._trials: dict[tuple[str | None, int], tuple[Trial, ...]] = {}
        self._others = functools.lru_cache(_N_CACHED_PLANS)(self._plan_other)

    def collective(
        self, call: Call, shape: Shape, source: Array | None, target: Array | None
    ) -> Plan:
        return self._collectives(call, shape, (layout_of(source), layout_of(target)))

    def message(self, kind: int, call: Call, peer: int, array: Array | None) -> Plan:
        """For a send or a receive."""
        return self._others(
            kind, call, peer, 0 if array is None else array.nbytes, layout_of(array)
        )

    def deferred(self, call: Call) -> Plan:
        """For a collective whose lengths an earlier one is still to bring."""
        return self._others(native.PLAN_DEFERRED, call, 0, 0, None)

    def close(self) -> None:
        self._collectives.cache_clear()
        self._others.cache_clear()
        self._selector.close()

    def _plan_collective(
        self, call: Call, shape: Shape, layouts: tuple[Layout | None, Layout | None]
    ) -> Plan:
        kernel = shape.kernel
        n_inputs, n_outputs = (n if isinstance(n, int) else sum(n) for n in shape[2:4])
        wire_bytes = max(n_inputs, n_outputs) * (kernel.wire_itemsize if kernel else shape.itemsize)
        choice = self._selector.choose(
            shape.collective,
            0 if shape.is_ragged_exchange else wire_bytes,
            root=shape.root,
            rank_order=bool(kernel) and self.deterministic,
            compute_once=self._must_compute_once(call, kernel),
            ragged=shape.is_ragged_exchange,
        )

        def chunks(lengths: int | tuple[int, ...]) -> list[int]:
            scale = 1 if kernel else shape.itemsize
            if isinstance(lengths, int):
                return cut(lengths * scale, choice.schedule.n_chunks, shape.itemsize // scale)
            return [length * scale for length in lengths]

        gets_identity = shape.collective == "exclusive_scan" and self._rank == 0
        identity = kernel.identity if kernel and gets_identity else None
        buffers = Buffers(
            chunks(shape.inputs),
            chunks(shape.outputs),
            input_is_strided=layouts[0] is not None,
            output_is_strided=layouts[1] is not None,
            input_is_overwritten=shape.input_is_overwritten,
            filler=None if identity is None else identity.tobytes(),
        )
        method = f"{choice.algorithm}, tiles of {choice.tile_bytes} B, {choice.channels} channel(s)"
        call = dataclasses.replace(call, method=method)
        logger.log(TRACE, "rank %d: %s by %s", self._rank, call, method)
        lowered = lower(choice, buffers, kernel, self._topology, self._rank)
        # A straight run counts no tile, so it would put the ranks' trials out of step.
        tried_bytes = 0 if lowered.is_straight else wire_bytes
        return Plan(
            self._engine,
            native.PLAN_COLLECTIVE,
            call,
            call.digest(),
            nbytes=(n_inputs * shape.itemsize, n_outputs * shape.itemsize),
            layouts=layouts,
            **self._methods(shape.collective, tried_bytes, reduces=bool(kernel)),
            **lowered._asdict(),
        )

    def _plan_other(
        self, kind: int, call: Call, peer: int, nbytes: int, layout: Layout | None
    ) -> Plan:
        return Plan(
            self._engine,
            kind,
            call,
            call.digest(),
            nbytes=(nbytes, nbytes),
            layouts=(layout, layout),
            peer=peer,
            **self._methods(None, nbytes, reduces=False),
        )

    def _methods(self, collective: str | None, nbytes: int, *, reduces: bool) -> dict[str, Any]:
        """Calls of one kind and about one size share what is learnt, whatever their root."""
        if nbytes < MIN_TRIED_BYTES:
            return {}
        if (key := (collective, nbytes.bit_length())) not in self._trials:
            self._trials[key] = trials_for(collective, nbytes, self._topology.size, reduces=reduces)
        return {"trials": self._trials[key]}

    def _must_compute_once(self, call: Call, kernel: Kernel | None) -> bool:
        """Whether two ranks that each reduced an element might come to different bits."""
        if kernel is None or call.dtype is None:
            return False
        # Unlike processors pick different zeros as the larger of 0.0 and -0.0.
        picks_a_zero = kernel.name in ("min", "max") and call.dtype.kind not in "biu"
        return kernel.compute_once or (picks_a_zero and len(self._topology.hosts) > 1)
