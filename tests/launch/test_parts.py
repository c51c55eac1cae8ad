"""The launcher's console, its choice of cores and its verdict, each alone."""

import math
import os
import tty

import pytest

from ccl.launch.console import Lines, Screen
from ccl.launch.cores import divide
from ccl.launch.verdict import Tail, explain, first_cause
from support.launching import CCL_RUN, run, shell, started
from support.namespaces import Network

ERASE = b"\r\x1b[K"


def shown(ends, writes):
    ours, theirs = ends
    if os.isatty(theirs):
        tty.setraw(theirs)
    screen = Screen(theirs, bool)
    ranks = [Lines(screen, f"{rank}:") for rank in range(2)]
    for rank, data in writes:
        ranks[rank].feed(data)
    os.write(theirs, b"\0")
    seen = b""
    while not seen.endswith(b"\0"):
        seen += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    return seen[:-1]


@pytest.mark.parametrize("piece_bytes", [1, 2, 100])
def test_a_file_gets_whole_lines_however_they_are_cut(piece_bytes):
    text = b"a\r\n\n\r10%\r20%\nend"
    pieces = [text[i : i + piece_bytes] for i in range(0, len(text), piece_bytes)]
    writes = [(0, piece) for piece in [*pieces, b""]]
    assert shown(os.pipe(), writes) == b"0:a\n0:\n0:10%\n0:20%\n0:end\n"


def test_on_a_terminal_lines_pass_above_a_progress_bar():
    writes = [(0, b"\r10%"), (1, b"news\n"), (0, b"\r20%"), (0, b" done\n")]
    expected = [b"0:10%", b"1:news\n0:10%", b"0:20% done\n"]
    assert shown(os.openpty(), writes).split(ERASE) == expected


def test_hardware_threads_stay_together_while_they_can():
    cores = [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert divide(cores, 3) == [{0, 4}, {1, 5}, {2, 6, 3, 7}]
    assert divide(cores, 8) == [{cpu} for core in cores for cpu in core]


def test_the_first_job_is_bound_and_the_second_keeps_off():
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("needs two cores")
    report = "echo $(taskset -cp $$ | cut -d: -f2) $OMP_NUM_THREADS"
    both = f"{cpus[0]},{cpus[1]}"
    with Network(1) as network:  # Claims are per namespace, so no other job interferes.
        launcher = network.hosts[0].command("env", "-u", "OMP_NUM_THREADS", "taskset", "-c", both)
        launcher += [*CCL_RUN, "-n", 2]
        unbound = run(*launcher, "--bind", "none", *shell(report))
        crowded, uneven = (run(*launcher, "-n", n, *shell(report)).lines for n in (4, 3))
        with started(*launcher, *shell(f"{report}; sleep 100")) as first:
            bound = sorted(first.stdout.readline().split()[1] for _ in range(2))
            second = run(*launcher, *shell(report))
    assert bound == sorted(map(str, cpus))
    assert crowded == [f"[{rank}] {cpus[rank % 2]} 1" for rank in range(4)]
    assert uneven == [f"[{rank}] {both} 1" for rank in range(3)]
    assert second.lines == unbound.lines == [f"[0] {both} 1", f"[1] {both} 1"]


def failure(rank, exception, status=1, *, stopped=False):
    tail = Tail()
    if exception:
        tail.feed(b'noise\nTraceback (most recent call last):\n  File "a.py", line 1\n    f()\n')
        tail.feed(f"{exception}\n".encode())
    return tail.failure(rank, 100 + rank, status, 1e18 if stopped else math.inf)


@pytest.mark.parametrize(
    "echo",
    [
        "ccl.errors.RankLostError: rank 1 died",
        "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1",
    ],
)
def test_an_echo_is_the_cause_only_for_want_of_another(echo):
    first, stopped = failure(0, echo), failure(2, None, -15, stopped=True)
    assert first_cause([stopped, first]) is first
    assert first_cause([first, stopped, failure(1, None, -11)]).rank == 1
    hung = failure(1, "OSError: disk full", -15, stopped=True)
    text = explain([first, stopped, hung])
    assert "(pid 101) failed, and hung" in text and "OSError: disk full" in text
    assert "noise" not in text
