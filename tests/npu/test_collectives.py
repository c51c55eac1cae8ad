import contextlib
import gc
import os
import threading
from pathlib import Path

import numpy as np
import pytest

import ccl
from ccl import npu
from support.processes import wait_until
from support.ranks import run


def values(rank, n=1000):
    return np.arange(n, dtype=np.float32) * (rank + 1) + rank


def total(comm, n=1000):
    return sum(values(rank, n) for rank in range(comm.size))


def run_cases(*cases, env=None):
    def run_all(comm):
        os.environ.update(env or {})  # The runtime reads them when it starts.
        gc.disable()  # Memory must come back without the cycle collector's help.
        for case in cases:
            case(comm)

    run(run_all, 2)


def results_are_tensors_on_the_ranks_device(comm):
    assert (comm.device, npu.is_initialized()) == (comm.rank, False)
    for n in (1000, 1 << 20):
        t = npu.tensor(values(comm.rank, n))
        assert comm.all_reduce(t) is t
        assert np.array_equal(t.numpy(), total(comm, n))
        assert t.version == 1
    gathered = comm.all_gather(npu.tensor(values(comm.rank))[::-2])
    assert gathered.device == comm.rank
    assert np.array_equal(gathered.numpy(), np.concatenate([values(r)[::-2] for r in range(2)]))


def every_kind_of_call_takes_tensors(comm):
    rank, peer = comm.rank, 1 - comm.rank
    for n in (4, 100_000):
        t, out = npu.tensor(values(rank, n)), npu.empty(2 * n + 1)
        both = np.concatenate([values(0, n), values(1, n)])
        assert np.array_equal(comm.reduce_scatter(t).numpy(), np.split(total(comm, n), 2)[rank])
        gathered = comm.gather(t)
        assert gathered is None if rank else np.array_equal(gathered.numpy(), both)
        for spare in (None, out):
            result, counts = comm.all_gather(t, out=spare, counts="auto", return_counts=True)
            assert (result.tolist(), list(counts)) == (both.tolist(), [n, n])
        assert comm.recv(t, peer) == peer if rank else comm.send(t, peer) is None
        assert comm.broadcast(t, root=1) is t
        assert (t.version, t.tolist()) == (1, values(0, n).tolist())


def the_wrong_device_is_refused(comm):
    stray = npu.ones(4, device=7, name="stray")
    with pytest.raises(ccl.ArgumentError, match=f"tensor {stray.id} 'stray' is on device 7"):
        comm.all_reduce(stray)


def a_stream_orders_collectives_with_operators(comm):
    stream, gate = npu.Stream(), threading.Event()
    t = npu.tensor(values(comm.rank))
    stream.launch_host_func(gate.wait)
    with npu.stream(stream):
        t *= 2
        comm.all_reduce(t)
        gathered = comm.all_gather(t + comm.rank)
    assert not stream.query()
    npu.current_stream().wait_stream(stream)
    gate.set()
    comm.all_reduce(gathered, op="max")
    assert np.array_equal(gathered.numpy(), np.concatenate([2 * total(comm) + r for r in (0, 1)]))


def a_dropped_input_is_not_reused_before_its_collective(comm):
    before = npu.memory_allocated()
    stream, gate = npu.Stream(), threading.Event()
    t = npu.tensor(values(comm.rank))
    stream.launch_host_func(gate.wait)
    with npu.stream(stream):
        part = comm.reduce_scatter(t)
    del t
    npu.zeros(1000)
    gate.set()
    stream.synchronize()
    assert np.array_equal(part.numpy(), np.split(total(comm), 2)[comm.rank])
    del part
    assert npu.memory_allocated() == before


def a_graph_replays_collectives(comm):
    x, graph = npu.zeros(1000), npu.Graph()
    with npu.graph(graph):
        y = comm.all_gather(comm.all_reduce(x * 2) + comm.rank)
    for step, stream in enumerate([npu.default_stream(), npu.Stream(), npu.Stream()]):
        assert comm.all_reduce(step) == 2 * step
        with npu.stream(stream):
            x.copy_(values(comm.rank) + step)
            graph.replay()
            expected = [2 * (total(comm) + 2 * step) + rank for rank in (0, 1)]
            assert np.array_equal(y.numpy(), np.concatenate(expected))


def waiting_for_work_makes_its_buffers_usable(comm):
    for stream in (npu.default_stream(), npu.Stream()):
        t, u = (npu.tensor(values(comm.rank)) for _ in range(2))
        with npu.stream(stream):
            work = comm.all_reduce(t, async_op=True)
            with ccl.group():
                grouped = comm.all_reduce(u)
        assert (work.wait(), grouped.wait()) == (t, u)
        assert np.array_equal((t + u).numpy(), 2 * total(comm))


def a_dropped_work_keeps_its_memory_until_it_is_over(comm):
    before = npu.memory_allocated()
    if comm.rank == 1:
        comm.recv(np.empty(1), 0)
    comm.all_gather(npu.tensor(values(comm.rank)), async_op=True)
    bystanders = [npu.zeros(1000) for _ in range(4)]
    if comm.rank == 0:
        comm.send(np.empty(1), 1)
    comm.barrier()
    assert not any(t.numpy().any() for t in bystanders)
    del bystanders
    assert npu.memory_allocated() == before


