from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias, final

from numpy.typing import NDArray

from ccl.engine.steps import Layout, Step

_Array: TypeAlias = NDArray[Any] | None

REGION_SOURCE: int
REGION_TARGET: int
REGION_SCRATCH: int
REGION_LINK: int
STEP_SEND: int
STEP_RECEIVE: int
STEP_REDUCE: int
STEP_COPY: int
STEP_PACK: int
STEP_UNPACK: int
STEP_APPLY: int
STEP_FILL: int
PLAN_COLLECTIVE: int
PLAN_DEFERRED: int
PLAN_REFUSED: int
PLAN_SEND: int
PLAN_RECEIVE: int
PLAN_RECEIVE_BYTES: int
RUN_PENDING: int
RUN_DONE: int
RUN_CANCELLED: int
RUN_FAILED: int
WAY_STAGED: int
WAY_STREAMED: int
WAY_PULLED: int
WAY_MAPPED: int
BYPASS_CACHE: int
ANY_PEER: int
MESSAGE_LANE: int
LIBRARY_FOLDERS: list[str]
"""A run's `site` is the nearest caller whose file is in none of these."""

class _Handler(Protocol):
    """What an engine needs Python for. An exception from an `on_` method fails the wait."""

    def on_link_needed(self, peer: int, lane: int, /) -> None: ...
    def on_mapping_needed(self, peer: int, lane: int, segment_id: int, /) -> None: ...
    def on_plan_needed(self, run: Run, /) -> None: ...
    def on_mismatch(self, run: Run, peer: int, signature: int, /) -> None: ...
    def on_no_memory(self, nbytes: int, /) -> None: ...
    def on_tick(self) -> None: ...
    def on_interrupt(self, error: BaseException, /) -> None: ...
    def raise_failure(self, run: Run, /) -> None: ...

@final
class Trial:
    """Methods of moving a tile, among which the engine keeps finding the fastest."""

    def __new__(
        cls, methods: tuple[int, ...], tiles_per_sample: int, margin: float, /
    ) -> Trial: ...

@final
class Plan:
    """A call without its addresses. The engine trusts every figure in it."""

    def __new__(
        cls,
        engine: Engine,
        kind: int,
        call: object,
        hash: int,
        *,
        nbytes: tuple[int, int] = ...,
        layouts: tuple[Layout | None, Layout | None] = ...,
        trials: tuple[Trial, Trial] = ...,
        peer: int = ...,
        rounds: tuple[tuple[Step, ...], ...] = ...,
        n_early_sends: int = ...,
        tile_elems: int = ...,
        itemsize: int = ...,
        scratch_bytes: int = ...,
        is_straight: bool = ...,
    ) -> Plan: ...
    call: Any

@final
class Run:
    """A plan with its buffers, which it keeps alive until it is over."""

    call: Any
    hash: int
    result: Any  # None once it is over.
    subject: Any  # What the caller passed, if that has a name.
    submitted: bool
    number: int  # From 1, among the collectives or among the sends and receives.
    order: int  # Among both.
    tag: int
    timeout_s: float  # 0 for the communicator's.
    peer: int  # For a receive from any rank, the sender once it is known.
    done_bytes: int
    waiting_thread: int
    state: int
    held: bool
    site: tuple[str, int] | None
    def rebind(self, plan: Plan, source: _Array, target: _Array, /) -> None:
        """Give a deferred run its real plan. Only from `on_plan_needed`."""

    def hold(self, held: bool, /) -> None:
        """While a collective is held, it keeps its place in the order but does not start."""

    def cancel(self) -> bool:
        """Withdraw a receive, unless it has been matched. The driver's next pass ends it."""

    def take_bytes(self) -> bytes: ...

@final
class Engine:
    """The ports, queues and history of one rank of one communicator."""

    def __new__(cls, doorbell: int) -> Engine: ...
    handler: _Handler
    issue: Callable[..., Any]
    device: int
    crowded: bool
    n_collectives: int
    last_thread: int
    n_collective_moves: int  # For the driver's thread only.
    busy: bool
    def call(self, *arguments: object) -> Any:
        """Run a call that is in the cache, to its end; pass any other to `issue`.

        It takes operation, x, out, op, peer, detail, timeout, async_op and perhaps a subject.
        """

    def prepare(self, *arguments: object) -> Run | None:
        """The run for a call that is in the cache. The arguments of `call`, up to the timeout."""

    def remember(self, *arguments: object) -> None:
        """Put a call in the cache: the arguments of `call` up to the peer, its plan, its result."""

    def seal(self) -> None:
        """Empty the cache for good, so that `issue` sees every call."""

    def bind(
        self,
        plan: Plan,
        source: _Array,
        target: _Array,
        result: object,
        tag: int,
        timeout_s: float,
        /,
    ) -> Run: ...
    def attach(self, peer: int, lane: int, capsule: object, /) -> None:
        """Hand over an open link, which must live until `close`."""

    def nudge(self) -> None:
        """Make whoever waits on this engine look again."""

    def abort(self) -> None:
        """Fail every run, present and future."""

    def close(self) -> None:
        """Abort, wait for the driver to leave, and let go of links, buffers and history."""

    def await_retirement(self, n_seen: int, /) -> int:
        """How many runs are over. While that is `n_seen`, first sleep, for a tick at most."""

    def runs(self, with_history: bool, /) -> list[Run]:
        """The runs in progress, in order, perhaps after some hundreds of recent ones."""

    def blocked_ports(self) -> list[tuple[int, int, bool, bool]]:
        """Peer, lane, and whether reading and writing are broken. For the driver's thread only."""

@final
class Shortcut:
    """Stands in for a method that only hands its arguments to `self._engine.call`."""

    def __new__(
        cls,
        method: Callable[..., Any],
        names: tuple[str, ...],
        slots: bytes,
        defaults: tuple[object, ...],
        n_positional: int,
        /,
    ) -> Shortcut: ...

def submit(runs: Iterable[Run], /) -> None:
    """Give the runs their places, with no other thread's in between."""

def complete(runs: Iterable[Run], /) -> bool:
    """Submit the runs and wait for them all."""

def wait(runs: Iterable[Run], need_all: bool, timeout_s: float, /) -> bool: ...
def serve(engines: Iterable[Engine], timeout_s: float, /) -> bool:
    """Drive the engines until they have no runs left."""

def describe_tensors(hindrances: set[object], slots: tuple[object, ...], /) -> None:
    """While the set is empty, tensors stand for their arrays in the cache of repeated calls.

    The slots are a tensor's array, device, label and storage, then its usage, then its version.
    """

def set_grouping(grouping: bool, /) -> None:
    """While true, this thread's calls all go to `issue`."""

def is_waiting() -> bool:
    """Whether this thread is inside a wait, as it is in a signal handler that interrupts one."""
