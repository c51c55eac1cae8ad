import errno
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import ccl
from ccl import npu
from ccl.npu import capacity, queues
from ccl.npu.runtime import runtime
from support.threads import once_inside

MIB = 1 << 20


def take(nbytes):
    return npu.empty(nbytes, np.uint8)


def current(name):
    return npu.memory_stats()[f"{name}.all.current"]


@pytest.mark.parametrize(
    ("nbytes", "allocated", "reserved", "pool"),
    [
        (0, 0, 0, "small"),
        (480, 512, 2 * MIB, "small"),
        (512, 1024, 2 * MIB, "small"),
        (MIB - 32, MIB, 2 * MIB, "small"),
        (MIB, MIB + 512, 20 * MIB, "large"),
        (10 * MIB, 10 * MIB + 512, 12 * MIB, "large"),
        (11 * MIB, 12 * MIB, 12 * MIB, "large"),
    ],
)
def test_rounding_pools_and_splitting(nbytes, allocated, reserved, pool):
    tensor = take(nbytes)
    assert (npu.memory_allocated(), npu.memory_reserved()) == (allocated, reserved)
    assert npu.memory_stats()[f"requested_bytes.{pool}_pool.current"] == tensor.nbytes
    assert current("inactive_split_bytes") == reserved - allocated
    free, total = npu.mem_get_info()
    assert total - free == reserved


def test_best_fit_merging_and_empty_cache():
    blocks = [take(n) for n in (8000, 100, 2000, 100, 2000, 100)]
    addresses = [block.data_ptr() for block in blocks]
    blocks[0] = blocks[2] = blocks[4] = None
    assert take(1500).data_ptr() == addresses[2]
    blocks[3] = None
    assert take(4500).data_ptr() == addresses[2]
    npu.empty_cache()
    assert npu.memory_reserved() == 2 * MIB
    blocks.clear()
    assert (npu.memory_allocated(), npu.memory_reserved()) == (0, 2 * MIB)
    npu.empty_cache()
    assert npu.memory_reserved() == 0


def test_peaks_and_totals():
    kept = take(480)
    take(MIB)
    take(992)
    assert npu.max_memory_allocated() == MIB + 1024
    assert npu.max_memory_reserved() == 22 * MIB
    stats = npu.memory_stats()
    assert (stats["allocation.all.allocated"], stats["allocation.all.freed"]) == (3, 2)
    assert stats["allocated_bytes.small_pool.peak"] == 1536
    assert "22.00 MiB" in npu.memory_summary()
    npu.reset_peak_memory_stats()
    npu.reset_accumulated_memory_stats()
    assert npu.max_memory_allocated() == 512
    del kept
    stats = npu.memory_stats()
    assert (stats["allocation.all.allocated"], stats["allocation.all.freed"]) == (0, 1)


def test_only_the_same_stream_reuses_a_block():
    address = take(100).data_ptr()
    with npu.stream(npu.Stream()):
        assert take(100).data_ptr() != address
    assert take(100).data_ptr() == address


@pytest.mark.parametrize("recorded", [True, False])
def test_record_stream_holds_a_freed_block_back(hold, recorded):
    stream, x = npu.Stream(), npu.full(100, 1.0)
    release = hold(stream)
    with npu.stream(stream):
        doubled = x * 2
    if recorded:
        x.record_stream(stream)
    del x
    assert current("active") - current("allocation") == recorded
    npu.full(100, 5.0)
    release()
    assert doubled.tolist() == [2 if recorded else 10] * 100
    assert current("active") == current("allocation")


def test_a_mem_pool_keeps_its_segments_to_itself():
    pool = npu.MemPool()
    with npu.use_mem_pool(pool):
        address = take(100).data_ptr()
    assert take(100).data_ptr() != address
    npu.empty_cache()
    assert [segment["segment_pool_id"] for segment in npu.memory_snapshot()] == [pool.id]
    with npu.use_mem_pool(pool):
        assert take(100).data_ptr() == address
    del pool
    npu.empty_cache()
    assert npu.memory_reserved() == 0


def test_max_split_size_keeps_big_blocks_whole():
    npu.set_option("max_split_size", "30M")
    address = take(60 * MIB).data_ptr()
    assert take(25 * MIB).data_ptr() != address
    big = take(40 * MIB)
    assert (big.data_ptr(), npu.memory_allocated()) == (address, 62 * MIB)


