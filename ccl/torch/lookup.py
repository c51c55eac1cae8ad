"""Finds what is ours behind one of torch's groups."""

import torch.distributed as dist

from ccl.comm.communicator import Communicator
from ccl.errors import ArgumentError, UsageError
from ccl.torch.calls import Calls


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """The communicator behind a process group; by default, behind the world.

    Its calls and torch's share one order. The group owns it, so leave closing to torch.
    """
    if group is None and (group := dist.group.WORLD) is None:
        raise UsageError('communicator: call torch.distributed.init_process_group("ccl") first')
    if not (calls := calls_of(group)):
        raise ArgumentError(
            f"communicator: group={group!r}, expected a group that has this rank as a member, "
            'and was made with the backend "ccl"'
        )
    return calls.comm


def calls_of(group: object) -> Calls | None:
    """None unless ccl carries the group's tensors on some device."""
    if type(group) is not dist.ProcessGroup:
        return group if isinstance(group, Calls) else None
    for device in sorted(group._device_types, key=str):
        backend = group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.
        if isinstance(backend, Calls):
            return backend
    return None
