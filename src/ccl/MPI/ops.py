"""Ops: Python's own on objects, the engine's on numbers, and any other on gathered buffers."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ccl.MPI import constants
from ccl.MPI.datatypes import Datatype
from ccl.MPI.errors import MpiError
from ccl.MPI.handles import Handle, predefined
from ccl.MPI.layouts import Array
from ccl.MPI.memory import buffer
from ccl.MPI.parts import Part
from ccl.MPI.specs import Block, block_of


class Rule(NamedTuple):
    on_objects: Callable[[Any, Any], Any]
    on_arrays: Callable[[Array, Array], Array] | None = None
    user_function: Callable[[Any, Any, Datatype | None], Any] | None = None
    is_commutative: bool = True
    engine_op: str | None = None
    is_logical: bool = False
    """The engine's op is bitwise, so it has to be given zeros and ones."""


class Op(Handle):
    _null_error = constants.ERR_OP
    _plain_op: str | None = None
    """The engine's, if that can take arrays as they are."""

    def _bind(self, state: Rule | None) -> None:
        self._state = state
        self._plain_op = state.engine_op if state and not state.is_logical else None

    def _reduce_state(self) -> tuple[Any, ...]:
        return Op.Create, (self._state.user_function, self._state.is_commutative)

    @classmethod
    def Create(
        cls, function: Callable[[Any, Any, Datatype | None], Any], commute: bool = False
    ) -> "Op":
        return cls._of(Rule(lambda x, y: function(x, y, None), None, function, bool(commute)))

    def __call__(self, x: Any, y: Any, /) -> Any:
        if not self:
            raise ValueError("OP_NULL cannot be called")
        return self._state.on_objects(x, y)

    def Is_commutative(self) -> bool:
        return bool(self._live().is_commutative)

    is_commutative = property(Is_commutative)

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        left, right = block_of(inbuf, False), block_of(inoutbuf, True)
        check_alike(left, right)
        right.part.store(
            self._fold([left.part.packed(), right.part.packed()], right.count, right.datatype)
        )

    def _fold(self, terms: Sequence[Array], count: int, datatype: Datatype) -> Array:
        """Of packed bytes, in their order."""
        rule, typemap = self._live(), datatype._live()
        if not count:
            return terms[0]
        if rule.user_function:
            return _fold_in_layout(rule.user_function, terms, count, datatype)
        if typemap.element is None or bool(typemap.element.names) != (self in (MINLOC, MAXLOC)):
            raise MpiError(
                constants.ERR_OP, f"this op is not defined on {datatype.name or 'that datatype'}"
            )
        total: Array = terms[0].view(typemap.element)
        for term in terms[1:]:
            total = rule.on_arrays(total, term.view(total.dtype)).astype(total.dtype)
        return total.view(np.uint8)


def check_alike(sent: Block, received: Block) -> None:
    for what, mine, theirs in (
        ("count", sent.count, received.count),
        ("element", sent.datatype._map.element, received.datatype._map.element),
    ):
        if mine != theirs:
            raise ValueError(
                f"the send buffer's {what} is {mine}, and the receive buffer's {theirs}"
            )


def _fold_in_layout(
    function: Callable[..., Any], terms: Sequence[Array], count: int, datatype: Datatype
) -> Array:
    """A user's function sees its operands as the datatype lays them out, and writes the second."""
    layout = datatype._block(count).layout
    nbytes = max(count * datatype.extent, layout.bounds()[1])
    left, total = (Part(np.zeros(nbytes, np.uint8), layout) for _ in range(2))
    total.store(terms[-1])
    for term in reversed(terms[:-1]):
        left.store(term)
        function(buffer(left.memory), buffer(total.memory), datatype)
    return total.packed()


def _located(name: str, is_better: Callable[[Any, Any], Any]) -> Op:
    """Of pairs of a value and an index. Among equal values the lower index wins."""

    def on_objects(x: Any, y: Any) -> Any:
        (u, i), (v, j) = x, y
        return (v, j) if is_better(v, u) or (not is_better(u, v) and j < i) else (u, i)

    def on_arrays(x: Array, y: Array) -> Array:
        total = x.copy()
        wins = is_better(y["f0"], x["f0"]) | ((y["f0"] == x["f0"]) & (y["f1"] < x["f1"]))
        total[wins] = y[wins]
        return total

    return predefined(name, Op._of(Rule(on_objects, on_arrays)))


def _op(name: str, on_objects: Callable[[Any, Any], Any], ufunc: np.ufunc, engine_op: str) -> Op:
    is_logical = name.startswith("L")
    return predefined(
        name, Op._of(Rule(on_objects, ufunc, engine_op=engine_op, is_logical=is_logical))
    )


def _choosing(name: str, choose: Callable[[Any, Any], Any]) -> Op:
    return predefined(name, Op._of(Rule(choose, choose, is_commutative=False)))


OP_NULL = predefined("OP_NULL", Op())
SUM = _op("SUM", operator.add, np.add, "sum")
PROD = _op("PROD", operator.mul, np.multiply, "prod")
MIN = _op("MIN", min, np.minimum, "min")
MAX = _op("MAX", max, np.maximum, "max")
BAND = _op("BAND", operator.and_, np.bitwise_and, "and")
BOR = _op("BOR", operator.or_, np.bitwise_or, "or")
BXOR = _op("BXOR", operator.xor, np.bitwise_xor, "xor")
LAND = _op("LAND", lambda x, y: bool(x) and bool(y), np.logical_and, "and")
LOR = _op("LOR", lambda x, y: bool(x) or bool(y), np.logical_or, "or")
LXOR = _op("LXOR", lambda x, y: bool(x) != bool(y), np.logical_xor, "xor")
MINLOC = _located("MINLOC", operator.lt)
MAXLOC = _located("MAXLOC", operator.gt)
REPLACE = _choosing("REPLACE", lambda x, y: y)
NO_OP = _choosing("NO_OP", lambda x, y: x)
