"""A contender's ranks, kept asleep until they are asked to time a cell."""

import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

from contenders import command

DEADLINE_S = 300


class Job:
    def __init__(self, contender, setting):
        self._contender = contender
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._ranks = []
        argv, env = command(contender, setting, Path(__file__).with_name("cells.py"))
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/requests")
            listener.listen()
            self._launcher = subprocess.Popen(
                [*map(str, argv), listener.getsockname()],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
            )
            for _ in range(setting.nranks):
                self._await(listener)
                self._ranks.append(Connection(listener.accept()[0].detach()))

    def ask(self, request):
        """Every rank answers the same."""
        for rank in self._ranks:
            rank.send(request)
        try:
            return [self._await(rank).recv() for rank in self._ranks][0]  # noqa: RUF015
        except EOFError:
            self._fail("lost a rank")

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if error_type:
            self._launcher.terminate()
        else:
            for rank in self._ranks:
                rank.send(None)
        self._launcher.wait(DEADLINE_S)
        self._output.close()

    def _await(self, source):
        deadline = time.monotonic() + DEADLINE_S
        while not wait([source], timeout=1):
            if self._launcher.poll() is not None:
                self._fail("ended")
            if time.monotonic() > deadline:
                self._fail(f"gave no answer in {DEADLINE_S} s")
        return source

    def _fail(self, how):
        self._launcher.terminate()
        self._launcher.wait(DEADLINE_S)
        self._output.seek(0)
        sys.exit(f"{self._contender} {how}:\n{self._output.read()}")
