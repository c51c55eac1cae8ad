"""Ranks as threads of the test's own process, for where processes would add nothing."""

import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import ccl
from support.processes import wait_until

CALL_DEADLINE_S = 60


def config(**fields):
    """Settings under which a stuck call fails before its test's deadline."""
    return ccl.Config(**{"timeout": CALL_DEADLINE_S, "init_timeout": CALL_DEADLINE_S} | fields)


def each(function, comms, *args):
    """`function(comm, *args)` on a thread for each rank. The first failure is raised."""
    failures = []

    def run_rank(comm):
        try:
            return function(comm, *args)
        except BaseException as error:
            failures.append(error)
            comm.abort(f"{threading.current_thread().name} failed")

    with ThreadPoolExecutor(len(comms)) as pool:
        results = list(pool.map(run_rank, comms))
    if failures:
        raise failures[0]
    return results


def on_threads(function, nranks, *args, **fields):
    """`each`, on a new communicator with those settings, which is closed afterwards."""
    comms = ccl.comm_init_all(nranks, config(**fields))
    try:
        return each(function, comms, *args)
    finally:
        each(lambda comm: comm.close(), comms)


def as_ranks(*sizes, **fields):
    """Make a test of a function of one rank, to be run on communicators of each of these sizes."""

    def decorate(function):
        def test():
            for nranks in sizes:
                on_threads(function, nranks, **fields)

        return test

    return decorate


def once_inside(function, action):
    """Act from another thread, as soon as this one is inside that function, where it will block."""
    caller = threading.get_ident()

    def is_inside():
        frames = traceback.walk_stack(sys._current_frames()[caller])
        return any(frame.f_code is function.__code__ for frame, _ in frames)

    threading.Thread(target=lambda: (wait_until(is_inside), action()), daemon=True).start()
