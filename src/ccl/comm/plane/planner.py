"""Answers the engine's questions: which kernel for a dtype and op, and which program for a size.

It keeps each answer, so none of this runs again for another call of the same kind.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from ccl.algorithms.collectives import COLLECTIVES, REDUCING
from ccl.algorithms.selection import Selector
from ccl.algorithms.topology import Topology
from ccl.comm.plane import methods
from ccl.comm.plane.lowering import Needs, lower
from ccl.engine import _engine as native
from ccl.engine.kernels import kernel_for
from ccl.errors import ArgumentError
from ccl.log import TRACE, logger

_LINE_BYTES = 64
_N_SHARED_PROGRAMS = 256
_N_SHARED_PLANS = 64

_shared: "dict[Hashable, Plans]" = {}  # Least lately used first.


def digest_of(text: str) -> int:
    """What stands for a name in the hash of a call."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class _Answer(NamedTuple):
    """How to run one kind of call over a range of sizes."""

    sizes: range
    program: native.Program
    tile_bytes: int
    method: str
    digest: int


class Plans:
    """The kernels and programs of one rank of one topology. Any thread may use it."""

    def __init__(
        self, selector: Selector, topology: Topology, rank: int, deterministic: bool
    ) -> None:
        self.selector, self.topology, self.rank = selector, topology, rank
        self.is_shared = False
        self.dtypes: dict[Any, Any] = {}
        """The engines keep their kernels in this."""
        self._deterministic = deterministic
        self._answers: dict[tuple[int, int, int], list[_Answer]] = {}
        # Many ranges of sizes have the same program.
        self._lower = functools.lru_cache(_N_SHARED_PROGRAMS)(
            functools.partial(lower, topology, rank)
        )

    def kernel(
        self, dtype: np.dtype[Any], op: object, n_terms: int, is_exclusive: bool
    ) -> native.Kernel:
        kernel = kernel_for(dtype, op, max(1, n_terms), self._deterministic)
        if is_exclusive and kernel.identity is None:
            raise ArgumentError(
                f"op={kernel.name!r} has no identity to give rank 0 for {dtype}; "
                "use exclusive=False"
            )
        # Unlike processors pick different zeros as the larger of 0.0 and -0.0.
        picks_a_zero = kernel.name in ("min", "max") and dtype.kind not in "biu"
        needs = {
            Needs.COMPUTE_ONCE: kernel.compute_once or (picks_a_zero and self.topology.n_hosts > 1),
            Needs.WIDENING: kernel.widen,
            Needs.MULTIPLYING: kernel.before,
            Needs.DIVIDING: kernel.after,
        }
        divide, divisor = kernel.after or (None, b"")
        return native.Kernel(
            name=kernel.name,
            digest=digest_of(kernel.name),
            itemsize=kernel.itemsize,
            wire_itemsize=kernel.wire_itemsize,
            needs=sum(need for need, cause in needs.items() if cause),
            loops=(kernel.combine, kernel.widen, kernel.narrow, kernel.before, divide),
            divisor=divisor,
            identity=b"" if kernel.identity is None else kernel.identity.tobytes(),
            may_raise=kernel.is_foreign,
        )

    def answer(self, collective_index: int, root: int, need_bits: int, nbytes: int) -> _Answer:
        """For a call of `nbytes` on the wire."""
        known = self._answers.get(key := (collective_index, root, need_bits), ())
        for answer in known:
            if nbytes in answer.sizes:
                return answer
        answer = self._work_out(COLLECTIVES[collective_index], root, Needs(need_bits), nbytes)
        if self.is_shared:  # Else its one engine has kept the answer.
            self._answers.setdefault(key, []).append(answer)
        return answer

    def _work_out(self, collective: str, root: int, needs: Needs, nbytes: int) -> _Answer:
        sizes, is_ragged = methods.sizes_alike(nbytes), Needs.RAGGED in needs
        choice = self.selector.choose(
            collective,
            0 if is_ragged else nbytes,
            root=root,
            rank_order=self._deterministic and collective in REDUCING,
            compute_once=Needs.COMPUTE_ONCE in needs,
            ragged=is_ragged,
        )
        if not is_ragged:
            alike = self.selector.sizes_alike(collective, nbytes, choice)
            sizes = range(max(sizes.start, alike.start), min(sizes.stop, alike.stop))
        program = self._lower(collective, choice.schedule, choice.channels, needs)
        tile_bytes = max(1, choice.tile_bytes // choice.channels // _LINE_BYTES) * _LINE_BYTES
        method = f"{choice.algorithm}, tiles of {choice.tile_bytes} B, {choice.channels} channel(s)"
        return _Answer(sizes, program, tile_bytes, method, digest_of(method))

    def close(self) -> None:
        self._lower.cache_clear()
        self.dtypes.clear()
        self.selector.close()


def shared_plans(key: Hashable, make: Callable[[], Plans]) -> Plans:
    """The same for equal keys, among those that were lately used."""
    plans = _shared.pop(key, None) or make()
    plans.is_shared, _shared[key] = True, plans
    for oldest in list(_shared)[:-_N_SHARED_PLANS]:
        _shared.pop(oldest, None)
    return plans


class Planner:
    """For one rank of one communicator. Its autotuners go in step with its own calls."""

    def __init__(self, plans: Plans) -> None:
        self.plans, self.kernel = plans, plans.kernel
        self._autotuners: dict[tuple[str | None, range], tuple[native.Autotuner, ...] | None] = {}

    def choose(
        self, collective_index: int, root: int, need_bits: int, nbytes: int
    ) -> native.Choice:
        """How to run a call of `nbytes` on the wire, and over which sizes that holds."""
        sizes = methods.sizes_alike(nbytes)
        if collective_index == native.SEND_OR_RECEIVE:
            return native.Choice(sizes.start, sizes.stop - 1, self._autotuners_for(None, sizes))
        collective = COLLECTIVES[collective_index]
        answer = self.plans.answer(collective_index, root, need_bits, nbytes)
        bounds = answer.sizes.start, answer.sizes.stop - 1
        text = "rank %d: %s(%d to %d B) by %s"
        logger.log(TRACE, text, self.plans.rank, collective, *bounds, answer.method)
        return native.Choice(
            *bounds,
            self._autotuners_for(collective, sizes),
            program=answer.program,
            tile_bytes=answer.tile_bytes,
            method=answer.method,
            digest=answer.digest,
        )

    def close(self) -> None:
        if not self.plans.is_shared:
            self.plans.close()

    def _autotuners_for(
        self, collective: str | None, sizes: range
    ) -> tuple[native.Autotuner, ...] | None:
        """Calls of one kind and about one size share what is learnt, whatever their root."""
        if (key := (collective, sizes)) not in self._autotuners:
            self._autotuners[key] = methods.autotuners_for(
                collective, sizes.start, self.plans.topology
            )
        return self._autotuners[key]
