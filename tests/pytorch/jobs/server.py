"""Imports torch once, and forks the ranks of one job after another.

Each line of its input is a job, in JSON. It answers with the status of the first rank that fails,
or with 0. The ranks end as any script does, with the interpreter's own exit.
"""

import gc
import json
import os
import runpy
import signal
import sys

import pytest  # noqa: F401
import torch._dynamo  # Every optimizer imports it.
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.pipelining  # noqa: F401

DEADLINE_S = 380  # Below the tests' own, so that no job is left running.


def serve():
    """Returns in the ranks alone."""
    for job in map(json.loads, sys.stdin):
        pids, status = set(), 0
        for environment in job.pop("environments"):
            if not (pid := os.fork()):
                return job | {"environment": environment}
            pids.add(pid)
        while pids:
            pid, ending = os.wait()
            pids.remove(pid)
            if ending and not status:
                status = os.waitstatus_to_exitcode(ending)
                for other in pids:
                    os.kill(other, signal.SIGKILL)
        print(status, flush=True)
    os._exit(0)


def run_rank(argv, folder, outputs, environment):
    signal.alarm(DEADLINE_S)
    for descriptor, path in enumerate([os.devnull, *outputs]):
        with open(path, "a" if descriptor else "r") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    added = environment.get("PYTHONPATH", "").split(os.pathsep)
    sys.argv, sys.path[:1] = argv, [os.path.dirname(argv[0]), *filter(None, added)]
    runpy.run_path(argv[0], run_name="__main__")


gc.freeze()  # Or a rank's first collection would copy every page of the server's.
run_rank(**serve())