def test_out_of_memory_comes_after_emptying_the_cache(monkeypatch):
    monkeypatch.setenv("CCL_NPU_MEMORY", "64M")
    take(40 * MIB)
    kept = take(49 * MIB)
    with pytest.raises(npu.OutOfMemoryError) as caught:
        take(2 * MIB)
    assert str(pickle.loads(pickle.dumps(caught.value))).startswith(
        "NPU out of memory. Tried to allocate 20.00 MiB (NPU 0; 64.00 MiB total capacity; "
        "50.00 MiB already allocated; 50.00 MiB current active; 14.00 MiB free; 50.00 MiB reserved"
    )
    assert isinstance(caught.value, RuntimeError)
    stats = npu.memory_stats()
    assert (stats["num_alloc_retries"], stats["num_ooms"]) == (2, 1)
    del kept
    npu.set_per_process_memory_fraction(0.5)
    with pytest.raises(npu.OutOfMemoryError, match=r"32\.00 MiB allowed"):
        take(60 * MIB)
    with pytest.raises(npu.OutOfMemoryError):
        take(1 << 80)


def test_a_full_device_waits_for_recorded_blocks(monkeypatch, hold):
    monkeypatch.setenv("CCL_NPU_MEMORY", "64M")
    stream = npu.Stream()
    once_inside(queues.wait, hold(stream))
    take(40 * MIB).record_stream(stream)
    take(40 * MIB)
    assert stream.query()


def test_the_systems_refusal_is_the_cause(monkeypatch):
    def refuse(nbytes):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    monkeypatch.setattr(capacity, "Segment", refuse)
    with pytest.raises(npu.OutOfMemoryError, match="system refused") as caught:
        take(1)
    assert caught.value.__cause__.errno == errno.ENOMEM


DESCRIPTORS = """
import resource, ccl.npu as npu
npu.empty_cache(), npu.empty(1)
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 128))
kept = []
try:
    while True:
        kept.append(npu.empty(5 << 20))
except npu.OutOfMemoryError as error:
    print(len(kept), error)
"""


def test_segments_may_use_all_the_descriptors_that_are_allowed():
    output = subprocess.check_output([sys.executable, "-P", "-c", DESCRIPTORS], text=True)
    assert 100 < int(output.split()[0]) < 128
    assert "ulimit -n" in output


def test_memory_is_committed_only_when_touched():
    tensor = take(8 << 30)
    tensor[-MIB:] = 1
    assert MIB <= os.fstat(tensor.storage().data_ptr._block.segment.fd).st_blocks * 512 <= 4 * MIB


def test_bad_fraction():
    with pytest.raises(ccl.ArgumentError, match="from 0 to 1"):
        npu.set_per_process_memory_fraction(50)


