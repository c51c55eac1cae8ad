import itertools
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import ccl
from ccl import npu
from ccl.npu import external, queues
from support.threads import once_inside


def fail(error):
    def raiser():
        raise error

    return raiser


def test_streams_run_apart_from_the_caller_and_each_other(hold):
    stalled, other = npu.Stream(), npu.Stream()
    release = hold(stalled)
    host = np.arange(3)
    with npu.stream(stalled):
        late = npu.tensor(host) + 1
    host[:] = 0
    with npu.stream(other):
        assert (npu.ones(1) * 4).item() == 4
    assert (stalled.query(), other.query()) == (False, True)
    once_inside(queues.wait, release)
    assert np.from_dlpack(late).tolist() == [1, 2, 3]


def test_the_default_stream_runs_in_the_caller():
    seen = []
    npu.default_stream().launch_host_func(lambda: seen.append(threading.current_thread()))
    assert seen == [threading.current_thread()]


def test_with_stream_sets_and_restores_stream_and_device():
    stream = npu.Stream(device=2)
    with npu.stream(stream), npu.stream(None):
        assert (npu.current_stream(), npu.current_device()) == (stream, 2)
        assert npu.current_stream(0) == npu.default_stream(0)
        assert (external.is_deferred(), external.is_deferred(0)) == (True, False)
    assert (npu.current_stream(2), npu.current_device()) == (npu.default_stream(2), 0)


def test_streams_come_from_pools():
    assert len({npu.Stream(priority=p) for p in (0, -1) for _ in range(100)}) == 64


@pytest.mark.parametrize("waiter", [npu.Stream, npu.default_stream])
def test_a_wait_covers_earlier_work_only_and_does_not_block(hold, waiter):
    producer, consumer, order = npu.Stream(), waiter(), []
    release = hold(producer)
    producer.launch_host_func(lambda: order.append("produced"))
    event = producer.record_event()
    hold(producer)
    consumer.wait_event(event)
    assert not event.query()
    assert not consumer.query()
    once_inside(queues.wait, release)
    consumer.launch_host_func(lambda: order.append("consumed"))
    consumer.synchronize()
    assert order == ["produced", "consumed"]
    assert (event.query(), producer.query()) == (True, False)


def test_waits_pass_through_the_default_stream(hold):
    first, last = npu.Stream(), npu.Stream()
    release = hold(first)
    npu.default_stream().wait_stream(first)
    last.wait_stream(npu.default_stream())
    assert not last.query()
    release()
    last.synchronize()


def test_event_timing():
    stream, start, end = npu.Stream(), npu.Event(enable_timing=True), npu.Event(enable_timing=True)
    assert start.query()
    with pytest.raises(ccl.UsageError, match="finished"):
        start.elapsed_time(end)
    start.record(stream)
    stream.launch_host_func(lambda: time.sleep(0.02))
    stream.record_event(end).synchronize()
    assert start.elapsed_time(end) >= 20
    with pytest.raises(ccl.UsageError, match="enable_timing"):
        start.elapsed_time(stream.record_event())


def test_an_error_surfaces_once_at_the_next_synchronisation_that_covers_it():
    stream, follower, ran = npu.Stream(), npu.Stream(), []
    before = stream.record_event()
    stream.launch_host_func(fail(ccl.RankLostError("gone", [3])))
    stream.launch_host_func(fail(KeyError("second")))
    stream.launch_host_func(lambda: ran.append(True))
    before.synchronize()
    follower.synchronize()
    follower.wait_stream(stream)
    with pytest.raises(ccl.RankLostError) as caught:
        follower.synchronize()
    assert (caught.value.ranks, ran) == ((3,), [True])
    assert "test_streams.py" in caught.value.__notes__[0]
    assert "second" in caught.value.__notes__[1]
    npu.synchronize()


def test_a_job_does_not_count_as_run_until_its_error_is_on_record(monkeypatch):
    """Or a synchronisation in between would miss the error."""
    had_run = []

    class Watched(set):
        def add(self, queue):
            had_run.append(queue.has_run(1))
            super().add(queue)

    monkeypatch.setattr(queues, "_failed_queues", Watched())
    (stream := npu.Stream()).launch_host_func(fail(KeyError()))
    with pytest.raises(KeyError):
        stream.synchronize()
    assert had_run == [False]


def test_ctrl_c_at_any_point_of_a_wait_leaves_the_stream_working(hold):
    def interrupt(frame, event, _):
        nonlocal n_left
        if event in ("call", "return") and (n_left := n_left - 1) < 0:
            raise KeyboardInterrupt

    npu.set_option("op_timeout", 0.01)
    release = hold(stream := npu.Stream())
    for n_passed in itertools.count():
        n_left = n_passed
        with pytest.raises((KeyboardInterrupt, ccl.WaitTimeoutError)):
            try:
                sys.setprofile(interrupt)
                stream.synchronize()
            finally:
                sys.setprofile(None)
        if n_left >= 0:
            break
    npu.set_option("op_timeout", 5)
    stream.launch_host_func((ran := threading.Event()).set)
    release()
    assert ran.wait(5)


