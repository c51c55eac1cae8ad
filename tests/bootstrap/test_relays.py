"""Tables that pass from rank to rank, and lists of ids."""

import os
import signal
import time

import numpy as np
import pytest

import ccl
from ccl.abort import AbortFlag
from ccl.bootstrap import checkin, relay, server
from ccl.bootstrap.root import Root
from support.faults import KILLED, caught, check, die, run
from support.ranks import values
from support.rendezvous import DEADLINE_S, ThreadRank

N_RANKS = 7


def pass_the_table_on(me):
    """Four hosts, in a chain 0 -> 2 -> 4 -> 6. Each odd rank gets it from the one before."""
    checkin.MOST_DIRECT_RANKS, relay.FANOUT = 0, 1
    os.environ["CCL_HOSTID"] = str(me.rank // 2)
    fetched, fetch = [], relay.fetch
    relay.fetch = lambda *args: fetched.append(fetch(*args)) or fetched[0]
    return fetched


def ids_from(me, hosts):
    return [uid for uid in me.meet(me.rank in hosts and ccl.get_unique_id()) if uid]


def check_sum(comm):
    total = sum(values(rank, 9) for rank in range(comm.size))
    assert np.array_equal(comm.all_reduce(values(comm.rank, 9)), total)


@pytest.mark.parametrize("hosts", [(0,), (3,), (0, 2, 5), (6, 1)], ids=str)
def test_each_host_holds_one_copy(hosts):
    def job(me):
        fetched, relay.PATIENCE_S = pass_the_table_on(me), DEADLINE_S
        with ccl.comm_init_rank(me.size, ids_from(me, hosts), me.rank) as comm:
            check_sum(comm)
            assert comm.topology.hosts == ((0, 1), (2, 3), (4, 5), (6,))
            with open("/proc/self/maps") as maps:
                inodes = [line.split()[4] for line in maps if "ccl-table" in line]
        return inodes, [each is not None for each in fetched]

    inodes, fetched = zip(*run(job, N_RANKS), strict=True)
    assert fetched == ([], *[[True]] * 6)
    assert inodes[0:6:2] == inodes[1:6:2] and len({tuple(each) for each in inodes[:6]}) == 3


@pytest.mark.parametrize("hosts", [(1,), (1, 5)], ids=str)
def test_the_death_of_a_rank_that_passes_the_table_on_is_named(hosts):
    def job(me):
        pass_the_table_on(me)
        if me.rank == 2:
            relay.Relay.serve = lambda *_: die()
        error = caught(lambda: ccl.comm_init_rank(me.size, ids_from(me, hosts), me.rank).barrier())
        me.post(f"done-{me.rank}")
        return [me.expect(f"done-{rank}") for rank in hosts] and error

    errors = run(job, N_RANKS)
    assert errors.pop(2) == KILLED
    for error in errors:
        check(error, ccl.RankLostError, [2], "rank 2")


def test_a_stopped_or_lying_relay_holds_nobody_up():
    def job(me):
        fetched = pass_the_table_on(me)
        relay.PATIENCE_S, serve = 0.3, relay.Relay.serve
        if me.rank == 2:
            relay.Relay.serve = lambda *args: (os.kill(os.getpid(), signal.SIGSTOP), serve(*args))[
                1
            ]
        if me.rank == 4:
            relay.Relay.serve = lambda self, packed, *rest: (
                serve(self, bytes(len(packed)), *rest) and packed
            )
        uid = ids_from(me, [0])
        table = checkin.check_in(uid, me.rank, me.size, lambda _: me.rank, {}, 60, AbortFlag())
        me.post(f"done-{me.rank}")
        if me.rank == 6:
            me.expect("done-3")
            me.signal(2, signal.SIGCONT)
        me.meet()
        return list(table), [each is not None for each in fetched]

    tables, fetched = zip(*run(job, N_RANKS), strict=True)
    assert tables == (list(range(N_RANKS)),) * N_RANKS
    assert fetched[3:] == ([False],) * 4


def test_what_crosses_the_network_is_encrypted():
    secret = b"the key of an endpoint" * 9
    sealed = relay.cipher(secret, key := os.urandom(16))
    assert relay.cipher(sealed, key) == secret and b"endpoint" not in sealed


@pytest.mark.parametrize("relays", [False, True])
def test_ranks_whose_processes_run_the_roots_may_end_at_once(relays):
    def job(me):
        if relays:
            pass_the_table_on(me)
        if me.rank == 6:  # It is slow to take its table.
            follow = checkin.Table
            checkin.Table = lambda packed: time.sleep(0.1) or follow(packed)
        ids = ids_from(me, (0, 4))
        table = checkin.check_in(ids, me.rank, me.size, lambda _: me.rank, {}, 60, AbortFlag())
        return die() if me.rank in (0, 4) else list(table)

    whole = list(range(N_RANKS))
    assert run(job, N_RANKS) == [KILLED, whole, whole, whole, KILLED, whole, whole]


@pytest.mark.parametrize("victim", [0, 2, 3])
def test_with_two_roots_a_death_is_named_on_every_rank(victim):
    def job(me):
        ids = ids_from(me, (0, 3))
        if me.rank == 5:  # Keeps init from ending.
            return me.expect("over")

        def note(visit, name, value):  # A root says in whose processes the roots run.
            vars(visit)[name] = value
            if name == "_host_rank" and (value, vars(visit).get("_first_host_rank")) == (
                me.rank // 3 * 3,
                0,
            ):
                me.post(f"answered-{me.rank}")

        checkin._Visit.__setattr__ = note
        comm = ccl.comm_init_rank(6, ids, me.rank, ccl.Config(blocking=False))
        if me.rank == 1:
            [me.expect(f"answered-{rank}") for rank in range(5)]
            me.signal(victim, signal.SIGKILL)
        error = caught(comm.wait_ready)
        me.post(f"done-{me.rank}")
        [me.expect(f"done-{rank}") for rank in range(5) if rank != victim]
        me.post("over")
        return error

    errors = run(job, 6)[:5]
    assert errors.pop(victim) == KILLED
    for error in errors:
        check(error, ccl.RankLostError, [victim], f"rank {victim}")


@pytest.fixture
def roots():
    with Root() as first, Root() as second, Root() as third:
        yield [first, second, third]


def test_three_roots_share_the_connections(roots, monkeypatch):
    counts, receive = {}, server.Server.receive
    monkeypatch.setattr(
        server.Server,
        "receive",
        lambda self, peer, *rest: (
            counts.setdefault(self, set()).add(peer),
            receive(self, peer, *rest),
        ),
    )
    ids = [root.new_id() for root in roots]
    ranks = [ThreadRank(ids, rank, 30) for rank in range(30)]
    assert all([entry["rank"] for entry in rank.table()] == list(range(30)) for rank in ranks)
    assert [len(counts[root._server]) for root in roots] == [12, 10, 10]


@pytest.mark.parametrize(
    ("rank", "nranks", "n_ids", "words"),
    [(4, 6, 3, "two ranks claim to be rank 4"), (5, 7, 3, "world size"), (5, 6, 2, "list of ids")],
)
def test_a_mismatch_at_one_root_fails_the_ranks_of_all(roots, rank, nranks, n_ids, words):
    ids = [root.new_id() for root in roots]
    ranks = [ThreadRank(ids, each, 6) for each in (0, 2, 4)]
    for each in *ranks, ThreadRank(ids[:n_ids], rank, nranks):
        assert words in str(each.failure(ccl.MismatchError))


def test_the_missing_of_all_blocks_are_named(roots, await_warning):
    ids = [root.new_id() for root in roots]
    ranks = [ThreadRank(ids, rank, 6) for rank in (0, 5)]
    await_warning("ranks 1-4 of 6")
    for rank in *ranks, ThreadRank(ids, 3, 6, timeout_s=0.1):
        assert rank.failure(ccl.WaitTimeoutError).ranks == (1, 2, 4)


def test_a_first_root_that_has_ended(roots):
    ids = [root.new_id() for root in roots]
    roots[0].close()
    error = ThreadRank(ids, 2, 3).failure(ccl.TransportError)
    assert f"the root at {roots[0].address}: nothing listens" in str(error)


def test_a_later_root_that_has_ended_is_named_to_the_other_blocks(roots):
    ids = [root.new_id() for root in roots]
    roots[2].close()
    waiting = ThreadRank(ids, 0, 3)
    ThreadRank(ids, 2, 3).failure(ccl.TransportError)
    assert f"the root at {roots[2].address}" in str(waiting.failure(ccl.AbortedError))


@pytest.mark.parametrize("n_ids", [0, 3])
def test_a_list_of_a_wrong_length(n_ids):
    with pytest.raises(ccl.ArgumentError, match=f"got {n_ids} ids"):
        ccl.comm_init_rank(2, [ccl.get_unique_id()] * n_ids, 0)
