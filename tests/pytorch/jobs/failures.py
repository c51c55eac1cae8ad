"""Errors and lifetimes. Ranks are forked, so that each case has new ones without a new import."""

import atexit
import contextlib
import inspect
import os
import pickle
import signal
import sysconfig
import tempfile
import threading
import time
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import batch, case, network, run_cases, same, values, world_on_hosts
from torch.nn.parallel import DistributedDataParallel

import ccl
import ccl.torch.joining
from ccl.bootstrap.unique_id import Fields
from ccl.engine._engine import blocked_threads

DEADLINE_S = 100


def forked(function, *args, size=2, killed=(), backend="ccl"):
    """Run `function(rank, *args)` on each rank. They leave as a script does, hooks and all."""
    path, pids = tempfile.mktemp(), []
    for rank in range(size):
        if pid := os.fork():
            pids.append(pid)
            continue
        signal.alarm(DEADLINE_S)
        try:
            if backend:
                dist.init_process_group(backend, f"file://{path}", rank=rank, world_size=size)
            function(rank, *args)
            threading._shutdown()
            atexit._run_exitfuncs()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    assert statuses == [-signal.SIGKILL if rank in killed else 0 for rank in range(size)], statuses


def next_line():
    return f"failures.py:{inspect.currentframe().f_back.f_lineno + 1}"


def text_of(caught):
    return "".join(traceback.format_exception_only(caught.value))


@case
def mismatch_cites_the_users_lines():
    def job(rank):
        with pytest.raises(ccl.MismatchError) as caught:
            line = next_line()
            dist.all_reduce(torch.ones(4 + rank))
        assert str(caught.value).count(line) == 2, caught.value
        assert "float32[4]" in str(caught.value) and "float32[5]" in str(caught.value)
        dist.destroy_process_group()

    forked(job)


@case
def mismatch_inside_backward():
    def job(rank, n_hosts):
        group = world_on_hosts(n_hosts)
        model = DistributedDataParallel(network(), process_group=group)
        loss = model(batch(0, rank)).sum()
        with pytest.raises(ccl.MismatchError) as caught:
            line = next_line()
            dist.barrier(group) if rank else loss.backward()
        assert text_of(caught).count(line) >= 2

    for n_hosts in (1, 2):
        forked(job, n_hosts)


