"""The engine parses the arguments of the calls, and they behave like methods all the same."""

import inspect
import weakref
from unittest import mock

import numpy as np
import pytest

import ccl
from support.ranks import values
from support.threads import on_threads


def test_arguments_by_position_and_by_name():
    def job(comm):
        expected = np.maximum(values(0, 5), values(1, 5))
        for _ in range(2):  # Python is asked only the first time.
            x, out = values(comm.rank, 5), np.zeros(5, np.float32)
            assert comm.reduce(x, "max", 1, out=out) is (out if comm.rank else None)
            assert comm.reduce(root=0, out=out, timeout=50, op="max", x=x) is not x
            np.testing.assert_array_equal(out, expected)
            assert comm.all_reduce(x, **{"".join("op"): "max"}) is x  # A name that is not interned.
            np.testing.assert_array_equal(x, expected)

    on_threads(job, 2)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda comm, x: comm.all_reduce(),
        lambda comm, x: comm.all_reduce(x, "sum", x),
        lambda comm, x: comm.all_reduce(x, x=x),
        lambda comm, x: comm.all_reduce(x, root=0),
        lambda comm, x: comm.send(x),
        lambda comm, x: comm.barrier(5),
    ],
)
def test_a_wrong_use_is_pythons_own_error(misuse):
    with ccl.init() as comm:
        x = comm.all_reduce(values(0, 5))
        with pytest.raises(TypeError, match=r"^rank 0: \w+\(\)"):
            misuse(comm, x)


def test_help_sees_the_method():
    with ccl.init() as comm:
        assert list(inspect.signature(comm.send).parameters)[:3] == ["x", "dst", "tag"]
        assert comm.send.__doc__.startswith("Send an array")


def test_another_class_may_hold_a_method():
    class Calls:
        total = staticmethod(ccl.Communicator.all_reduce)
        alias = ccl.Communicator.all_reduce

    with ccl.init() as comm:
        assert Calls.total(comm, 2.5) == Calls.alias(comm, 2.5) == comm.all_reduce(2.5) == 2.5


def test_methods_can_be_listed_mocked_and_proxied():
    functions = dict(inspect.getmembers(ccl.Communicator, inspect.isfunction))
    assert {"all_reduce", "recv_object", "split"} <= functions.keys()
    with ccl.init() as comm:
        assert inspect.getfullargspec(comm.reduce).args[:3] == ["self", "x", "op"]
        assert weakref.WeakMethod(comm.all_gather_object)()(7) == [7]
        assert functions["all_reduce"](weakref.proxy(comm), x=2.5) == 2.5
        work = comm.all_reduce(2.5, async_op=True)
        for instance, name, args in (comm, "all_reduce", [2.5]), (work, "wait", []):
            original = getattr(owner := type(instance), name)
            with mock.patch.object(owner, name, autospec=True, side_effect=original) as spy:
                assert getattr(instance, name)(*args) == 2.5
            spy.assert_called_once_with(instance, *args)
