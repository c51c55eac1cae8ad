"""The tree along which the ranks of a shrink or a grow talk. It routes round those that are out.

Each subtree is a run of neighbouring ranks, with the lowest at its top. So a rank's ancestors are
all below it, and most edges stay inside a host. Up to FANOUT + 1 ranks, the tree is a star.
A rank watches only its neighbours in the tree for silence.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from ccl.comm.control.masks import Mask, has

FANOUT = 8


class Place(NamedTuple):
    """A rank's neighbours, once some ranks are out."""

    leader: int
    """The lowest rank that is not."""
    superior: int | None
    """The nearest ancestor that is not, or else the leader; None for the leader."""
    subordinates: list[int]
    rivals: list[int]
    """For a rank that has no ancestor left: the lower ones that have none either."""


class Tree:
    def __init__(self, ranks: Sequence[int], rank: int, fanout: int = FANOUT) -> None:
        """`ranks` are in rising order."""
        self._ranks, self._rank, self._fanout = ranks, rank, fanout
        self._ancestors: list[int] = []
        self._span, index = range(len(ranks)), bisect.bisect_left(ranks, rank)
        while self._span.start != index:
            self._ancestors.insert(0, ranks[self._span.start])
            self._span = next(part for part in self._parts(self._span) if index in part)

    @property
    def subtree(self) -> Mask:
        """This rank and all from there to its last descendant."""
        return (2 << self._ranks[self._span[-1]]) - (1 << self._rank)

    def place(self, out: Mask) -> Place:
        """`out` must not hold this rank."""
        tops = self._tops([range(len(self._ranks))], out)
        subordinates = self._tops(self._parts(self._span), out)
        if self._rank == (leader := tops[0]):
            return Place(leader, None, subordinates + tops[1:], [])
        if self._rank in tops:
            return Place(leader, leader, subordinates, tops[1 : tops.index(self._rank)])
        superior = next(rank for rank in self._ancestors if not has(out, rank))
        return Place(leader, superior, subordinates, [])

    def _parts(self, span: range) -> list[range]:
        """The subtrees of its top's children."""
        rest = span[1:]
        count = min(self._fanout, len(rest))
        return [rest[len(rest) * i // count : len(rest) * (i + 1) // count] for i in range(count)]

    def _tops(self, spans: list[range], out: Mask) -> list[int]:
        """The ranks of these subtrees that are not out, and whose ancestors in them all are."""
        tops = []
        for span in spans:
            rank = self._ranks[span.start]
            tops += self._tops(self._parts(span), out) if has(out, rank) else [rank]
        return tops
