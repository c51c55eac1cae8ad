"""The agreement, in a simulated world that delays, stops, kills and cuts at a seed's whim."""

import collections
import itertools
import random

import msgpack
import pytest

import ccl
from ccl.comm.control.agreement import Agreement
from ccl.comm.control.attempt import Limits, has_quorum
from ccl.comm.control.masks import mask_of, ranks_in
from ccl.comm.control.notes import Ending, ShrinkRequest, pack_word, unpack_word

LIMITS = Limits(silence_s=4, patience_s=12)  # A tick is a second.
MOST_TICKS = 90

few_or_many_seeds = pytest.mark.parametrize(
    "n_seeds", [400, pytest.param(2000, marks=pytest.mark.slow)]
)


class World:
    """Ranks, and an ordered wire from each to each. A wire's last word may be of a loss."""

    def __init__(self, seed, size):
        self.random = random.Random(seed)
        self.size = size
        fanout = self.random.choice([1, 2, 2, 8])
        self.ranks = {rank: Agreement(rank, size, fanout) for rank in range(size)}
        self.farewells = {}
        self.wires = collections.defaultdict(collections.deque)
        self.cuts, self.stopped, self.killed = set(), set(), set()
        self.calls = collections.defaultdict(list)
        self.plans = collections.defaultdict(collections.deque)  # Each rank's calls to come.
        self.leavers = set()  # These close as soon as their last call has ended.

    def plan(self, rank, exclude=None, **settings):
        self.plans[rank].append(
            ShrinkRequest(None if exclude is None else mask_of(exclude), tuple(settings.items()))
        )

    def kill(self, rank):
        if self.ranks.pop(rank, None):
            self.killed.add(rank)
            for other in self.ranks:
                wire = self.wires[rank, other]
                for _ in range(self.random.randint(0, len(wire))):
                    wire.pop()
                self._put(rank, other, "died")

    def cut(self, side, others):
        for pair in itertools.product(side, others):
            for source, target in (pair, pair[::-1]):
                self.cuts.add((source, target))
                wire = self.wires[source, target]
                for _ in range(self.random.randint(0, len(wire))):
                    wire.pop()
                if self.random.random() < 0.3:
                    wire.append("fell silent")

    def run(self, faults=(), haste=0.0):
        """Each fault strikes at a random step. With `haste`, ticks overtake messages."""
        due = sorted(((self.random.randrange(4 * self.size**2), f) for f in faults), key=_first)
        n_ticks = 0
        for step in itertools.count():
            while due and due[0][0] <= step:
                due.pop(0)[1]()
            awake = self.ranks.keys() - self.stopped
            moves = [pair for pair, wire in self.wires.items() if wire and pair[1] in awake]
            moves += [(None, r) for r in awake if self.plans[r] and not self.ranks[r].attempt]
            if moves and self.random.random() >= haste:
                self._move(*self.random.choice(moves))
            elif moves or any(self.ranks[rank].attempt for rank in awake):
                n_ticks += not moves
                assert n_ticks < MOST_TICKS, "it never ends"
                for rank in awake:
                    self.ranks[rank].advance(1)
                    self._settle(rank)
            elif self.stopped:
                self.stopped.pop()
            else:
                return

    def run_in_order(self):
        """With no faults and no ticks, for a large world."""
        for rank in list(self.ranks):
            self._move(None, rank)
        self.deliver_all()

    def deliver_all(self):
        while pairs := [
            pair for pair, wire in self.wires.items() if wire and pair[1] in self.ranks
        ]:
            for pair in pairs:
                self._move(*pair)

    def outcomes(self, index=-1):
        return {rank: calls[index].outcome for rank, calls in self.calls.items()}

    def _move(self, source, target):
        agreement = self.ranks[target]
        if source is None:
            self.calls[target].append(agreement.begin(self.plans[target].popleft(), LIMITS, False))
        elif (word := self.wires[source, target].popleft()) == "left":
            agreement.see_off(source, self.farewells[source])
        elif isinstance(word, str):
            agreement.lose(source, is_dead=word == "died")
        else:
            agreement.receive(source, unpack_word(msgpack.unpackb(word)))
        self._settle(target)

    def _settle(self, rank):
        agreement = self.ranks[rank]
        while agreement.outbox:
            self._send(rank, *agreement.outbox.pop(0))
        if rank in self.leavers and not self.plans[rank] and not agreement.attempt:
            self.farewells[rank] = self.ranks.pop(rank).outcomes
            for other in self.ranks:
                self._put(rank, other, "left")

    def _send(self, source, target, word):
        self._put(source, target, msgpack.packb(pack_word(word)))

    def _put(self, source, target, word):
        if (source, target) not in self.cuts:
            self.wires[source, target].append(word)


