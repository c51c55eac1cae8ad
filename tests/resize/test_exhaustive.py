"""The agreement in every order of events, for small cases. It is the real code that is explored.

A move is a call, the delivery of a wire's oldest word, or a fault. A *suspicion* is a rank giving
up on another that is alive, as after a silence. A *partition* cuts the ranks into halves, and each
rank notices all of it at any later time. Each rank calls once, reads nothing before, and sees no
time pass: test_agreement.py covers those at random.
"""

import io
import itertools
import pickle
import random
from typing import NamedTuple

import pytest

import ccl
from ccl.comm.control.agreement import Agreement
from ccl.comm.control.attempt import Limits
from ccl.comm.control.masks import mask_of, ranks_in
from ccl.comm.control.notes import Calls, ShrinkRequest, pack_word, unpack_word

NO_TIME = Limits(1e9, 1e9)


class Case(NamedTuple):
    size: int
    fanout: int
    n_deaths: int = 0
    n_suspicions: int = 0
    exclude: int | None = None
    leaves: bool = False
    """Each rank closes the parent as soon as its call has ended."""
    n_partitions: int = 0


class Dead(NamedTuple):
    result: object


class State(NamedTuple):
    ranks: tuple
    """Each one's agreement, frozen; None once it has died or left."""
    results: tuple
    """Each one's membership, or error; None until its call has ended."""
    wires: frozenset
    """Pairs of a source and a target, each with its words."""
    n_deaths: int
    n_suspicions: int
    n_partitions: int


class Canonical(pickle.Pickler):
    """Equal values give equal bytes, whatever their history."""

    def __init__(self, file):
        super().__init__(file)
        self.fast = True

    def reducer_override(self, value):
        if type(value) in (set, dict):
            return type(value), (sorted(value.items() if type(value) is dict else value),)
        return NotImplemented


