import pickle
import subprocess
import sys

import numpy as np
import pytest

import ccl
from ccl import npu

RECEIVER = """
import pickle, sys
import ccl.npu as npu
t = npu.from_ipc_handle(pickle.load(sys.stdin.buffer))
t *= -1
pickle.dump((t.name, t.storage().received, npu.ipc_handle(t.clone())), sys.stdout.buffer)
sys.stdout.flush()
sys.stdin.read()
"""


def test_memory_is_shared_and_comes_back_even_if_the_receiver_is_killed():
    npu.init()
    t = npu.tensor(np.arange(6))
    view = t[::-2]
    view.name = "odd"
    command = [sys.executable, "-P", "-c", RECEIVER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as receiver:
        pickle.dump(npu.ipc_handle(view), receiver.stdin)
        receiver.stdin.flush()
        name, received, theirs = pickle.load(receiver.stdout)
        assert (name, received, t.tolist()) == ("odd", True, [0, -1, 2, -3, 4, -5])
        borrowed = npu.from_ipc_handle(theirs)
        del t, view
        npu.ipc_collect()
        assert npu.memory_allocated() == 512
        receiver.kill()
    npu.ipc_collect()
    assert npu.memory_allocated() == 0
    assert borrowed.tolist() == [-5, -3, -1]
    with pytest.raises(ccl.UsageError, match="must be alive"):
        npu.from_ipc_handle(theirs)


def test_a_handle_holds_its_memory_until_it_has_been_used_and_dropped():
    handle = npu.ipc_handle(npu.full(4, 7))
    npu.empty_cache()
    npu.zeros(4, int)
    borrowed = npu.from_ipc_handle(handle)
    npu.ipc_collect()
    assert (borrowed.tolist(), npu.memory_allocated()) == ([7] * 4, 512)
    with pytest.raises(ccl.ArgumentError, match="not allocated here"):
        npu.ipc_handle(borrowed)
    del borrowed
    npu.ipc_collect()
    assert npu.memory_allocated() == 0
    with pytest.raises(ccl.UsageError, match="collected"):
        npu.from_ipc_handle(handle)
