"""Makes what torch asks for when a group has the backend "ccl"."""

from typing import Any

import torch

from ccl.errors import Error
from ccl.torch import ordering, releases


def create(options: Any, config: object) -> object:
    """For torch's `_DistributedBackendOptions`, and the user's `pg_options`."""
    releases.check_release()  # First, since the rest may not even import on an old one.
    from ccl.torch.errors import raise_for_torch
    from ccl.torch.joining import join

    try:
        if ordering.make_group_streams:  # Or a communicator would choose the current device.
            torch.get_device_module("npu").init()
        comm = join(options, config)
    except Error as error:
        raise_for_torch(error)
    if releases.HAS_PYTHON_BACKENDS:
        from ccl.torch.backend import Backend

        return Backend(comm, options.group_id)
    from ccl.torch.group import ProcessGroup

    return ProcessGroup(comm, options.group_id)
