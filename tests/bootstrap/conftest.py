import pytest

from ccl.bootstrap import checkin
from support.rendezvous import wait_until


@pytest.fixture
def await_warning(monkeypatch, caplog):
    """Waits until a rank has logged whom it waits for, which shows how far it has come."""
    monkeypatch.setattr(checkin, "FIRST_WARNING_S", 0.01)
    return lambda text: wait_until(lambda: text in caplog.text)
