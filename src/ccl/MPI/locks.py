"""`Win.Lock`: for each target a fair lock, shared or exclusive, kept in a window of its own.

It is Lamport's bakery, with tickets from `fetch_add`. A rank shows its wish before it looks at the
others', and withdraws it before it looks for ranks to wake, so no signal is missed. One too many
costs only another look. A wait is a call on the engine, which is how deadlocks are found in it.
"""

import os

import numpy as np

from ccl.comm.communicator import Communicator
from ccl.comm.layering import as_bytes, window_of_bytes
from ccl.comm.window import Window
from ccl.MPI.layouts import Array
from ccl.threads import News

_FREE, _CHOOSING, _SHARED, _EXCLUSIVE = (bytes([state]) for state in range(4))
_TICKET_BYTES = 8


class _Table(Window):
    """The next ticket, each rank's ticket, and each rank's state. Only a byte is read whole."""

    __slots__ = ()
    wait_for = as_bytes("Lock's wait for its holder", Window.wait_signal)


class Locks:
    def __init__(self, comm: Communicator) -> None:
        self._rank, self._size = comm.rank, comm.size
        self._states_offset = (1 + comm.size) * _TICKET_BYTES
        self._waiters: dict[int, object] = {}
        self._n_wakes, self._woken = 0, News()
        self.table = window_of_bytes(comm, self._states_offset + comm.size, _Table)

    def acquire(self, target: int, is_exclusive: bool) -> None:
        table = self.table
        self._show(target, _CHOOSING)
        ticket = table.fetch_add(1, target, dtype=np.int64)
        table.put(np.array([ticket]).tobytes(), target, (1 + self._rank) * _TICKET_BYTES)
        self._show(target, _EXCLUSIVE if is_exclusive else _SHARED)
        while True:
            n_wakes, states = self._n_wakes, self._states(target)
            if _CHOOSING in states:
                os.sched_yield()
            elif ahead := self._ahead(target, ticket, self._rivals(states, is_exclusive)):
                self._wait_for(ahead[-1], n_wakes)
            else:
                return

    def release(self, target: int, is_exclusive: bool) -> None:
        self._show(target, _FREE)
        for rank in self._rivals(self._states(target), is_exclusive):
            self.table.signal(rank)

    def _wait_for(self, rank: int, n_wakes: int) -> None:
        """A signal does not say which target is free, so it wakes all the threads that wait."""
        if self._waiters.setdefault(rank, token := object()) is not token:
            self._woken.wait_until(lambda: self._n_wakes != n_wakes)
            return
        try:
            if self._n_wakes == n_wakes:
                self.table.wait_for(rank)
        finally:
            del self._waiters[rank]
            self._n_wakes += 1
            self._woken.announce()

    def _show(self, target: int, state: bytes) -> None:
        self.table.put(state, target, self._states_offset + self._rank)

    def _states(self, target: int) -> bytearray:
        states = bytearray(self._size)
        self.table.get(states, target, self._states_offset)
        return states

    def _rivals(self, states: bytearray, is_exclusive: bool) -> list[int]:
        least = (_SHARED if is_exclusive else _EXCLUSIVE)[0]
        return [rank for rank, state in enumerate(states) if state >= least and rank != self._rank]

    def _ahead(self, target: int, ticket: int, rivals: list[int]) -> list[int]:
        """In their order. Tickets are read after the states, so none is older than its state."""
        if not rivals:
            return []
        tickets: Array = np.empty(self._size, np.int64)
        self.table.get(tickets.view(np.uint8), target, _TICKET_BYTES)
        return sorted((rank for rank in rivals if tickets[rank] < ticket), key=tickets.__getitem__)
