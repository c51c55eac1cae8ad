import json
import os
import re
import signal
import subprocess
import sys

import pytest

from support import launching
from support.processes import state, wait_until
from support.tools import command, refusal

STUCK_JOB = """
    import signal, ccl

    comm = ccl.init(ccl.Config(name="wor\\x1b[2Jld"))
    pair = comm.split(min(comm.rank, 1), config=ccl.Config(name="pair"))
    comm.barrier()
    print("ready", flush=True)
    if comm.rank == 2:
        signal.pause()
    pair.barrier()
    comm.all_reduce(1.0)
"""


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    """Rank 0 waits in the world, rank 1 in the pair, and rank 2 nowhere."""
    folder = tmp_path_factory.mktemp("status")
    script = launching.write_script(folder, STUCK_JOB, "stuck.py")
    line = *launching.CCL_RUN, "-n", 3, script, "--password=confidential"
    with launching.started(*line, env={"XDG_CONFIG_HOME": str(folder)}) as process:
        assert all("ready" in process.stdout.readline() for _ in range(3))
        yield process


def shared_communicators(pid, *flags):
    """By size, once the waits are long enough to count as stuck."""

    def look():
        status = json.loads(command("status", "--pid", pid, "--json", *flags).out)
        by_size = {each["size"]: each for each in status["communicators"]}
        return all(by_size.get(size, {}).get("odd_ranks") for size in (2, 3)) and by_size

    return wait_until(look)


def test_the_rank_that_is_outside_a_call_is_named(launcher):
    by_size = shared_communicators(launcher.pid, "--timeout", 30)
    world, pair = by_size[3], by_size[2]
    assert [rank["state"] for rank in world["ranks"]] == ["waiting", "elsewhere", "outside"]
    assert (world["odd_ranks"], pair["odd_ranks"]) == ([1, 2], [1])
    assert world["ranks"][1]["waits_in"] == "pair"
    assert world["ranks"][2]["position"].endswith("stuck.py:9")
    assert world["ranks"][0]["waiting_s"] >= 1
    assert re.fullmatch(r"all_reduce\(float64.*stuck.py:11", world["ranks"][0]["last_call"])

    text = command("status", "--pid", launcher.pid, "--timeout", 30).out
    assert re.search(r"^\* +2 +\d+ +outside +barrier\(\).* at stuck.py:6$", text, re.MULTILINE)
    assert "* rank 2 is the odd one out: it is outside any call" in text
    assert "stuck.py: communicator" in text and "'wor\\x1b[2Jld'" in text
    assert "\x1b" not in text and "confidential" not in text


def test_a_stopped_rank_is_named_by_its_peers(launcher):
    pid = shared_communicators(launcher.pid, "--timeout", 30)[3]["ranks"][2]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: state(pid) == "T")
        world = shared_communicators(launcher.pid, "--timeout", 1)[3]
    finally:
        os.kill(pid, signal.SIGCONT)
    assert [world["ranks"][2][key] for key in ("rank", "pid", "state")] == [2, pid, "stopped"]
    assert 2 in world["odd_ranks"]


def test_ranks_that_cannot_be_asked_are_said_to_be_missing(launcher):
    pid = shared_communicators(launcher.pid, "--timeout", 30)[3]["ranks"][0]["pid"]
    assert "Not seen here: ranks 1, 2" in command("status", "--pid", pid, "--timeout", 30).out


@pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
def test_another_user_sees_nothing(launcher):
    script = (
        "import os, sys; from ccl.tools.status import main\n"
        "main(sys.argv[1:]); os.setuid(65534); main(sys.argv[1:])"
    )
    flags = "--json", "--timeout", 30, "--pid", launcher.pid
    result = launching.run(sys.executable, "-P", "-c", script, *flags)
    owners, strangers = map(json.loads, result.out.splitlines())
    assert owners["communicators"]
    assert strangers["communicators"] == strangers["other_processes"] == []


def test_no_job_and_bad_flags():
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as idle:
        assert command("status", "--pid", idle.pid).out.startswith(
            "No running job of yours was found under --pid"
        )
        idle.communicate(b"\n")
    assert "--pid" in refusal("status", "--pid", "me")
    assert "--timeout='soon'" in refusal("status", "--timeout", "soon")