class Explorer:
    """A rank's reaction to an event depends on its own state alone, so each is worked out once."""

    def __init__(self, case):
        self.case, self.reactions, self.values, self.numbers = case, {}, [], {}

    def freeze(self, value):
        Canonical(file := io.BytesIO()).dump(value)
        number = self.numbers.setdefault(file.getvalue(), len(self.values))
        if number == len(self.values):
            self.values.append(file.getvalue())
        return number

    def react(self, frozen, source, event):
        if (key := (frozen, source, event)) not in self.reactions:
            agreement = pickle.loads(self.values[frozen])
            attempt = agreement.attempt
            kind, detail = (event, None) if isinstance(event, str) else event
            if kind == "call":
                attempt = agreement.begin(ShrinkRequest(self.case.exclude), NO_TIME, True)
            elif kind == "word":
                agreement.receive(source, unpack_word(pickle.loads(self.values[detail])))
            elif kind == "cut off":
                for other in detail:
                    agreement.lose(other, is_dead=False)
            elif kind == "left":
                agreement.see_off(source, pickle.loads(self.values[detail]))
            else:
                agreement.lose(source, is_dead=kind == "died")
            sent = [(to, self.freeze(pack_word(word))) for to, word in agreement.outbox if word]
            agreement.outbox = []
            outcome = attempt and attempt.outcome
            if attempt:
                attempt.arrived = 0  # It bears only on time, and would multiply the states.
            result = outcome and (type(outcome.error) if outcome.error else outcome.calls)
            farewell = self.freeze(agreement.outcomes) if outcome else None
            self.reactions[key] = self.freeze(agreement), sent, result, farewell
        return self.reactions[key]

    def after(self, state, rank, source, event, wires):
        frozen, sent, result, farewell = self.react(state.ranks[rank], source, event)
        sent = [(to, ("word", word)) for to, word in sent]
        if result and self.case.leaves:
            frozen, sent = None, sent + [(to, ("left", farewell)) for to in range(self.case.size)]
        ranks = replaced(state.ranks, rank, frozen)
        for to, word in sent:
            if ranks[to] is not None and "cut" not in wires.get((rank, to), ()):
                wires[rank, to] = (*wires.get((rank, to), ()), word)
        results = replaced(state.results, rank, result or state.results[rank] or "calling")
        live = frozenset(
            item for item in wires.items() if item[1] and ranks[item[0][1]] is not None
        )
        return state._replace(ranks=ranks, results=results, wires=live)

    def moves(self, state):
        """The orderly ones."""
        for rank, result in enumerate(state.results):
            if result is None and state.ranks[rank] is not None:
                yield self.after(state, rank, None, "call", dict(state.wires))
        for (source, rank), words in state.wires:
            if words != ("cut",) and state.results[rank] is not None:
                wires = dict(state.wires) | {(source, rank): words[1:]}
                yield self.after(state, rank, source, words[0], wires)

    def faults(self, state):
        live = [rank for rank, frozen in enumerate(state.ranks) if frozen is not None]
        for rank in live if state.n_deaths and len(live) > 1 else ():
            for keeps_words in True, False:
                wires = {pair: words for pair, words in state.wires if pair[1] != rank}
                for other in set(live) - {rank}:
                    if "cut" not in (words := wires.get((rank, other), ())):
                        wires[rank, other] = (*words * keeps_words, "died")
                yield state._replace(
                    ranks=replaced(state.ranks, rank, None),
                    results=replaced(state.results, rank, Dead(state.results[rank])),
                    wires=frozenset(wires.items()),
                    n_deaths=state.n_deaths - 1,
                )
        for side in itertools.combinations(live, len(live) // 2) if state.n_partitions else ():
            if live[0] in side:
                wires = dict(state.wires)
                rest = tuple(rank for rank in live if rank not in side)
                for near, far in (side, rest), (rest, side):
                    wires |= dict.fromkeys(itertools.product(far, near), ("cut",))
                    wires |= {(far[0], rank): (("cut off", far), "cut") for rank in near}
                yield state._replace(wires=frozenset(wires.items()), n_partitions=0)
        for rank in live if state.n_suspicions else ():
            for other in set(live) - {rank} if state.results[rank] == "calling" else ():
                wires = dict(state.wires) | {(other, rank): ("cut",), (rank, other): ("silent",)}
                fewer = state._replace(n_suspicions=state.n_suspicions - 1)
                yield self.after(fewer, rank, other, "silent", wires)

    def start(self):
        size, fanout, n_deaths, n_suspicions, *_, n_partitions = self.case
        ranks = tuple(self.freeze(Agreement(rank, size, fanout)) for rank in range(size))
        return State(ranks, (None,) * size, frozenset(), n_deaths, n_suspicions, n_partitions)

    def ends(self):
        """Every state in which nothing orderly is left to happen."""
        stack = [self.start()]
        self.seen = set(stack)
        while stack:
            orderly = list(self.moves(state := stack.pop()))
            if not orderly:
                yield state
            for following in *orderly, *self.faults(state):
                if following not in self.seen:
                    self.seen.add(following)
                    stack.append(following)


def replaced(items, index, value):
    return (*items[:index], value, *items[index + 1 :])


QUICK = [Case(3, 1, 1, leaves=True), Case(3, 2, 1), Case(3, 1, 0, 1), Case(3, 2, 1, exclude=0)]
QUICK += [Case(3, 2, 2, leaves=True)]
SLOW = [Case(3, 1, 1, 1, leaves=True), Case(4, 2, 1), Case(4, 1, 1, leaves=True)]
SLOW += [Case(4, 2, n_partitions=1), Case(3, 2, 0, 2)]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "case", [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)], ids=str
)
def test_one_membership_and_an_end_in_every_order(case):
    explorer, n_decided = Explorer(case), 0
    for state in explorer.ends():
        living = {
            rank: result for rank, result in enumerate(state.results) if type(result) is not Dead
        }
        memberships = {result for result in living.values() if isinstance(result, Calls)}
        results = [result.result if type(result) is Dead else result for result in state.results]
        assert len({result for result in results if isinstance(result, Calls)}) <= 1, state
        assert set(living.values()) - memberships <= {ccl.RankLostError}, state
        for rank, result in living.items():
            assert result not in memberships or rank in ranks_in(result.ranks), state
        if state[-2:] == (case.n_suspicions, case.n_partitions) and case.exclude is None:
            assert set(living.values()) == memberships, "deaths alone fail nobody"
            assert not mask_of(living) & ~memberships.copy().pop().ranks
        n_decided += len(memberships)
    print(len(explorer.seen), "states")
    assert n_decided


@pytest.mark.parametrize("n_orders", [500, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_suspicion_among_four_ends_every_call_at_once(n_orders):
    """This case has too many states to visit them all, so it takes orders at random."""
    explorer, generator = Explorer(Case(4, 2, 0, 1)), random.Random(1)
    for _ in range(n_orders):
        state = explorer.start()
        while orderly := list(explorer.moves(state)):
            faults = list(explorer.faults(state)) if generator.random() < 0.3 else []
            state = generator.choice(faults or orderly)
        assert len(set(state.results) - {ccl.RankLostError}) <= 1, state
        assert "calling" not in state.results, state
