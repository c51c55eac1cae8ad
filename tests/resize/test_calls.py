"""shrink and grow among ranks that are threads: arguments, children, and parents afterwards."""

import dataclasses
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ccl
from support.processes import DEADLINE_S, wait_until
from support.ranks import values
from support.threads import as_ranks, config, each, on_threads


def check(comm):
    expected = sum(values(rank, 1000) for rank in range(comm.size))
    np.testing.assert_array_equal(comm.all_reduce(values(comm.rank, 1000)), expected)
    return comm.parent_ranks


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as executor:
        yield executor


def join(nranks, unique_id, rank, **fields):
    with ccl.comm_init_rank(nranks, unique_id, rank, config(**fields)) as comm:
        return check(comm)


def test_one_parent_shrinks_many_times_and_stays_usable():
    lists = [[3], [0], [3], (1, 2, 2), np.array([0, 1, 2]), [], None, None]

    def work(comm):
        hashes = set()
        for exclude in lists:
            kept = [rank for rank in range(4) if exclude is None or rank not in exclude]
            if comm.rank in kept:
                with comm.shrink(exclude) as child:
                    assert (check(child), child.rank) == (kept, kept.index(comm.rank))
                    assert (child.config, child.device) == (comm.config, comm.device)
                    hashes.add(child.hash)
        check(comm)
        return hashes

    assert len(set().union(*on_threads(work, 4))) == len(lists)


@as_ranks(1, 3, split_share=True)
def test_an_aborted_parent_has_a_healthy_child(comm):
    if comm.rank == 0:
        comm.abort("a test")
    wait_until(lambda: comm.error)
    with comm.shrink() as child:
        comm.close()
        assert check(child) == list(range(child.size))


@as_ranks(3)
def test_a_rank_that_closed_is_left_out(comm):
    if comm.rank == 0:
        comm.close()
        return
    with comm.shrink(config=config(transport="tcp", name="rest")) as child:
        assert check(child) == [1, 2]
        assert (child.config.name, child.transport_to(1 - child.rank)) == ("rest", "tcp")


def test_calls_that_do_not_block_outlive_their_parent():
    def work(comm):
        assert comm.rank == 0 or has_called[comm.rank - 1].wait(DEADLINE_S)
        children = [comm.shrink(config=config(blocking=False)) for _ in range(2)]
        has_called[comm.rank].set()
        comm.close()
        for child in children:
            with child:
                assert check(child) == [0, 1, 2]

    has_called = [threading.Event() for _ in range(3)]
    on_threads(work, 3)


def test_one_thread_shrinks_and_grows_in_groups():
    comms, unique_id = ccl.comm_init_all(3, config()), ccl.get_unique_id()
    with ccl.group():
        fewer = [comm.shrink([0]) for comm in comms[1:]]
    with ccl.group():
        more = [comm.grow(3, unique_id) for comm in fewer]
        more.append(ccl.comm_init_rank(3, unique_id, 2, config()))
    assert each(check, fewer) == [[1, 2]] * 2
    assert each(check, more) == [[0, 1, None]] * 3
    each(ccl.Communicator.close, comms + fewer + more)


@as_ranks(3)
def test_bad_lists_are_refused(comm):
    for exclude, text in [
        ([comm.rank], "holds the caller"),
        ([3], r"exclude\[0\]=3, expected an integer in 0..2"),
        ([-1], "=-1"),
        ([1.0], "=1.0"),
        ([True], "=True"),
        (1, "exclude=1, expected a list"),
        ("1", "exclude='1', expected a list"),
    ]:
        with pytest.raises(ccl.ArgumentError, match=text):
            comm.shrink(exclude)
    check(comm)
    comm.close()
    with pytest.raises(ccl.UsageError, match="closed"):
        comm.shrink()


