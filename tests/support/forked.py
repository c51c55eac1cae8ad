"""Ranks as real processes that nobody watches, forked from a server that has made the imports.

They talk outside ccl through a folder, which works on when ranks are killed or stopped. Tests start
them through `support.ranks.run` or `support.faults.run`.
"""

import functools
import logging
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import pytest

import ccl
from ccl.launch import shipping
from support.processes import state, wait_until

KILLED = "killed"
"""The outcome of a rank that SIGKILL ended."""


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
        wait_until((self.folder / name).exists)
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
            wait_until(lambda: state(pid) == "T")

    def outlive(self, rank):
        pid = self.expect(f"pid-{rank}")
        wait_until(lambda: state(pid) == "Z")


def run_forked(function, args, environments, deadline_s):
    """The results of `function(Rank, *args)` in each environment. An exception fails the test."""
    call, shipped = shipping.pack_call((function, args))
    with tempfile.TemporaryDirectory(prefix="ccl-test-") as name:
        folder, size = Path(name), len(environments)
        processes = [
            _server().Process(target=_main, args=(Rank(rank, size, folder), environment, call))
            for rank, environment in enumerate(environments)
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


@functools.cache
def _server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.preload"])
    with pytest.MonkeyPatch.context() as patch:  # The server does not inherit `sys.path`.
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        patch.setenv("PYTHONSAFEPATH", "1")
        multiprocessing.forkserver.ensure_running()
    return context


def _wait_for(processes, folder, deadline):
    while True:
        alive = [rank for rank, process in enumerate(processes) if process.is_alive()]
        if failure := next(folder.glob("failure-*"), None):
            pytest.fail(f"{failure.name}: {pickle.loads(failure.read_bytes())}", pytrace=False)
        if not alive:
            return
        assert time.monotonic() < deadline, f"ranks {alive} hang"
        multiprocessing.connection.wait([processes[rank].sentinel for rank in alive], 0.1)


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
