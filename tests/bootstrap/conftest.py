import pytest

from ccl.bootstrap import checkin
from support.processes import DEADLINE_S, wait_until


@pytest.fixture
def await_warning(monkeypatch, caplog):
    """Waits until a rank has logged whom it waits for, which shows how far it has come."""
    monkeypatch.setattr(checkin, "FIRST_WARNING_S", 0.01)
    return lambda text: wait_until(lambda: text in caplog.text)


@pytest.fixture
def patient_goodbye(monkeypatch):
    """A rank that gives up stays until the root has heard why, however slow that is."""
    monkeypatch.setattr(checkin, "WITHDRAW_S", DEADLINE_S)
    monkeypatch.setattr(checkin, "_GOODBYE_S", DEADLINE_S)
