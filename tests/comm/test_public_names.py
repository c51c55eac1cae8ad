"""Promises about the public names that tests/public_names.txt cannot hold."""

import pickle
import subprocess
import sys

import ccl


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
