"""What `close` does to the receives that it finds."""

import numpy as np
import pytest

import ccl
from support.faults import caught, check, once_stalled, run
from support.processes import wait_until
from support.ranks import values

N_ELEMS = 1 << 21  # Too many to be sent before the receive is made.


def test_a_receive_whose_send_is_queued_is_finished():
    def job(me):
        comm, inbox = me.join(), np.zeros(N_ELEMS, np.float32)
        comm.recv(inbox, 0, async_op=True)
        comm.send(values(0, N_ELEMS), 0, async_op=True)
        comm.close()
        assert np.array_equal(inbox, values(0, N_ELEMS))

    run(job, 1)


def test_a_receive_that_is_about_to_be_cancelled_fails_nobody():
    def job(me):
        comm = me.join()
        if me.rank == 0:
            work = comm.recv(np.zeros(1), 1, async_op=True)
            comm.send(values(0, N_ELEMS), 2, async_op=True)
            once_stalled(
                comm, lambda: wait_until(lambda: comm.state == "closed") and me.post("closing")
            )
            comm.close()
            return work.wait()
        me.expect("closing")
        if me.rank == 2:  # It keeps rank 0 in `close` until that has heard of rank 1's leaving.
            wait_until(lambda: 1 in comm._core.parts.peers.left)
            comm._core.life.abort.wait(0.3)
            comm.recv(np.zeros(N_ELEMS, np.float32), 0)
        return comm.close()

    assert run(job, 3) == [None] * 3


@pytest.mark.parametrize("receive", ["recv", "recv_object"])
def test_a_blocking_receive_that_another_thread_cancels_is_no_success(receive):
    def job(me):
        comm = me.join()
        if me.rank:
            return me.meet()
        closer = once_stalled(comm, comm.close)
        error = (
            caught(comm.recv, np.zeros(2), 1) if receive == "recv" else caught(comm.recv_object, 1)
        )
        closer.join()
        me.meet()
        return error

    check(run(job, 2)[0], ccl.UsageError, [], f"was closed while rank 0 was in {receive}(")
