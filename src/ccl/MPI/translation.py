"""Raises the engine's errors in MPI's terms. Each is an `MPI.Exception`, and ccl's own too."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import NoReturn, cast

from ccl import errors
from ccl.comm.calls.refusals import MemoryOrderError
from ccl.comm.diagnosis.call import describe
from ccl.comm.events import Events
from ccl.engine._engine import AS_BYTES, Operation, Run
from ccl.MPI import constants
from ccl.MPI.errors import MpiError

_CODES_BY_KIND: dict[type, int] = {
    errors.MismatchError: constants.ERR_NOT_SAME,
    errors.RankLostError: constants.ERR_PROC_FAILED,
    errors.AbortedError: constants.ERR_PROC_ABORTED,
    errors.ArgumentError: constants.ERR_ARG,
    MemoryOrderError: constants.ERR_BUFFER,
}
_CODES_BY_ARGUMENT = {"root": constants.ERR_ROOT, "tag": constants.ERR_TAG, "op": constants.ERR_OP}
_CODES_BY_ARGUMENT |= dict.fromkeys(("dest", "source"), constants.ERR_RANK)
_CODES_BY_ARGUMENT["offset"] = constants.ERR_RMA_RANGE
_WORDS = {"dst=": "dest=", "src=": "source=", "ccl.ANY": "ANY_SOURCE", "ccl.NOBODY": "PROC_NULL"}
_WORDS |= {": x ": ": the buffer ", ": out ": ": the receive buffer ", "like x": "like the other"}
_WORDS |= {"; to go on without it, call shrink()": "", "raise timeout=": "raise CCL_TIMEOUT"}
_WORDS |= {"async_op or a group": "a nonblocking call"}
_WORD = re.compile("|".join(map(re.escape, _WORDS)))


def translated(error: errors.Error) -> MpiError:
    text, code = str(error), _CODES_BY_KIND.get(type(error), constants.ERR_OTHER)
    text = _WORD.sub(lambda found: _WORDS[found[0]], text)
    if code == constants.ERR_ARG and (
        argument := re.search(r"(?::| at) (root|tag|dest|source|offset|op)[= ]", text)
    ):
        code = _CODES_BY_ARGUMENT[argument[1]]
    twin = _twin_of(cast(type, type(error)))(code, text)
    vars(twin).update(vars(error))
    return twin


@functools.cache
def _twin_of(kind: type) -> type[MpiError]:
    return type(kind.__name__, (MpiError, kind), {"__module__": "ccl"})


@contextlib.contextmanager
def translating() -> Iterator[None]:
    try:
        yield
    except errors.Error as error:
        raise (error if isinstance(error, MpiError) else translated(error)) from None


class MpiEvents(Events):
    def check_usable(self, call: str) -> None:
        with translating():
            super().check_usable(call)

    def raise_failure(self, run: Run) -> None:
        with translating():
            super().raise_failure(run)

    def on_refusal(self, operation: Operation, error: Exception) -> None:
        """An object that cannot be pickled raises pickle's own error, as in mpi4py."""
        super().on_refusal(operation, error)
        if isinstance(error, errors.Error):
            if operation.intake == AS_BYTES:
                error.args = (str(error).replace(" elements", " bytes"),)
            pickles_error = operation.builder.endswith("_object") and error.__cause__
            raise (pickles_error or translated(error)) from None

    def refuse_pickle(self, call: str, sender: int, error: Exception) -> NoReturn:
        raise error

    def refuse_truncated(self, run: Run, nbytes: int) -> NoReturn:
        """Only a raw receive comes here."""
        text = f"rank {self.rank} got {nbytes} bytes from rank {run.sender} in {describe(run)}"
        error = MpiError(constants.ERR_TRUNCATE, f"{text}; pass a larger buffer, or Probe first")
        error.envelope = run.sender, run.found_tag, nbytes
        raise error
