"""Sends and receives."""

import enum
from typing import TYPE_CHECKING

from ccl.comm.call import Call
from ccl.comm.checks import Sharing, check_writable, sharing_of
from ccl.comm.intake import Array, native_dtype
from ccl.comm.request import Arguments, Operation, Part, Request
from ccl.config import checked_int
from ccl.engine import _engine as native
from ccl.errors import ArgumentError

if TYPE_CHECKING:
    from ccl.comm.core import Core

MAX_TAG = (1 << 63) - 1


class Peer(enum.Enum):
    """What may stand in place of a rank."""

    ANY = "ccl.ANY"
    NOBODY = "ccl.NOBODY"

    def __repr__(self) -> str:
        return self.value


ANY = Peer.ANY
"""As a source: whichever rank sends first."""
NOBODY = Peer.NOBODY
"""As a source or a destination: that side of the call does nothing."""


def _checked_peer(core: "Core", peer: object, what: str) -> int:
    if peer is ANY and what == "src":
        return native.ANY_PEER
    try:
        return checked_int(peer, what, 0, core.size - 1)
    except ArgumentError as error:
        others = "ccl.ANY or ccl.NOBODY" if what == "src" else "ccl.NOBODY"
        raise ArgumentError(f"{error}, or {others}") from None


def send_part(core: "Core", x: Array, dst: object, tag: object, *, pickled: bool = False) -> Part:
    peer = _checked_peer(core, dst, "dst")
    remark = f"dst={peer}"
    if pickled:
        call = Call("send_object", remark=remark)
    else:
        call = Call("send", native_dtype(x), (x.size,), remark=remark)
    plan = core.planner.message(native.PLAN_SEND, call, peer, x)
    return Part(plan, source=x, tag=checked_int(tag, "tag", 0, MAX_TAG))


def receive_part(core: "Core", x: Array | None, src: object, tag: object) -> Part:
    """With no x, for a pickle of any length."""
    peer = _checked_peer(core, src, "src")
    remark = f"src={ANY.value if src is ANY else peer}"
    if x is None:
        kind, call = native.PLAN_RECEIVE_BYTES, Call("recv_object", remark=remark)
    else:
        kind, call = native.PLAN_RECEIVE, Call("recv", native_dtype(x), (x.size,), remark=remark)
    plan = core.planner.message(kind, call, peer, x)
    return Part(plan, target=x, tag=checked_int(tag, "tag", 0, MAX_TAG))


def _send(core: "Core", args: Arguments) -> Request:
    if args.peer is NOBODY:
        return Request([])
    return Request([send_part(core, args.array(), args.peer, args.detail)])


def _receiving(core: "Core", target: Array | None, what: str, src: object, tag: object) -> Request:
    if src is NOBODY:
        return Request([], NOBODY)
    if target is None:
        raise ArgumentError(f"{what}=None, expected an array to receive into")
    check_writable(target, what)
    parts = [receive_part(core, target, src, tag)]
    if src is ANY:
        return Request(parts, finish=lambda runs: runs[0].peer)
    return Request(parts, _checked_peer(core, src, "src"))


def _recv(core: "Core", args: Arguments) -> Request:
    return _receiving(core, args.x, "x", args.peer, args.detail)


def _sendrecv(core: "Core", args: Arguments) -> Request:
    dst, src = args.peer
    request = _receiving(core, args.out, "out", src, args.detail)
    if dst is NOBODY:
        return request
    x = args.array()
    if request.parts and sharing_of(x, args.out) is not Sharing.APART:
        x = x.copy()
    return request._replace(parts=[*request.parts, send_part(core, x, dst, args.detail)])


SEND = Operation("send", _send, is_collective=False)
RECV = Operation("recv", _recv, in_place=True, is_collective=False)
SENDRECV = Operation("sendrecv", _sendrecv, is_collective=False)
