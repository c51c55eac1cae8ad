"""The outcome of one rendezvous, on its way from the root to the ranks. No I/O.

A rank acknowledges by hanging up. One whose process runs a root is let go only after the others,
since its process may then end.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence

WINDOW_BYTES = 8 << 20
"""Encryption copies a message for each receiver, so only this much is under way at a time."""
ACKNOWLEDGE_S = 0.5
"""How long a receiver that does not hang up holds its place in the window, size aside."""
_SLOW_BYTES_PER_S = 10e6


class Delivery:
    def __init__(
        self,
        send: Callable[[bytes, bytes], None],
        message: bytes,
        stages: Sequence[Iterable[bytes]],
        release: bytes | None = None,
        quiet_s: float = 0.0,
    ) -> None:
        """Each stage is told once the one before has acknowledged.

        With `release`, ranks pass the message on, and only those that `ask` are sent it. Later
        stages then get `release`, once the first has acknowledged, or none of it has for `quiet_s`.
        """
        self._send, self._message, self._release, self._quiet_s = send, message, release, quiet_s
        self._stages = deque(dict.fromkeys(stage) for stage in stages)
        self._receivers = {peer for stage in self._stages for peer in stage}
        self._relayed = self._stages.popleft() if release else {}
        self._queue: deque[tuple[bytes, bytes]] = deque()
        self._deadlines: dict[bytes, float] = {}
        self._quiet_at: float | None = None

    @property
    def is_over(self) -> bool:
        return not self._receivers

    def ask(self, peer: bytes) -> None:
        """For a rank that has no other source."""
        if self._release:
            self._queue.append((peer, self._message))

    def acknowledge(self, peer: bytes) -> None:
        self._receivers.discard(peer)
        self._deadlines.pop(peer, None)
        if self._relayed.pop(peer, True) is None:
            self._quiet_at = None

    def advance(self, now: float) -> float:
        """Send what may go now, and return when to be called again at the latest."""
        deadlines, self._quiet_at = self._deadlines, self._quiet_at or now + self._quiet_s
        while True:
            while deadlines and deadlines[oldest := next(iter(deadlines))] <= now:
                del deadlines[oldest]
            while self._queue and len(deadlines) * len(self._message) < WINDOW_BYTES:
                peer, message = self._queue.popleft()
                if peer in self._receivers:
                    self._send(peer, message)
                    ahead_bytes = (len(deadlines) + 1) * len(message)
                    deadlines[peer] = now + ACKNOWLEDGE_S + ahead_bytes / _SLOW_BYTES_PER_S
            if deadlines:
                return next(iter(deadlines.values()))
            if not self._stages:
                return math.inf
            if self._relayed and now < self._quiet_at:
                return self._quiet_at
            self._queue += [
                (peer, self._release or self._message) for peer in self._stages.popleft()
            ]
