"""Ctrl-C on entry to each Python function in turn, in every call that makes or ends something.

Each time the peer must hear of it, another communicator must go on, and nothing may be left. The
quick form takes every ninth point, and the slow one all.
"""

import contextlib
import functools
import gc
import io
import itertools
import logging
import math
import sys

import numpy as np
import pytest

import ccl
from ccl.bootstrap import checkin
from ccl.bootstrap.control.descriptors import Descriptor
from ccl.comm.core import live_cores
from support.faults import caught, holdings, run, settle_at

CONFIG = ccl.Config(timeout=20, init_timeout=20)
VICTIM = 0
_FIRST_POINT = 2  # The first is the entry of the call itself, which is no part of it.


def interrupted(call, point):
    """Make the call, and give its result and where it was interrupted, if it got that far."""
    entries, places = itertools.count(1), []

    def on_event(frame, event, _):
        # Python ignores an interrupt in a finalizer, and closing a generator is one too.
        may_finalize = (
            frame.f_code is Descriptor.__del__.__code__ or frame.f_code.co_name == "<genexpr>"
        )
        if event == "call" and not may_finalize and next(entries) == point:
            places.append(f"{frame.f_code.co_qualname} from {frame.f_back.f_code.co_qualname}")
            raise KeyboardInterrupt

    gc.disable()  # It would run other finalizers.
    try:
        sys.setprofile(on_event)
        return call(), None
    except KeyboardInterrupt:
        return None, places[0]
    finally:
        sys.setprofile(None)
        gc.enable()


# Each gives the call, for a fresh parent. `others` gets whatever else has to be closed.


def init(world, parent, others):
    unique_id = world.broadcast_object(world.rank and ccl.get_unique_id(), 1)
    return functools.partial(ccl.comm_init_rank, 2, unique_id, world.rank, CONFIG)


def split(world, parent, others, color="a color"):
    return functools.partial(parent.split, color)


def split_without_blocking(world, parent, others):
    return functools.partial(parent.split, 0, config=ccl.Config(blocking=False, timeout=20))


def split_in_a_group(world, parent, others):
    def call():
        with group:
            others.append(parent.split(0))

    group = ccl.group()
    return call if world.rank == VICTIM else split(world, parent, others, 0)


def subgroup(world, parent, others):
    return functools.partial(parent.subgroup, iter([1, 0]))


def shrink(world, parent, others):
    return functools.partial(parent.shrink, [])


def grow(world, parent, others):
    unique_id = ccl.get_unique_id() if world.rank != VICTIM else None
    if unique_id:
        others.append(ccl.comm_init_rank(3, unique_id, 2, ccl.Config(blocking=False)))
    return functools.partial(parent.grow, 3, unique_id)


def window(world, parent, others):
    return functools.partial(parent.window, 1, int)


def first_collective(world, parent, others):
    return functools.partial(parent.all_reduce, np.ones(3))


def first_message(world, parent, others):
    def answer():  # It does not send first, which would open the victim's link for it.
        parent.recv(x := np.ones(3), VICTIM)
        parent.send(x, VICTIM)

    ask = functools.partial(parent.sendrecv, np.ones(3), 1, np.ones(3), 1)
    return ask if world.rank == VICTIM else answer


def close(world, parent, others):
    parent.barrier()
    world.barrier()
    return parent.close if world.rank == VICTIM else parent.barrier


def leave_with(world, parent, others):
    call = close(world, parent, others)
    return functools.partial(parent.__exit__, None, None, None) if world.rank == VICTIM else call


def close_after_messages(world, parent, others):
    first_message(world, parent, others)()
    return close(world, parent, others)


def try_point(world, set_up, point):
    """Where the victim was interrupted; None if the call has fewer points."""
    parent, others, place, error = world.split(0), [], None, None
    call = set_up(world, parent, others)
    if world.rank == VICTIM:
        result, place = interrupted(call, point)
        others += [result] if isinstance(result, ccl.Communicator) else []
        for comm in [parent, *others] if not place else ():
            comm.abort("there is no such point")
    else:

        def call_and_use():
            if isinstance(result := call(), ccl.Communicator):
                others.append(result)
                result.barrier()
            parent.barrier()

        error = caught(call_and_use)
    # The victim closes nothing until the peer has heard.
    place, error = world.broadcast_object(place, VICTIM), world.broadcast_object(error, 1)
    assert type(error) in (ccl.AbortedError, ccl.RankLostError), f"point {point}, {place}: {error}"
    for comm in [*others, parent]:
        with contextlib.suppress(ccl.Error):
            comm.close()
    assert len(live_cores()) == 1, f"point {point}, {place}"
    return place


def try_points(me, set_up, stride):
    world, ignored = me.join(timeout=40), []
    sys.unraisablehook = ignored.append
    checkin._GOODBYE_S = checkin.WITHDRAW_S = 30  # For a root that is short of CPU.
    logger = logging.getLogger("ccl")  # Its handlers take locks, in the caller's thread too.
    logger.addHandler(logging.StreamHandler(io.StringIO()))
    logger.setLevel(logging.INFO if set_up in (subgroup, first_message) else logging.WARNING)
    world.barrier(async_op=True).wait()  # These two start what the process keeps.
    try_point(world, set_up, 0)
    held = *holdings()[:2], math.inf  # Its connections map more queues as they need them.
    points = itertools.count(_FIRST_POINT + (set_up is split_in_a_group), stride)
    places = list(iter(lambda: try_point(world, set_up, next(points)), None))
    settle_at(held)
    world.close()
    assert not ignored
    return len(places), me.warnings


CALLS = [init, split, split_without_blocking, split_in_a_group, subgroup, shrink, grow]
CALLS += [first_collective, first_message, close, leave_with, close_after_messages]
CALLS += [window]


@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("set_up", CALLS)
@pytest.mark.timeout(300)
def test_at_each_function_entry(set_up, stride):
    placement = ["shm", "tcp"][CALLS.index(set_up) % 2]
    for n_points, warnings in run(
        try_points, 2, set_up, stride, placement=placement, deadline_s=290
    ):
        assert n_points * stride > 9
        assert not warnings
