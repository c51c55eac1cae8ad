"""`MPI.Win`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.faults import find_deadlocks_soon
from support.processes import wait_until
from support.ranks import PLACEMENTS, run, values


def puts_and_gets(MPI, comm):
    rank, peer = comm.rank, (comm.rank + 1) % 3
    win = MPI.Win.Allocate(48, 4 if rank else 2, comm=comm)
    memory, unit = np.frombuffer(win, np.float32), 1 if peer else 2
    column = MPI.FLOAT.Create_vector(3, 2, 4).Commit()
    win.Fence()
    win.Put(values(rank, 2), peer, 2 * unit)
    win.Put([values(rank, 6, seed=1), MPI.FLOAT], peer, [0, 1, column])
    win.Put(memory, MPI.PROC_NULL)
    win.Fence()
    wanted = np.zeros((3, 4), np.float32)
    wanted[0, 2:], wanted[:, :2] = values((rank - 1) % 3, 2), values((rank - 1) % 3, (3, 2), seed=1)
    assert np.array_equal(memory, wanted.ravel())
    back = np.zeros((3, 4), np.float32)
    win.Get([back, 1, column], peer, [0, 1, column])
    assert np.array_equal(back[:, :2], values(rank, (3, 2), seed=1)) and not back[:, 2:].any()
    with pytest.raises(MPI.Exception, match="ERR_RMA_RANGE"):
        win.Get(back, peer, 1)
    with pytest.raises(NotImplementedError, match="atomic ops"):
        win.Accumulate(back, peer)
    win.Free()
    assert win == MPI.WIN_NULL


def a_counter(MPI, comm):
    win, one, old = MPI.Win.Allocate(8 * (comm.rank == 0), 8, comm=comm), np.ones(1, "i8"), []
    win.Lock_all()
    for _ in range(50):
        win.Fetch_and_op(one, fetched := np.zeros(1, "i8"), 0)
        win.Flush(0)
        old.append(fetched[0])
    assert sorted(comm.allreduce(old)) == list(range(150))  # All hold a shared lock here.
    win.Unlock_all()
    win.Free()


def locks_exclude(MPI, comm):
    win, pair = MPI.Win.Allocate(16, 8, comm=comm), np.zeros(2, int)
    for step in range(120):
        win.Lock(1, MPI.LOCK_SHARED if step % 3 else MPI.LOCK_EXCLUSIVE)
        win.Get(pair, 1)
        assert pair[0] == pair[1]
        for index in () if step % 3 else (0, 1):
            win.Put(pair[:1] + 1, 1, index)
        win.Unlock(1)
    win.Fence()
    win.Get(pair, 1)
    assert pair.tolist() == [120, 120]
    with pytest.raises(MPI.Exception, match="ERR_RMA_SYNC"):
        win.Unlock(1)
    win.Free()


def one_table_for_each_host(MPI, comm):
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    if host.size > 1 and host._calls.transport_to(1 - bool(host.rank)) != "shm":
        with pytest.raises(MPI.Exception, match="ERR_RMA_SHARED"):
            MPI.Win.Allocate_shared(8, comm=host)
        return
    rank, size = host.rank, host.size
    win = MPI.Win.Allocate_shared(3 * rank, 3, comm=host)
    host.Free()
    win.tomemory()[:] = rank
    win.Fence()
    first, unit = win.Shared_query(MPI.PROC_NULL)
    whole = MPI.buffer.fromaddress(first.address, sum(3 * each for each in range(size)))
    assert unit == 3 and list(whole) == [each for each in range(size) for _ in range(3 * each)]
    win.Free()


def an_unfreed_window_serves_to_the_end(MPI, comm):
    win = MPI.Win.Allocate(8, comm=comm)
    for count in range(300 * (comm.rank == 0)):
        win.Fetch_and_op(np.ones(1, "i8"), old := np.zeros(1, "i8"), 1)
        assert old[0] == count
    MPI.Finalize()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_windows(placement):
    def job(_):
        from ccl import MPI

        for program in puts_and_gets, a_counter, locks_exclude, one_table_for_each_host:
            program(MPI, MPI.COMM_WORLD)
        an_unfreed_window_serves_to_the_end(MPI, MPI.COMM_WORLD)

    run(job, 3, placement=placement)


def test_a_deadlock_on_a_lock_is_reported():
    def job(_):
        from ccl import MPI

        find_deadlocks_soon()
        win = MPI.Win.Allocate(8, comm=MPI.COMM_WORLD)
        with pytest.raises(MPI.Exception) as caught:
            win.Lock(0)
            MPI.COMM_WORLD.Barrier()
        return str(caught.value)

    assert any("deadlock" in text and "waits in Lock's wait" in text for text in run(job, 2))


def test_threads_wait_for_locks_of_one_holder():
    def job(_):
        from ccl import MPI

        comm = MPI.COMM_WORLD
        win = MPI.Win.Allocate(8, comm=comm)
        if comm.rank == 0:
            win.Lock(0), win.Lock(1), comm.Barrier()
            for target in comm.recv():
                win.Unlock(target)
                assert comm.recv() == target
        else:
            comm.Barrier()
            with ThreadPoolExecutor(2) as pool:
                for target in 0, 1:
                    pool.submit(lambda target=target: (win.Lock(target), comm.send(target, 0)))
                    wait_until(win._state.locks.table._core.parts.monitor.stalls.live)
                comm.send([1, 0], 0)
        win.Free()

    run(job, 2)
