"""A probe's wait, which unlike any other call's may run out and leave the communicator usable."""

import math
from collections.abc import Callable
from typing import Any, cast

from ccl.comm.calls.checks import checked_limit
from ccl.comm.calls.envelopes import Envelope
from ccl.comm.calls.group import refuse_in_group
from ccl.comm.calls.operations import ANY, Peer
from ccl.comm.core import Core
from ccl.engine import _engine as native
from ccl.errors import Error
from ccl.tracebacks import tidy_error


def find_envelope(
    core: Core, probe: Callable[..., Any], src: int | Peer, tag: int | Peer, timeout: float | None
) -> Envelope | None:
    try:
        refuse_in_group("probe")
        limit_s = core.life.config.timeout if timeout is None else checked_limit(timeout)
        envelope: Envelope | None = probe(src, tag, True)
        if envelope is None and _have_left(core, src):
            limit_s = math.inf  # A message on its way ends this, or else the error for a lost rank.
        if envelope or not limit_s:
            return envelope
        work = probe(src, tag, timeout=math.inf, async_op=True)
        if not native.wait(work._runs, limit_s):
            work.cancel()
        return cast("Envelope | None", work.wait())
    except Error as error:
        tidy_error(error, core.life.rank)
        raise


def _have_left(core: Core, src: int | Peer) -> bool:
    peers = core.parts.peers
    senders = core.membership.others if src is ANY else [int(src)]  # type: ignore[arg-type]
    for rank in senders:
        if rank not in peers.left:
            peers.watch(rank)
            return False
    return bool(senders)
