"""Groups, as lists of the world's ranks."""

from collections.abc import Iterable, Sequence

from ccl.MPI import constants
from ccl.MPI.constants import PROC_NULL, UNDEFINED
from ccl.MPI.context import WORLD
from ccl.MPI.errors import MpiError, lacking
from ccl.MPI.handles import Handle, predefined


class Group(Handle):
    _null_error = constants.ERR_GROUP

    @classmethod
    def _with(cls, world_ranks: Iterable[int]) -> "Group":
        return cls._of(list(world_ranks) or GROUP_EMPTY._state)

    @property
    def _members(self) -> list[int]:
        members: list[int] = self._live()
        return members

    def Get_size(self) -> int:
        return len(self._members)

    def Get_rank(self) -> int:
        return self._members.index(WORLD._rank) if WORLD._rank in self._members else UNDEFINED

    size, rank = property(Get_size), property(Get_rank)

    def Translate_ranks(
        self, ranks: Sequence[int] | None = None, group: "Group | None" = None
    ) -> list[int]:
        members = WORLD._context.world_ranks if group is None else group._members
        theirs = {member: rank for rank, member in enumerate(members)}
        return [
            rank if rank == PROC_NULL else theirs.get(self._member(rank), UNDEFINED)
            for rank in (range(self.size) if ranks is None else ranks)
        ]

    def Compare(self, group: "Group") -> int:
        if self._members == group._members:
            return constants.IDENT
        return constants.SIMILAR if set(self._members) == set(group._members) else constants.UNEQUAL

    def Dup(self) -> "Group":
        return self._with(self._members)

    @classmethod
    def Union(cls, group1: "Group", group2: "Group") -> "Group":
        return cls._with(dict.fromkeys([*group1._members, *group2._members]))

    @classmethod
    def Intersection(cls, group1: "Group", group2: "Group") -> "Group":
        return cls._with(filter(set(group2._members).__contains__, group1._members))

    @classmethod
    def Difference(cls, group1: "Group", group2: "Group") -> "Group":
        others = set(group2._members)
        return cls._with(member for member in group1._members if member not in others)

    def Incl(self, ranks: Iterable[int]) -> "Group":
        members = [self._member(rank) for rank in ranks]
        if len(set(members)) < len(members):
            raise MpiError(constants.ERR_RANK, "a rank is listed twice")
        return self._with(members)

    def Excl(self, ranks: Iterable[int]) -> "Group":
        return self.Difference(self, self.Incl(ranks))

    def Range_incl(self, ranks: Iterable[tuple[int, int, int]]) -> "Group":
        return self.Incl(_in_ranges(ranks))

    def Range_excl(self, ranks: Iterable[tuple[int, int, int]]) -> "Group":
        return self.Excl(_in_ranges(ranks))

    Intersect = Intersection
    Create_from_session_pset = lacking("sessions")

    def _member(self, rank: int) -> int:
        if not 0 <= rank < len(self._members):
            raise MpiError(
                constants.ERR_RANK, f"rank {rank}, expected one of the group's {self.size}"
            )
        return self._members[rank]


def _in_ranges(ranges: Iterable[tuple[int, int, int]]) -> list[int]:
    """Each is the first, the last and the step."""
    return [
        n
        for first, last, step in ranges
        for n in range(first, last + (1 if step > 0 else -1), step)
    ]


GROUP_NULL = predefined("GROUP_NULL", Group())
GROUP_EMPTY = predefined("GROUP_EMPTY", Group._of([]))
