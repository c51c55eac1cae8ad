"""Looking at processes from outside."""

import time
from pathlib import Path


def state(pid):
    """The letter that `ps` shows; 'Z' also for a process that is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def alive(pids):
    return [pid for pid in pids if state(pid) != "Z"]


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value
