"""`ccl run` on one node."""

import fcntl
import os
import re
import signal
import socket
import termios

import pytest

from support.launching import CCL_RUN, finish, run, shell, started, unused_port, write_script
from support.processes import alive, state, wait_until


def test_ranks_get_torchruns_variables_and_their_arguments(tmp_path):
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK ROLE_NAME MASTER_PORT"
    write_script(tmp_path, f"import os, sys; print(*map(os.getenv, {names.split()}), sys.argv[1:])")
    port = unused_port()
    flags = ["--master_port", port, "--role=r", "-m"]
    result = run(
        *CCL_RUN, *flags, "job", "--n", "--", "a b", env={"PET_NPROC_PER_NODE": "2"}, cwd=tmp_path
    )
    assert result.lines == [f"[{r}] {r} {r} 2 2 0 r {port} ['--n', '--', 'a b']" for r in range(2)]
    assert (result.status, result.err) == (0, "")


def test_the_launcher_does_without_numpy():
    env = {"PYTHONPROFILEIMPORTTIME": "1", "CCL_NPU_COUNT": "1"}
    result = run(*CCL_RUN, "-n", "npu", *shell("true"), env=env)
    assert "ccl.launch.job" in result.err
    assert "numpy" not in result.err


def test_lines_are_whole_and_survive_a_crash(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os
        rank = os.environ["RANK"]
        for number in range(300):
            for piece in (rank * 70 * number, " ", number):
                print(piece, end="")
            print()
        os.write(1, b"\\xff unfinished")
        os.abort()
        """,
    )
    result = run(*CCL_RUN, "-n3", "--keep-going", script)
    for rank in "012":
        mine = [line[4:] for line in result.out.splitlines() if line.startswith(f"[{rank}] ")]
        assert mine == [f"{rank * 70 * n} {n}" for n in range(300)] + ["\udcff unfinished"]
    assert result.status == 128 + signal.SIGABRT
    assert 'job.py", line 9' in result.err.partition("first cause")[2]


def test_the_cause_comes_last_though_its_rank_exits_last(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, time, ccl
        try:
            with ccl.init() as comm:
                pids = comm.all_gather(os.getpid())
                if comm.rank == 1:
                    {}["lost key"]
                comm.barrier()
        except KeyError:
            while any(os.path.exists(f"/proc/{pid}") for pid in pids[::2]):
                time.sleep(0.01)
            time.sleep(0.7)  # Longer than the monitor interval.
            raise
        """,
    )
    result = run(*CCL_RUN, "-n", 3, script)
    cause, *traceback, others = result.err.partition("ccl run: ")[2].splitlines()
    assert cause.startswith(f"first cause: rank 1 on {socket.gethostname()} ")
    assert traceback[0] == "    Traceback (most recent call last):"
    assert traceback[-1] == "    KeyError: 'lost key'"
    assert others == "  then ranks 0, 2: raised AbortedError"
    assert result.status == 1


@pytest.mark.parametrize(
    ("end", "status", "words"),
    [
        ("echo no data >&2; exit 7", 7, "status 7\n    no data"),
        ("kill -9 $$", 137, "out-of-memory"),
    ],
)
def test_the_status_is_that_of_the_cause(end, status, words):
    result = run(*CCL_RUN, "-n", 3, *shell(f"[ $RANK = 2 ] || exec sleep 100; {end}"))
    assert result.status == status
    assert "first cause: rank 2" in result.err and words in result.err
    assert result.err.endswith("then ranks 0, 1: stopped by the launcher\n")


def test_the_monitor_interval_lets_the_others_finish(tmp_path):
    job = shell("""
        [ $RANK = 1 ] && echo $$ > pid && exit 3
        until [ -s pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.01; done
        sleep 0.7; echo saved  # Later than the default interval would allow.
    """)
    result = run(*CCL_RUN, "-n", 2, "--monitor-interval", 60, *job, cwd=tmp_path)
    assert (result.status, result.out) == (3, "[0] saved\n")


def test_a_restart_has_a_fresh_id():
    job = shell("echo $CCL_JOB_ID; [ $TORCHELASTIC_RESTART_COUNT = 2 ]")
    result = run(*CCL_RUN, "--max-restarts", 5, *job)
    assert (result.status, len(set(result.lines))) == (0, 3)
    assert "restart 2 of 5" in result.err
    assert result.lines[0][4:] not in result.err


