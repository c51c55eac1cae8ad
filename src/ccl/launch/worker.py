"""What a rank of `ccl.spawn` runs."""

import faulthandler
import os
import pickle
import signal
import sys
import time
import traceback
from typing import Any, NamedTuple

from ccl.errors import AbortedError, RankLostError
from ccl.launch import shipping

SHOW_STACKS = signal.SIGRTMAX - 1
LENGTH_BYTES = 8


class Report(NamedTuple):
    """How a rank's function ended. It travels as its length, then its pickle."""

    pickled: bytes
    """The result or the exception."""
    traceback: str | None = None
    """None for a result."""
    blames_peer: bool = False
    """Whether the exception only tells of another rank's failure."""
    when: float = 0.0


def _blames_peer(error: BaseException | None) -> bool:
    """Whether this exception, or one that led to it, says that a peer failed first."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, AbortedError | RankLostError):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def main(rank: int, call_fd: int, report_fd: int) -> None:
    """Run the caller's function, and send one report: unless it exits, which speaks for itself."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The caller's thread may have blocked some.
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.set_inheritable(report_fd, False)
    with open(f"/proc/self/fd/{call_fd}", "rb") as file:  # Opened anew, for an offset of our own.
        nranks, unique_id, config, sys.argv = pickle.load(file)
        call = file.read()
    os.close(call_fd)
    shipped: list[Any] = []
    reporter: int | None = os.getpid()  # A forked child also unwinds through here.

    def report(outcome: Report) -> None:
        nonlocal reporter
        if reporter == os.getpid():
            reporter = None
            data = pickle.dumps(outcome)
            with open(report_fd, "wb") as pipe:
                pipe.writelines([len(data).to_bytes(LENGTH_BYTES), data])

    def report_failure(error: BaseException) -> None:
        if not isinstance(error, SystemExit):
            when = time.monotonic()
            frames = error.__traceback__ and (error.__traceback__.tb_next or error.__traceback__)
            text = "".join(traceback.format_exception(type(error), error, frames))
            report(Report(shipping.pack_exception(error, shipped), text, _blames_peer(error), when))

    try:
        from ccl.comm.create import comm_init_rank

        function, args = shipping.unpack_call(call, shipped)
        del call
        with comm_init_rank(nranks, unique_id, rank, config) as comm:
            try:
                result = function(comm, *args)
            except BaseException as error:
                report_failure(error)  # Before the peers hear of it, and report that.
                raise
        try:
            report(Report(shipping.pack_reply(result, shipped)))
        except Exception as error:
            error.add_note(f"spawn: rank {rank} returned a value that cannot be pickled")
            raise
    except SystemExit as request:
        if not request.code:
            report(Report(shipping.pack_reply(None, shipped)))
        raise
    except BaseException as error:
        report_failure(error)
        sys.exit(1)
