"""Every public name has a docstring, every public call an example, and the examples run.

An example runs on both ranks of `comm`, with `ccl`, `np` and `npu` imported. The output that it
shows is rank 0's. Those of `ccl.torch` also have `torch`, `dist` and a process group.
"""

import doctest
import importlib
import inspect
import io

import numpy as np
import pytest

import ccl
from ccl import npu

MODULES = ["ccl", "ccl.algorithms", "ccl.npu", "ccl.testing", "ccl.torch", "ccl.transports"]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def public_objects(module_name):
    """By path: the functions and classes of `__all__`, and their methods and properties."""
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isroutine(value) or inspect.isclass(value):
            yield f"{module_name}.{name}", value
        ours = [base for base in getattr(value, "__mro__", ()) if base.__module__[:4] == "ccl."]
        for member_name in sorted({key for base in ours for key in vars(base)}):
            member = getattr(value, member_name, None)
            if not member_name.startswith(("_", "test_")) and (
                inspect.isroutine(member) or isinstance(member, property)
            ):
                yield f"{module_name}.{name}.{member_name}", member


@pytest.fixture(params=MODULES)
def module_name(request):
    if request.param == "ccl.torch":
        pytest.importorskip("torch")
    return request.param


def test_every_name_is_described_and_every_call_has_an_example(module_name):
    """The methods of a class may rely on the class's example, but for those that communicate."""
    texts, needy = {}, []
    for path, value in public_objects(module_name):
        texts[path] = inspect.getdoc(value) or ""
        owner = path.removeprefix(f"{module_name}.").rpartition(".")[0]
        if inspect.isroutine(value) and owner in ("", "Communicator", "Window", "Work"):
            needy.append(path)
    assert [path for path, text in texts.items() if not text] == []
    assert [path for path in needy if ">>>" not in texts[path]] == []


def run_examples(comm, module_name):
    class RankZeroChecker(doctest.OutputChecker):
        def check_output(self, *texts):
            return comm.rank > 0 or super().check_output(*texts)

    runner, report = doctest.DocTestRunner(RankZeroChecker(), False, FLAGS), io.StringIO()
    more_names = {}
    if module_name == "ccl.torch":
        import torch

        torch.distributed.init_process_group("ccl")
        more_names = {"torch": torch, "dist": torch.distributed}
    for path, value in public_objects(module_name):
        with comm.split(0) as own:
            names = {"ccl": ccl, "np": np, "npu": npu, "comm": own, **more_names}
            test = doctest.DocTestParser().get_doctest(value.__doc__ or "", names, path, path, 0)
            runner.run(test, out=report.write)
    return report.getvalue()


def test_the_examples_run(module_name):
    reports = ccl.spawn(run_examples, 2, module_name, timeout=100)
    assert not (report := "".join(reports)), report
