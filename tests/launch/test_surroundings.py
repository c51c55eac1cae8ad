"""What a command inherits from its parent, and what its system lacks."""

import errno
import functools
import os
import signal
import sys

import pytest

import ccl
from support.launching import CCL_RUN, run, shell
from support.seccomp import SYSTEM_CALLS, forbid

PYTHON = sys.executable, "-P"
CCL = *PYTHON, "-m", "ccl"
SUM = "import ccl; c = ccl.init(); print(c.all_reduce(c.rank + 1))"
SPAWN = "import ccl; print(ccl.spawn(lambda c: c.all_reduce(c.rank + 1), 2))"
BENCH = *CCL, "bench", "--ranks", 2, "-b", "1M", "-e", "1M", "-n", 1


def ignore_children():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)


@pytest.mark.parametrize(("ending", "status"), [("exit 3", 3), ("kill -9 $$", 137), ("true", 0)])
def test_statuses_with_sigchld_ignored(ending, status):
    assert run(*CCL_RUN, "-n", 2, *shell(ending), preexec_fn=ignore_children).status == status


def test_spawn_with_sigchld_ignored():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert ccl.spawn(lambda comm: comm.all_reduce(comm.rank + 1), 2) == [3, 3]
        with pytest.raises(ccl.RankLostError, match="this process ignores SIGCHLD"):
            ccl.spawn(lambda comm: os._exit(3), 1)
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_blocked_signals_still_end_a_job():
    block = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM])
    result = run(*CCL_RUN, *shell("kill $PPID; exec sleep 1000"), preexec_fn=block)
    assert result.status == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("first", "last"),
    [(0, 1), (2, 2), *(pytest.param(n, n, marks=pytest.mark.slow) for n in (0, 1))],
)
def test_closed_standard_streams(first, last):
    close = functools.partial(os.closerange, first, last + 1)
    for command, status in [
        ((*CCL_RUN, "-n", 2, *shell("echo out; echo err >&2; exit 5")), 5),
        (BENCH, 0),
        ((*CCL, "topo", "--no-such-flag"), 2),
        ((*PYTHON, "-c", SPAWN), 0),
    ]:
        result = run(*command, preexec_fn=close)
        assert result.status == status and "Traceback" not in result.err, (command, result)


def without(names, *command):
    def forbid_all():
        for name in sorted(names, key="prctl".__eq__):  # Forbidding takes prctl.
            forbid(name, errno.ENOSYS)

    return run(*command, preexec_fn=forbid_all)


# Without memfd_create some of the others would never be called, so it is missing by itself.
OTHER_CALLS = [name for name in SYSTEM_CALLS if name != "memfd_create"]
EACH_ALONE = [pytest.param([name], marks=pytest.mark.slow) for name in OTHER_CALLS]


@pytest.mark.parametrize("names", [["memfd_create"], OTHER_CALLS, *EACH_ALONE], ids=" ".join)
def test_missing_system_calls(names):
    job = without(names, *CCL_RUN, "-n", 2, "--no-python", *PYTHON, "-c", SUM)
    assert (job.status, job.lines) == (0, ["[0] 3", "[1] 3"]), job.err
    assert without(names, *CCL_RUN, *shell("exit 7")).status == 7
    assert (bench := without(names, *BENCH)).status == 0, bench.err  # It uses `ccl.spawn`.


@pytest.mark.parametrize("names", [["memfd_create"], *EACH_ALONE], ids=" ".join)
def test_the_doctor_with_a_missing_system_call(names):
    doctor = without(names, *CCL, "doctor")
    assert doctor.status == 0 or "Allow memfd_create" in doctor.out, doctor
    assert "Traceback" not in doctor.err
