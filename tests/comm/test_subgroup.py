import threading

import numpy as np
import pytest

import ccl
from ccl.comm.plane import planner
from support import ranks
from support.faults import (
    KILLED,
    WatchdogClock,
    caught,
    check,
    die,
    find_deadlocks_soon,
    once_stalled,
    run,
)
from support.oracle import refused
from support.processes import wait_until
from support.ranks import PLACEMENTS, values
from support.threads import as_ranks

everywhere = pytest.mark.parametrize("placement", PLACEMENTS)


def make_overlapping_subgroups(comm):
    lists = [[3, 0], [0, 1, 2], [2, 1, 0], [1], [4, 2, 3, 1], [3, 0]]
    mine = [members for members in lists if comm.rank in members]
    # Different sets in a different order on each rank, and those of one set in the same.
    in_turn = sorted(range(len(mine)), key=lambda n: hash((comm.rank, *sorted(mine[n]))))
    made = {n: comm.subgroup(mine[n]) for n in in_turn}
    comm.close()
    for n, members in enumerate(mine):
        with made[n] as child:
            assert (child.parent_ranks, child.rank) == (members, members.index(comm.rank))
            total = child.all_reduce(values(comm.rank, 70_001))
            assert np.array_equal(total, sum(values(rank, 70_001) for rank in members))
            assert child.all_gather(comm.rank).tolist() == members
            child.send_object(comm.rank, (child.rank + 1) % child.size)
            assert child.recv_object(ccl.ANY) == members[child.rank - 1]
    return len({child.hash for child in made.values()}) == len(mine)


@everywhere
def test_subgroups_overlap_come_in_any_order_and_outlive_their_parent(placement):
    assert ranks.run(make_overlapping_subgroups, 5, placement=placement) == [True] * 5


@everywhere
def test_a_member_may_finish_before_another_has_begun(placement):
    def job(me):
        comm = me.join()
        comm.sendrecv(np.ones(1), 1 - me.rank, np.ones(1), 1 - me.rank)
        if me.rank == 0:
            with comm.subgroup([0, 1]) as child:
                child.send(values(0, 900), 1)
            comm.subgroup([0, 1]).close()
            return comm.close()
        me.outlive(0)
        with comm.subgroup([0, 1]) as child, comm.subgroup([0, 1]) as unused:
            child.recv(x := np.zeros(900, "f4"), ccl.ANY)
            assert np.array_equal(x, values(0, 900))
            return caught(unused.barrier)

    check(run(job, 2, placement=placement)[1], ccl.RankLostError, [0], "left before its first call")


@as_ranks(3)
def test_lists_as_people_pass_them(comm):
    for members in range(3), (0, 1, 2), np.arange(3), {2, 1, 0}, iter([np.int8(0), 1, 2]):
        with comm.subgroup(members) as child, child.subgroup([child.rank]) as alone:
            assert child.all_gather(comm.rank).tolist() == [0, 1, 2]
            assert (alone.size, alone.all_reduce(5)) == (1, 5)


@as_ranks(2)
def test_a_refused_list_counts_for_nothing(comm):
    if comm.rank == 0:
        for members, text in [
            ([1], "lacks the caller"),
            ([], "lacks the caller"),
            ([0, 1, 0], "holds a rank twice"),
            ([0, 2], r"ranks\[1\]=2, expected an integer in 0..1"),
            ([0, 1.0], "=1.0"),
            (0, "ranks=0, expected a list"),
            ("01", "ranks='01', expected a list"),
        ]:
            refused(f"rank 0: subgroup: .*{text}", comm.subgroup, members)
        refused("timeout=0", comm.subgroup, [0, 1], timeout=0)
    with comm.subgroup([0, 1]) as child:
        assert child.all_reduce(1) == 2


@everywhere
@pytest.mark.parametrize("odd", ["order", "deterministic", "transport"])
def test_another_order_or_config_is_a_mismatch(placement, odd):
    def job(me):
        comm = me.join()
        members, config = [0, 1, 2], ccl.Config()
        if me.rank == 2 and odd == "order":
            members = [1, 0, 2]
        elif me.rank == 2:
            config = ccl.Config(**{odd: "zmq" if odd == "transport" else True})
        error = caught(lambda: comm.subgroup(members, config=config).all_reduce(np.ones(4)))
        assert comm.all_reduce(1) == 3
        return error

    if (placement, odd) == ("tcp", "transport"):
        pytest.skip("the environment chooses the transport")
    theirs = {"order": "ranks=[1, 0, 2]", "transport": "transport='zmq'"}.get(odd, f"{odd}=True")
    for error in run(job, 3, placement=placement):
        check(error, ccl.MismatchError, None, f"rank 2: {theirs}")


