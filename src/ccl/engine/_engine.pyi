from collections.abc import Callable, Iterable, Sequence
from types import FrameType, ModuleType, TracebackType
from typing import Any, Protocol, Self, final

import numpy as np
from numpy.typing import NDArray

from ccl.engine._kernels import Loop
from ccl.engine.steps import Step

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
STEP_WIDEN: int
STEP_NARROW: int
STEP_MULTIPLY: int
STEP_DIVIDE: int
STEP_FILL_IDENTITY: int
NEEDS_PACKING: int
NEEDS_UNPACKING: int
NEEDS_SOURCE_KEPT: int
NEEDS_RAGGED: int
NEEDS_WIDENING: int
NEEDS_MULTIPLYING: int
NEEDS_DIVIDING: int
NEEDS_COMPUTE_ONCE: int
FORM_EXCLUSIVE: int
FORM_AUTO_COUNTS: int
FORM_BOTH_COUNTS: int
FORM_NO_RECV_COUNTS: int
FORM_NO_OUT: int
FORM_PARTIAL: int
FORM_SYNCHRONOUS: int
BY_INDEX: int
AS_ELEMENTS: int
AS_BYTES: int
EAGER_BYTES: int
COUNTER_BYTES: int
NO_PEER: int
ANY_TAG: int
RUN_PENDING: int
RUN_DONE: int
RUN_CANCELLED: int
RUN_FAILED: int
WAY_STAGED: int
WAY_STREAMED: int
WAY_PULLED: int
WAY_MAPPED: int
BYPASS_CACHE: int
WRITE_PART: int
WRITE_ALL: int
USE_MEMCPY: int
ANY_PEER: int
NO_ROOT: int
RAGGED_AXIS: int
P2P_CHANNEL: int
SEND_OR_RECEIVE: int
"""In place of an index into `ccl.algorithms.collectives.COLLECTIVES`."""
LIBRARY_FOLDERS: list[str]
"""A run's `site` is the nearest caller whose file is in none of these."""
INSTALLED_FOLDERS: list[str]
"""Nor is it in these, unless all the callers are."""
CALLING_THREADS: set[int]
"""The ids of the threads that have made a call."""

# ---- What Python decides. The engine trusts every figure. ----

@final
class Dtype:
    def __new__(
        cls, native: np.dtype[Any], swap_bytes: int, digest: int, description: bytes, /
    ) -> Self: ...

@final
class Kernel:
    def __new__(
        cls,
        name: str,
        digest: int,
        itemsize: int,
        wire_itemsize: int,
        needs: int,
        loops: tuple[Loop, Loop | None, Loop | None, Loop | None, Loop | None],
        divisor: bytes,
        identity: bytes,
        may_raise: bool,
    ) -> Self:
        """The loops combine, widen, narrow, multiply and divide."""

@final
class Program:
    """Steps on chunks, for any length. `links` has a peer and a channel for each link."""

    def __new__(
        cls,
        steps: tuple[Step, ...],
        links: tuple[tuple[int, int], ...],
        n_leading_sends: int,
        n_chunks: int,
        n_channels: int,
        n_slots: int,
    ) -> Self: ...

@final
class Autotuner:
    """Methods of moving a tile, among which the engine keeps finding the fastest."""

    def __new__(
        cls, methods: tuple[int, ...], n_turns: int, margins: tuple[float, ...], option: int = 0, /
    ) -> Self: ...

@final
class Choice:
    """How to run the calls of one kind and these sizes. No two for one kind may overlap."""

    def __new__(
        cls,
        min_bytes: int,
        max_bytes: int,
        autotuners: tuple[Autotuner, ...] | None,
        program: Program = ...,
        tile_bytes: int = ...,
        method: str = ...,
        digest: int = ...,
    ) -> Self: ...

class _Planner(Protocol):
    def kernel(
        self, dtype: np.dtype[Any], op: object, n_terms: int, is_exclusive: bool, /
    ) -> Kernel: ...
    def choose(self, collective_index: int, root: int, needs: int, nbytes: int, /) -> Choice: ...

# ---- Calls ----

@final
class Operation:
    """A kind of call."""

    def __new__(cls, name: str, builder: str, digest: int, intake: int, /) -> Self: ...
    name: str
    builder: str
    intake: int  # Any but BY_INDEX makes it raw: see binding.h.
    is_collective: bool