def _first(pair):
    return pair[0]


def everybody_calls(seed):
    world = World(seed, size=2 + seed % 8)
    for rank in world.ranks:
        world.plan(rank)
    world.leavers = {rank for rank in world.ranks if world.random.random() < 0.5}
    return world


def deaths(world, most):
    """The low ranks are the leaders, so they are the likelier victims."""
    n_deaths = world.random.randint(0, most)
    victims = [min(world.random.choices(range(world.size), k=2)) for _ in range(n_deaths)]
    return [lambda victim=victim: world.kill(victim) for victim in victims]


def memberships(world):
    """Those that ranks went on with, and were not then killed."""
    found = collections.defaultdict(set)
    for rank, calls in world.calls.items():
        for call in calls if rank not in world.killed else ():
            if not call.outcome.error:
                assert call.outcome.calls.ticket_of(rank) == call.ticket
                found[call.outcome.calls].add(rank)
    return found


@few_or_many_seeds
def test_deaths_never_fail_the_call_or_cost_a_live_rank(n_seeds):
    n_with_a_dead_member = 0
    for seed in range(n_seeds):
        world = everybody_calls(seed)
        world.run(deaths(world, world.size - 1))
        survivors = set(range(world.size)) - world.killed
        ((calls, holders),) = memberships(world).items()
        assert holders == survivors, seed
        n_with_a_dead_member += any(calls.ticket_of(rank) for rank in world.killed)
    assert 0 < n_with_a_dead_member < n_seeds / 2  # Both sides of the decision were hit.


@few_or_many_seeds
@pytest.mark.parametrize("haste", [0, 0.03])
def test_never_two_memberships_and_always_an_end(haste, n_seeds):
    endings = collections.Counter()
    for seed in range(n_seeds):
        world = everybody_calls(seed)
        choose, ranks = world.random, list(world.ranks)
        faults = deaths(world, 2)
        for _ in range(choose.randint(0, 2)):
            choose.shuffle(ranks)
            edge, end = sorted(choose.choices(range(1, world.size + 1), k=2))
            sides = ranks[:edge], ranks[edge : choose.choice([end, None])]
            faults.append(lambda sides=sides, world=world: world.cut(*sides))
        for rank in choose.sample(ranks, choose.randint(0, 2)):
            faults.append(lambda rank=rank, world=world: world.stopped.add(rank))
        world.run(faults, haste)
        for rank in list(world.ranks):  # Those that failed try again.
            if world.calls[rank][-1].outcome.error:
                world.plan(rank)
        world.run(haste=haste)
        found = memberships(world)
        assert len(found) <= 1, seed
        errors = [o.error for o in world.outcomes().values() if o and o.error]
        assert all(type(error) is ccl.RankLostError for error in errors), seed
        endings[len(found), bool(errors)] += 1
    assert min(endings[0, True], endings[1, True], endings[1, False]) > n_seeds / 20