@case
def death_inside_backward():
    def job(rank, n_hosts):
        group = world_on_hosts(n_hosts)
        model = DistributedDataParallel(network(), process_group=group)
        loss = model(batch(0, rank)).sum()
        if rank == 0:
            loss.register_hook(lambda _: dist.send(torch.ones(1), 1))
        else:
            dist.recv(torch.ones(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(ccl.RankLostError) as caught:
            loss.backward()
        assert caught.value.ranks == (1,)

    for n_hosts in (1, 2):
        forked(job, n_hosts, killed=[1])


@case
def ctrl_c_inside_backward():
    def job(rank, n_hosts):
        group = world_on_hosts(n_hosts)
        model = DistributedDataParallel(network(), process_group=group)
        loss, comm = model(batch(0, rank)).sum(), ccl.torch.communicator(group)
        dist.barrier()  # Or the interrupt might find rank 1 still setting up its model.
        if rank:
            comm._core.life.abort.wait(DEADLINE_S)
            assert isinstance(comm.error, ccl.AbortedError) and comm.error.ranks == (0,)
            return

        def press():
            while not (comm._core.parts.monitor.stalls.live() and blocked_threads()):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=press).start()
        with pytest.raises(KeyboardInterrupt):
            loss.backward()

    for n_hosts in (1, 2):
        forked(job, n_hosts)


@case
def a_failed_future_raises():
    def job(rank):
        if rank:
            dist.recv(torch.ones(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        line = next_line()
        work = dist.all_reduce(torch.ones(4), async_op=True)
        future = work.get_future()
        with contextlib.suppress(ccl.RankLostError):
            dist.send(torch.ones(1), 1)
        with pytest.raises(RuntimeError, match=f"(?s)RankLostError.*{line}"):
            future.wait()
        assert work.is_completed() and not work.is_success() and work.exception().ranks == (1,)

    forked(job, killed=[1])


@case
def a_lone_refusal_is_a_mismatch():
    def job(rank):
        with pytest.raises(ccl.MismatchError, match="list of 2"):
            with contextlib.suppress(ccl.ArgumentError):
                dist.group.WORLD.allreduce([torch.ones(4)] * (1 + rank)).wait()
            dist.all_reduce(torch.ones(4))

    forked(job)


@case
def timeouts():
    def job(rank):
        brief, patient = dist.new_group(timeout=timedelta(seconds=40)), dist.new_group()
        assert ccl.torch.communicator(brief).config.timeout == 40
        dist.barrier()  # Or the timeout might find rank 1 still making the group.
        if rank == 0:
            (options := dist.BarrierOptions()).timeout = timedelta(seconds=0.2)
            with pytest.raises(ccl.WaitTimeoutError) as caught:
                patient.barrier(options).wait()
            assert caught.value.ranks == (1,)
        dist.barrier()

    forked(job)


@case
def set_timeout_holds_for_later_calls():
    def job(rank):
        groups = dist.new_group(), dist.new_group()
        calls = dist.barrier, lambda group: dist.recv(torch.ones(1), 1, group)
        dist.barrier()  # Or a timeout might find rank 1 still making the groups.
        for group, call in zip(groups, calls, strict=True) if rank == 0 else ():
            with pytest.raises(ccl.ArgumentError, match="expected a timedelta above 0"):
                group.set_timeout(timedelta(0))
            group.set_timeout(timedelta(seconds=0.2))
            with pytest.raises(ccl.WaitTimeoutError, match="for rank 1"):
                call(group)
        dist.barrier()

    forked(job)


@case
def torchs_private_setters_do_not_raise():
    def job(rank):
        with warnings.catch_warnings(action="ignore"):  # Some releases say that they skip us.
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=90))
        if torch.__version__ < "2.14":  # Later releases have no such method, even for Gloo.
            dist.group.WORLD._set_sequence_number_for_group()
        dist.barrier()
        assert dist.group.WORLD._get_sequence_number_for_group() == 1

    forked(job)


@case
def a_receive_is_timed_from_its_first_wait():
    def job(rank):
        brief, clock = dist.new_group(), dist.new_group()
        dist.barrier()
        if rank == 0:
            for group in brief, clock:
                group.set_timeout(timedelta(seconds=0.3))
            work = dist.irecv(x := torch.zeros(4), 1, brief)
            for wait in lambda: dist.barrier(clock), dist.irecv(x, 1, brief, tag=1).wait:
                assert not work.is_completed()
                began = time.monotonic()
                with pytest.raises(ccl.WaitTimeoutError, match="for rank 1"):
                    wait()
                assert time.monotonic() - began >= 0.3
        dist.barrier()

    forked(job)


@case
def new_group_after_one_ranks_refusal():
    def job(rank):
        with pytest.raises(ccl.ArgumentError if rank else ccl.WaitTimeoutError):
            dist.new_group(timeout=timedelta(seconds=0.3), pg_options="fast" if rank else None)
        dist.all_reduce(x := values(rank, 4), group=dist.new_group())
        same(x, values(0, 4) + values(1, 4))

    forked(job)


@case
def new_group_after_the_world_has_shut_down():
    def job(rank):
        dist.group.WORLD.shutdown()
        dist.all_reduce(x := values(rank, 4), group=dist.new_group())
        same(x, values(0, 4) + values(1, 4))

    forked(job)


@case
def a_profiled_send_is_waited_for_after_destroy():
    def job(rank):
        with torch.profiler.profile():
            work = (dist.irecv if rank else dist.isend)(x := values(rank, 4), 1 - rank)
            dist.barrier()
            assert rank == 0 or work.wait()
            dist.destroy_process_group()
            assert work.wait()
        same(x, values(0, 4))

    forked(job)


@case
def a_receive_that_destroy_cancelled_is_no_success():
    def job(rank):
        group = dist.new_group()
        if rank == 0:
            work = dist.irecv(torch.ones(1), 1, group)
            dist.destroy_process_group(group)
            with pytest.raises(ccl.UsageError, match="destroyed before this receive"):
                work.wait()
        dist.barrier()

    forked(job)


@case
def a_missing_member_is_named():
    def job(rank):
        if rank == 0:
            with pytest.raises(ccl.WaitTimeoutError, match="in new_group; every member") as caught:
                dist.new_group([0, 1], timeout=timedelta(seconds=0.3))
            assert caught.value.ranks == (1,)
        dist.barrier()

    forked(job, size=3)


@case
def a_missing_member_is_named_in_a_world_of_gloo():
    def job(rank):
        if rank < 2:
            missing = "rank 2" if rank == 0 else "(rank|ranks 0,) 2"
            with pytest.raises(ccl.WaitTimeoutError, match=f"for {missing} to join") as caught:
                if rank == 0:  # Rank 1 is there before this rank's time starts to run.
                    dist.distributed_c10d._get_default_store().wait(["1//cpu//ccl/1"])
                dist.new_group(timeout=timedelta(seconds=0.3), backend="ccl")
            assert isinstance(caught.value, dist.DistError)
        dist.barrier()

    forked(job, size=3, backend="gloo")


@case
def a_member_that_dies_before_new_group_is_named():
    def job(rank):
        dist.barrier()
        if rank == 2:
            for other in range(2):
                dist.recv(torch.ones(1), other)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(ccl.RankLostError, match="with new_group"):
            dist.send(torch.ones(1), 2)
            dist.barrier()
        with pytest.raises(ccl.RankLostError) as caught:  # The timeout is beyond the deadline.
            dist.new_group()
        assert caught.value.ranks == (2,)
        survivors = dist.new_group([0, 1])
        dist.all_reduce(x := values(rank, 4), group=survivors)
        same(x, values(0, 4) + values(1, 4))

    forked(job, size=3, killed=[2])


@case
def groups_that_only_their_members_make():
    def job(rank):
        dist.new_group([0, 2], use_local_synchronization=True)
        dist.barrier(dist.new_group([0, 1, 2], use_local_synchronization=True))

    forked(job, size=3)


@case
def errors_are_torchs_and_ours():
    def job(rank):
        dist.barrier()
        if rank:
            return
        for call in dist.barrier, lambda: dist.recv(torch.ones(1), 1), dist.new_group:
            with pytest.raises(dist.DistError) as caught:
                call()
            for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
                assert isinstance(error, ccl.RankLostError) and error.ranks == (1,)
                assert isinstance(error, RuntimeError)

    forked(job)


@case
def the_users_line_is_cited_past_installed_packages():
    def job(rank):
        package = os.path.join(sysconfig.get_path("purelib"), "metrics.py")
        source = "def total(x):\n    dist.all_reduce(x)"
        exec(compile(source, package, "exec"), names := {"dist": dist})
        with pytest.raises(ccl.MismatchError) as caught:
            line = next_line()
            names["total"](torch.ones(4 + rank))
        assert line in str(caught.value) and "metrics.py" not in str(caught.value)
        # A program that is itself installed has no better line.
        group, errors = dist.new_group(), []
        source = (
            "def run(x):\n try: dist.all_reduce(x, group=group)\n except Exception as e: log(e)"
        )
        exec(
            compile(source, package, "exec"),
            names := {**names, "group": group, "log": errors.append},
        )
        (thread := threading.Thread(target=names["run"], args=[torch.ones(4 + rank)])).start()
        thread.join()
        assert "metrics.py:2" in str(errors[0])

    forked(job)


@case
def abort_wakes_every_rank():
    def job(rank):
        group = dist.new_group()
        dist.barrier()
        if rank == 0:
            dist.distributed_c10d._abort_process_group(group)
        else:
            with pytest.raises(ccl.AbortedError, match="rank 0 aborted"):
                dist.recv(torch.ones(1), 0, group)
        dist.barrier()

    forked(job)


@case
def init_again_on_a_store_with_old_keys():
    def job(rank, path):
        store = dist.FileStore(path, -1)
        for attempt in range(5):
            dist.init_process_group("ccl", store=store, rank=rank, world_size=2)
            dist.all_reduce(x := values(rank + attempt, 4))
            same(x, values(attempt, 4) + values(attempt + 1, 4))
            dist.destroy_process_group()

    # What a job leaves if it is killed while it meets: a dead id, or a dead rank's greeting.
    dead_id = Fields("127.0.0.1", 1, bytes(16), bytes(16)).to_id()
    for stale in (str(dead_id), "here ccl-torch-0"):
        path = tempfile.mktemp()
        for rank in range(2):
            dist.FileStore(path, -1).set(f"default_pg/0//cpu//ccl/{rank}", stale)
        forked(job, path, backend=None)


@case
def destroying_ends_the_threads():
    def job(rank):
        def cycle():
            group = dist.new_group()
            dist.all_reduce(torch.ones(1 << 16), group=group, async_op=True).get_future().wait()
            dist.destroy_process_group(group)
            dist.barrier()
            return threading.active_count()

        assert cycle() == cycle() == cycle()

    forked(job)


@case
def exit_with_callbacks_to_come():
    def job(rank, path):
        def note(done):
            dist.all_reduce(x := done.value()[0], async_op=True).get_future().wait()
            with open(f"{path}{rank}", "w") as file:
                file.write(str(x.sum().item()))

        dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(note)

    forked(job, path := tempfile.mktemp())
    for rank in range(2):
        with open(f"{path}{rank}") as file:
            assert float(file.read()) == 4 << 20


@case
def a_world_of_one_and_bad_options():
    def job(rank):
        dist.all_reduce(x := values(0, 4), dist.ReduceOp.AVG)
        same(x, values(0, 4))
        with pytest.raises(ccl.ArgumentError, match=r"pg_options=3, expected a ccl\.Config"):
            dist.new_group(pg_options=3)
        dist.destroy_process_group()
        with pytest.raises(ccl.UsageError, match="init_process_group"):
            ccl.torch.communicator()

    forked(job, size=1)


run_cases()
