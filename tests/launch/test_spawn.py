import dataclasses
import functools
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import pytest

import ccl
import ccl.launch.spawn
from support.processes import alive, wait_until


@dataclasses.dataclass
class Point:
    x: int


class Awkward(Exception):
    """Plain pickling would call this with one argument, and choke on the lock."""

    def __init__(self, code, text):
        super().__init__(f"{text} ({code})")
        self.code = code
        self.lock = threading.Lock()


@functools.cache
def factorial(n):
    return n * factorial(n - 1) if n else 1


def test_results_come_in_rank_order_from_closures_and_test_modules(capsys):
    offset = 10

    def work(comm, big):
        print("out", comm.rank, "é")
        os.write(2, b"err \xff")
        point = pickle.loads(pickle.dumps(Point(offset + comm.rank)))
        return point, factorial(comm.size), big + comm.rank, "pytest" in sys.modules

    big = np.arange(1 << 19)
    for rank, (point, product, array, heavy) in enumerate(ccl.spawn(work, 3, big)):
        assert point == Point(10 + rank)
        assert product == 6
        assert np.array_equal(array, big + rank)
        assert not heavy
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == ["out 0 é", "out 1 é", "out 2 é"]
    assert err.count("err \\xff") == 3


def test_ranks_communicate_and_can_init_again(monkeypatch):
    monkeypatch.setenv("INHERITED", "yes")
    monkeypatch.setenv("CCL_COMM_ID", "meant for another launcher")

    def work(comm):
        with ccl.init() as other:
            total = other.all_reduce(comm.rank + 1)
        seen = os.environ.get("INHERITED"), os.environ.get("MINE")
        return comm.all_reduce(total), comm.config.name, seen

    env = [{"MINE": 1}, {"INHERITED": None}]
    assert ccl.spawn(work, 2, config=ccl.Config(name="n"), env=env) == [
        (6, "n", ("yes", "1")),
        (6, "n", (None, None)),
    ]


def test_the_cause_is_raised_with_its_own_type_and_lines():
    def work(comm):
        if comm.rank == 2:
            raise Awkward(7, "no good")
        comm.barrier()

    with pytest.raises(Awkward, match=r"^no good \(7\)$") as caught:
        ccl.spawn(work, 3)
    assert caught.value.code == 7
    text = "".join(traceback.format_exception(caught.value))
    assert "on rank 2" in text
    assert f'"{__file__}", line {work.__code__.co_firstlineno + 2}' in text
    assert 'raise Awkward(7, "no good")' in text


def test_a_death_is_the_cause_even_if_a_peer_wraps_its_own_error():
    def work(comm):
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            comm.barrier()
        except ccl.Error as error:
            raise RuntimeError("training failed") from error

    with pytest.raises(ccl.RankLostError, match=r"rank 1 .*SIGKILL.*out-of-memory") as caught:
        ccl.spawn(work, 2)
    assert caught.value.ranks == (1,)


def test_each_failure_stands_in_its_place():
    def work(comm):
        comm.close()
        match comm.rank:
            case 0:
                assert comm.rank + 1 == 5
            case 1:
                sys.exit(3)
            case 2:
                return threading.Lock()
            case 3:
                sys.exit()
            case 4 if os.fork() == 0:
                return "from a forked child"
        os.wait()
        return "fine"

    failed, exited, unpicklable, *rest = ccl.spawn(work, 5, return_exceptions=True)
    assert isinstance(failed, AssertionError) and "(0 + 1) == 5" in str(failed)
    assert isinstance(exited, ccl.RankLostError) and "status 3" in str(exited)
    assert isinstance(unpicklable, TypeError) and "rank 2 returned" in unpicklable.__notes__[0]
    assert rest == [None, "fine"]


def test_a_rank_that_never_checks_in_fails_the_others_at_once():
    env = [{}, {"PYTHONHOME": "/nowhere"}, {"CCL_TIMEOUT": "soon"}]
    waiting, dead, refused = ccl.spawn(id, 3, env=env, return_exceptions=True, timeout=60)
    assert isinstance(waiting, ccl.RankLostError | ccl.AbortedError)
    assert isinstance(dead, ccl.RankLostError) and dead.ranks == (1,)
    assert isinstance(refused, ccl.ArgumentError)