@as_ranks(3)
def test_lists_or_settings_that_differ_are_shown_to_all(comm):
    with pytest.raises(ccl.MismatchError, match=r"ranks 0, 2: exclude=\[\]\n.*1: exclude=None"):
        comm.shrink(None if comm.rank == 1 else [])
    with pytest.raises(ccl.MismatchError, match=r"rank 0: exclude=\[2\]"):
        comm.shrink([2] if comm.rank == 0 else [])
    with pytest.raises(ccl.MismatchError, match="rank 2: transport='tcp'"):
        comm.shrink(config=config(transport="tcp" if comm.rank == 2 else None))
    with comm.shrink([]) as child:
        assert check(child) == [0, 1, 2]
    check(comm)


def test_a_rank_that_never_calls_is_named_or_left_out(pool):
    def give_up(comm):
        with pytest.raises(ccl.WaitTimeoutError, match="for rank 2") as caught:
            comm.shrink([])
        assert caught.value.ranks == (2,)

    def go_on(comm):
        with comm.shrink() as child:
            return check(child)

    listed, unlisted = (ccl.comm_init_all(3, config(timeout=2)) for _ in range(2))
    waiting = pool.submit(each, give_up, listed[:2])
    assert each(go_on, unlisted[:2]) == [[0, 1]] * 2
    waiting.result()
    for call in (unlisted[2].shrink, unlisted[2].barrier):
        with pytest.raises(ccl.RankLostError, match="rank 2 was left out"):
            call()
    each(ccl.Communicator.close, listed + unlisted)


def test_an_excluded_rank_does_not_go_on_alone_when_the_others_close_the_parent():
    *kept, excluded = ccl.comm_init_all(3, config())
    children = each(lambda comm: comm.shrink([2]), kept)
    each(ccl.Communicator.close, kept)
    with pytest.raises(ccl.RankLostError, match="minority"):
        excluded.shrink()
    assert each(check, children) == [[0, 1]] * 2
    each(ccl.Communicator.close, [excluded, *children])


def test_a_communicator_whose_ranks_never_met_cannot_shrink():
    lonely = config(blocking=False, init_timeout=0.05)
    comm = ccl.comm_init_rank(2, ccl.get_unique_id(), 0, lonely)
    with pytest.raises(ccl.WaitTimeoutError, match="never met"), comm:
        comm.shrink()


@pytest.mark.parametrize(("size", "blocking"), [(1, True), (3, True), (2, False)])
def test_grow(pool, size, blocking):
    unique_id = ccl.get_unique_id()
    newcomers = [pool.submit(join, size + 2, unique_id, rank) for rank in (size, size + 1)]

    def work(comm):
        passed = str(unique_id) if comm.rank == size - 1 else None
        with comm.grow(size + 2, passed, config=config(blocking=blocking)) as child:
            check(comm)
            assert (child.rank, sorted(child.topology.ring)) == (comm.rank, [*range(size + 2)])
            return check(child)

    results = on_threads(work, size) + [newcomer.result() for newcomer in newcomers]
    assert results == [[*range(size), None, None]] * (size + 2)


def test_the_parent_survives_every_failed_grow(pool):
    def fail(error, text, nranks, *ids, **fields):
        def work(comm):
            settings = dataclasses.replace(comm.config, **fields)
            with pytest.raises(error, match=text):
                comm.grow(np.broadcast_to(nranks, 2)[comm.rank], ids[comm.rank], config=settings)
            check(comm)

        each(work, comms)

    comms, new_id = ccl.comm_init_all(2, config(split_share=True)), ccl.get_unique_id
    fail(ccl.ArgumentError, "expected an integer in 3", 2, new_id(), None)
    fail(ccl.ArgumentError, "no rank passed unique_id", 3, None, None)
    fail(ccl.ArgumentError, "rank 1: grow: a unique id has", 3, None, "abc")
    fail(ccl.MismatchError, "different ids", 3, new_id(), new_id())
    fail(ccl.MismatchError, "world size", [3, 4], new_id(), None)
    late = "2 of 3 did not check in|to call grow"  # The latter if a member is that slow itself.
    fail(ccl.WaitTimeoutError, late, 3, new_id(), None, init_timeout=0.5)
    for rank, fields, text in [(1, {}, "claim to be rank 1"), (2, {"transport": "tcp"}, "tcp")]:
        newcomer = pool.submit(join, 3, unique_id := new_id(), rank, **fields)
        fail(ccl.MismatchError, text, 3, unique_id, None)
        assert isinstance(newcomer.exception(), ccl.MismatchError)
    each(ccl.Communicator.close, comms)