def test_threads_never_share_a_block():
    def churn(value):
        for size in range(1, 20_000, 67):
            tensor = npu.full(size, value, np.uint8)
            intact.append((tensor.numpy() == value).all())

    intact = []
    threads = [threading.Thread(target=churn, args=(value,)) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(intact) == 4 * 299
    assert all(intact)
    assert npu.memory_allocated() == 0


class AllocatorMachine(RuleBasedStateMachine):
    """Stream 2 is stalled, so whatever is recorded on it stays out of reach until `release`."""

    def __init__(self):
        super().__init__()
        runtime.__init__()
        self.streams = [npu.default_stream(), npu.Stream(), npu.Stream()]
        self.pools = [None, npu.MemPool()]
        self.live, self.held_back = [], []
        self.gate = threading.Event()
        self.release()

    @rule(
        nbytes=st.integers(1, 4096) | st.integers(MIB - 600, 3 * MIB) | st.integers(1, 40 * MIB),
        stream=st.integers(0, 1),
        pool=st.integers(0, 1),
    )
    def allocate(self, nbytes, stream, pool):
        with npu.stream(self.streams[stream]):
            try:
                if pool:
                    with npu.use_mem_pool(self.pools[pool]):
                        self.live.append(take(nbytes))
                else:
                    self.live.append(take(nbytes))
            except (npu.OutOfMemoryError, ccl.WaitTimeoutError):
                assert npu.memory_reserved() + max(nbytes + 2 * MIB, 20 * MIB) > 128 * MIB

    @precondition(lambda self: self.live)
    @rule(choice=st.integers(0, 99), record=st.booleans())
    def free(self, choice, record):
        tensor = self.live.pop(choice % len(self.live))
        if record:
            tensor.record_stream(self.streams[2])
            self.held_back.append((tensor.data_ptr(), tensor.nbytes))

    @rule()
    def release(self):
        self.gate.set()
        npu.set_option("op_timeout", 30)
        npu.synchronize()
        npu.set_option("op_timeout", 1e-3)
        self.held_back, self.gate = [], threading.Event()
        self.streams[2].launch_host_func(self.gate.wait)

    @rule()
    def empty_cache(self):
        npu.empty_cache()

    @invariant()
    def nothing_overlaps(self):
        spans = sorted([(t.data_ptr(), t.nbytes) for t in self.live] + self.held_back)
        assert all(a + size <= b for (a, size), (b, _) in itertools.pairwise(spans))

    @invariant()
    def statistics_match_the_blocks(self):
        stats = npu.memory_stats()
        allocated, active, reserved, split, requested = (
            stats[f"{name}_bytes.all.current"]
            for name in ("allocated", "active", "reserved", "inactive_split", "requested")
        )
        assert requested == sum(tensor.nbytes for tensor in self.live)
        assert requested <= allocated <= active <= reserved <= 128 * MIB
        assert stats["active.all.current"] == len(self.live) + len(self.held_back)
        segments = [segment["blocks"] for segment in npu.memory_snapshot()]
        assert reserved == sum(block["size"] for blocks in segments for block in blocks)
        idle = [
            (block["size"], len(blocks) > 1)
            for blocks in segments
            for block in blocks
            if block["state"] == "inactive"
        ]
        assert reserved - active == sum(size for size, _ in idle)
        assert split == sum(size for size, is_split in idle if is_split)
        for blocks in segments:
            for a, b in itertools.pairwise(blocks):
                assert a["address"] + a["size"] == b["address"]
                assert (a["state"], b["state"]) != ("inactive", "inactive")

    def teardown(self):
        self.release()
        self.gate.set()
        self.live.clear()
        self.pools.clear()
        npu.empty_cache()
        assert npu.memory_reserved() == 0


def test_any_sequence_of_calls(monkeypatch):
    monkeypatch.setenv("CCL_NPU_MEMORY", "128M")
    options = settings(max_examples=40, stateful_step_count=50, deadline=None, database=None)
    run_state_machine_as_test(AllocatorMachine, settings=options)


def test_a_block_that_is_taken_again_at_once_is_counted_each_time():
    assert len({take(nbytes).data_ptr() for nbytes in (100, 300, 200)}) == 1
    stats = npu.memory_stats()
    for name, total, peak in [
        ("allocation", 3, 1),
        ("active", 3, 1),
        ("allocated_bytes", 1536, 512),
        ("active_bytes", 1536, 512),
        ("requested_bytes", 600, 300),
    ]:
        counts = [stats[f"{name}.all.{field}"] for field in ("allocated", "freed", "peak")]
        assert counts == [total, total, peak], name


@pytest.mark.parametrize("step", ["_absorb", "add_to_bin"])
def test_ctrl_c_inside_the_allocator_never_has_a_block_handed_out_twice(monkeypatch, step):
    kept = [npu.empty(400, "uint8") for _ in range(8)]
    del kept[4], kept[1]
    npu.memory_allocated()
    del kept[1:3]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"ccl.npu.blocks.{step}", lambda *_: signal.raise_signal(signal.SIGINT))
        npu.empty(5000, "uint8")
    del kept[0], kept[1]
    kept += [npu.empty(400, "uint8") for _ in range(12)]
    assert len({tensor.data_ptr() for tensor in kept}) == len(kept)
    del kept
    npu.empty_cache()
    listed = [block for bin in runtime.device().allocator._bins.values() for *_, block in bin.free]
    free = [b for s in npu.memory_snapshot() for b in s["blocks"] if b["state"] == "inactive"]
    assert [block.address for block in sorted(listed, key=lambda b: b.address)] == [
        block["address"] for block in free
    ]
