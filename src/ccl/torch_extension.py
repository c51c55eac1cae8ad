"""Builds the C++ half of torch's `npu` device, on first use: torch's interfaces change by release.

It stands outside `ccl.torch` so that `ccl doctor` can ask about it without importing torch.
"""

import fcntl
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import TextIO

from ccl import settings
from ccl.errors import UsageError, plain

MODULE_NAME = "_ccl_torch_npu"

_OLDEST_TORCH = (2, 13)
_SOURCE = Path(__file__).parent / "torch" / "device" / "csrc"
# Optimising would double the wait, and the time goes to torch's kernels in any case.
_FLAGS = ("-std=c++20", "-O1", "-DNDEBUG", "-w", "-shared", "-fPIC", "-fvisibility=hidden")
_LIBRARIES = ("-lc10", "-ltorch_cpu", "-ltorch_python")
_SHOWN_LINES = 20


class Extension:
    """For the torch that `import torch` finds. Raises UsageError if that one will not do."""

    def __init__(self) -> None:
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            raise UsageError("torch's npu device needs PyTorch: pip install torch")
        self._torch = Path(spec.origin).parent
        release = (self._torch / "version.py").read_text()  # It names the commit too.
        self.torch_version = re.findall(r"""__version__ = ['"](.*)['"]""", release)[0]
        if tuple(map(int, re.findall(r"\d+", self.torch_version)[:2])) < _OLDEST_TORCH:
            raise UsageError(
                f"the npu device needs torch {'.'.join(map(str, _OLDEST_TORCH))} or newer, and "
                f"this is {self.torch_version}; upgrade it with `pip install -U torch`"
            )
        sources = [path.read_text() for path in sorted(_SOURCE.iterdir())]
        digest = hashlib.sha256(repr((release, sources, _FLAGS)).encode()).hexdigest()[:16]
        name = f"npu-torch-{self.torch_version}-{digest}{sysconfig.get_config_var('EXT_SUFFIX')}"
        self.path = _cache_folder() / name

    def is_built(self) -> bool:
        return os.path.exists(self.path)

    def check_can_build(self) -> None:
        """Raises UsageError with what is missing."""
        if not shutil.which(compiler := _compiler()[0]):
            raise UsageError(
                f"the npu device needs a C++ compiler once, and {compiler!r} was not found; "
                "install one (apt install g++, or dnf install gcc-c++), or name yours in CXX"
            )
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            raise UsageError(
                "the npu device needs Python's headers once, and Python.h was not found; install "
                "them (apt install python3-dev, or dnf install python3-devel)"
            )
        nearest = next(folder for folder in self.path.parents if os.path.exists(folder))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise self._cannot_cache(f"{plain(nearest)} is no folder that may be written to")

    def build(self) -> None:
        """Unless it is in the cache. Of processes that come together, one builds."""
        if self.is_built():
            return
        self.check_can_build()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.with_suffix(".lock").open("a+") as lock:
                _take(lock)
                if not self.is_built():
                    self._compile()
        except OSError as error:
            raise self._cannot_cache(str(error)) from None

    def _compile(self) -> None:
        _say(
            f"building the npu device for torch {self.torch_version}, once; "
            f"it takes under a minute, and is kept in {plain(self.path.parent)}"
        )
        # A builder that was killed may have left its compiler running, so each has its own name.
        unfinished = self.path.with_suffix(f".{os.getpid()}.part")
        command = [
            *(*_compiler(), *_FLAGS, f"-I{self._torch}/include"),
            *(f"-I{sysconfig.get_path('include')}", str(_SOURCE / "module.cpp")),
            *(f"-L{self._torch}/lib", *_LIBRARIES, "-o", str(unfinished)),
        ]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode:
                log = self.path.with_suffix(".log")
                log.write_text(f"{shlex.join(command)}\n{done.stderr}")
                raise UsageError(
                    f"{command[0]} ended with status {done.returncode} on the npu device for torch "
                    f"{self.torch_version}. It needs C++20 (g++ 11 or clang 15; name one in CXX) "
                    f"and 3 GB of memory. All its output is in {plain(log)}, which begins:\n"
                    + "\n".join(done.stderr.splitlines()[:_SHOWN_LINES])
                )
            unfinished.replace(self.path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _cannot_cache(self, reason: str) -> UsageError:
        return UsageError(
            f"cannot build the npu device in {plain(self.path.parent)}: {reason}; "
            "name another folder in CCL_CACHE_DIR"
        )


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ccl")
    return Path(os.path.expanduser(settings.read("CCL_CACHE_DIR") or default)).absolute()


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def _take(lock: TextIO) -> None:
    """The file names its last holder. The kernel unlocks it however that process ends."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.seek(0)
        _say(f"waiting for {plain(lock.read()) or 'another process'} to build the npu device")
        fcntl.flock(lock, fcntl.LOCK_EX)
    lock.truncate(0)
    print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=lock, flush=True)


def _say(text: str) -> None:
    print(f"ccl: {text}\n", end="", file=sys.stderr, flush=True)
