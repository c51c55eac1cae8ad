"""Ranks that only check in: as threads, or as processes that run this file."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import Future

from ccl.abort import AbortFlag
from ccl.bootstrap import checkin, registry
from ccl.bootstrap.checkin import check_in
from ccl.bootstrap.environment import discover
from ccl.bootstrap.ids import get_unique_id
from ccl.bootstrap.unique_id import UniqueId
from ccl.errors import Error

DEADLINE_S = 30


class ThreadRank(Future):
    """Checks in from a thread. Its result is the table."""

    def __init__(self, uid, rank, nranks, *, agreed=None, timeout_s=DEADLINE_S, make_entry=None):
        super().__init__()
        self.abort = AbortFlag()
        make_entry = make_entry or (lambda ip: {"rank": rank, "ip": ip})
        arguments = uid, rank, nranks, make_entry, agreed or {}, timeout_s, self.abort
        self.thread = threading.Thread(target=self._run, args=arguments, daemon=True)
        self.thread.start()

    def _run(self, *arguments):
        try:
            self.set_result(list(check_in(*arguments)))
        except BaseException as error:
            self.set_exception(error)

    def table(self):
        self.thread.join(DEADLINE_S)
        return self.result(0)

    def failure(self, kind):
        self.thread.join(DEADLINE_S)
        error = self.exception(0)
        assert type(error) is kind, repr(error)
        return error


def meet(uid, nranks):
    """The table, after checking that all ranks got the same one."""
    first, *others = [rank.table() for rank in [ThreadRank(uid, r, nranks) for r in range(nranks)]]
    assert all(table == first for table in others)
    assert [entry["rank"] for entry in first] == list(range(nranks))
    return first


class ProcessRank(subprocess.Popen):
    """Runs `main` with the options, and reads its reports."""

    def __init__(self, env=None, prefix=(), **options):
        super().__init__(
            [*prefix, sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | (env or {}),
            text=True,
        )
        self.stdin.write(json.dumps(options) + "\n")
        self.stdin.flush()

    def report(self):
        return json.loads(self.stdout.readline())

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)


def report(value):
    print(json.dumps(value), flush=True)


def report_when_waiting(fork):
    """Say "waiting" once the root has answered this rank; perhaps leave a forked child first."""

    class Handler(logging.Handler):
        def emit(self, record):
            if "to check in" not in record.getMessage():
                return
            logging.getLogger("ccl").handlers = [logging.NullHandler()]
            if fork and os.fork() == 0:
                os.read(0, 1)  # Lives until the test lets go of its parent.
                os._exit(0)
            report("waiting")

    checkin.FIRST_WARNING_S = 0.01
    logging.getLogger("ccl").addHandler(Handler())


def main(
    uid=None,
    rank=None,
    nranks=None,
    announce=False,
    fork=False,
    entry_bytes=0,
    rounds=1,
    late_comer_s=None,
):
    if late_comer_s:
        registry.LATE_COMER_S = late_comer_s
    if announce:
        report_when_waiting(fork)
    if uid == "make":
        uid = get_unique_id()
        report(str(uid))
        if rank is None:
            os.read(0, 1)
            return
    for _ in range(rounds):
        place = (rank, nranks, UniqueId(uid)) if uid else discover()
        entry = {"rank": place[0], "pad": "x" * entry_bytes}
        try:
            table = check_in(
                place[2],
                *place[:2],
                lambda ip, e=entry: e | {"ip": ip},
                {},
                DEADLINE_S,
                AbortFlag(),
            )
            report([[entry["rank"], entry["ip"]] for entry in table])
        except Error as error:
            report(f"{type(error).__name__}: {error}")
    if entry_bytes:
        os._exit(0)  # At once, with no chance to flush.


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        main(**json.loads(sys.stdin.readline()))
