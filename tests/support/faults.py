"""Ranks with no launcher: real processes that nobody watches, forked from a warm server.

They talk outside ccl through a folder, which works on when ranks are killed or stopped.
"""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest

import ccl
from ccl.launch import shipping
from support.processes import state
from support.ranks import placement_env

DEADLINE_S = 90
KILLED = "killed"
"""The outcome of a rank that SIGKILL ended."""

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["pytest", "numpy.random", "ccl.comm.create", "ccl.launch.shipping"])


def until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.003)
    return value


class Rank:
    """A process's place in the job."""

    def __init__(self, rank, size, folder):
        self.rank, self.size, self.folder = rank, size, folder
        self.address = None  # Where rank 0's root listens.
        self.warnings = []
        self._n_rounds = 0

    def post(self, name, value=None):
        draft = self.folder / f"draft-{self.rank}-{threading.get_ident()}"
        draft.write_bytes(pickle.dumps(value))
        draft.rename(self.folder / name)

    def expect(self, name):
        until((self.folder / name).exists)
        return pickle.loads((self.folder / name).read_bytes())

    def meet(self, value=None):
        """Every rank's value, once all have come."""
        self._n_rounds += 1
        self.post(f"round-{self._n_rounds}-{self.rank}", value)
        return [self.expect(f"round-{self._n_rounds}-{rank}") for rank in range(self.size)]

    def new_id(self):
        return self.meet(ccl.get_unique_id(self.address) if self.rank == 0 else None)[0]

    def join(self, **config):
        """A new communicator, once it is ready on every rank."""
        comm = ccl.comm_init_rank(self.size, self.new_id(), self.rank, ccl.Config(**config))
        self.meet()
        return comm

    def signal(self, rank, number):
        pid = self.expect(f"pid-{rank}")
        os.kill(pid, number)
        if number == signal.SIGSTOP:
            until(lambda: state(pid) == "T")

    def outlive(self, rank):
        pid = self.expect(f"pid-{rank}")
        until(lambda: state(pid) == "Z")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def caught(call, *args, **options):
    """What the call raises, or None."""
    try:
        call(*args, **options)
    except (ccl.Error, KeyboardInterrupt) as error:
        return error
    return None


def once_stalled(comm, action):
    """Act from another thread, when this rank has been waiting for a while."""

    def watch():
        until(lambda: comm._core.parts.monitor.stalls.live() or comm._core.life.abort.error)
        action()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    return thread


def holdings():
    """Descriptors, threads, and mappings but for the allocator's and threads' own."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    n_mappings = sum(len(line.split()) > 5 for line in lines)
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), n_mappings


def settle_at(expected):
    """A thread is listed, and the root keeps a connection, for a moment after the end."""
    deadline = time.monotonic() + 20
    while any(np.greater(holdings(), expected)) and time.monotonic() < deadline:
        time.sleep(0.01)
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


def run(function, size, *args, placement="shm", deadline_s=DEADLINE_S):
    """The results of `function(Rank, *args)` in `size` processes. An exception fails the test."""
    call, shipped = shipping.pack_call((function, args))
    with tempfile.TemporaryDirectory(prefix="ccl-test-") as name:
        folder = Path(name)
        processes = [
            _server.Process(target=_main, args=(Rank(rank, size, folder), os.environ | env, call))
            for rank, env in enumerate(placement_env(placement, size))
        ]
        try:
            for process in processes:
                process.start()
            _wait_for(processes, folder, time.monotonic() + deadline_s)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        return [_outcome(folder / f"result-{r}", p, shipped) for r, p in enumerate(processes)]


def _wait_for(processes, folder, deadline):
    while True:
        alive = [rank for rank, process in enumerate(processes) if process.is_alive()]
        if failure := next(folder.glob("failure-*"), None):
            pytest.fail(f"{failure.name}: {pickle.loads(failure.read_bytes())}", pytrace=False)
        if not alive:
            return
        assert time.monotonic() < deadline, f"ranks {alive} hang"
        time.sleep(0.01)


def _outcome(path, process, shipped):
    if process.exitcode == -signal.SIGKILL:
        return KILLED
    assert process.exitcode == 0
    return shipping.unpack_reply(path.read_bytes(), shipped)


def _main(me, environment, call):
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: me.warnings.append(handler.format(record))
    logging.getLogger("ccl").addHandler(handler)
    me.post(f"pid-{me.rank}", os.getpid())
    shipped = []
    try:
        function, args = shipping.unpack_call(call, shipped)
        reply = shipping.pack_reply(function(me, *args), shipped)
        assert not [text for text in me.warnings if "Traceback" in text], me.warnings
        (me.folder / f"result-{me.rank}").write_bytes(reply)
    except BaseException:
        me.post(f"failure-{me.rank}", traceback.format_exc())
        sys.exit(1)
