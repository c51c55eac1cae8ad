"""The checker refuses broken schedules, and says what is wrong with them."""

import dataclasses

import pytest

from ccl.algorithms import Copy, From, Recv, Reduce, Schedule, Send, Topology, algorithm, check
from ccl.algorithms.catalog import BUILT_IN, find
from ccl.algorithms.schedule import input_at, output_at, scratch_at
from ccl.errors import ArgumentError

IN, OUT, TMP = input_at(), output_at(), scratch_at()


def check_rounds(collective, *rounds_by_rank, n_chunks=1, scratch=None, **claims):
    @algorithm(collective, "mine", **claims)
    def mine(rank, topology, root=0):
        return Schedule(rounds_by_rank[rank], n_chunks, [IN] if scratch is None else scratch)

    check(mine, Topology([0] * len(rounds_by_rank)))


def swap(peer, *operands):
    return [[Send(peer, IN), Reduce(TMP, operands)], [Copy(OUT, TMP)]]


FIRST, SECOND = swap(1, IN, From(1)), swap(0, From(0), IN)


def test_accepts_the_schedule_that_the_others_break():
    check_rounds("all_reduce", FIRST, SECOND, rank_order=True)


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ([FIRST[0]], r"rank 0's output\[0\] is never written"),
        (
            [[Send(1, IN), Recv(1, TMP)], [Copy(OUT, TMP)]],
            r"holds input\[0\] of rank 1, expected input\[0\] of ranks 0, 1",
        ),
        (swap(1, IN, From(1), IN), "counts rank 0 twice"),
        (swap(1, From(1), IN), "reduced in another order"),
        ([[*FIRST[0], Copy(OUT, TMP)]], "race: .* writes what .*copy"),
        ([[*FIRST[0], Copy(TMP, IN)], FIRST[1]], r"race: .* both write scratch\[0\]"),
        ([[Send(1, IN), Reduce(OUT, (IN, From(1)))]], "wrong in place .* race"),
        ([[Reduce(OUT, (IN, From(1)))], [Send(1, IN)]], "wrong in place .* counts rank 1 twice"),
        ([[Send(1, TMP), Reduce(OUT, (IN, From(1)))]], "nothing has written"),
        ([*FIRST, [Send(1, OUT)]], "deadlock: .*send output"),
        ([*FIRST, [Recv(1, TMP)]], "deadlock: .*recv scratch"),
        ([*FIRST, [Copy(IN, OUT)]], "writes to INPUT"),
        ([[Send(0, IN)]], "peer 0, expected another rank"),
        ([[Recv(2, OUT)]], "peer 2, expected another rank"),
        ([[Send(1, input_at(1))]], "not among this rank's chunks"),
        ([[Send(1, input_at(-1))]], "not among this rank's chunks"),
        ([[Copy(None, IN)]], "not among this rank's chunks"),
        ([[Copy(OUT, From(1))]], "only a Reduce"),
        ([[Reduce(OUT, (IN,))]], "two or more"),
        ([[Reduce(OUT, (From(1), From(1)))]], "two operands from one peer"),
        ([["send"]], "is no Send"),
    ],
)
def test_refuses_a_broken_all_reduce(first, message):
    with pytest.raises(ArgumentError, match=f"all_reduce algorithm 'mine' is .*{message}"):
        check_rounds("all_reduce", first, SECOND)


def test_sending_first_on_both_sides_needs_a_buffer():
    with pytest.raises(ArgumentError, match=r"deadlock: .*rank 0's `send.*rank 1's `send"):
        check_rounds(
            "all_reduce",
            [[Send(1, IN)], [Reduce(OUT, (IN, From(1)))]],
            [[Send(0, IN)], [Reduce(OUT, (From(0), IN))]],
        )


def test_a_reduce_takes_its_messages_together():
    # Rank 2 sends only after hearing from rank 1, whose own send is held until rank 2's comes.
    senders = [[Send(0, IN)], [Send(2, IN)]], [[Recv(1, TMP)], [Send(0, IN)]]
    one_by_one = [[Reduce(OUT, (IN, From(1)))], [Reduce(OUT, (OUT, From(2)))]]
    check_rounds("reduce", one_by_one, *senders)
    with pytest.raises(ArgumentError, match="deadlock"):
        check_rounds("reduce", [[Reduce(OUT, (IN, From(1), From(2)))]], *senders)


