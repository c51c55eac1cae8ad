"""The end of a program that never closes its communicator."""

import pytest

from support.launching import CCL_RUN, run, write_script


def run_job(folder, text):
    result = run(*CCL_RUN, "-n", 2, write_script(folder, text))
    assert (result.status, result.err) == (0, ""), result.err
    return result.lines


def test_a_handler_from_before_the_import_can_communicate(tmp_path):
    text = """
        import atexit
        atexit.register(lambda: print(comm.all_reduce(comm.rank + 1)))
        import multiprocessing, ccl
        manager = multiprocessing.get_context("fork").Manager()
        comm = ccl.init()
    """
    assert run_job(tmp_path, text) == ["[0] 3", "[1] 3"]


def test_the_same_through_torch(tmp_path):
    pytest.importorskip("torch")
    text = """
        import atexit

        @atexit.register
        def report():
            dist.all_reduce(x := torch.tensor(dist.get_rank() + 1), async_op=True).wait()
            print(x.item())

        import torch, torch.distributed as dist
        dist.init_process_group("ccl")
    """
    assert run_job(tmp_path, text) == ["[0] 3", "[1] 3"]


def test_daemon_threads_end_quietly(tmp_path):
    text = """
        import threading, time, numpy as np, ccl
        from ccl.engine._engine import blocked_threads
        comm = ccl.init()
        threading.Thread(target=comm.recv, args=(np.zeros(1), ccl.ANY), daemon=True).start()
        threading.Thread(target=comm.recv_object, args=[1 - comm.rank], daemon=True).start()
        while len(blocked_threads()) < 2:
            time.sleep(0.001)
        comm.barrier()
    """
    assert run_job(tmp_path, text) == []
