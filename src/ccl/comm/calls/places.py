"""A collective that is refused keeps its place in the order.

So a rank that alone skips a call meets a mismatch, and never another call's data.
"""

from typing import cast

from ccl.comm.calls.group import open_group
from ccl.comm.calls.operations import operation
from ccl.comm.calls.work import Work
from ccl.engine import _engine as native


def keep_place(engine: native.Engine, name: str, reason: str) -> int | None:
    """The call's number; None if it has been added to a group."""
    work = cast(Work, engine.prepare_refusal(operation(name, "barrier"), reason))
    if group := open_group():
        group.has_refusal = True
        group.entries.append(work)
        return None
    native.complete(work._runs)
    return work._call.number
