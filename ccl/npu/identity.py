"""Ids for tensors and their kin."""

import enum
import itertools

from ccl.errors import ArgumentError


class IdKind(enum.Enum):
    """The counters. They are independent, so numbers may coincide across kinds."""

    RAW_TENSOR = "storages"
    FUNCTION = "graphs"
    FUNCTION_MAGIC_NAME = "dumped operators"
    LOGICAL_TENSOR = "exported handles"
    TENSOR_INDEX = "tensors"


class IdGenerator:
    """A counter from 0 that threads may share: `next` on `itertools.count` is one atomic step."""

    def __init__(self) -> None:
        self._counter = itertools.count()

    def new_id(self) -> int:
        """The counter's value, which then grows by 1."""
        return next(self._counter)

    def set_id(self, value: int) -> None:
        """Make `value` the next id."""
        if type(value) is not int or value < 0:
            raise ArgumentError(f"set_id({value!r}): expected a whole number, 0 or more")
        self._counter = itertools.count(value)

    def reset(self) -> None:
        """Start again from 0."""
        self.set_id(0)


_GENERATORS = {kind: IdGenerator() for kind in IdKind}


def id_generator(kind: IdKind) -> IdGenerator:
    """The process's generator of that kind."""
    if not isinstance(kind, IdKind):
        raise ArgumentError(f"kind={kind!r}: expected one of {', '.join(map(str, IdKind))}")
    return _GENERATORS[kind]


def reset_ids() -> None:
    """Restart every counter but FUNCTION_MAGIC_NAME, whose numbers are in the names of files."""
    for kind, generator in _GENERATORS.items():
        if kind is not IdKind.FUNCTION_MAGIC_NAME:
            generator.reset()
