"""Finds what is ours behind one of torch's groups."""

import torch.distributed as dist

from ccl.comm.communicator import Communicator
from ccl.errors import ArgumentError, UsageError
from ccl.torch.calls import Calls


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """Give the `ccl.Communicator` behind a process group, by default the world.

    Its calls and torch's share one order. The group owns it, so leave closing to torch.

    Raises:
        UsageError: `init_process_group` has not been called.
        ArgumentError: The group does not use ccl, or this rank is not a member.

    Example:
        >>> ccl.torch.communicator().all_reduce(dist.get_rank() + 1)
        3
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
