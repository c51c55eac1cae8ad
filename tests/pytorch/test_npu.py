"""Torch's npu device. The first test to run builds it, and the rest find it in the cache."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

import ccl
from ccl import replacements
from ccl.torch_extension import Extension
from support.launching import CCL_RUN, finish, run, run_together, started, write_script

pytestmark = pytest.mark.timeout(400)

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
PYTHON = (sys.executable, "-P")
USE = "import torch, ccl.torch.npu; print(torch.ones(2, device='npu').sum().item())"


@pytest.fixture(autouse=True)
def built(torch_environment):
    try:
        extension = Extension()
        extension.check_can_build()
    except ccl.UsageError as error:
        pytest.skip(str(error))
    extension.build()
    return extension.path


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setenv("CCL_NPU_CHECK", "1")


def test_the_device(run_job):
    run_job("npu_device")


def test_the_checker(run_job, checked):
    run_job("npu_checker")


def test_distributed_training_gives_no_false_report(run_job, checked, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", *replacements.search_path({"torch_npu"}), prepend=os.pathsep)
    run_job("npu_distributed", nranks=2)


@pytest.mark.slow
def test_distributed_training_without_the_checker(run_job):
    run_job("npu_distributed", *CCL_RUN, "-n", 2, "--replace", "torch_npu")


@pytest.mark.parametrize(
    ("step", "n_samples"), [(10, 3), pytest.param(1, 20, marks=pytest.mark.slow)]
)
def test_operators_have_the_cpus_bits(step, n_samples, run_script):
    pytest.importorskip("expecttest")
    result = run_script(HERE / "jobs/npu_operators.py", step, n_samples)
    assert result.status == 0, result.out + result.err
    assert int(re.findall(r"(\d+) of \d+ entries are equal", result.out)[0]) > 650 / step


EXIT_AFTER_BACKWARD = """
import ctypes, os, sys, torch, ccl.torch.npu
sleep_with_the_gil = ctypes.PyDLL(None).usleep
weights = torch.ones(3, device="npu:1", requires_grad=True)
weights.sum().backward()
core = min(os.sched_getaffinity(0))
for thread in map(int, os.listdir("/proc/self/task")):  # Autograd's run only while we wait.
    os.sched_setaffinity(thread, {core})
    if thread != os.getpid():
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
sys.setswitchinterval(5)
weights.sum().backward()
sleep_with_the_gil(100_000)
"""


@pytest.mark.slow  # Beside other tests, its idle threads would starve.
def test_exit_while_autograd_still_drops_a_backward():
    (result,) = run_together((*PYTHON, "-c", EXIT_AFTER_BACKWARD))
    assert (result.status, result.err) == (0, "")


CTRL_C_AT_EXIT = """
import atexit, os, signal, threading, time, torch, ccl.torch.npu
signal.signal(signal.SIGINT, signal.default_int_handler)
is_stuck = threading.Event()

def interrupt_the_wait(gradient):
    threads = set(os.listdir("/proc/self/task"))
    is_stuck.set()
    while threads.issuperset(os.listdir("/proc/self/task")):  # The wait starts one.
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait()

weights = torch.ones(3, device="npu", requires_grad=True)
weights.register_hook(interrupt_the_wait)
threading.Thread(target=weights.sum().backward, daemon=True).start()
is_stuck.wait()
atexit.register(print, "last words")
"""


def test_ctrl_c_ends_the_wait_for_the_devices_at_exit():
    result = run(*PYTHON, "-c", CTRL_C_AT_EXIT, env={"PYTHONUNBUFFERED": ""})
    assert result == (-signal.SIGINT, "last words\n", "")


DOCSTRINGS = """
import doctest, torch, ccl.torch.npu
for name in ccl.torch.npu.__all__:
    function = getattr(ccl.torch.npu, name)
    assert ">>>" in function.__doc__, name
    doctest.run_docstring_examples(function, globals(), name=name)
