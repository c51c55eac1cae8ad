"""What a rank and the root say to each other: msgpack arrays, one to a ZeroMQ frame.

A rank sends:

    HELLO                    answered by WELCOME
    VIA first_root n_ranks   with a list of ids: pass all that follows on to the first root
    CHECK_IN name reusable rank nranks process agreed entry place relay hosts_root n_roots
                             answered in the end by TABLE, ROUTE or VERDICT
    ASK timeout_s            who is missing? Answered by WAITING, or past the timeout by VERDICT
    FETCH                    after a ROUTE that gave no table; answered by TABLE
    WITHDRAW name rank nranks process message is_lost
                             this rank will not come; answered by VERDICT

The root sends:

    WELCOME version process
    HOST rank first_rank     the ranks in whose processes this root and the first one run
    WAITING idle_s missing
    TABLE packed
    ROUTE route              get the table from another rank, and pass it on
    RELEASE                  to a rank whose route says that it lingers: it may go now
    VERDICT error
    FIRST_ROOT_LOST reason

Between roots, a BUNDLE holds the messages of many ranks.

A rank hangs up once it has the table or a verdict. One that hangs up earlier counts as dead.
"""

import enum
import os
import socket
from typing import Any

import msgpack

VERSION = 2
MAX_ENTRY_BYTES = 4 << 10
MAX_REQUEST_BYTES = 16 << 10
MAX_REASON_CHARS = 2000
_LINEAGE = os.urandom(8).hex()  # Forks share it, and differ in pid. Clones of a machine do not.


class Kind(enum.IntEnum):
    HELLO = 0
    WELCOME = 1
    CHECK_IN = 2
    HOST = 3
    ASK = 4
    WAITING = 5
    WITHDRAW = 6
    TABLE = 7
    VERDICT = 8
    ROUTE = 9
    FETCH = 10
    RELEASE = 11
    VIA = 12
    BUNDLE = 13
    FIRST_ROOT_LOST = 14


def pack(value: object) -> bytes:
    """Plain data as bytes."""
    return msgpack.packb(value, unicode_errors="backslashreplace") or b""


def unpack(data: bytes | memoryview) -> Any:
    """The inverse of `pack`; None for anything malformed."""
    try:
        return msgpack.unpackb(data, strict_map_key=False)
    except (ValueError, TypeError, msgpack.UnpackException):
        return None


def this_process(caveat: str = "") -> list[str]:
    """This process, as people would look for it and as no other can be mistaken for it.

    A `caveat` says why it may not be the rank that it takes itself for.
    """
    return [f"pid {os.getpid()} on {socket.gethostname()}", _LINEAGE, *filter(None, [caveat])]
