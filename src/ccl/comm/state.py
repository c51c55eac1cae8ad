"""Where a communicator is in its life."""

import enum


class State(enum.StrEnum):
    """The value of `Communicator.state`."""

    INITIALIZING = "initializing"
    READY = "ready"
    FAILED = "failed"
    CLOSED = "closed"
