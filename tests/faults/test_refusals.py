"""The system refuses something: there is a fallback or a clear error, and never a signal."""

import contextlib
import ctypes
import os
import resource
import threading

import numpy as np
import pytest

import ccl
from ccl.comm.plane import methods
from ccl.engine import _engine as native
from ccl.segment import Segment
from support.faults import caught, check, run
from support.processes import wait_until
from support.ranks import PLACEMENTS, values
from support.seccomp import forbid

everywhere = pytest.mark.parametrize("placement", PLACEMENTS)
N_ZERO_COPY = 1 << 19
N_IN_ONE_TILE = 1 << 16


def always_zero_copy():
    """Otherwise the engine does that only if it finds that faster."""
    zero_copy = {native.WAY_PULLED, native.WAY_MAPPED}
    zero_copy |= {
        way | share for way in zero_copy for share in (native.WRITE_PART, native.WRITE_ALL)
    }
    methods.Autotuner = lambda ways, *rest: native.Autotuner(
        tuple(zero_copy & {*ways}) or ways[:1], *rest[:2]
    )


def move_a_lot(me, comm):
    for step in range(3):
        everybody = [values(rank, N_ZERO_COPY, seed=step) for rank in range(me.size)]
        x = everybody[me.rank].copy()
        assert np.array_equal(comm.all_gather(x), np.concatenate(everybody))
        comm.sendrecv(x, (me.rank + 1) % me.size, y := np.empty_like(x), (me.rank - 1) % me.size)
        assert np.array_equal(y, everybody[me.rank - 1])
        assert np.array_equal(comm.all_reduce(x), sum(everybody))


def in_segment(x, keep):
    keep.append(Segment(x.nbytes))
    shared = np.frombuffer(keep[-1].mapping, x.dtype)
    shared[:] = x
    return shared


@contextlib.contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def spare_descriptors(count):
    with limited(resource.RLIMIT_NOFILE, 256), contextlib.ExitStack() as stack:
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(stack.enter_context(open(os.devnull)))
        for file in taken[:count]:
            file.close()
        yield


def spare_address_space(nbytes):
    with open("/proc/self/statm") as file:
        used_bytes = int(file.read().split()[0]) * resource.getpagesize()
    return limited(resource.RLIMIT_AS, used_bytes + nbytes)


@pytest.mark.parametrize(
    ("name", "transport"),
    [("process_vm_readv", "shm"), ("pidfd_open", "shm"), ("memfd_create", "tcp")],
)
def test_a_forbidden_system_call(name, transport):
    def job(me):
        always_zero_copy()
        if me.rank == 0:
            forbid(name)
        with me.join() as comm:
            move_a_lot(me, comm)
            return comm.transport_to((me.rank + 1) % 3), me.meet()

    assert [used for used, _ in run(job, 3)] == [transport, "shm", transport]


def test_shared_memory_that_is_demanded_and_refused():
    def job(me):
        forbid("memfd_create")
        return caught(me.join, transport="shm")

    for error in run(job, 2):
        check(error, ccl.TransportError, None, "by transport 'shm'", "not permitted")


@pytest.mark.skipif(os.geteuid() != 0, reason="a private mount needs root")
def test_without_dev_shm():
    def job(me):
        libc, new_mounts, private_tree, read_only = ctypes.CDLL(None), 0x20000, 0x44000, 1
        if libc.unshare(new_mounts) or libc.mount(None, b"/", None, private_tree, None):
            return None
        assert libc.mount(b"none", b"/dev/shm", b"tmpfs", read_only, b"size=4k") == 0
        with me.join() as comm:
            move_a_lot(me, comm)
            return comm.transport_to(1 - me.rank)

    if (transports := run(job, 2)) == [None, None]:
        pytest.skip("cannot make a mount namespace here")
    assert transports == ["shm", "shm"]


