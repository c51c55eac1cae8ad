"""Makes a window: a child of all the ranks, which shares its parent's fate, and its memory.

The ranks that can share memory have one file, which the lowest of them makes. It holds each one's
counts of signals, and then their arrays. Every link is opened now, while all ranks are here: later
a target may hold the GIL, without which it could not answer a dial.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from ccl import machine
from ccl._os import Mapping, memory_file
from ccl.comm.calls.group import refuse_in_group
from ccl.comm.calls.operations import Arguments, operation
from ccl.comm.core import Core
from ccl.comm.membership import children, init_job
from ccl.comm.membership.init_job import Discovered
from ccl.config import checked_timeout
from ccl.engine import _engine as native
from ccl.errors import (
    ArgumentError,
    Error,
    MismatchError,
    TooLargeError,
    TransportError,
    WaitTimeoutError,
    name_ranks,
)
from ccl.shareable import checked_form

_EXCHANGE = operation("window", "all_gather_object")
_APART_BYTES = 128  # So that no two ranks' arrays share a pair of cache lines.


class Exposure(NamedTuple):
    core: Core
    arrays: list[NDArray[Any] | None]
    """By rank; None for those that cannot be mapped."""


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int


def expose(
    parent: Core, shape: object, dtype: object, timeout: object, is_contiguous: bool = False
) -> Exposure:
    """If `is_contiguous`, the arrays of a host follow each other with no gap.

    After any exception but ccl's own, the caller must abort the parent.
    """
    parent.check_usable("window")
    refuse_in_group("window")
    try:
        form, timeout_s = _checked(shape, dtype), checked_timeout(timeout)
    except ArgumentError as error:
        parent.engine.handler.on_refusal(_EXCHANGE, error)
        raise
    timeout_s = timeout_s or parent.life.config.timeout
    try:
        forms = _exchange(parent, form, timeout_s)
        _check_agreement(forms)
        child = _new_child(parent)
        child.register(keeps_parents_connections=True)
        init_job.start(child)
        child.check_usable("window")
        return Exposure(child, _share_memory(child, forms, is_contiguous, timeout_s))
    except Error as error:  # The parent closes the child.
        parent.life.abandon(copy.copy(error))
        raise


def _checked(shape: object, dtype: object) -> _Form:
    form = _Form(*checked_form(shape, dtype))
    if not form.dtype.isnative or form.dtype.subdtype:
        raise ArgumentError(f"dtype={form.dtype}, expected one in native byte order, with no shape")
    if form.nbytes > machine.MEMORY_BYTES:
        raise TooLargeError(
            f"shape={form.shape} takes {form.nbytes} bytes, which is more than this machine has"
        )
    return form


def _exchange(core: Core, own: object, timeout_s: float) -> list[Any]:
    work = core.engine.prepare(None, _EXCHANGE, Arguments(own, timeout=timeout_s))
    native.complete(work._runs)
    everyones: list[Any] = work._outcome()
    return everyones


def _check_agreement(forms: Sequence[_Form]) -> None:
    ranks_by_text: dict[str, list[int]] = {}
    for rank, (shape, dtype, _) in enumerate(forms):
        lengths = ["*", *map(str, shape[1:])] if shape else []
        ranks_by_text.setdefault(f"{dtype}[{', '.join(lengths)}]", []).append(rank)
    if len(ranks_by_text) > 1:
        lines = [f"  {name_ranks(ranks)}: {text}" for text, ranks in ranks_by_text.items()]
        remedy = "Give every rank the same dtype, and shapes that differ only on axis 0."
        text = "\n".join(["window: the ranks disagree:", *lines, remedy])
        raise MismatchError(text, range(len(forms)))


def _new_child(parent: Core) -> Core:
    number = parent.engine.n_collectives

    def discover_members(child: Core) -> Discovered:
        children.open_mailbox(child, parent, f"window {number}")
        return children.derive(child, parent, tuple(range(parent.membership.size)))

    child = children.new_core(parent.life.settings, discover_members, parent, shares_fate=True)
    child.life.title = f"the window from call #{number} of {parent.life.label}"
    child.life.follows_mpi = parent.life.follows_mpi
    child.engine.handler = type(parent.engine.handler)(child)  # type: ignore[call-arg]
    parent.adopt_window(child)
    return child


def _share_memory(
    core: Core, forms: Sequence[_Form], is_contiguous: bool, timeout_s: float
) -> list[NDArray[Any] | None]:
    rank, size = core.membership.rank, core.membership.size
    memory = _HostMemory(core, timeout_s)
    neighbours = _find_neighbours(core, timeout_s)
    counters_bytes = size * native.COUNTER_BYTES
    counters_bytes += -counters_bytes % _APART_BYTES
    spans_bytes = [forms[each].nbytes for each in neighbours]
    if not is_contiguous:
        spans_bytes = [nbytes + -nbytes % _APART_BYTES for nbytes in spans_bytes]
    *starts, end = itertools.accumulate(spans_bytes, initial=len(neighbours) * counters_bytes)
    mapping = memory.make(end, neighbours) if rank == neighbours[0] else memory.take(neighbours[0])

    arrays: list[NDArray[Any] | None] = [None] * size
    parts = [(0, form.nbytes, 0) for form in forms]
    for index, (each, start) in enumerate(zip(neighbours, starts, strict=True)):
        shape, dtype, nbytes = forms[each]
        arrays[each] = np.ndarray(shape, dtype, cast(bytearray, mapping), start)
        counter = mapping.address + index * counters_bytes + rank * native.COUNTER_BYTES
        parts[each] = mapping.address + start, nbytes, counter
    own_counters = mapping.address + neighbours.index(rank) * counters_bytes
    core.engine.expose(mapping, forms[rank].dtype, own_counters, parts, core.life.follows_mpi)
    _exchange(core, None, timeout_s)
    return arrays


def _find_neighbours(core: Core, timeout_s: float) -> list[int]:
    """The ranks that will share a file with this one. Each has shared memory with the first."""
    rank, others, channel = core.membership.rank, core.membership.others, native.P2P_CHANNEL
    core.links.wait_open(set(others), timeout_s, channel)
    local = [peer for peer in others if core.links.open[peer, channel].transport == "shm"]
    firsts = _exchange(core, min([rank, *local]), timeout_s)
    firsts = [first if firsts[first] == first else each for each, first in enumerate(firsts)]
    return [each for each, first in enumerate(firsts) if first == firsts[rank]]


class _HostMemory:
    """Passes the file on. Nobody keeps its descriptor, so it ends with the last mapping."""

    def __init__(self, core: Core, timeout_s: float) -> None:
        self._life, self._peers, self._timeout_s = core.life, core.parts.peers, timeout_s
        self._rank = core.membership.rank
        self._received: list[Mapping] = []
        self._peers.on("window", self._on_file)

    def make(self, nbytes: int, neighbours: Sequence[int]) -> Mapping:
        try:
            with open(memory_file("ccl-window", nbytes), "rb", 0) as file:
                for peer in neighbours[1:]:
                    self._peers.send(peer, "window", [file.fileno()])
                return Mapping(file.fileno(), writable=True)
        except OSError as error:
            raise self._refusal(error) from None

    def take(self, first: int) -> Mapping:
        self._peers.wait_until(lambda: self._received, self._timeout_s)
        self._life.raise_if_failed()
        if not self._received:
            raise WaitTimeoutError(
                f"rank {self._rank} waited {self._timeout_s:g} s for rank {first} to share the "
                "memory of a window; look for a stopped process, or raise timeout=",
                [first],
            )
        return self._received.pop()

    def _on_file(self, _: int, __: dict[str, Any], fds: list[int]) -> None:
        try:
            self._received.append(Mapping(fds[0] if fds else -1, writable=True))
        except OSError as error:
            self._life.abort.set(self._refusal(error))
        self._peers.news.announce()

    def _refusal(self, error: OSError) -> TransportError:
        return TransportError(
            f"rank {self._rank} cannot map the memory of a window ({error.strerror}); make it "
            "smaller, or raise the limits of ulimit -v and -n",
            [self._rank],
        )
