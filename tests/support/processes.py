"""Looking at processes from outside, and waiting for what they do."""

import time
from pathlib import Path

DEADLINE_S = 60
"""For any one event. Only a test that fails waits so long."""


def state(pid):
    """The letter that `ps` shows; 'Z' also for a process that is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def alive(pids):
    return [pid for pid in pids if state(pid) != "Z"]


def wait_until(condition):
    """The first true value that it gives."""
    deadline = time.monotonic() + DEADLINE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.003)
    return value
