"""`ccl.empty` and `ccl.zeros`."""

import multiprocessing
import os
from pathlib import Path

import numpy as np
import pytest

import ccl
from ccl import shareable
from support.ranks import run, values


def shared_bytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssShmem")) << 10


@pytest.mark.parametrize("shape", [(), 0, 5, (2, 0), [3, 4], np.array([2, 3]), np.int8(3)])
@pytest.mark.parametrize("dtype", [float, "u1", ">i4", "U3", [("a", "f4"), ("b", "i2")], ("f4", 2)])
def test_they_are_ordinary_arrays(shape, dtype):
    ours, numpys = ccl.zeros(shape, dtype), np.zeros(shape, dtype)
    assert type(ours) is np.ndarray and (ours.shape, ours.dtype) == (numpys.shape, numpys.dtype)
    assert ours.flags.carray and np.array_equal(ours, numpys)


def test_live_arrays_never_overlap_and_need_few_descriptors():
    choose, live, n_before = np.random.default_rng(1), {}, len(os.listdir("/proc/self/fd"))
    for number in range(1, 15_001):
        array = ccl.zeros(int(2 ** choose.uniform(0, 14)), np.int32)
        assert not array.any()
        array[:] = number
        live[number] = array[::-1]  # A view keeps the memory.
        if number % 3 == 0:
            live.pop(choose.integers(number), None)
    huge = [ccl.empty(1 << 20) for _ in range(10_000)]
    assert len(live) > 10_000 and all((array == number).all() for number, array in live.items())
    assert len(os.listdir("/proc/self/fd")) - n_before < 50 and len(huge) == 10_000


def test_a_loop_reuses_its_pages_and_the_rest_go_back(monkeypatch):
    monkeypatch.setattr(shareable, "_MOST_KEPT_BYTES", 8 << 20)
    assert len({ccl.empty(1 << 19).ctypes.data for _ in range(10)}) == 1
    array = ccl.empty(64 << 20, np.uint8)
    array[:] = 1
    held_bytes = shared_bytes()
    del array
    assert held_bytes - shared_bytes() >= 60 << 20
    assert not ccl.zeros(64 << 20, np.uint8).any()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((-1,), "shape=-1"),
        (((2, 1.5),), r"shape=\(2, 1.5\)"),
        ((3, object), "no objects"),
        ((3, "flaot"), "dtype='flaot'"),
        ((1 << 50,), "less memory"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(ccl.ArgumentError, match=words):
        ccl.empty(*arguments)


def test_a_forked_child_shares_what_was_alive_and_nothing_else():
    def job(_):
        context = multiprocessing.get_context("fork")
        dropped, kept, reused = ccl.zeros(1000), ccl.zeros(1), context.Event()
        dropped[:] = values(0, 1000)

        def child():
            own = ccl.zeros(1000)
            reused.wait()
            kept[0] = np.array_equal(dropped, values(0, 1000)) and not own.any()

        (process := context.Process(target=child)).start()
        dropped = None
        fresh = [ccl.empty(1000) for _ in range(5)]
        for array in fresh:
            array[:] = -1
        reused.set()
        process.join()
        return kept[0]

    assert run(job, 1) == [1]


def test_peers_map_them_with_no_device():
    def job(comm):
        x = ccl.empty((2, 1 << 20), np.float32)[1]
        for _ in range(20):  # Each way is tried in turn.
            x[:] = values(comm.rank, x.size)
            assert np.array_equal(comm.all_reduce(x), values(0, x.size) + values(1, x.size))
        return len(comm._core.parts.segments._mapped), ccl.npu.is_initialized()

    assert run(job, 2) == [(1, False)] * 2


def test_what_a_child_shared_is_used_again_once_it_has_ended():
    def job(_):
        kept, addresses, n_before = [], set(), len(os.listdir("/proc/self/fd"))
        for _ in range(20):
            kept.append(ccl.zeros(1))
            addresses.add((array := ccl.empty(1 << 20)).ctypes.data)
            os.waitpid(os.fork() or os._exit(0), 0)
            del array
        return len(addresses), len(os.listdir("/proc/self/fd")) - n_before

    assert run(job, 1) == [(1, 1)]
