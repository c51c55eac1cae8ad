import re
import sys
from unittest import mock

import pytest

from ccl import npu
from ccl.npu import external, queues
from support.processes import wait_until

pytestmark = pytest.mark.usefixtures("checked")


@pytest.fixture(params=["stalled", "finished"])
def side(request, hold):
    """A stream, and what to do before the second use: the verdict must not depend on it."""
    stream = npu.Stream()
    if request.param == "stalled":
        hold(stream)
        return stream, lambda: None
    return stream, lambda: queues.wait(stream._queue.mark(), 30)


def next_line():
    return f"test_checker.py:{sys._getframe(1).f_lineno + 1}"


@pytest.mark.parametrize("first_writes", [True, False])
def test_two_streams_with_no_event_between_them(side, first_writes):
    stream, meanwhile = side
    t = npu.ones(4, name="grads")
    with npu.stream(stream):
        first = next_line()
        t.add_(1) if first_writes else t + 1
    meanwhile()
    with pytest.raises(npu.RaceError, match="no event between") as caught:
        second = next_line()
        t + 1 if first_writes else t.add_(1)
    for part in (first, second, f"tensor {t.id} 'grads'"):
        assert part in str(caught.value)


def test_the_default_stream_and_the_host_count_too(side):
    stream, meanwhile = side
    t, u = npu.ones(4), npu.ones(4)
    t += 1
    with npu.stream(stream):
        u += 1
        with pytest.raises(npu.RaceError, match="default stream"):
            t += 1
    meanwhile()
    with pytest.raises(npu.RaceError, match="copy to the host"):
        u.numpy()


@pytest.mark.parametrize(
    "order",
    [
        lambda first, second: second.wait_stream(first),
        lambda first, second: second.wait_event(first.record_event()),
        lambda first, second: (
            (third := npu.Stream()).wait_stream(first),
            second.wait_stream(third),
        ),
        lambda first, second: first.synchronize(),
        lambda first, second: first.record_event().synchronize(),
        lambda first, second: npu.synchronize(),
        lambda first, second: wait_until(first.query),
    ],
)
def test_every_way_of_ordering_is_accepted(order):
    t, streams = npu.zeros(4), [npu.Stream(), npu.default_stream(), npu.Stream()]
    for step in range(6):
        with npu.stream(streams[step % 3]):
            t += 1
        order(streams[step % 3], streams[(step + 1) % 3])
    npu.synchronize()
    assert t.tolist() == [6] * 4


def test_an_event_recorded_too_early_does_not_help():
    t, stream = npu.zeros(4), npu.Stream()
    event = stream.record_event()
    with npu.stream(stream):
        t += 1
    event.synchronize()
    with pytest.raises(npu.RaceError):
        t += 1


def test_shared_reads_and_disjoint_views_are_no_race():
    t, shared = npu.zeros(8, name="flat"), npu.ones(4)
    for start in (0, 1):
        with npu.stream(npu.Stream()):
            t[start::2].add_(shared)
    with pytest.raises(npu.RaceError, match=f"view of tensor {t.id} 'flat'"):
        t[3:4].zero_()


def test_a_buffer_in_flight_is_off_limits_until_it_is_waited_for():
    source, target = npu.ones(4, name="source"), npu.ones(4, name="target")
    progress = mock.Mock(is_void=lambda: False)
    first = next_line()
    flight = external.Flight("all_gather", 0, [source], [target], False, progress)
    flight.finish()
    source + 1
    for touch in (source.zero_, target.numpy, target.sum):
        with pytest.raises(npu.RaceError, match=f"in flight.*all_gather at .*{re.escape(first)}"):
            touch()
    flight.observe()
    source += target


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait_stream"])
def test_memory_reused_while_another_stream_needs_it(side, remedy):
    stream, meanwhile = side
    t = npu.ones(4, name="input")
    label = f"tensor {t.id} 'input'"
    with npu.stream(stream):
        first = next_line()
        t + 1
    if remedy == "record_stream":
        t.record_stream(stream)
    del t
    meanwhile()
    if remedy == "wait_stream":
        npu.current_stream().wait_stream(stream)
    if remedy:
        npu.empty(4)
        return
    with pytest.raises(npu.RaceError, match="memory reused") as caught:
        second = next_line()
        npu.empty(4)
    for part in (first, second, label):
        assert part in str(caught.value)


def test_reused_memory_handed_to_a_stream_that_did_not_wait(side):
    stream, meanwhile = side
    with npu.stream(stream):
        npu.ones(4, name="old")
        new = npu.empty(4)
    meanwhile()
    with pytest.raises(npu.RaceError, match="'old'"):
        new.zero_()


def test_replays_are_checked():
    t, graph = npu.zeros(4), npu.Graph()
    with npu.graph(graph):
        t += t * 2
    with npu.stream(npu.Stream()):
        graph.replay()
        graph.replay()
    with pytest.raises(npu.RaceError):
        graph.replay()