"""


def test_the_examples_in_the_docstrings():
    assert run(*PYTHON, "-c", DOCSTRINGS) == (0, "", "")


def test_the_example_of_a_stream_bug(checked, run_script):
    example = EXAMPLES / "catch_stream_bug.py"
    wrong, mended = run_script(example), run_script(example, "--mended")
    assert wrong.status == 1 and re.search("RaceError.*record_stream", wrong.err), wrong.err
    assert mended.status == 0 and "final loss 0.000" in mended.out, mended


@pytest.mark.slow
def test_the_example_of_fine_tuning(checked, monkeypatch, tmp_path):
    """Downloads distilgpt2."""
    pytest.importorskip("transformers")
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(tmp_path)))
    command = (*CCL_RUN, "-n", 2, "--replace", "torch_npu", EXAMPLES / "finetune_npu.py")
    with started(*command) as process:
        result = finish(process, 380)
    assert result.status == 0 and "the losses are equal" in result.out, result


def test_the_variable_or_the_flag_gives_a_program_the_device(tmp_path):
    first = write_script(tmp_path, "import torch_npu, torch; print(torch.ones(1).npu().device)")
    variable, launched = run_together(
        (
            "env",
            "CCL_REPLACE= Torch_NPU",
            *PYTHON,
            "-c",
            "import torch; print(torch.ones(1).npu())",
        ),
        (*CCL_RUN, "--replace", "torch_npu", first),
    )
    assert "npu:0" in variable.out and "npu:0" in launched.out


def test_it_is_refused_when_it_cannot_work(tmp_path, run_script):
    write_script(tmp_path, "", "torch_npu.py")
    before = {
        "torch.ones(1, requires_grad=True).backward()": "too late",
        "torch.utils.rename_privateuse1_backend('tpu')": "accelerator is 'tpu' already",
        "import torch_npu": "real torch_npu is in use",
    }
    for line, words in before.items():
        result = run_script(write_script(tmp_path, f"import torch; {line}; {USE}"))
        assert result.status == 1 and re.search(f"UsageError: .*{words}", result.err), result.err


def doctors_finding():
    findings = json.loads(run(*PYTHON, "-m", "ccl", "doctor", "--quick", "--json").out)["findings"]
    return next(finding for finding in findings if finding["topic"] == "torch")


@pytest.fixture
def compiler(built, tmp_path, monkeypatch):
    """An empty cache, and a function that makes CXX a shell script with the output in $out."""
    monkeypatch.setenv("CCL_CACHE_DIR", str(tmp_path / "a cache"))

    def set_compiler(text):
        script = write_script(tmp_path, f"for out; do :; done\n{text}\n", "compiler")
        monkeypatch.setenv("CXX", f"sh {script}")

    return set_compiler


def test_ranks_that_start_together_build_once(built, compiler, tmp_path):
    # It ends only once somebody waits for it.
    wait = f"until grep -qs waiting {tmp_path}/err*; do sleep 0.05; done"
    compiler(f'echo >> {tmp_path}/runs; {wait}; cp {built} "$out"')
    assert "will be built" in doctors_finding()["text"]
    build = "from ccl.torch_extension import Extension; Extension().build()"
    commands = [
        ("sh", "-c", f'"$@" 2> {tmp_path}/err{n}', "-", *PYTHON, "-c", build) for n in range(3)
    ]
    assert [result.status for result in run_together(*commands)] == [0] * 3
    said = "".join(path.read_text() for path in tmp_path.glob("err*"))
    assert said.count("building the npu device") == 1 and (tmp_path / "runs").read_text() == "\n"
    assert "is built" in doctors_finding()["text"]


def test_a_failed_build_says_why_and_leaves_nothing(compiler, monkeypatch, tmp_path):
    compiler('echo half > "$out"; echo "no such standard" >&2; exit 3')
    with pytest.raises(ccl.UsageError, match=r"(?s)status 3.*C\+\+20.*no such standard"):
        Extension().build()
    assert {path.suffix for path in Extension().path.parent.iterdir()} == {".lock", ".log"}
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(ccl.UsageError, match=r"'absent\+\+' was not found; install"):
        Extension().build()
    assert "absent++" in doctors_finding()["text"]
    compiler("")
    monkeypatch.setenv("CCL_CACHE_DIR", "/proc/ccl")
    with pytest.raises(ccl.UsageError, match=r"/proc/ccl.*CCL_CACHE_DIR"):
        Extension().build()


def test_a_built_device_needs_no_compiler_and_a_damaged_one_is_named(
    built, compiler, monkeypatch, run_script, tmp_path
):
    script = write_script(tmp_path, USE)
    monkeypatch.setenv("CXX", "absent++")
    (path := Extension().path).parent.mkdir()
    path.write_text("")
    assert f"delete {path}" in run_script(script).err
    shutil.copy(built, path)
    assert run_script(script) == (0, "2.0\n", "")


def test_the_cache_knows_the_release_and_the_source(monkeypatch, tmp_path):
    def path_for(version):
        write_script(tmp_path / "torch", f"__version__ = '{version}'", "version.py")
        return Extension().path

    (tmp_path / "torch").mkdir()
    write_script(tmp_path / "torch", "", "__init__.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    paths = {path_for("2.13.0"), path_for("2.13.1"), path_for("3.0.0a0+git1")}
    monkeypatch.setattr("ccl.torch_extension._SOURCE", tmp_path / "torch")
    assert len({*paths, path_for("2.13.0")}) == 4
    with pytest.raises(ccl.UsageError, match=r"torch 2.13 or newer, and this is 2.9.1"):
        path_for("2.9.1")
