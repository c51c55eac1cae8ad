"""Opens a communicator's links when they are first needed, without the peer's caller.

The lower rank of a pair always dials, and the higher one asks it to, so dials never cross. Both
then hold a meeting, each in a short-lived thread, and keep the link only if both succeeded.
"""

import contextlib
import errno
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ccl.abort import POLL_INTERVAL_S
from ccl.bootstrap.unique_id import derive_key
from ccl.comm.progress import start_thread
from ccl.errors import Error, TransportError, WaitTimeoutError, name_ranks
from ccl.log import logger
from ccl.transports._links import NativeLink
from ccl.transports.interface import Link, Meeting, Transport
from ccl.transports.registry import AUTOMATIC
from ccl.transports.shm import loopback_link

if TYPE_CHECKING:
    from ccl.comm.core import Core

Key = tuple[int, int]  # A peer, and a lane: one for each channel, and one for sends and receives.

_EXPLANATION_S = 0.5  # How long a failed dial waits to hear that the peer itself is gone.
_KNOCK_S = 1.0
_JOIN_S = 2.0  # A meeting sees the abort flag within a tick, unless a plugin blocks.


class OpenLink(NamedTuple):
    link: Link
    native: NativeLink
    transport: str


class Links:
    """The links of one rank."""

    def __init__(self, core: "Core", transports: dict[str, Transport]) -> None:
        self.open: dict[Key, OpenLink] = {}
        self._core, self._transports = core, transports
        self._requested: set[Key] = set()
        self._meetings: dict[threading.Thread, Key] = {}
        self._changed = threading.Condition()
        self._closed = False
        core.peers.on("dial", lambda peer, message, _: self.request(peer, message["lane"]))
        core.peers.on("knock", self._on_knock)
        core.peers.on_dialled = self._on_dialled

    @property
    def suspicion(self) -> str:
        """A sentence for a timeout's error, if the links are a plugin's."""
        name = self._core.config.transport
        if name is None or name in AUTOMATIC:
            return ""
        return f"If every rank has come, suspect the plugin transport {name!r}."

    def request(self, peer: int, lane: int) -> None:
        """Begin to open the link, unless that has been done. Does not block."""
        core = self._core
        with self._changed:
            if (peer, lane) in self._requested or (peer, lane) in self.open:
                return
            self._requested.add((peer, lane))
        core.peers.watch(peer)
        if core.rank > peer:
            core.peers.send(peer, "dial", lane=lane)
        else:
            self._in_thread((peer, lane), self._dial)

    def wait_open(self, peers: set[int], timeout_s: float) -> None:
        """Open the first channel to each of these ranks."""
        core, deadline = self._core, time.monotonic() + timeout_s
        for peer in peers:
            self.request(peer, 0)
        while missing := [peer for peer in peers if (peer, 0) not in self.open]:
            core.abort.check()
            if left := [peer for peer in missing if self.is_gone(peer, 0)]:
                raise core.peers.departure(left[0], "was opening a link to it")
            if time.monotonic() > deadline:
                raise WaitTimeoutError(
                    f"rank {core.rank} waited {timeout_s:g} s for a link to {name_ranks(missing)}; "
                    "look for a stopped process or a firewall, or raise the timeout. "
                    f"{self.suspicion}".removesuffix(". "),
                    missing,
                )
            with self._changed:
                if all((peer, 0) not in self.open for peer in missing):
                    self._changed.wait(POLL_INTERVAL_S)

    def is_gone(self, peer: int, lane: int) -> bool:
        """Whether the peer has left, and this link to it will never open."""
        with self._changed:
            opening = (peer, lane) in self._meetings.values()
            return peer in self._core.peers.left and not opening and (peer, lane) not in self.open

    def close(self, linger_s: float) -> None:
        """After the engine has closed."""
        with self._changed:
            self._closed = True
            threads = list(self._meetings)
        deadline = time.monotonic() + _JOIN_S
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        deadline = time.monotonic() + linger_s
        try:
            self._close_links(deadline)
        finally:
            self._close_links(0)  # Those that Ctrl-C cut off.

    def _close_links(self, deadline: float) -> None:
        while self.open:
            _, (link, _, transport) = self.open.popitem()
            try:
                link.close(max(0, deadline - time.monotonic()))
            except Exception as error:
                logger.warning("transport %r failed to close a link: %r", transport, error)

    def _in_thread(self, key: Key, meet: Callable[..., None], *args: object) -> bool:
        def run() -> None:
            try:
                meet(key, *args)
            except Error as error:
                self._fail(error)
            finally:
                with self._changed:
                    del self._meetings[threading.current_thread()]

        try:
            with self._changed:
                if not self._closed:
                    self._meetings[start_thread("link", run)] = key
                return not self._closed
        except TransportError as error:
            self._fail(error)
            return False

    def _fail(self, error: Error) -> None:
        if not self._closed:
            self._core.abort.set(error)

    def _dial(self, key: Key) -> None:
        core, (peer, lane) = self._core, key
        faults = []
        self._knock_later(key)
        for name in ["self"] if peer == core.rank else self._candidates(peer):
            try:
                if peer == core.rank:
                    self._keep(key, loopback_link(core.doorbell), "shm")
                    return
                local = self._transports[name].same_host_only
                hello = {"lane": lane, "transport": name}
                self._meet(key, name, core.mailbox.dial(peer, hello, local=local, abort=core.abort))
                return
            except Exception as error:
                core.abort.check()
                faults.append(f"by transport {name!r}: {_explain(error)}")
                logger.info("rank %d cannot reach rank %d %s", core.rank, peer, faults[-1])
        # If the peer has left, whoever needs this link will say so. If it died, that is the cause.
        if not self._closed and not core.peers.wait_gone(peer, _EXPLANATION_S):
            raise TransportError(
                f"rank {core.rank} cannot open a link to rank {peer} ({core.members[peer]}) "
                + (
                    "; nor ".join(faults)
                    or f"by transport {core.config.transport!r}, which "
                    "works within a host only; leave the transport automatic"
                ),
                [peer],
            )

    def _candidates(self, peer: int) -> list[str]:
        ours, theirs = self._core.members[self._core.rank], self._core.members[peer]
        same_host = ours.host_id == theirs.host_id and theirs.contact.is_local
        return [name for name, t in self._transports.items() if same_host or not t.same_host_only]

    def _knock_later(self, key: Key) -> None:
        """A rank with no descriptors left never sees the dial, so tell it another way."""

        def knock() -> None:
            with self._changed:
                is_dialling = key in self._meetings.values()
            if is_dialling:
                self._core.peers.send(key[0], "knock")
                self._knock_later(key)

        self._core.mailbox.call_later(_KNOCK_S, knock)

    def _on_knock(self, peer: int, *_: object) -> None:
        core = self._core
        if trouble := core.mailbox.trouble_accepting:
            text = f"rank {core.rank} cannot accept a link from rank {peer}: {trouble}"
            self._fail(TransportError(text, [core.rank]))

    def _on_dialled(self, peer: int, hello: dict[str, Any], sock: socket.socket) -> None:
        def answer(key: Key) -> None:
            with contextlib.suppress(Exception):  # The dialler hears why, and decides what next.
                self._meet(key, hello["transport"], sock)

        self._core.peers.watch(peer)
        if not self._in_thread((peer, hello["lane"]), answer):
            sock.close()

    def _meet(self, key: Key, name: str, sock: socket.socket) -> None:
        core, (peer, lane) = self._core, key
        secret = derive_key(core.secret, f"link {sorted((core.rank, peer))} {lane}")
        meeting = Meeting(core.rank, peer, sock, secret, core.doorbell, core.abort)
        with sock, contextlib.ExitStack() as undo:
            try:
                link = self._transports[name].open(meeting)
                undo.callback(link.close, 0)
                native = link._native()
            except Exception as error:
                with contextlib.suppress(OSError):
                    meeting.give_up(_explain(error))
                raise
            meeting.send(b"")
            meeting.receive()
            undo.pop_all()
        self._keep(key, link, name, native)

    def _keep(self, key: Key, link: Link, name: str, native: NativeLink | None = None) -> None:
        native = native or link._native()
        with self._changed:
            if self._closed:
                link.close(0)
                return
            self.open[key] = OpenLink(link, native, name)
            self._core.engine.attach(*key, native.capsule)
            self._changed.notify_all()
        logger.info("rank %d -> rank %d, lane %d, via %s", self._core.rank, *key, name)


def _explain(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    out_of_descriptors = isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
    remedy = "; raise the limit on descriptors (ulimit -n)" if out_of_descriptors else ""
    return f"{type(error).__name__}: {error}{remedy}"
