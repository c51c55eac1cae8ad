"""The queue of a shared-memory link, in C alone."""

import pytest

from support.cbuild import compile_and_run

PARTS = "link", "writer", "reader", "invitation", "connection"
SOURCES = [
    "tests/c/test_shm_queue.c",
    "src/ccl/transports/c/index.c",
    "src/ccl/transports/c/restartable.c",
]
SOURCES += [f"src/ccl/transports/c/shm_{part}.c" for part in PARTS]
# GCC warns that ThreadSanitizer ignores fences. Ours order wake-ups and revocations, never data.
THREAD_SANITIZER = ["-O1", "-g", "-fsanitize=thread", "-Wno-tsan"]


def test_under_thread_sanitizer(tmp_path):
    printed = compile_and_run(SOURCES, tmp_path, flags=THREAD_SANITIZER, args=[2100])
    assert printed == "2100 messages each way, zero-copy and declined\n"


@pytest.mark.slow
@pytest.mark.parametrize("aarch64", [False, True])
def test_at_length(tmp_path, aarch64):
    printed = compile_and_run(SOURCES, tmp_path, args=[50_000], aarch64=aarch64)
    assert printed == "50000 messages each way, zero-copy and declined\n"
