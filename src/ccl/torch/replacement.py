"""`CCL_REPLACE`: loads the npu device, and makes each group that asks for Gloo with ccl.

Torch builds Gloo's groups in one private function, which before 2.14 heeds no registration of that
name. So that function is wrapped, and torch's tables are then given the name that was asked for.
"""

import functools
import importlib
from typing import Any

from torch.distributed import distributed_c10d

from _ccl_autoload import BACKEND_NAME, NPU_BACKEND_NAME
from ccl import log, settings

_make_group = distributed_c10d._new_process_group_helper


def apply() -> None:
    """Replace what `CCL_REPLACE` names. Safe twice."""
    names = settings.parse_replaced(settings.read("CCL_REPLACE") or "", "CCL_REPLACE")
    if "gloo" in names and distributed_c10d._new_process_group_helper is _make_group:
        log.configure()
        distributed_c10d._new_process_group_helper = _make_group_without_gloo
        log.logger.info("CCL_REPLACE: torch.distributed uses ccl in place of gloo")
    if "torch_npu" in names:
        importlib.import_module("ccl.torch.npu")


@functools.wraps(_make_group)
def _make_group_without_gloo(
    group_size: int,
    group_rank: int,
    global_ranks_in_group: list[int],
    backend: str,
    *args: Any,
    **named: Any,
) -> Any:
    place = group_size, group_rank, global_ranks_in_group
    asked = distributed_c10d.BackendConfig(distributed_c10d.Backend(backend))
    if "gloo" not in asked.get_device_backend_map().values():
        return _make_group(*place, backend, *args, **named)
    group, store = _make_group(*place, _with_ccl(asked.get_device_backend_map()), *args, **named)
    if store is not None:  # This rank is a member.
        distributed_c10d._world.pg_map[group] = backend, store
        distributed_c10d._world.pg_backend_config[group] = str(asked)
    return group, store


def _with_ccl(names_by_device: dict[str, Any]) -> str:
    from ccl.torch import releases

    if set(names_by_device.values()) <= {"gloo", BACKEND_NAME, NPU_BACKEND_NAME}:
        return BACKEND_NAME
    releases.check_can_mix_backends(names_by_device)
    return ",".join(
        f"{device}:{BACKEND_NAME if name == 'gloo' else name}"
        for device, name in names_by_device.items()
    )
