"""A window's calls against numpy, on each transport."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ccl
from support import faults
from support.ranks import PLACEMENTS, run, values
from support.threads import as_ranks, on_threads

everywhere = pytest.mark.parametrize("placement", PLACEMENTS)
SLICE_ELEMS = 400_000


def random_accesses(comm, seed):
    """Each rank has its own slice of every array, so every rank can model them all."""
    size, rank = comm.size, comm.rank
    model = np.zeros((size, size * SLICE_ELEMS), np.int64)
    choose = np.random.default_rng(seed)
    with comm.window(model.shape[1], np.int64) as win:
        for step in range(300):
            origin, target = choose.integers(size, size=2)
            kind = choose.choice(["put", "signalled put", "get", "fetch_add", "fence"])
            length, stride = int(2 ** choose.uniform(-1, 18.5)), choose.choice([1, 1, -2])
            start = origin * SLICE_ELEMS + choose.integers(SLICE_ELEMS - length)
            part, x = model[target, start : start + length], np.zeros(2 * length, np.int64)
            x = x[::stride][:length]
            if kind == "fence":
                win.fence()
                assert np.array_equal(win.local, model[rank])
                win.fence()
            elif kind == "get":
                assert rank != origin or np.array_equal(win.get(x, target, start), part)
            elif kind == "fetch_add":
                assert rank != origin or win.fetch_add(-step, target, start) == model[target, start]
                model[target, start] -= step
            else:
                x[:] = part[:] = values(origin, length, np.int64, step)
                if rank == origin:
                    win.put(x, target, start, signal=kind != "put")
                    x[:] = -1
                if kind != "put" and rank == target:
                    win.wait_signal(origin)
                    assert np.array_equal(win.local[start : start + length], part)
                    win.signal(origin)
                if kind != "put" and rank == origin:
                    win.wait_signal(target)
        return [win.view(peer) is not None for peer in range(size)]


@everywhere
def test_random_accesses_agree_with_a_model(placement):
    shared = run(random_accesses, 3, 7, placement=placement)
    hosts = {"shm": "aaa", "tcp": "abc", "mixed": "aba"}[placement]
    assert shared == [[ours == theirs for theirs in hosts] for ours in hosts]


def test_the_same_through_a_plugin():
    shared = on_threads(random_accesses, 2, 8, transport="zmq")
    assert shared == [[True, False], [False, True]]


@everywhere
def test_a_counter_hands_out_each_number_once(placement):
    def job(comm):
        with (
            comm.window(1 if comm.rank == 0 else 0, np.int32) as win,
            ThreadPoolExecutor(2) as pool,
        ):
            return list(pool.map(lambda _: win.fetch_add(1, 0), range(500)))

    assert sorted(np.ravel(run(job, 3, placement=placement))) == list(range(1500))


@pytest.mark.parametrize("placement", ["shm", "tcp"])
def test_the_target_may_hold_the_gil(placement):
    def job(me):
        comm, big = me.join(), values(0, 3_000_000, np.int32)
        with comm.window(1 + big.size, np.int32) as win:
            if me.rank == 1:
                lock = ctypes.c_void_p(win.local.ctypes.data)  # Only rank 0 will release it.
                libc = ctypes.PyDLL(None)
                libc.pthread_spin_init(lock, 1), libc.pthread_spin_lock(lock)
                me.post("locked")
                libc.pthread_spin_lock(lock)
                win.wait_signal(0, 1000)
                return np.array_equal(win.local[1:], big)
            me.expect("locked")
            ctypes.CDLL(None).pthread_spin_init(ctypes.byref(unlocked := ctypes.c_int()), 1)
            win.put(big, 1, 1)
            for _ in range(1000):
                win.signal(1)
            assert win.fetch_add(0, 1, 5) == big[4]
            is_right = np.array_equal(win.get(np.empty_like(big), 1, 1), big)
            win.put(np.int32(unlocked.value), 1)
            return is_right

    assert faults.run(job, 2, placement=placement) == [True, True]


@everywhere
def test_ranks_get_much_from_each_other_on_several_threads(placement):
    def job(comm):
        n_elems, peer = 5_000_000, (comm.rank + 1) % comm.size
        with comm.window(2 * n_elems, np.float32) as win, ThreadPoolExecutor(2) as pool:
            win.local[:n_elems] = own = values(comm.rank, n_elems)
            win.fence()
            put = pool.submit(win.put, own, peer, n_elems)
            got = pool.submit(win.get, np.empty_like(own), peer)
            put.result()
            assert np.array_equal(got.result(), values(peer, n_elems))
            win.fence()
            assert np.array_equal(win.local[n_elems:], values((comm.rank - 1) % comm.size, n_elems))

    run(job, 2, placement=placement)


@pytest.mark.parametrize("transport", [None, "tcp"])
def test_asynchronous_and_grouped_calls(transport):
    def job(comm):
        peer, x = 1 - comm.rank, values(comm.rank, 100_000)
        with comm.window(x.size, x.dtype) as win:
            withdrawn, wait = (win.wait_signal(peer, n, async_op=True) for n in (9, 1))
            assert withdrawn.cancel()
            win.fence()
            with ccl.group():
                win.put(x, peer, signal=True)
                back = win.get(np.empty_like(x), peer)
                with pytest.raises(ccl.UsageError, match="fence cannot be in a group"):
                    win.fence()
            wait.wait()
            assert np.array_equal(back.wait(), x) and np.array_equal(
                win.local, values(peer, x.size)
            )
            win.wait_signal(peer, async_op=True)  # Closing cancels it.

    on_threads(job, 2, transport=transport)


@as_ranks(1, 3)
def test_shapes_may_differ_on_the_first_axis(comm):
    with comm.window((comm.rank, 2), "f4") as win:
        assert win.local.shape == (comm.rank, 2) and not win.local.any()
        win.local[:] = values(comm.rank, (comm.rank, 2))
        win.fence()
        last = win.view(comm.size - 1)
    assert np.array_equal(last, values(comm.size - 1, (comm.size - 1, 2)))
    with pytest.raises(ccl.UsageError, match="is closed"):
        win.put(last, 0)
    win.close()


@as_ranks(1)
def test_a_copy_within_one_array_may_overlap(comm):
    model = values(0, 3_000_000)
    with comm.window(model.size, model.dtype) as win:
        win.put(model, 0)
        win.put(win.local[:-3], 0, 3)
        win.get(win.local[:4:-1], 0, 1)
        model[3:] = model[:-3]
        model[:4:-1] = model[1:-4].copy()
        assert np.array_equal(win.local, model)


@pytest.mark.parametrize("transport", [None, "tcp"])
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_counters_in_a_window_of_bytes_wrap_round(transport, dtype):
    def job(comm):
        limits, peer = np.iinfo(dtype), 1 - comm.rank
        with comm.window(24, np.uint8) as win:
            added = [win.fetch_add(value, peer, 8, dtype=dtype) for value in (limits.max, 1, -1, 0)]
            assert added == [0, limits.max, limits.min, limits.max]
            win.fence()
            assert np.flatnonzero(win.local.view(dtype)).tolist() == [8 // dtype().itemsize]

    on_threads(job, 2, transport=transport)


@as_ranks(2)
def test_device_tensors(comm):
    x = ccl.npu.tensor(values(comm.rank, 9), device=comm.device)
    with comm.window(9, np.float32) as win:
        win.put(x, 1 - comm.rank, signal=True)
        win.wait_signal(1 - comm.rank)
        assert np.array_equal(win.get(x, comm.rank).numpy(), values(1 - comm.rank, 9))


@as_ranks(2)
def test_refusals_leave_the_window_usable(comm):
    x = np.ones(4, np.int64)
    with comm.window(4, np.int64) as win, comm.window(16, np.uint8) as raw:
        for words, call in {
            "4 elements at offset=1 reach past the 4 that rank 1": lambda: win.put(x, 1, 1),
            "reach past": lambda: win.get(x, 1, 1 << 61),
            "1 elements at offset=4": lambda: win.fetch_add(1, 1, 4),
            "offset=-1": lambda: win.put(x, 1, -1),
            "dst=2": lambda: win.signal(2),
            "src=ccl.ANY": lambda: win.wait_signal(ccl.ANY),
            "count=-1": lambda: win.wait_signal(0, -1),
            "x has dtype float64, and the window has int64": lambda: win.put(np.ones(4), 1),
            "read-only": lambda: win.get(np.broadcast_to(x, 4), 1),
            "value=0.5": lambda: win.fetch_add(0.5, 1),
            "value=2147483648": lambda: raw.fetch_add(1 << 31, 1, dtype="i4"),
            "only integers of 32 or 64 bits": lambda: raw.fetch_add(1, 1),
            "is for one of bytes": lambda: win.fetch_add(1, 1, dtype=np.int32),
            "multiple of 8": lambda: raw.fetch_add(1, 1, 4, dtype=np.int64),
            "rank=2": lambda: win.view(2),
            "shape=-1": lambda: comm.window(-1, float),
            "holds no objects": lambda: comm.window(1, object),
            "more than this machine has": lambda: comm.window(1 << 50, float),
        }.items():
            with pytest.raises(ccl.ArgumentError, match=words):
                call()
        win.put(x, ccl.NOBODY)
        win.fence()
        assert not win.local.any()


def test_one_exception_on_all_ranks_leaves_the_communicator_usable():
    meeting = threading.Barrier(2)

    def job(comm):
        with pytest.raises(KeyError), comm.window(1, int):
            meeting.wait()
            raise KeyError
        return comm.all_reduce(1)

    assert on_threads(job, 2) == [2, 2]
