"""Running `ccl run` and other launchers as a user would."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap
from typing import NamedTuple

CCL_RUN = (sys.executable, "-P", "-m", "ccl", "run")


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


def shell(text):
    """The end of a `ccl run` line whose ranks run this in the shell, which starts quickly."""
    return "--no-python", "sh", "-c", text


def write_script(folder, text, name="job.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text))
    return path


def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
