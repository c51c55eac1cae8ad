"""The step between a caller's arguments and the engine's runs.

An *operation* is one of the communicator's calls. Its builder checks the arguments, sends nothing,
and returns a *request*: the plans to run, and where the result will be.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ccl.comm.intake import Array
from ccl.engine._engine import Engine, Plan, Run
from ccl.errors import ArgumentError

if TYPE_CHECKING:
    from ccl.comm.core import Core

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]


class Arguments(NamedTuple):
    """What every builder gets. Each call uses some of the fields."""

    x: Any
    out: Array | None
    op: object
    peer: Any
    """The root, or the other end of a message."""
    detail: Any
    """A tag, or counts."""
    allocate: Allocate
    original_x: object
    """x as the caller passed it."""

    def array(self) -> Array:
        """x, for a call that cannot do without."""
        if self.x is None:
            raise ArgumentError(
                "x=None, expected an array or a number; the calls that end in _object take None"
            )
        x: Array = self.x
        return x


class Part(NamedTuple):
    """One run of a request."""

    plan: Plan
    source: Array | None = None
    target: Array | None = None
    tag: int = 0
    resolve: "Callable[[], Part] | None" = None
    """For a deferred plan: gives the real part, once the runs before it have finished."""

    def bind(self, engine: Engine, timeout_s: float) -> Run:
        return engine.bind(self.plan, self.source, self.target, self.resolve, self.tag, timeout_s)


class Request(NamedTuple):
    parts: Sequence[Part]
    result: Any = None
    finish: Callable[[Sequence[Run]], Any] | None = None
    """Gives the result instead, if it is known only when the runs are done."""


class Head(NamedTuple):
    """A result that fills only the first `length` indices of `out`."""

    length: int


class Counted(NamedTuple):
    """A result, with the rows that came from each rank."""

    result: Any
    counts: list[int]


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Operation:
    name: str
    build: "Callable[[Core, Arguments], Request]"
    in_place: bool = False
    """Without `out`, the result goes into x."""
    reduces: bool = False
    is_collective: bool = True
    takes_objects: bool = False