def test_survivors_keep_going_and_do_not_wait_for_the_dead(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, time, ccl
        if os.environ["RANK"] == "1":
            os._exit(9)
        try:
            ccl.init()
        except ccl.RankLostError as error:
            time.sleep(0.7)
            print(error.ranks, "status 9" in str(error))
        """,
    )
    result = run(*CCL_RUN, "-n", 2, "--keep-going", script)
    assert (result.status, result.out) == (9, "[0] (1,) True\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_nothing_outlives_the_launcher(number):
    # The second grandchild is a daemon: in a session of its own, and an orphan.
    daemon = "$!" if number == signal.SIGKILL else "$(setsid sleep 100 >/dev/null & echo $!)"
    job = shell(f"trap '' INT TERM HUP; sleep 100 & echo $$ $! {daemon}; wait")
    with started(*CCL_RUN, "-n", 2, "--shutdown-timeout", 0.2, *job) as launcher:
        pids = [pid for _ in range(2) for pid in launcher.stdout.readline().split()[1:]]
        assert len(alive(pids)) == 6
        launcher.send_signal(number)
        result = finish(launcher)
    if number == signal.SIGKILL:
        wait_until(lambda: not alive(pids))
    else:
        assert not alive(pids)
        assert result.status == 128 + number


def test_ranks_are_suspended_with_the_launcher_and_get_its_signal():
    job = shell("trap 'echo saved; exit' USR1; sleep 100 & echo $!; wait")
    with started(*CCL_RUN, "--signals-to-handle", "sigusr1", *job) as launcher:
        pid = launcher.stdout.readline().split()[1]
        launcher.send_signal(signal.SIGTSTP)
        wait_until(lambda: state(pid) == state(launcher.pid) == "T")
        launcher.send_signal(signal.SIGCONT)
        wait_until(lambda: state(pid) == "S")
        launcher.send_signal(signal.SIGUSR1)
        assert "[0] saved" in finish(launcher).out


def test_a_reader_that_leaves_or_stalls_does_not_keep_the_job():
    with started(*CCL_RUN, "--no-python", "yes") as launcher:
        launcher.stdout.readline()
        launcher.stdout.close()
        assert launcher.wait(30) == 128 + signal.SIGPIPE
    with started(*CCL_RUN, "--no-python", "yes") as launcher:
        launcher.stdout.readline()
        launcher.terminate()
        assert launcher.wait(30) == 128 + signal.SIGTERM


def test_a_full_disk_is_reported_and_ends_nothing():
    with open("/dev/full", "w") as full:
        result = run(*CCL_RUN, *shell("echo lost; echo lost again"), stdout=full)
    assert (result.status, result.err.count("output is being lost")) == (0, 1)


def test_logs_and_filters(tmp_path):
    flags = ["--log-dir", tmp_path, "-r", "0:1", "--tee", "1:3,2:2", "--local-ranks-filter", "0,1"]
    result = run(*CCL_RUN, "-n", 3, *flags, *shell("echo out$RANK; echo err$RANK >&2"))
    assert result.out == "[1] out1\n"
    assert sorted(result.err.splitlines())[:-1] == ["[0] err0", "[1] err1"]
    logs = {
        f"{p.parent.name}/{p.stem}": p.read_text() for p in tmp_path.glob("none_*/attempt_0/*/*")
    }
    assert logs == {
        "0/stdout": "out0\n",
        "1/stdout": "out1\n",
        "1/stderr": "err1\n",
        "2/stderr": "err2\n",
    }


def test_a_debugger_works_on_a_terminal(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, sys
        if os.environ["RANK"] == "1":
            answer = (sys.stderr.isatty(), os.get_terminal_size().columns)
            breakpoint()
            print("went on")
        """,
    )
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (24, 80))
    seen = bytearray()

    def expect(text):
        while text not in re.sub(rb"\x1b(\[[\d;?]*\w|=)", b"", seen):  # Newer pdbs have colours.
            seen.extend(os.read(ours, 4096))

    terminal = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    terminal |= {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY)}
    with started(*CCL_RUN, "-n", 2, script, env={"HOME": str(tmp_path)}, **terminal) as launcher:
        os.close(theirs)
        expect(b"[1] (Pdb) ")
        os.write(ours, b"p answer\n")
        expect(b"(True, 76)")
        os.write(ours, b"continue\n")
        expect(b"went on")
        assert launcher.wait(30) == 0
    os.close(ours)


def test_a_busy_port_and_an_unknown_interface_are_refused():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = run(*CCL_RUN, "--master-port", busy.getsockname()[1], *shell("echo ran"))
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert "--master-port" in result.err
    result = run(*CCL_RUN, *shell("echo ran"), env={"CCL_SOCKET_IFNAME": "nosuch"})
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert "lo (127.0.0.1)" in result.err


def test_a_program_that_cannot_run_is_refused(tmp_path):
    program = write_script(tmp_path, "#!/bin/sh\r\necho ran\r\n", "job.sh")
    program.chmod(0o755)
    result = run(*CCL_RUN, "--no-python", program)
    assert result.status == 2
    assert "Unix line ends" in result.err
