"""Real processes that are killed, stopped and cut off."""

import contextlib
import os
import re
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import ccl
from support import faults, launching
from support.faults import KILLED, die
from support.namespaces import Network
from support.processes import state, wait_until
from support.ranks import run, values

PROJECT = Path(__file__).parents[2]


def check(comm):
    expected = sum(values(rank, 50_000) for rank in range(comm.size))
    np.testing.assert_array_equal(comm.all_reduce(values(comm.rank, 50_000)), expected)
    return comm.parent_ranks


def lose(comm, victims):
    """They die in the middle of a call, and the others learn of it."""
    with pytest.raises(ccl.RankLostError):
        try:
            comm.barrier()
            work = comm.all_reduce(values(comm.rank, 500_000), async_op=True)
        finally:  # One victim may hear of another's death before it gets here.
            if comm.rank in victims:
                die()
        work.wait()
        comm.barrier()


def survivors(function, nranks, **options):
    results = run(function, nranks, **options)
    return {rank: each for rank, each in enumerate(results) if each != KILLED}


@pytest.mark.parametrize("placement", ["shm", "tcp"])
def test_rank_0_then_two_at_once_then_one_of_two(placement):
    def work(comm):
        history = []
        for victims in ([0], [1, 3], [0]):
            lose(comm, victims)
            with comm:
                comm = comm.shrink()
            history.append(check(comm))
        return history

    assert survivors(work, 5, placement=placement) == {3: [[1, 2, 3, 4], [0, 2], [1]]}


def test_deaths_at_each_stage_of_a_shrink():
    def work(comm):
        from ccl.comm.control import attempt
        from ccl.comm.membership import init_job

        lose(comm, [5])
        if comm.rank == 0:  # The leader, with all its followers gathered.
            attempt.Attempt._propose = lambda *_: die()
        if comm.rank == 2:  # A follower, when the next leader proposes.
            follow = attempt.Attempt._follow
            attempt.Attempt._follow = lambda self, note: (
                die() if note and note.proposal else follow(self, note)
            )
        if comm.rank == 3:  # A member of the child, before it has linked.
            init_job._build = lambda *_: die()
        with comm.shrink() as child:
            comm.close()
            with pytest.raises(ccl.RankLostError) as caught:
                child.barrier()
            with pytest.raises(ccl.RankLostError, match="has lost rank 1"):
                child.shrink([])
            with child.shrink(caught.value.ranks) as grandchild:
                return child.parent_ranks, check(grandchild)

    assert survivors(work, 6) == dict.fromkeys([1, 4], ([1, 3, 4], [0, 2]))


def test_a_busy_rank_is_awaited_and_a_stopped_one_is_left_out():
    def work(me):
        from ccl.comm.membership import shrink

        def tell_once_a_silent_rank_would_be_out():
            attempt = wait_until(lambda: agreement.attempt)
            wait_until(lambda: attempt.clock_s > 1.25 * attempt.limits.silence_s or attempt.outcome)
            me.post("awaited")

        comm, shrink.SILENCE_S = me.join(), (2.0, 2.0)
        agreement = comm._core.parts.survivors._agreement
        pids = comm.all_gather(os.getpid())
        if comm.rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(ccl.RankLostError):
                comm.barrier()
                comm.barrier()
            with pytest.raises(ccl.RankLostError, match="left out") as caught:
                comm.shrink()
            return caught.value.ranks
        wait_until(lambda: state(pids[0]) == "T")
        if comm.rank == 1:
            me.expect("awaited")
        else:
            threading.Thread(target=tell_once_a_silent_rank_would_be_out).start()
        with comm.shrink() as child:
            comm.close()
            child.barrier()
            if child.rank == 0:
                os.kill(pids[0], signal.SIGCONT)
            wait_until(lambda: state(pids[0]) == "Z")
            return check(child)

    assert faults.run(work, 3) == [(0,), [1, 2], [1, 2]]


def test_a_grow_blames_only_the_stopped_rank_though_all_talk_through_it():
    def work(comm):
        pids = comm.all_gather(os.getpid())
        with comm.split(int(comm.rank > 0)) as group:
            group.barrier()
            comm.barrier()
            if comm.rank == 0:
                return os.kill(os.getpid(), signal.SIGSTOP)
            wait_until(lambda: state(pids[0]) == "T")
            with pytest.raises(ccl.WaitTimeoutError) as caught:
                comm.grow(5, ccl.get_unique_id() if comm.rank == 1 else None, timeout=3)
            group.barrier()
        if comm.rank == 1:
            os.kill(pids[0], signal.SIGCONT)
        return caught.value.ranks

    assert run(work, 4) == [None, (0,), (0,), (0,)]


