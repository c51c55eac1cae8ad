"""System calls that an old kernel lacks, or a sandbox refuses."""

import ctypes
import errno
import platform
import struct

# Their numbers on x86-64 and on aarch64.
SYSTEM_CALLS = {
    "close_range": (436, 436),
    "madvise": (28, 233),
    "memfd_create": (319, 279),
    "pidfd_open": (434, 434),
    "prctl": (157, 167),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "sched_setaffinity": (203, 122),
}


def forbid(name, error=errno.EPERM):
    """Make a system call fail in this thread and those that it starts, as a container may."""
    load_number, jump_if_equal, finish, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    rules = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, SYSTEM_CALLS[name][platform.machine() == "aarch64"]),
        (finish, 0, 0, fail | error),
        (finish, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    prctl, no_new_privileges, set_seccomp, as_filter = ctypes.CDLL(None).prctl, 38, 22, 2
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(as_filter), program) == 0