def test_the_majority_of_a_partition_goes_on():
    for seed in range(200):
        world = everybody_calls(seed)
        side = set(world.random.sample(range(world.size), world.size // 2))
        rest = world.ranks.keys() - side
        world.cut(side, rest)
        world.run()
        assert list(memberships(world).values()) == [rest] * (len(rest) > len(side)), seed


def test_no_two_sides_have_a_quorum_whoever_dies_between_their_votes():
    for size in range(1, 12):
        for n_first, n_dead, n_second in itertools.product(range(size + 1), repeat=3):
            n_others = size - n_first - n_dead
            if 0 < n_second <= n_others and has_quorum(n_first, n_others, size):
                for n_first_alive in range(1, n_first + 1):
                    assert not has_quorum(n_second, n_first_alive + n_others - n_second, size)
    assert has_quorum(1, 0, 2) and has_quorum(2, 1, 4)


def test_repeated_shrinks_pair_up_though_ranks_skip_some():
    for seed in range(300):
        world = World(seed, size=4)
        lists = [tuple(sorted(world.random.sample(range(4), n))) for n in (1, 2, 1, 0)]
        for exclude, rank in itertools.product([*lists, None, None], range(4)):
            if rank not in (exclude or ()):
                world.plan(rank, exclude)
        world.leavers = set(world.ranks)
        world.run()
        expected = [sorted({0, 1, 2, 3}.difference(each)) for each in [*lists, (), ()]]
        assert sorted(map(sorted, memberships(world).values())) == sorted(expected), seed


@pytest.mark.parametrize("odd_list", [(), (2,), (2, 3), None])
def test_lists_that_differ_fail_everywhere_and_can_be_put_right(odd_list):
    for seed in range(100):
        world, odd_rank = World(seed, size=4), seed % 2
        for rank in range(3):
            world.plan(rank, odd_list if rank == odd_rank else (3,))
            world.plan(rank, (3,))
        world.run()
        for outcome in world.outcomes(0).values():
            assert type(outcome.error) is ccl.MismatchError, seed
        assert list(memberships(world).values()) == [{0, 1, 2}], seed


def test_a_list_that_keeps_a_dead_rank_ends():
    for seed in range(300):
        world = World(seed, size=5)
        for rank in range(4):
            world.plan(rank, (4,))
        world.run(deaths(world, 2))
        assert len(memberships(world)) <= 1, seed
        for outcome in world.outcomes().values():
            assert not (outcome and outcome.error) or type(outcome.error) is ccl.RankLostError, seed


def test_a_list_that_keeps_a_dead_rank_can_be_put_right():
    for seed in range(100):
        world = World(seed, size=4)
        world.kill(seed % 4)
        for rank in world.ranks:
            world.plan(rank, ())
            world.plan(rank, (seed % 4,))
        world.run()
        assert {outcome.error.ranks for outcome in world.outcomes(0).values()} == {(seed % 4,)}
        assert list(memberships(world).values()) == [set(world.ranks)], seed


def test_a_minority_may_go_on_once_the_silent_rank_is_known_dead():
    world = World(0, size=2)
    world.cuts = {(0, 1)}
    world.plan(0)
    world.run()
    assert "minority" in str(world.outcomes()[0].error)
    world.kill(1)
    world.plan(0)
    world.run()
    assert ranks_in(world.outcomes()[0].calls.ranks) == [0]


def test_a_rank_that_accepted_and_was_cut_off_cannot_vote_again_with_others():
    class DecisionIsLost(World):
        def _send(self, source, target, word):
            if target == 2 and source < 2 and isinstance(word, Ending):
                self.cuts |= {(source, 2), (2, source)}
            super()._send(source, target, word)

    world = DecisionIsLost(0, size=5)
    for pair in itertools.product((0, 1, 2), (3, 4)):
        world.cuts |= {pair, pair[::-1]}
    for rank in (0, 1, 2):
        world.plan(rank)
    world.run()
    assert world.calls[2][0].accepted and world.calls[2][0].outcome.error
    world.cuts -= {(2, 3), (3, 2), (2, 4), (4, 2)}
    for rank in (2, 3, 4):
        world.plan(rank)
    world.run()
    assert list(memberships(world).values()) == [{0, 1}]


@pytest.mark.parametrize("exclude", [None, []])
def test_patience_counts_from_the_latest_call_of_any_rank(exclude):
    for seed in range(12):
        world = World(seed, size=12)
        for rank in world.random.sample(range(12), 12):
            world.plan(rank, exclude)
            world._move(None, rank)
            for _ in range(40):  # A third of the patience, in the ticks of a real rank.
                world.deliver_all()
                for each, agreement in world.ranks.items():
                    agreement.advance(0.1)
                    world._settle(each)
        assert [*memberships(world).values()] == [set(range(12))], seed


def test_a_rank_has_few_neighbours_however_many_ranks_there_are():
    world = World(0, size=600)
    world.ranks = {rank: Agreement(rank, 600) for rank in world.ranks}
    for rank in range(8):
        world.kill(rank)
    for rank in world.ranks:
        world.plan(rank)
    world.run_in_order()
    assert list(memberships(world).values()) == [set(range(8, 600))]
    pairs = [pair for pair in world.wires if min(pair) >= 8]
    assert max(collections.Counter(source for source, _ in pairs).values()) < 40
    assert len(pairs) < 3 * 600