def test_an_operators_error_surfaces_on_the_way_to_the_host():
    with npu.stream(npu.Stream()):
        result = npu.tensor([2]) ** -1
    with pytest.raises(ValueError, match="negative"):
        result.numpy()


def test_an_error_that_nobody_saw_is_reported_at_exit():
    script = (
        "import ccl.npu as npu\ns = npu.Stream()\ns.launch_host_func(lambda: 1 / 0)\n"
        "while not s.query(): pass"
    )
    result = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    assert "never synchronised: ZeroDivisionError" in result.stderr


def test_the_timeout_ends_a_stuck_wait_and_names_the_job(hold):
    stream = npu.Stream()
    npu.set_option("op_timeout", 0.05)
    release = hold(stream)
    with pytest.raises(ccl.WaitTimeoutError, match=r"stream 1 .*host function.*conftest.py"):
        npu.synchronize()
    npu.set_option("op_timeout", 30)
    release()
    npu.synchronize()


def test_a_stream_cannot_wait_for_itself():
    stream = npu.Stream()
    stream.launch_host_func(stream.synchronize)
    with pytest.raises(ccl.UsageError, match="cannot wait"):
        stream.synchronize()


def test_a_thread_that_ends_on_a_side_stream_hinders_nobody():
    npu.ones(1)
    hindrances, seen = external.tensor_layout()[0], []
    thread = threading.Thread(
        target=lambda: (npu.set_stream(npu.Stream()), seen.extend(hindrances))
    )
    thread.start()
    thread.join()
    assert len(seen) == 1 and not hindrances


def test_a_call_cannot_simply_run_whenever_something_must_come_first(hold):
    t, stream = npu.ones(1), npu.Stream()
    blockers = external.tensor_layout()[0]
    assert not blockers
    with npu.stream(stream):
        assert blockers
    npu.current_stream().wait_stream(stream)
    assert blockers
    t + 1
    assert not blockers
    npu.set_option("overflow_mode", "saturation")
    assert blockers


@pytest.mark.parametrize("replayer", [npu.default_stream, npu.Stream])
def test_a_graph_records_without_running_and_replays_in_place(replayer):
    x, count, graph = npu.tensor([1.0, 2.0]), npu.zeros(1), npu.Graph()
    with npu.graph(graph):
        assert npu.is_current_stream_capturing()
        y = (x * 2 + 1) * npu.tensor([1.0, -1.0])
        noise = npu.rand(4)
        count += 1
    assert count.item() == 0
    draws = set()
    with npu.stream(replayer()):
        for value in (3, 4):
            x.copy_([value, 0])
            graph.replay()
            bystanders = [npu.zeros(2, float) for _ in range(8)]
            assert y.tolist() == [2 * value + 1, -1]
            draws.add(noise.numpy().tobytes())
            graph.replay()
            assert not any(t.numpy().any() for t in bystanders)
    assert (count.item(), len(draws)) == (4, 2)


def test_a_graph_keeps_its_memory_until_it_is_reset():
    x, graph = npu.full(4, 3.0), npu.Graph()
    with npu.graph(graph):
        y = x * x
    del x
    npu.empty_cache()
    npu.zeros(4)
    graph.replay()
    assert y.tolist() == [9] * 4
    del y
    graph.reset()
    npu.empty_cache()
    assert npu.memory_reserved() == 0


def test_graphs_can_share_a_pool():
    x, first, second = npu.ones(4), npu.Graph(), npu.Graph()
    with npu.graph(first):
        address = (x + 1).data_ptr()
    with npu.graph(second, pool=first.pool()):
        assert (x + 2).data_ptr() == address


def test_another_stream_joins_a_capture_by_waiting_for_it():
    x, side, graph = npu.ones(1), npu.Stream(), npu.Graph()
    with npu.graph(graph):
        x += 1
        side.wait_stream(npu.current_stream())
        with npu.stream(side):
            x *= 10
        npu.current_stream().wait_stream(side)
    side.synchronize()
    assert x.item() == 1
    graph.replay()
    assert x.item() == 20


def test_misuse_of_graphs():
    x, graph = npu.ones(1), npu.Graph()
    with pytest.raises(ccl.UsageError, match="default stream"):
        graph.capture_begin()
    with pytest.raises(ccl.UsageError, match="while capturing"), npu.graph(graph):
        x.numpy()
    with pytest.raises(ccl.UsageError, match="no finished capture"):
        graph.replay()
    with npu.graph(graph), npu.stream(npu.default_stream()):
        with pytest.raises(ccl.UsageError, match="missing from the graph"):
            x += 1
        assert external.tensor_layout()[0]
    with pytest.raises(ccl.UsageError, match="reset"), npu.graph(graph):
        pass
