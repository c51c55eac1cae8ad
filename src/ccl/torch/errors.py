"""Our errors as they come through torch, whose users catch RuntimeError or DistError."""

from typing import NoReturn

from torch.distributed import DistBackendError, DistNetworkError

from ccl import errors
from ccl.tracebacks import tidy_error


class ArgumentError(errors.ArgumentError, RuntimeError):
    pass


class MismatchError(errors.MismatchError, DistBackendError):
    pass


class RankLostError(errors.RankLostError, DistBackendError):
    pass


class WaitTimeoutError(errors.WaitTimeoutError, DistBackendError):
    pass


class AbortedError(errors.AbortedError, DistBackendError):
    pass


class TransportError(errors.TransportError, DistNetworkError):
    pass


_BY_BASE: dict[type, type[errors.Error]] = {
    errors.ArgumentError: ArgumentError,
    errors.MismatchError: MismatchError,
    errors.RankLostError: RankLostError,
    errors.WaitTimeoutError: WaitTimeoutError,
    errors.AbortedError: AbortedError,
    errors.TransportError: TransportError,
}


def raise_for_torch(error: errors.Error) -> NoReturn:
    """Raise the error again, with its ranks, notes and traceback, as a class of this module."""
    try:
        if not (kind := _BY_BASE.get(type(error))):
            raise error
        text = str(error).replace("call shrink()", "make a group of the others with new_group")
        vars(twin := kind(text)).update(vars(error))
        raise twin.with_traceback(error.__traceback__) from error.__cause__
    except errors.Error as raised:
        tidy_error(raised)
        raise