def test_messages_keep_their_order():
    backwards = [[Recv(0, output_at(1)), Recv(0, output_at(0))]]
    with pytest.raises(ArgumentError, match="may differ in length"):
        check_rounds("broadcast", [[Send(1, input_at(0, 2))]], backwards, n_chunks=2)


def test_scratch_must_be_as_long_as_what_it_holds():
    relayed = [[Recv(0, TMP)], [Copy(OUT, TMP)]]
    root = [[Send(1, input_at(1)), Copy(OUT, IN)]]
    check_rounds("scatter", root, relayed, scratch=[input_at(1)])
    with pytest.raises(ArgumentError, match="may differ in length"):
        check_rounds("scatter", root, relayed, scratch=[input_at(0)])
    with pytest.raises(ArgumentError, match="scratch names"):
        check_rounds("scatter", root, relayed, scratch=[TMP])


def test_only_the_root_has_the_output_of_a_reduce():
    with pytest.raises(ArgumentError, match=r"rank 1's .* not among this rank's chunks"):
        check_rounds("reduce", FIRST, SECOND)


def test_a_barrier_must_pass_on_what_it_has_already_heard():
    def hop(rank):
        return [Send((rank + 1) % 3, IN), Recv((rank - 1) % 3, OUT)]

    check_rounds("barrier", *([hop(rank), hop(rank)] for rank in range(3)))
    with pytest.raises(ArgumentError, match="rank 0 may leave before rank 1 arrived"):
        check_rounds("barrier", *([hop(rank) + hop(rank)] for rank in range(3)))


@pytest.mark.parametrize(
    ("collective", "name", "claim", "message"),
    [
        ("all_reduce", "ring", "rank_order", "not reduced in rank order"),
        ("all_reduce", "recursive_doubling", "rank_order", "not reduced in rank order"),
        ("all_reduce", "direct", "compute_once", "repeats rank"),
        ("all_to_all", "bruck", "ragged", "may differ in length"),
    ],
)
def test_refuses_a_false_claim(collective, name, claim, message):
    with pytest.raises(ArgumentError, match=message):
        check(find(collective, name, "test")._replace(**{claim: True}), Topology("aaaa"))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda rank, topology: 1 / 0, "raised ZeroDivisionError"),
        (lambda rank, topology: None, "expected a Schedule"),
        (lambda rank, topology: Schedule([], 0), "n_chunks=0"),
        (lambda rank, topology: Schedule([], rank + 1), "rank 1 has n_chunks=2"),
    ],
)
def test_refuses_a_broken_builder(build, message):
    with pytest.raises(ArgumentError, match=f"'mine'.*{message}"):
        check(algorithm("all_reduce", "mine")(build), Topology("aa"))


def damaged(schedule):
    """The schedule with each step left out in turn, and with each message sent astray."""
    for index, steps in enumerate(schedule.rounds):
        for position, step in enumerate(steps):
            replacements = [()]
            if isinstance(step, Send):
                replacements.append((dataclasses.replace(step, peer=(step.peer + 1) % 5),))
            elif isinstance(step, Copy) and step.target == step.source:
                continue
            for replacement in replacements:
                rounds = list(schedule.rounds)
                rounds[index] = (*steps[:position], *replacement, *steps[position + 1 :])
                yield Schedule(rounds, schedule.n_chunks, schedule.scratch)


@pytest.mark.parametrize("good", BUILT_IN, ids=lambda a: f"{a.collective}-{a.name}")
def test_every_step_of_a_built_in_matters(good):
    topology = Topology("aabab")
    schedules = [good.schedule(rank, topology) for rank in range(5)]
    variants = list(damaged(schedules[2]))
    assert variants
    for schedules[2] in variants:
        with pytest.raises(ArgumentError, match="is wrong"):
            check(good._replace(build=lambda rank, *_: schedules[rank]), topology)