def test_different_sets_show_as_a_deadlock():
    def job(me):
        comm = me.join()
        find_deadlocks_soon()
        child = comm.subgroup([0, 1] if me.rank == 0 else [0, 1, 2])
        if me.rank == 0:
            once_warned = lambda: wait_until(lambda: me.warnings) and (child.abort(), comm.abort())  # noqa: E731
            threading.Thread(target=once_warned, daemon=True).start()
        caught(child.barrier)
        return me.warnings

    warning = run(job, 3)[0][0]
    assert "This is a deadlock" in warning
    assert "(subgroup [0, 1]) waits in barrier()" in warning
    assert "(subgroup [0, 1, 2]) waits in barrier()" in warning


@pytest.mark.parametrize("call", ["barrier", "recv_object"])
def test_the_timeout_limits_the_first_wait_for_a_member_and_no_other(call):
    def job(me):
        comm = me.join()
        arguments = (1,) * (call == "recv_object")
        error = (
            caught(getattr(comm.subgroup([0, 1], timeout=0.3), call), *arguments)
            if me.rank == 0
            else None
        )
        comm.barrier()
        child = comm.subgroup([0, 2], timeout=0.1) if me.rank != 1 else None
        comm.barrier()
        if child:
            child.barrier()
            if me.rank == 0:
                work = child.barrier(async_op=True)
                wait_until(lambda: (child._core.parts.monitor.stalls.longest_s() or 0) > 0.3)
            comm.sendrecv(np.ones(1), 2 - me.rank, np.ones(1), 2 - me.rank)
            work.wait() if me.rank == 0 else child.barrier()
        return error

    check(run(job, 3)[0], ccl.WaitTimeoutError, [1], "for rank 1 to make", "(subgroup [0, 1])")


def test_a_slow_wait_says_that_a_member_has_not_come():
    def job(me):
        comm, clock, error = me.join(), WatchdogClock(), None

        def time_out_once_it_has_answered():
            clock.advance(0.21)  # It asks after 0.2 s.
            wait_until(
                lambda: getattr(comm._core.parts.monitor.evidence.reports.of(1), "position", "")
            )
            clock.advance(0.1, unless=lambda: child.error)

        if me.rank == 0:
            once_stalled(child := comm.subgroup([1, 0]), time_out_once_it_has_answered)
            error = caught(child.barrier, timeout=0.25)
        me.meet()
        return error

    check(run(job, 2)[0], ccl.WaitTimeoutError, [0], "has yet to make this", "it is now at")


@pytest.mark.parametrize(
    ("end", "kind", "text"),
    [
        (ccl.Communicator.close, ccl.RankLostError, "closed the parent"),
        (ccl.Communicator.abort, ccl.AbortedError, "parent has failed"),
        (lambda _: die(), ccl.RankLostError, "was lost"),
    ],
)
def test_a_member_that_can_no_longer_come(end, kind, text):
    def job(me):
        world = me.join()
        comm = world.split(0)
        child = comm.subgroup([0, 1]) if me.rank == 0 else None
        me.meet()
        if me.rank:
            return end(comm), me.expect("over")
        return caught(child.barrier), me.post("over")

    (error, _), other = run(job, 2)
    check(error, kind, [1], text)
    assert other in (KILLED, (None, None))


@as_ranks(3, deterministic=True)
def test_an_interrupt_in_one_subgroup_spoils_no_later_one(comm):
    def cut_short():
        yield from (0, 1)
        raise KeyboardInterrupt

    class Interrupting(list):
        def __iter__(self):
            if not interrupts:
                interrupts.append(KeyboardInterrupt())
                raise interrupts[0]
            return super().__iter__()

    interrupts = []
    planner._shared.clear()
    comm.barrier()
    if comm.rank == 0:
        for members in cut_short(), Interrupting([0, 2]):
            assert type(caught(comm.subgroup, members)) is KeyboardInterrupt
    elif comm.rank == 2:
        with comm.subgroup([0, 2]) as aborted:
            check(caught(aborted.barrier), ccl.AbortedError, [0])
    comm.barrier()
    if comm.rank < 2:
        with comm.subgroup([0, 1]) as child:
            assert child.all_reduce(np.ones(1 << 20))[-1] == 2
