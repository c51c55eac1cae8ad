"""`--replace mpi4py`, with and without a package of that name."""

import importlib.util
import os
import sys

import pytest

from support.launching import CCL_RUN, run, write_script

SUM = """
    import mpi4py
    mpi4py.rc.threads = False
    from mpi4py import MPI
    print(MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1), getattr(mpi4py, "origin", "ours"))
"""
lacks_mpi4py = pytest.mark.skipif(
    bool(importlib.util.find_spec("mpi4py")), reason="it is installed"
)


@pytest.fixture
def installed(tmp_path):
    """The variables for a mock of mpi4py, in which each process is a world of one."""
    (package := tmp_path / "site/mpi4py").mkdir(parents=True)
    (package / "__init__.py").write_text("origin = 'theirs'\nclass rc: pass\n")
    (package / "MPI.py").write_text("class COMM_WORLD:\n    rank, allreduce = 0, int\n")
    (package / "util.py").write_text("from . import MPI\n")
    return {"PYTHONPATH": str(package.parent)}


def launch(tmp_path, text, *flags, **options):
    return run(*CCL_RUN, "-n", 2, *flags, write_script(tmp_path, text), **options)


@lacks_mpi4py
def test_no_mpi4py_is_needed(tmp_path):
    assert launch(tmp_path, SUM, "--replace", " MPI4Py").lines == ["[0] 3 ours", "[1] 3 ours"]
    assert "pass --replace mpi4py" in launch(tmp_path, SUM).err


def test_only_the_one_module_is_replaced(tmp_path, installed):
    text = SUM + "    import ccl.MPI, mpi4py.util\n    assert mpi4py.util.MPI is ccl.MPI\n"
    result = launch(tmp_path, text, "--replace", "mpi4py", env=installed)
    assert result == (0, result.out, "") and result.lines == ["[0] 3 theirs", "[1] 3 theirs"]


def test_without_the_flag_it_warns_once(tmp_path, installed):
    result = launch(tmp_path, SUM, env=installed)
    assert result.lines == ["[0] 1 theirs", "[1] 1 theirs"]
    assert result.err.count("pass --replace mpi4py") == 1
    assert launch(tmp_path, "import mpi4py", env=installed) == (0, "", "")


def test_under_another_launcher(tmp_path, installed):
    command = "--no-python", sys.executable, "-m", "ccl.MPI", write_script(tmp_path, SUM)
    result = run(*CCL_RUN, "-n", 2, *command, env=installed, cwd=tmp_path)
    assert result.lines == ["[0] 3 theirs", "[1] 3 theirs"]


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [("comm.Abort(7)", 7, "called Abort(7) at"), ("1 / 0", 1, "ZeroDivisionError")],
)
@pytest.mark.parametrize("others", ["comm.recv()", "__import__('signal').pause()"])
def test_one_rank_ends_the_job(tmp_path, ending, status, words, others):
    text = f"""
        from mpi4py import MPI
        comm = MPI.COMM_WORLD
        {ending} if comm.rank else {others}
    """
    result = launch(tmp_path, text, "--replace", "mpi4py")
    assert result.status == status and words in result.err.partition("first cause: rank 1")[2]


@pytest.mark.parametrize(
    ("mistake", "is_refusal"),
    [
        ("comm.Send([bytes(8), 9, MPI.DOUBLE], 0)", True),
        ("comm.Send(bytes(8), 5)", True),
        ("MPI.COMM_NULL.Barrier()", True),
        ("comm.Send([bytes(8), 'zz'], 0)", True),
        ("comm._calls = None; comm.Barrier()", False),
        ("comm._across(0)", False),
    ],
)
def test_a_mistake_shows_its_rank_and_the_users_frames_alone(tmp_path, mistake, is_refusal):
    script = write_script(tmp_path, f"from ccl import MPI\ncomm = MPI.COMM_WORLD\n{mistake}")
    printed = run(sys.executable, script).err
    assert (printed.count("  File ") == 1) == is_refusal and "rank 0" in printed, printed


def test_a_trace_of_it_replays(tmp_path):
    text = """
        import numpy as np
        from mpi4py import MPI
        comm = MPI.COMM_WORLD
        other, x = 1 - comm.rank, np.ones((2, 3), order="F")
        comm.Allreduce(MPI.IN_PLACE, x)
        comm.Dup().Sendrecv(x, other, 4, np.zeros(10), MPI.ANY_SOURCE)
        comm.send("hello", other)
        comm.send("nobody", MPI.PROC_NULL)
        assert comm.mprobe().recv() == "hello" and comm.allreduce(1) == 2
    """
    traces = tmp_path / "traces"
    assert launch(tmp_path, text, "--replace", "mpi4py", env={"CCL_TRACE": str(traces)}).status == 0
    summary = run(*CCL_RUN[:-1], "trace", traces)
    assert "all_reduce" in summary.out and "sendrecv" in summary.out, summary.err
    replay = run(*CCL_RUN[:-1], "replay", traces)
    assert replay.status == 0, replay


@pytest.mark.parametrize("ending", ["comm.Abort(3)", "1 / 0"])
def test_the_job_ends_with_no_help_from_its_launcher(tmp_path, ending):
    os.mkfifo(meeting := tmp_path / "meeting")  # The end might find rank 0 still in a barrier.
    text = f"""
        import signal, threading
        from mpi4py import MPI
        import ccl.MPI.ending
        ccl.MPI.ending._GRACE_S = 0.2
        comm = MPI.COMM_WORLD
        open("{meeting}", "rw"[comm.rank]).close()
        threading.Thread(target=signal.pause).start()
        {ending} if comm.rank else signal.pause()
    """
    result = launch(tmp_path, text, "--replace", "mpi4py", "--keep-going")
    assert result.status and "[0] ccl: rank 0 ends with its job, since rank 1" in result.err


def test_under_another_launcher_a_program_may_decline_to_initialize(tmp_path):
    text = """
        import mpi4py
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        print(MPI.Is_initialized())
    """
    result = run(sys.executable, "-m", "ccl.MPI", write_script(tmp_path, text), cwd=tmp_path)
    assert result.lines == ["False"]


@lacks_mpi4py
def test_its_other_modules_need_the_package(tmp_path):
    for how in ("-m", "mpi4py.futures"), (write_script(tmp_path, "import mpi4py.util"),):
        assert "pip install mpi4py" in run(*CCL_RUN, "-n", 1, "--replace", "mpi4py", *how).err
