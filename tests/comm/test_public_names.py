"""What has been released must keep working: add to public_names.txt, and take nothing out."""

import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import ccl


def described(name, value):
    if not inspect.isfunction(value) and value is not ccl.Config:
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r"<function (\w+) at \w+>", r"\1", f"{name}{inspect.Signature(parameters)}")


def test_names_and_signatures():
    lines = [described(name, getattr(ccl, name)) for name in ccl.__all__]
    for name in ccl.algorithms.__all__:
        lines.append(described(f"algorithms.{name}", getattr(ccl.algorithms, name)))
    for kind in ccl.Communicator, ccl.Work:
        members = [(name, value) for name, value in vars(kind).items() if not name.startswith("_")]
        lines += [described(f"{kind.__name__}.{name}", value) for name, value in members]
    assert sorted(lines) == Path(__file__).with_name("public_names.txt").read_text().splitlines()


def test_the_subpackages_need_no_import_of_their_own():
    code = "import ccl; ccl.algorithms.Tuner, ccl.transports.Transport, ccl.npu.Tensor"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_the_enums_equal_their_names():
    assert list(ccl.State) == ["initializing", "ready", "failed", "closed"]
    assert list(ccl.Op) == ["sum", "prod", "min", "max", "avg", "and", "or", "xor"]


def test_errors_keep_their_bases_and_pickle():
    for kind, base in {
        ccl.ArgumentError: ValueError,
        ccl.UsageError: RuntimeError,
        ccl.MismatchError: Exception,
        ccl.RankLostError: Exception,
        ccl.WaitTimeoutError: TimeoutError,
        ccl.AbortedError: Exception,
        ccl.TransportError: OSError,
    }.items():
        error = pickle.loads(pickle.dumps(kind("the cause", [2])))
        assert isinstance(error, ccl.Error)
        assert isinstance(error, base)
        assert (type(error), str(error), error.ranks) == (kind, "the cause", (2,))
