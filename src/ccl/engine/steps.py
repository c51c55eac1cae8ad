"""The steps of a program, in the form that the C reads."""

from typing import NamedTuple


class Place(NamedTuple):
    """A chunk of one of the caller's buffers, a slot of scratch, or one of the program's links."""

    region: int
    number: int


class Step(NamedTuple):
    """One operation on one stripe of some chunks, which the engine repeats tile by tile."""

    kind: int
    extent: Place
    """The chunk whose length it has; any other place for a bare header."""
    channel: int
    target: Place
    sources: tuple[Place, ...]
    to_whole_host: bool = False
    """On the sends of one payload to every other rank of the host, and of one only in a round."""
    ends_round: bool = False
    is_read_again: bool = False
    """Whether a later step reads its target."""
