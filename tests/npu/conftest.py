import threading

import pytest

from ccl import npu
from ccl.npu import elementwise, queues, tiling
from ccl.npu.runtime import runtime


@pytest.fixture(autouse=True)
def fresh_runtime(monkeypatch):
    """Each test meets a runtime that has not started, and leaves one for other folders' tests."""
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    _reset()
    yield
    for device in runtime.devices:
        queues.wait(device.mark(), 30)
    _reset()


def _reset():
    queues.fast_path_blockers.clear()
    runtime.__init__()
    queues._failed_queues.clear()
    tiling._table.clear()
    tiling._loaded.clear()
    elementwise._compile.cache_clear()


@pytest.fixture
def hold(fresh_runtime):
    """`hold(stream)` stalls the stream until the function that it returns is called."""
    gates = []

    def stall(stream):
        gates.append(gate := threading.Event())
        stream.launch_host_func(gate.wait)
        return gate.set

    yield stall
    for gate in gates:
        gate.set()


@pytest.fixture
def checked(monkeypatch, fresh_runtime):
    monkeypatch.setenv("CCL_NPU_CHECK", "1")
    npu.init()
