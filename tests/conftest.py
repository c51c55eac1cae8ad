import gc
import os
import signal

import pytest

# A shell starts background jobs with SIGINT ignored, and the ranks would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each new process would compile the package.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, on every core.


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Many tests mostly wait for their ranks, so a few more workers than cores pay."""
    return len(os.sched_getaffinity(0)) + 2


def pytest_collection_modifyitems(items):
    """Torch's jobs are the longest, so they start first, and others can fill in round them."""
    items.sort(key=lambda item: item.path.parent.name != "pytorch")


def pytest_collection_finish():
    gc.freeze()  # The collector need not go through pytest's objects again and again.


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path_factory):
    """No test sees the developer's own settings or token file."""
    for name in list(os.environ):
        if name.startswith("CCL_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))
