import os
import signal
import time

import pytest

# A shell starts background jobs with SIGINT ignored, and the ranks would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path_factory):
    """No test sees the developer's own settings or token file."""
    for name in list(os.environ):
        if name.startswith("CCL_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))


@pytest.fixture
def welcome_first(monkeypatch):
    """A short init timeout cannot expire in the handshake, where it would blame the root."""
    from ccl.bootstrap import checkin

    await_welcome = checkin._Visit._await_welcome

    def greet_first(visit, connection, port_taken):
        connection.greet(time.monotonic() + 30)
        await_welcome(visit, connection, port_taken)

    monkeypatch.setattr(checkin._Visit, "_await_welcome", greet_first)