@final
class Method:
    """Makes the operation's call on `self._engine`, from arguments that suit the function."""

    def __new__(
        cls,
        function: Callable[..., Any],
        in_class: Callable[..., Any],
        operation: Operation,
        names: tuple[str, ...],
        fields: bytes,
        defaults: tuple[object, ...],
        n_required: int,
        n_positional: int,
        /,
    ) -> Self: ...
    def __call__(self, *args: Any, **keywords: Any) -> Any: ...

@final
class Run:
    """One call with its buffers, which it keeps alive until it is over."""

    engine: Engine
    description: tuple[
        str, np.dtype[Any] | None, tuple[int, ...], str | None, int, tuple[int, ...], str | None
    ]
    """Name, dtype, shape, op, form, the first counts, and method."""
    site: tuple[str, int] | None
    subject: Any  # The id and name of a device tensor, or why the call was refused.
    hash: int
    number: int  # From 1, among the collectives or among the sends and receives.
    order: int  # Among both. 0 until it is submitted.
    peer: int  # The root, or the other end of a message, as the caller gave it.
    sender: int  # Of a receive; ANY_PEER until it is known.
    tag: int  # Or ANY_TAG.
    nbytes: int  # Of a message; for a receive, once it is over.
    found_tag: int  # Of a receive's message, once that has stopped the driver or ended the run.
    operation: Operation
    timeout_s: float
    state: int
    written: object  # The caller's object, or the new tensor, that gets the result.
    is_message: bool
    is_send: bool
    is_receive: bool
    is_in_window: bool  # Then a send is an access, and a receive waits for signals.
    is_refused: bool
    is_matched: bool
    is_held: bool
    has_two_phases: bool
    def hold(self, is_held: bool, /) -> None:
        """While a collective is held, it keeps its place in the order but does not start."""

    def discard(self) -> None:
        """End the waits for a run that will never be submitted."""
    def cancel(self) -> bool:
        """Withdraw a receive, unless it has been matched. The driver's next pass ends it."""

    def start_timeout(self, timeout_s: float, /) -> None:
        """Give a run that has no timeout one that counts from now."""

    def present(self) -> Any:
        """The result of a call on arrays, before it has run; NotImplemented if only that tells."""

class Work:
    _call: Run
    _runs: tuple[Run, ...]  # None with ccl.NOBODY; two for a sendrecv, or a scatter with no `out`.
    _result: Any
    _before_result: Callable[[], object]  # Called once, if the runs succeed.
    _is_discarded: bool
    def _wait(self, timeout: float | None, /) -> Any: ...
    def _done(self) -> bool: ...
    def _outcome(self) -> Any:
        """What `wait` gives or raises, once the runs are over."""

class Group:
    """A subclass has `end(error)`, for any group but an outermost one of works that ends well."""

    outer: Self | None
    entries: list[Any]
    is_plain: bool
    def __enter__(self) -> None: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...

# ---- Engines ----

class _Handler(Protocol):
    """What an engine and its works need Python for. An exception from an event aborts it."""

    @property
    def rank(self) -> int: ...
    @property
    def notifier(self) -> Any: ...
    def check_caller(self, call: str, /) -> None: ...
    def check_usable(self, call: str, /) -> None: ...
    def on_refusal(self, operation: Operation, error: Exception, /) -> None: ...
    def keep_place(self, name: str, reason: str, /) -> None: ...
    def schedule_on_device(
        self, communicator: object, operation: Operation, arguments: Sequence[Any], /
    ) -> Any: ...
    def raise_failure(self, run: Run, /) -> None: ...
    def awaited_ranks(self) -> list[int]: ...
    def abort_for(self, reason: str, /) -> None: ...
    def on_link_needed(self, peer: int, channel: int, /) -> None: ...
    def on_mapping_needed(self, peer: int, channel: int, segment_id: int, /) -> None: ...
    def on_late_refusal(self, run: Run, error: Exception, /) -> None: ...
    def on_mismatch(self, run: Run, peer: int, their_hash: int, /) -> None: ...
    def on_bad_request(self, peer: int, offset_bytes: int, /) -> None: ...
    def on_no_memory(self, nbytes: int, /) -> None: ...
    def on_tick(self, queues: Sequence[Any], blocked_ports: Sequence[Any], /) -> None: ...
    def on_interrupt(self, error: BaseException, /) -> None: ...

