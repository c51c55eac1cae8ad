"""One use of each call that waits, for tests of what all must do alike. They suit 3 ranks."""

import numpy as np

import ccl
from support.ranks import PLACEMENTS


def _x(n_rows=6):
    return np.arange(float(n_rows))


def _grouped(comm):
    with ccl.group():
        comm.all_reduce(_x())
        comm.all_gather(_x())


COLLECTIVES = {
    "all_reduce": lambda comm: comm.all_reduce(_x()),
    "reduce": lambda comm: comm.reduce(_x()),
    "scan": lambda comm: comm.scan(_x()),
    "broadcast": lambda comm: comm.broadcast(_x()),
    "all_gather": lambda comm: comm.all_gather(_x()),
    "all_gather ragged": lambda comm: comm.all_gather(_x(comm.rank), counts="auto"),
    "gather": lambda comm: comm.gather(_x()),
    "reduce_scatter": lambda comm: comm.reduce_scatter(_x()),
    "scatter": lambda comm: comm.scatter(None if comm.rank else _x()),
    "all_to_all": lambda comm: comm.all_to_all(_x()),
    "all_to_all ragged": lambda comm: comm.all_to_all(_x(), send_counts=[1, 2, 3]),
    "barrier": lambda comm: comm.barrier(),
    "broadcast_object": lambda comm: comm.broadcast_object("text"),
    "all_gather_object": lambda comm: comm.all_gather_object("text"),
    "gather_object": lambda comm: comm.gather_object("text"),
    "scatter_object": lambda comm: comm.scatter_object("abc"),
    "all_to_all_object": lambda comm: comm.all_to_all_object("abc"),
    "split": lambda comm: comm.split(0),
    "all_reduce async": lambda comm: comm.all_reduce(_x(), async_op=True).wait(),
    "all_reduce grouped": _grouped,
}
"""The first word of a name is the call's."""

MESSAGES = {
    "send": lambda comm: comm.send(_x(1 << 17), 2),
    "recv": lambda comm: comm.recv(_x(), 2),
    "recv from any": lambda comm: comm.recv(_x(), ccl.ANY),
    "recv in wait_any": lambda comm: _first_of([comm.recv(_x(), 2, async_op=True)]),
    "sendrecv": lambda comm: comm.sendrecv(_x(), 2, _x(), 2),
    "send_object": lambda comm: comm.send_object(bytes(1 << 20), 2),
    "recv_object": lambda comm: comm.recv_object(2),
    "recv_array of any tag": lambda comm: comm.recv_array(2, tag=ccl.ANY),
    "send synchronous": lambda comm: comm.send(_x(), 2, synchronous=True),
}
"""These wait for rank 2."""


def _first_of(works):
    return works[ccl.wait_any(works)].wait()


def share_of(calls, placement):
    """Every third call, so that a test on all placements makes each call once."""
    return dict(list(calls.items())[PLACEMENTS.index(placement) :: len(PLACEMENTS)])


def then_barrier(call, comm):
    """A rank may finish its part of a call without some other rank, but not a barrier too."""
    call(comm)
    comm.barrier()