def a_call_that_never_ran_leaves_its_buffers_usable(comm):
    t = npu.zeros(4)
    assert comm.recv(t, 1 - comm.rank, tag=9, async_op=True).cancel()
    t += 1
    with pytest.raises(KeyError), ccl.group():
        comm.all_reduce(t)
        raise KeyError
    with ccl.group():
        comm.all_reduce(t)
    assert t.tolist() == [2] * 4


def a_mismatch_on_a_stream_surfaces_at_the_synchronisation(comm):
    child, stream = comm.split(0), npu.Stream()
    with npu.stream(stream):
        child.all_reduce(npu.ones(4 + comm.rank))
    with pytest.raises(ccl.MismatchError):
        stream.synchronize()
    child.close()


COMMON = (
    results_are_tensors_on_the_ranks_device,
    every_kind_of_call_takes_tensors,
    the_wrong_device_is_refused,
    a_stream_orders_collectives_with_operators,
    a_dropped_input_is_not_reused_before_its_collective,
    a_graph_replays_collectives,
    waiting_for_work_makes_its_buffers_usable,
    a_dropped_work_keeps_its_memory_until_it_is_over,
    a_call_that_never_ran_leaves_its_buffers_usable,
    a_mismatch_on_a_stream_surfaces_at_the_synchronisation,
)


def mapped_segments():
    return Path("/proc/self/maps").read_text().count("ccl-segment")


def peers_unmap_a_freed_segment_and_never_read_it_again(comm):
    n = 1 << 20
    npu.empty_cache()
    comm.barrier()
    for scale in (1, 3):
        t = npu.tensor(values(comm.rank, n) * scale)
        comm.all_reduce(t)
        np.testing.assert_allclose(t.numpy(), total(comm, n) * scale, rtol=1e-6)
        assert mapped_segments() == 2
        comm.barrier()
        del t
        npu.empty_cache()
        wait_until(lambda: mapped_segments() == 0)
        comm.barrier()


def saturation_clamps_reductions(comm):
    npu.set_option("overflow_mode", "saturation")
    for stream, asynchronous in [(None, False), (None, True), (npu.Stream(), False)]:
        npu.clear_npu_overflow_flag()
        with npu.stream(stream):
            t = npu.tensor([60000, -60000, 1], np.float16)
            result = comm.all_reduce(t, async_op=asynchronous)
            assert (result.wait() if asynchronous else result).tolist() == [65504, -65504, 2]
        assert npu.get_npu_overflow_flag()
    assert comm.broadcast(npu.tensor([np.inf])).item() == np.inf


def determinism_is_the_default_of_later_communicators(comm):
    npu.set_option("deterministic", True)
    with ccl.comm_init_rank(1, ccl.get_unique_id(), 0) as later:
        assert (bool(comm.config.deterministic), later.config.deterministic) == (False, True)


def buffers_in_flight_are_reported_even_if_the_collective_is_over(comm):
    t = npu.ones(4, name="grads")
    work = comm.all_reduce(t, async_op=True)
    comm.barrier()
    site = r"\S*test_collectives.py:\d+"
    with pytest.raises(npu.RaceError, match=f"in flight: Add at {site}.*all_reduce at {site}"):
        t += 1
    work.wait()
    with ccl.group():
        comm.all_reduce(t, op="max")
        with pytest.raises(npu.RaceError, match="in flight"):
            t += 1
    with npu.stream(stream := npu.Stream()):
        comm.all_reduce(t)
    comm.barrier()
    with pytest.raises(npu.RaceError, match=f"tensor {t.id} 'grads'"):
        t += 1
    stream.synchronize()
    assert t.tolist() == [4] * 4


def a_collective_refused_on_one_rank_never_meets_the_next_call(comm):
    child, t = comm.split(0), npu.ones(4)
    if comm.rank == 0:
        with npu.stream(npu.Stream()):
            t += 1
        with pytest.raises(npu.RaceError):
            child.all_reduce(t)
    with pytest.raises(ccl.MismatchError):
        child.all_reduce(npu.ones(4))
        child.barrier()
    child.close()


def a_group_that_cannot_be_queued_fails_its_communicator(comm):
    child, t, streams = comm.split(0), npu.ones(4), [npu.Stream(), npu.Stream()]
    with pytest.raises((npu.RaceError, ccl.AbortedError)), ccl.group():
        for stream in streams:  # Neither waits for the other.
            with npu.stream(stream):
                child.all_reduce(t)
    with pytest.raises(ccl.AbortedError, match="RaceError"):
        child.barrier(timeout=20)
    with contextlib.suppress(ccl.AbortedError):
        streams[0].synchronize()
    child.close()


def test_collectives_on_tensors():
    run_cases(
        *COMMON, saturation_clamps_reductions, determinism_is_the_default_of_later_communicators
    )


def test_collectives_under_the_checker():
    run_cases(
        *COMMON,
        buffers_in_flight_are_reported_even_if_the_collective_is_over,
        a_group_that_cannot_be_queued_fails_its_communicator,
        a_collective_refused_on_one_rank_never_meets_the_next_call,
        env={"CCL_NPU_CHECK": "1"},
    )


def test_freed_segments():
    run_cases(peers_unmap_a_freed_segment_and_never_read_it_again)