def test_a_member_that_dies_in_a_grow_ends_it_at_once():
    def work(comm):
        from ccl.bootstrap import checkin
        from ccl.comm.membership import init_job

        checkin.WITHDRAW_S = checkin._GOODBYE_S = 30  # The newcomer hears only through the root.
        unique_id = comm.broadcast_object(ccl.get_unique_id() if comm.rank == 0 else None)
        if comm.rank == 1:
            init_job.check_in = lambda *_, **__: die()
            comm.grow(3)
        with ccl.comm_init_rank(3, unique_id, 2, ccl.Config(blocking=False)) as newcomer:
            with pytest.raises(ccl.RankLostError):
                comm.grow(3, unique_id)
            with pytest.raises(ccl.Error):
                newcomer.wait_ready()
        with comm.shrink() as child:
            return check(child)

    assert survivors(work, 2) == {0: [0]}


HOST_SCRIPT = """
    import sys, ccl
    from ccl.comm.membership import shrink

    shrink.SILENCE_S = (2.0, 2.0)
    rank, ip = int(sys.argv[1]), sys.argv[2]

    def new_id():
        unique_id = ccl.get_unique_id(ip)
        print(unique_id, flush=True)
        return unique_id

    def report(comm):
        print(comm.parent_ranks, comm.all_reduce(1 << comm.rank), comm.local_size, flush=True)
        input()

    comm = ccl.comm_init_rank(3, input() if rank else new_id(), rank)
    report(comm)
    if comm.parent_ranks is None:
        try:
            comm = comm.shrink()
        except ccl.RankLostError as error:
            sys.exit(print(error.ranks, error))
        report(comm)
        comm = comm.grow(3, new_id() if comm.rank == 0 else None)
        report(comm)
    comm = comm.shrink()
    report(comm)
"""


def test_a_partition_a_newcomer_and_deaths_among_hosts(tmp_path):
    script = launching.write_script(tmp_path, HOST_SCRIPT)

    def start(host, rank):
        command = host.command(sys.executable, script, rank, host.ip)
        options = {"stdin": -1, "stderr": None, "env": {"CCL_HOSTID": host.name}}
        return stack.enter_context(launching.started(*command, **options))

    def tell(processes, line=""):
        for process in processes:
            print(line, file=process.stdin, flush=True)

    def hear(processes):
        return [process.stdout.readline().strip() for process in processes]

    with Network(3) as network, contextlib.ExitStack() as stack:
        lonely, *pair = ranks = [start(host, rank) for rank, host in enumerate(network.hosts)]
        tell(pair, *hear([lonely]))
        assert hear(ranks) == ["None 7 1"] * 3
        newcomer = start(network.hosts[0], 2)
        network.silence(network.hosts[0])
        tell(ranks)
        assert hear(pair) == ["[1, 2] 3 1"] * 2
        assert hear([lonely])[0].startswith("(1, 2) shrink: rank 0 is in a minority")

        network.heal()
        tell(pair)
        tell([newcomer], *hear(pair[:1]))
        assert hear([*pair, newcomer]) == ["[0, 1, None] 7 1"] * 3

        for process in pair:  # Known dead, since their hosts say so: no majority is needed.
            process.kill()
        tell([newcomer])
        assert hear([newcomer]) == ["[2] 1 1"]


def test_the_example_ends_as_if_nothing_had_failed():
    script = PROJECT / "examples" / "survive_a_failure.py"
    alone, job = launching.run_together(
        (sys.executable, script), (*launching.CCL_RUN, "-n", 3, "--keep-going", script)
    )
    assert re.search(r"ranks \[1, 2\] go on from step (19|20|21)\n", job.out), job
    assert "ranks [0, 1, None] go on from step 40" in job.out
    assert "Traceback" not in job.err and job.status == 137
    expected = float(re.search(r"done on 1 ranks: error (\S+)", alone.out)[1])
    found = float(re.search(r"done on 3 ranks: error (\S+)", job.out)[1])
    assert found == pytest.approx(expected, rel=1e-5) and found < 1e-4
