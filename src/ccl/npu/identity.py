"""Ids for tensors and their kin."""

import enum
import itertools

from ccl.errors import ArgumentError


class IdKind(enum.Enum):
    """The counters that ids come from. They are independent, so ids may coincide across kinds.

    `TENSOR_INDEX` numbers tensors, `RAW_TENSOR` storages, `FUNCTION` graphs, `LOGICAL_TENSOR` the
    handles of `ipc_handle`, and `FUNCTION_MAGIC_NAME` the jobs in a dump.

    Example:
        >>> npu.IdKind.RAW_TENSOR.value
        'storages'
    """

    RAW_TENSOR = "storages"
    FUNCTION = "graphs"
    FUNCTION_MAGIC_NAME = "dumped operators"
    LOGICAL_TENSOR = "exported handles"
    TENSOR_INDEX = "tensors"


class IdGenerator:
    """A counter from 0 that threads may share. `id_generator` gives those that ccl uses.

    Example:
        >>> ids = npu.IdGenerator()
        >>> ids.new_id(), ids.new_id()
        (0, 1)
    """

    def __init__(self) -> None:
        self._counter = itertools.count()  # Its `next` is one atomic step.

    def new_id(self) -> int:
        """Give the counter's value, and then add 1 to it."""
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
    """Give the process's generator for one kind of id.

    Example:
        >>> npu.id_generator(npu.IdKind.TENSOR_INDEX).set_id(100)
        >>> npu.empty(1).id
        100
    """
    if not isinstance(kind, IdKind):
        raise ArgumentError(f"kind={kind!r}: expected one of {', '.join(map(str, IdKind))}")
    return _GENERATORS[kind]


def reset_ids() -> None:
    """Restart every counter but `FUNCTION_MAGIC_NAME`, whose numbers are in the names of files.

    Example:
        >>> npu.reset_ids()
        >>> npu.empty(1).id
        0
    """
    for kind, generator in _GENERATORS.items():
        if kind is not IdKind.FUNCTION_MAGIC_NAME:
            generator.reset()
