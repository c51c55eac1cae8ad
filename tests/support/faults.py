"""Jobs whose ranks make their own communicators, and ways to make those fail and to see how."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np

import ccl
from ccl.comm.diagnosis import watchdog
from ccl.comm.diagnosis.survey import Surveyor
from support.forked import KILLED as KILLED
from support.forked import run_forked
from support.processes import DEADLINE_S, wait_until
from support.ranks import JOB_DEADLINE_S, placement_env


def run(function, size, *args, placement="shm", deadline_s=JOB_DEADLINE_S):
    """The results of `function(Rank, *args)` in `size` processes that have no launcher."""
    environments = [os.environ | env for env in placement_env(placement, size)]
    return run_forked(function, args, environments, deadline_s)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def caught(call, *args, **options):
    """What the call raises, or None."""
    try:
        call(*args, **options)
    except (ccl.Error, KeyboardInterrupt) as error:
        return error
    return None


def once_stalled(comm, action, for_s=0):
    """Act from another thread, when this rank has waited for a while, and at least `for_s`."""

    def has_stalled():
        stalls = comm._core.parts.monitor.stalls
        return stalls.live() and (stalls.longest_s() or 0) >= for_s

    def watch():
        wait_until(lambda: has_stalled() or comm._core.life.abort.error)
        action()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    return thread


def await_every_answer():
    """Where no rank is stopped: one that is short of CPU is not to be reported as silent."""
    survey = Surveyor.survey

    def survey_patiently(self, suspects, number, timeout_s, everybody=True):
        return survey(self, suspects, number, DEADLINE_S, everybody)

    Surveyor.survey = survey_patiently


def find_deadlocks_soon():
    watchdog._ASK_AFTER_S, watchdog._CYCLE_AFTER_S = 0.05, 0.4


class WatchdogClock:
    """Takes the place of the clock by which this process's waits time out, and stands still.

    The engine lets no call time out before it is really that old, so timeouts should be tiny.
    """

    def __init__(self, set_attribute=setattr):
        self._now, self._n_readings = time.monotonic() // 1, 0
        set_attribute(watchdog, "time", self)

    def monotonic(self):
        self._n_readings += 1
        return self._now

    def advance(self, seconds, unless=bool):
        """Return once a whole tick has seen the new time, or `unless()`. A rank must wait."""
        self._now += seconds
        enough = self._n_readings + 2
        wait_until(lambda: self._n_readings >= enough or unless())


def holdings():
    """Descriptors, threads, and mappings but for the allocator's and threads' own."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    n_mappings = sum(len(line.split()) > 5 for line in lines)
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), n_mappings


def settle_at(expected):
    """A thread is listed, and the root keeps a connection, for a moment after the end."""
    with contextlib.suppress(AssertionError):  # The one below says more.
        wait_until(lambda: not any(np.greater(holdings(), expected)))
    assert not any(np.greater(holdings(), expected)), f"{holdings()}, after {expected}"


def socket_to(comm, peer, channel):
    """Of the TCP connection that carries this link."""
    return comm._core.links._find((peer, channel))[1].connection._socket


def check(error, kind, ranks=None, *fragments):
    """That the error is of this kind, blames these ranks, and says all of this."""
    print(f"{type(error).__name__}: {error}")
    assert type(error) is kind
    assert ranks is None or list(error.ranks) == ranks
    for fragment in fragments:
        assert fragment in str(error)
