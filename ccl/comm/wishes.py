"""The collective in which a parent's ranks tell each other what child they want."""

import functools
from typing import TYPE_CHECKING, Generic, TypeVar

from ccl.abort import POLL_INTERVAL_S
from ccl.comm import objects
from ccl.comm.call import Call
from ccl.comm.issue import Invocation
from ccl.comm.request import Operation
from ccl.engine import _engine as native

if TYPE_CHECKING:
    from ccl.comm.core import Core

_Wish = TypeVar("_Wish")


@functools.cache
def operation(name: str) -> Operation:
    return Operation(
        name,
        lambda core, args: objects.gather_objects(core, Call(name), args.x),
        takes_objects=True,
    )


class Exchange(Generic[_Wish]):
    """Making one issues the call, or adds it to the open group."""

    def __init__(
        self, parent: "Core", name: str, wish: _Wish, timeout_s: float | None, *, async_op: bool
    ) -> None:
        issuer = parent.issuer
        call = Invocation(operation(name), wish, None, None, None, None, timeout_s)
        self._work = issuer.bind(issuer.build(call, wish, None), call, None, None)
        issuer.start(self._work, async_op)

    @property
    def number(self) -> int:
        """Its place among the parent's collectives, once it has run."""
        return self._work._runs[0].number

    def wishes(self, child: "Core") -> list[_Wish]:
        """For the child's muster: wait for every rank's."""
        while not native.wait(self._work._runs, True, POLL_INTERVAL_S):
            child.abort.check()
        child.abort.check()
        wishes: list[_Wish] = self._work._outcome()
        return wishes