def test_a_result_that_will_not_load_loses_no_other():
    class Unreadable:
        def __reduce__(self):
            return int, ("many",)

    def work(comm):
        return Unreadable() if comm.rank else os.environ["WORD"]

    word, error = ccl.spawn(work, 2, env={"WORD": b"bytes"}, return_exceptions=True)
    assert word == "bytes"
    assert isinstance(error, ValueError) and "rank 1's result" in error.__notes__[0]


def test_an_async_function_is_refused_with_the_remedy():
    async def work(comm):
        pass

    with pytest.raises(ccl.ArgumentError, match=r"asyncio\.run"):
        ccl.spawn(work, 2)


def test_a_timeout_shows_where_and_leaves_nothing(capsys, monkeypatch, tmp_path):
    asleep, time_out = tmp_path / "asleep", ccl.launch.spawn._time_out

    def work(comm):
        if comm.rank == 1:
            daemon = subprocess.Popen(["sleep", "100"], start_new_session=True)
            print(os.getpid(), daemon.pid)
            asleep.touch()
            time.sleep(100)

    def time_out_once_only_rank_1_is_left(loop, ranks, timeout_s):
        assert loop.run_until(lambda: asleep.exists() and ranks[0].process.status == 0, 60)
        return time_out(loop, ranks, timeout_s)

    monkeypatch.setattr(ccl.launch.spawn, "_time_out", time_out_once_only_rank_1_is_left)
    before = os.listdir("/proc/self/fd")
    with pytest.raises(ccl.WaitTimeoutError) as caught:
        ccl.spawn(work, 2, timeout=0.1)
    out, err = capsys.readouterr()
    assert caught.value.ranks == (1,)
    assert f"{__file__}" in err
    assert not alive(out.split())
    assert len(os.listdir("/proc/self/fd")) <= len(before)


def test_a_script_needs_no_guard_and_takes_its_ranks_with_it(tmp_path):
    (tmp_path / "beside.py").write_text("def twice(x): return 2 * x")
    (tmp_path / "script.py").write_text(
        "import ccl, beside, os, time\n"
        "print(ccl.spawn(lambda comm: beside.twice(comm.rank), 2), flush=True)\n"
        "ccl.spawn(lambda comm: (print(os.getpid()), time.sleep(100)), 1)\n"
    )
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline() == b"[0, 2]\n"
            pid = int(job.stdout.readline())
        finally:
            job.kill()
    wait_until(lambda: not alive([pid]))


def test_a_module_that_spawns_as_it_is_imported_does_not_breed(tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text("import ccl\ndef f(comm): pass\nccl.spawn(f, 1)\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ccl.UsageError, match="__main__"):
        __import__("eager")


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((2, id), {}, "fn=2"),
        ((id, 0), {}, "nranks=0"),
        ((id, 2), {"config": {}}, "config={}"),
        ((id, 2), {"timeout": -1}, "timeout=-1"),
        ((id, 2), {"env": "A=1"}, "env is a str"),
        ((id, 2), {"env": [{}]}, "1 mappings for 2 ranks"),
        ((id, 2), {"env": {"A=": "1"}}, "cannot set 'A='"),
        ((id, 2, threading.Lock()), {}, "cannot pickle"),
    ],
)
def test_bad_arguments(args, options, message):
    with pytest.raises(ccl.ArgumentError, match=message):
        ccl.spawn(*args, **options)


@pytest.mark.parametrize(("n_interrupts", "shown"), [(1, ["last words\n"]), (2, [])])
def test_ctrl_c_loses_no_output_unless_it_is_repeated(monkeypatch, n_interrupts, shown):
    class Interrupted(io.TextIOBase):
        def write(self, text):
            for _ in range(n_interrupts):
                signal.raise_signal(signal.SIGINT)
            written.append(text)

    def speak(comm):
        print("last words")
        time.sleep(100)

    written, handler = [], signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(sys, "stdout", Interrupted())
    with pytest.raises(KeyboardInterrupt):
        ccl.spawn(speak, 1)
    assert written == shown and signal.getsignal(signal.SIGINT) is handler
