"""Maps the segments of peers for zero-copy messages, and shows ours to them.

A link asks for a segment when it first meets it, as the source of a message that it reads or the
target of one that it writes. If it cannot be had, the message crosses in another way, so a failure
here costs speed and nothing else.
"""

import contextlib
import os
from typing import Any

from ccl._os import Mapping
from ccl.comm.control.peers import Peers
from ccl.comm.lifecycle import Lifecycle
from ccl.comm.plane.links import Links
from ccl.engine import _engine as native
from ccl.engine._engine import Engine, Run
from ccl.errors import TransportError
from ccl.segment import find_segment


class Segments:
    """Both sides of that, for one rank. Only `map` runs outside the control thread."""

    def __init__(self, life: Lifecycle, peers: Peers, engine: Engine, links: Links) -> None:
        self._life, self._peers, self._engine, self._links = life, peers, engine, links
        self._mapped: dict[tuple[int, int], Mapping] = {}
        self._blanked: list[tuple[Mapping, list[Run]]] = []
        self._mapped_by: dict[int, set[int]] = {}
        peers.on("map", self._on_map)
        peers.on("segment", self._on_segment)
        peers.on("freed", self._on_freed)

    def map(self, peer: int, channel: int, segment_id: int) -> None:
        if (peer, segment_id) in self._mapped:
            self._provide(peer, channel, segment_id)
        else:
            self._peers.send(peer, "map", channel=channel, segment=segment_id)

    def close(self) -> None:
        """After the engine and the mailbox have closed."""
        self._mapped.clear()
        self._blanked.clear()

    def _on_map(self, peer: int, message: dict[str, Any], _: list[int]) -> None:
        segment_id, peers = message["segment"], self._peers
        answer = {"channel": message["channel"], "segment": segment_id}
        if not (segment := find_segment(segment_id)):
            peers.send(peer, "segment", **answer)
            return
        if segment_id not in self._mapped_by:
            segment.on_free(self._announce_freed)
        self._mapped_by.setdefault(segment_id, set()).add(peer)
        try:
            peers.send(peer, "segment", [segment.fd], **answer)
        except TransportError:
            peers.send(peer, "segment", **answer)
        # A reader does not wait for a sender that has yet to map its target. So the call may be
        # over, and another thread may have freed the segment before that answer was queued.
        if not find_segment(segment_id):
            self._mapped_by.pop(segment_id, None)
            peers.send(peer, "freed", segment=segment_id)

    def _announce_freed(self, segment_id: int) -> None:
        if self._life.pid == os.getpid():
            for peer in list(self._mapped_by.pop(segment_id, ())):
                self._peers.send(peer, "freed", segment=segment_id)

    def _on_segment(self, peer: int, message: dict[str, Any], fds: list[int]) -> None:
        if fds and (peer, message["segment"]) not in self._mapped:
            with contextlib.suppress(OSError):
                self._mapped[peer, message["segment"]] = Mapping(fds[0], writable=True)
        self._provide(peer, message["channel"], message["segment"])

    def _provide(self, peer: int, channel: int, segment_id: int) -> None:
        mapping = self._mapped.get((peer, segment_id))
        if link := self._links.open.get((peer, channel)):
            link.native.provide_segment(*((mapping.address, mapping.nbytes) if mapping else (0, 0)))
            self._engine.nudge()

    def _on_freed(self, peer: int, message: dict[str, Any], _: list[int]) -> None:
        # An owner that has failed may free what a run of ours is still reading. So the memory goes
        # back at once, but its addresses stay readable until the runs of this moment are over.
        if mapping := self._mapped.pop((peer, message["segment"]), None):
            with contextlib.suppress(OSError):
                mapping.blank()
            self._blanked.append((mapping, self._engine.pending_runs()))
        self._blanked = [
            (mapping, runs)
            for mapping, runs in self._blanked
            if any(run.state == native.RUN_PENDING for run in runs)
        ]
