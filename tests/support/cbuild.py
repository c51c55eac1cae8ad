"""Compiles and runs the standalone C tests in tests/c, here or for aarch64 under qemu-user."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SANITIZERS = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")

_FLAGS = ("-std=c11", "-O3", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", "-pthread")


def compile_and_run(sources, folder, *, flags=(), args=(), aarch64=False, timeout_s=100):
    """Builds a program in `folder`, runs it, and returns what it printed.

    `sources` are relative to the project's root, and their folders are searched for headers.
    `flags` come last, so they override the defaults. The test is skipped if a tool is missing,
    and fails unless both steps succeed.
    """
    compiler, emulator = ("aarch64-linux-gnu-gcc", ["qemu-aarch64"]) if aarch64 else ("cc", [])
    for tool in [compiler, *emulator]:
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    paths = [ROOT / source for source in sources]
    includes = sorted({f"-I{path.parent}" for path in paths})
    linking = ["-static"] if aarch64 else []  # So the emulator needs no libraries of the target's.
    program = Path(folder) / paths[0].stem
    _run([compiler, *_FLAGS, *includes, *linking, *paths, "-o", program, *flags], timeout_s)
    return _run([*emulator, program, *args], timeout_s)


def _run(command, timeout_s):
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, timeout=timeout_s)
    if done.returncode:
        pytest.fail(f"{' '.join(words)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout
