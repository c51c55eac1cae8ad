"""From torch 2.14, a backend like Gloo's: inside torch's own group, and behind its dispatcher.

Torch passes a few methods of groups and works on to C++ backends only. Importing this module makes
them reach ours too, and leaves them as they were for any other.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ccl.comm.communicator import Communicator
from ccl.torch.calls import Calls
from ccl.torch.compiling import never_compiled, skip_frames
from ccl.torch.lookup import calls_of
from ccl.torch.work import work_behind

_in_use: set["Backend"] = set()
"""The wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL keeps only a backend's C++ half alive."""


@never_compiled
class Backend(Calls, c10d.Backend):
    # Torch's own properties of these names would call themselves without end.
    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_reconfigure = supports_time_estimate = supports_window = False

    def __init__(self, comm: Communicator, group_name: str) -> None:
        c10d.Backend.__init__(self, comm.rank, comm.size)
        Calls.__init__(self, comm, group_name)
        _in_use.add(self)

    def abort(self) -> None:
        _in_use.discard(self)
        Calls.abort(self)

    def shutdown(self) -> None:
        _in_use.discard(self)
        Calls.shutdown(self)

    @property
    def options(self) -> c10d.Backend.Options:
        return c10d.Backend.Options(self.getBackendName(), self.timeout)


def _pass_on(owner: type, names: str, find_ours: Callable[[Any], object]) -> None:
    for name in names.split():
        if torchs := getattr(owner, name, None):
            setattr(owner, name, _ours_or_torchs(name, torchs, find_ours))


def _ours_or_torchs(
    name: str, torchs: Callable[..., Any], find_ours: Callable[[Any], object]
) -> Callable[..., Any]:
    @functools.wraps(torchs)
    def method(self: object, *args: Any, **named: Any) -> Any:
        ours = find_ours(self)
        return getattr(ours, name)(*args, **named) if ours else torchs(self, *args, **named)

    return skip_frames(method)


def _only_backend_of(group: dist.ProcessGroup) -> Calls | None:
    calls = calls_of(group)
    backends = (group._get_backend(device) for device in group._device_types)
    return calls if calls and all(getattr(b, "wrapped_pg", b) is calls for b in backends) else None


_WORK_METHODS = "is_completed is_success exception result source_rank _source_rank"
_GROUP_METHODS = "name _get_backend_name gather_single split_group merge_remote_group"
_pass_on(dist.Work, _WORK_METHODS, work_behind)
_pass_on(dist.ProcessGroup, _GROUP_METHODS, _only_backend_of)
