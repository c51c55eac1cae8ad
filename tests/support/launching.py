"""Running `ccl run` and other launchers as a user would."""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import textwrap
from typing import NamedTuple

from ccl.bootstrap.root import Root
from ccl.launch.variables import NodePlacement, rank_environments, reserve_port

CCL_RUN = (sys.executable, "-P", "-m", "ccl", "run")

_port_holders = contextlib.ExitStack()
atexit.register(_port_holders.close)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        return sorted(self.out.splitlines())


@contextlib.contextmanager
def started(*command, env=None, **options):
    """A process that is ended on leaving. `env` adds to ours."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*map(str, command)],
        env=os.environ | (env or {}),
        text=True,
        errors="surrogateescape",
        **pipes | options,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()


def finish(process, timeout_s=90):
    out, err = process.communicate(timeout=timeout_s)
    return Result(process.returncode, out, err)


def run_together(*commands, **options):
    """Run the commands at once, and give their results."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(started(*command, **options)) for command in commands]
        return [finish(process) for process in processes]


def run(*command, **options):
    return run_together(command, **options)[0]


def ccl_run_after(statements):
    """In place of `CCL_RUN`, a launcher that first runs these, say to shorten a period."""
    program = f"import runpy; {statements}; runpy.run_module('ccl', run_name='__main__')"
    return sys.executable, "-P", "-c", program, "run"


@contextlib.contextmanager
def launchers_environments(nranks):
    """What `ccl run` would give each rank. The root that they name is in this process."""
    with Root() as root, reserve_port() as holder:
        port = holder.getsockname()[1]
        yield rank_environments(
            NodePlacement(job_id=root.new_id(), size=nranks, local_size=nranks, master_port=port)
        )


def shell(text):
    """The end of a `ccl run` line whose ranks run this in the shell, which starts quickly."""
    return "--no-python", "sh", "-c", text


def write_script(folder, text, name="job.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text))
    return path


def unused_port():
    """A port that refuses connections until a listener with SO_REUSEADDR takes it.

    It stays bound until this process ends, so that the kernel gives it to nobody else.
    """
    holder = _port_holders.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]
