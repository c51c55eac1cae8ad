"""Before torch 2.14, Python cannot subclass `c10d.Backend`, and has to be the whole group."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed import distributed_c10d
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ccl.comm.communicator import Communicator
from ccl.errors import ArgumentError, UsageError
from ccl.log import logger
from ccl.torch.calls import Calls
from ccl.torch.compiling import never_compiled
from ccl.torch.forms import tensors_in
from ccl.torch.releases import OLDER_LIMIT
from ccl.torch.work import Done


@never_compiled
class ProcessGroup(Calls, dist.ProcessGroup):
    supports_splitting = False  # Torch asks, if the group has a `device_id`.

    def __init__(self, comm: Communicator, group_name: str) -> None:
        dist.ProcessGroup.__init__(self, comm.rank, comm.size)  # type: ignore[call-arg]
        Calls.__init__(self, comm, group_name)
        # Checkpointing asks for our devices. With no backend object, a call that we lack raises.
        self._devices = ("cpu", "npu") if self._streams else ("cpu",)
        for device in self._devices:
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, None)
        self._description = ""

    # ---- Names, without which meshes and functional collectives cannot find the group ----

    def getGroupName(self) -> str:
        return self._group_name

    def setGroupName(self, name: str) -> None:
        self._group_name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # ---- What a group would pass on to its backend ----

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Done:
        return self.end_coalescing()

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0 already."""

    def get_group_store(self) -> Store:
        return distributed_c10d._world.pg_map[self][1]

    # ---- What cannot work here must not pass in silence ----

    splitGroup = Calls.split_group  # C++ would crash.

    def _get_backend(self, device: torch.device) -> Any:
        if device.type in self._devices:
            return self
        raise UsageError(f"this group has no backend object for {device}, because {OLDER_LIMIT}")

    def _check_surroundings(self) -> None:
        if self._n_collectives == 1:
            self._warn_of_other_backends()
        if any(type(m).__name__ == "CommDebugMode" for m in _get_current_dispatch_mode_stack()):
            raise ArgumentError(f"CommDebugMode would miss this call, because {OLDER_LIMIT}")

    def _warn_of_other_backends(self) -> None:
        """Torch tells a backend nothing of the others, and lists them only once it is made."""
        names = distributed_c10d._world.pg_backend_config.get(self, "")
        pairs = [pair.partition(":") for pair in names.split(",")]
        is_covered = all(device in self._devices for device, _, _ in pairs)
        if len({backend for _, _, backend in pairs}) > 1 and not is_covered:
            logger.warning(
                "of %r only ccl is in use, for CPU tensors alone, because %s, or make a group for "
                "each backend",
                *(names, OLDER_LIMIT),
            )

    def _explained(self, refusal: ArgumentError, args: tuple[Any, ...]) -> str:
        plain = torch.Tensor.__torch_dispatch__
        if all(
            x.device.type in self._devices and type(x).__torch_dispatch__ is plain
            for x in tensors_in(args)
        ):
            return str(refusal)
        return f"{refusal}. No other backend, device or subclass can take it, as {OLDER_LIMIT}"