@final
class Engine:
    """The ports, queues and history of one rank of one communicator."""

    handler: _Handler
    is_open: bool  # Until then, and afterwards, every call first goes to `check_usable`.
    is_busy: bool
    n_collectives: int
    last_thread: int
    def join(
        self,
        doorbell: int,
        rank: int,
        size: int,
        device: int,
        is_crowded: bool,
        timeout_s: float,
        seed: int,
        eager_bytes: int,
        /,
    ) -> None:
        """`seed` goes into the signature of every collective."""

    def use_planner(self, planner: _Planner, dtypes: dict[Any, Any], /) -> None:
        """The dict keeps its kernels, and is shared by the engines whose kernels are the same."""

    def attach(self, peer: int, channel: int, capsule: object, n_stripes: int = 1, /) -> None:
        """Hand over an open link, which must live until `close`."""

    def prepare(
        self, communicator: object, operation: Operation, arguments: tuple[Any, ...], /
    ) -> Work:
        """Check a call and bind its runs, for a caller that decides itself when they start."""

    def prepare_refusal(self, operation: Operation, reason: str, /) -> Work:
        """A collective that does nothing but take a place in the order."""

    def expose(
        self,
        memory: object,
        dtype: np.dtype[Any],
        counters: int,
        parts: list[tuple[int, int, int]],
        outlives_rank: bool,
        /,
    ) -> None:
        """Make it a window's engine. `counters` is the address of this rank's counts of signals.

        A part has a rank's address, its bytes, and the address of its count of our signals. The
        addresses lie in `memory`, or are 0. The links for messages to all ranks must be open.
        """

    def nudge(self) -> None:
        """Make whoever waits on this engine look again."""

    def empty_links(self) -> None:
        """Take in the messages that nobody has asked for yet, so that their senders have room."""

    def abort(self) -> None:
        """Fail every run, present and future."""

    def close(self) -> None:
        """Abort, wait for the driver to leave, and let go of links, buffers and history."""

    def watch(self, run: Run, /) -> bool:
        """Whether the run is pending. If so, `take_watched` will give it."""

    def take_watched(self) -> list[Run]:
        """The watched runs that have ended. If there are none, first sleep, for a tick at most."""

    def pending_runs(self) -> list[Run]: ...
    def recent_runs(self) -> list[Run]:
        """Some hundreds that are over, and of each queue's oldest and newest, in no order."""

    def find_overdue(self, first: Run, stalled_s: float, /) -> Run | None:
        """A run of this one's queue that has been in a stall of that age for all its timeout."""

    def count_sends(self, peer: int, /) -> int: ...

def issue(work: Work, /) -> Any:
    """Add the work to the open group, or else leave it to the background. Gives the work."""

def submit(work: Work, /) -> None:
    """Only give its runs their places. Somebody must yet complete them."""

def complete(runs: Iterable[Run], /) -> bool:
    """Submit the runs, with no other thread's in between, and wait for them all."""

def wait(runs: Iterable[Run], timeout_s: float, /) -> bool: ...
def wait_any(works: tuple[object, ...], timeout: object, /) -> int | None:
    """None if they are not all works."""

def view_of(value: object, what: str, /) -> NDArray[Any]:
    """The value as a call would see it."""

def set_hooks(hooks: ModuleType, /) -> None: ...
def describe_device_tensors(blockers: set[object], slots: tuple[object, ...], /) -> None:
    """While the set is not empty, calls on tensors go to `schedule_on_device`.

    The slots are a tensor's array, device, label and storage; a storage's allocation and usage;
    and a usage's version.
    """

def describe_torch(
    tensor: type,
    parameter: type,
    dlpack_exchange: object,
    numpy_dtypes: dict[Any, np.dtype[Any]],
    view: Callable[[Any, str], NDArray[Any]],
    accessors: tuple[object, ...],
    /,
) -> None: ...
def open_group() -> Group | None: ...
def is_waiting() -> bool:
    """Whether this thread is inside a wait, as it is in a signal handler that interrupts one."""

def threads_awaiting_any() -> dict[int, tuple[Run, ...]]: ...
def blocked_threads() -> dict[int, Run]:
    """The threads that have been waiting with no time limit, each with a run that it needs."""

def users_frame(frame: FrameType, /) -> FrameType | None: ...