@pytest.mark.parametrize("lack", ["address space", "descriptors here", "descriptors there"])
def test_a_segment_that_cannot_be_mapped_is_copied(lack):
    def job(me):
        always_zero_copy()
        comm, x = me.join(), values(me.rank, N_ZERO_COPY)
        comm.broadcast(x.copy())
        if me.rank == 0:
            segment = Segment(1 << 30)
            x = np.frombuffer(segment.mapping, x.dtype, x.size)
            x[:] = values(0, N_ZERO_COPY)
        me.meet()
        if me.rank != (lack != "descriptors there"):
            limit = contextlib.nullcontext()
        else:
            limit = (
                spare_descriptors(0) if "descriptors" in lack else spare_address_space(256 << 20)
            )
        with limit:
            comm.broadcast(x)
            comm.barrier()
        assert np.array_equal(x, values(0, N_ZERO_COPY))
        assert not comm._core.parts.segments._mapped
        comm.broadcast(x)
        comm.close()

    run(job, 2)


@pytest.mark.parametrize("memory", ["private", "segment"])
def test_a_zero_copy_message_that_was_taken_back_is_never_a_result(memory):
    """The owner aborts and reuses its buffer, and the reader has not yet heard of that."""

    def job(me):
        always_zero_copy()
        comm, keep = me.join(), []
        x = values(me.rank, N_ZERO_COPY)
        x = in_segment(x, keep) if memory == "segment" else x
        comm.sendrecv(x, 1 - me.rank, np.empty_like(x), 1 - me.rank)  # Each maps the other's.
        comm.barrier()
        me.meet()
        if me.rank == 0:
            me.expect("deaf")
            work = comm.broadcast(x[:N_IN_ONE_TILE], async_op=True)
            wait_until(comm._core.parts.monitor.stalls.live)
            comm.abort()
            caught(work.wait)
            x[:] = -1
            me.post("reused")
            return me.expect("over")
        hearing = threading.Event()
        comm._core.mailbox.call_later(0, lambda: (me.post("deaf"), hearing.wait()))
        me.expect("reused")
        work = comm.broadcast(x[:N_IN_ONE_TILE], async_op=True)
        wait_until(lambda: comm._core.parts.monitor.stalls.live() or work.done())
        hearing.set()
        error = caught(work.wait)
        me.post("over")
        return error

    check(run(job, 2)[1], ccl.AbortedError, [0])


@everywhere
@pytest.mark.parametrize("short", [0, 1])
def test_no_descriptors_for_a_new_link(placement, short):
    def job(me):
        outcomes = []
        for count in [0, 1, 2, 8]:
            comm, x = me.join(), np.full(3, me.rank)
            with spare_descriptors(count) if me.rank == short else contextlib.nullcontext():
                comm.barrier()
                error = caught(comm.sendrecv, x.copy(), 1 - me.rank, x, 1 - me.rank, timeout=30)
                error = error or caught(comm.barrier)
            assert error or x.tolist() == [1 - me.rank] * 3
            outcomes.append(error)
            me.meet()
            comm.close()
        return outcomes

    for outcomes in run(job, 2, placement=placement):
        assert bool(outcomes[0]) == (placement != "shm")  # There it takes none.
        assert not outcomes[-1]
        for error in filter(None, outcomes):
            check(error, ccl.TransportError, None, "ulimit -n")


def test_few_descriptors_at_init():
    def job(me):
        errors = []
        for count in [0, 1, 3, 6, 10, 15, 18, 40]:
            with spare_descriptors(count):
                errors.append(caught(lambda: ccl.comm_init_rank(1, ccl.get_unique_id(), 0).close()))
                errors.append(caught(lambda: ccl.init().close()))
        return errors

    (errors,) = run(job, 1)
    assert errors[0]
    assert errors[-2:] == [None, None]
    for error in filter(None, errors):
        check(error, ccl.TransportError, None, "ulimit -n")


@everywhere
def test_memory_that_is_refused(placement):
    calls = [
        lambda comm, big: comm.recv_object(0) if comm.rank else comm.send_object(big, 1),
        lambda comm, big: comm.broadcast_object(big),
    ]

    def job(me):
        errors = []
        for call in calls:
            comm, big = me.join(), None if me.rank else bytes(100 << 20)
            comm.sendrecv(np.zeros(1), 1 - me.rank, np.zeros(1), 1 - me.rank)
            with spare_address_space(32 << 20) if me.rank else contextlib.nullcontext():
                errors.append(caught(call, comm, big))
            comm.close()
        return errors

    for errors in run(job, 2, placement=placement):
        for error in errors:
            check(error, ccl.TransportError, [1], "rank 1 cannot allocate", "free some memory")