def test_a_grow_fails_on_all_members_if_one_misses_the_table(monkeypatch):
    check_in, unique_id = ccl.comm.membership.init_job.check_in, ccl.get_unique_id()

    def lose_the_table_on_rank_1(uid, rank, *args, **named):
        table = check_in(uid, rank, *args, **named)
        if rank == 1:
            raise ccl.TransportError("the root ended")
        return table

    def work(comm):
        with pytest.raises(ccl.TransportError, match="the root ended"):
            comm.grow(4, unique_id)
        check(comm)

    comms = ccl.comm_init_all(3, config())
    monkeypatch.setattr("ccl.comm.membership.init_job.check_in", lose_the_table_on_rank_1)
    with ccl.comm_init_rank(4, unique_id, 3, config(blocking=False)) as newcomer:
        each(work, comms)
        with pytest.raises(ccl.Error):
            newcomer.barrier()
    each(ccl.Communicator.close, comms)


def test_shrink_and_grow_take_a_timeout(monkeypatch):
    unique_id, patient = ccl.get_unique_id(), config(init_timeout=math.inf)
    with ccl.init(patient) as comm:
        with pytest.raises(ccl.ArgumentError, match="shrink: timeout=0"):
            comm.shrink(timeout=0)
        with pytest.raises(ccl.ArgumentError, match="grow: timeout=0"):
            comm.grow(2, unique_id, timeout=0)
        with pytest.raises(ccl.WaitTimeoutError, match="1 of 2 did not check in"):
            comm.grow(2, unique_id, timeout=0.2)
        check(comm)

    comms = ccl.comm_init_all(2, patient)
    monkeypatch.setattr("ccl.comm.membership.shrink.SILENCE_S", (0.5, 10))
    with pytest.raises(ccl.WaitTimeoutError, match="waited 1 s for rank 1"):
        comms[0].shrink([], timeout=1)
    each(ccl.Communicator.close, comms)


def test_a_member_that_never_calls_grow_harms_neither_the_parent_nor_the_next_grow(pool):
    def work(comm):
        if comm.rank < 2:
            with pytest.raises(ccl.WaitTimeoutError, match="for rank 2 to call grow") as caught:
                comm.grow(4, first_id if comm.rank == 0 else None, timeout=0.5)
            assert list(caught.value.ranks) == [2]
        check(comm)
        with comm.grow(4, second_id if comm.rank == 2 else None) as child:
            return check(child)

    first_id, second_id = ccl.get_unique_id(), ccl.get_unique_id()
    newcomer = pool.submit(join, 4, second_id, 3)
    assert [*on_threads(work, 3), newcomer.result()] == [[0, 1, 2, None]] * 4


@pytest.mark.parametrize("call", ["grow", "shrink"])
def test_members_that_call_later_hear_of_an_abort_and_can_then_try_again(pool, call):
    def make(comm, unique_id, **fields):
        arguments = (4, unique_id if comm.rank == 0 else None) if call == "grow" else ([],)
        return getattr(comm, call)(*arguments, config=config(**fields))

    def hear(comm):
        with pytest.raises(ccl.AbortedError, match="never mind"):
            make(comm, first_id)

    def again(comm):
        with make(comm, second_id) as child:
            return check(child)[:3]

    comms, first_id, second_id = (
        ccl.comm_init_all(3, config()),
        *(ccl.get_unique_id() for _ in "12"),
    )
    with make(comms[1], None, blocking=False) as aborted:
        aborted.abort("never mind")
    each(hear, comms[::2])
    if call == "grow":
        pool.submit(join, 4, second_id, 3)
    assert each(again, comms) == [[0, 1, 2]] * 3
    each(ccl.Communicator.close, comms)
