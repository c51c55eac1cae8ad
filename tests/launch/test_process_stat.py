import os
import subprocess
import sys

from ccl import machine

ODDLY_NAMED = r"""
with open("/proc/self/comm", "wb") as file:
    file.write(b"a) Z 1 (\xff")
print(flush=True)
input()
"""


def test_a_process_is_read_whatever_its_name_until_it_is_reaped():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ODDLY_NAMED], process_group=0, **pipes) as child:
        child.stdout.readline()
        stat = machine.process_table()[child.pid]
        assert (stat.parent, stat.group, stat.n_threads) == (os.getpid(), child.pid, 1)
        assert stat.is_alive
        assert stat.started_ticks >= machine.process_stat(os.getpid()).started_ticks > 0
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert not machine.process_stat(child.pid).is_alive
    assert machine.process_stat(child.pid) is None
