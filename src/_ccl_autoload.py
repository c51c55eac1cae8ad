"""The entry point that every `import torch` calls, in programs that never use ccl too.

So it changes nothing for them: it only gives torch a name, and raises nothing unless `CCL_REPLACE`
is set. It stands outside the package because a program may have a `ccl.py` of its own.
"""

import importlib
import importlib.util
import logging
import os
from types import ModuleType
from typing import Any

BACKEND_NAME = "ccl"
NPU_BACKEND_NAME = "hccl"


def register() -> None:
    """Give torch the backend's name, and replace what `CCL_REPLACE` asks for."""
    try:
        import torch.distributed as dist

        if not dist.is_available():
            return
        _add_backend(dist.Backend)
    except Exception as error:
        # Not `warnings`, which `-W error` would turn into an exception.
        logging.getLogger("ccl").warning("cannot register ccl as a backend of torch: %r", error)
    if os.environ.get("CCL_REPLACE"):
        _load("ccl.torch.replacement").apply()


def register_for_npu() -> None:
    """The npu device has been loaded. Ascend's name for its backend then means ours too."""
    import torch.distributed as dist

    if dist.is_available():
        devices = ["cpu", "npu"]
        _add_backend(dist.Backend)
        dist.Backend.register_backend(NPU_BACKEND_NAME, create, extended_api=True, devices=devices)
        dist.Backend.backend_capability[BACKEND_NAME] = devices


def create(options: Any, config: Any) -> Any:
    """Torch calls this for each group that has the backend."""
    return _load("ccl.torch.creation").create(options, config)


class _Plugins(dict[str, Any]):
    """Before 2.14, torch leaves "cpu:gloo" with no default backend if `keys()` has any plugin."""

    def keys(self) -> Any:
        others = super().keys() - {BACKEND_NAME.upper(), NPU_BACKEND_NAME.upper()}
        return super().keys() if others else others


def _add_backend(registry: Any) -> None:
    """Unless an earlier call or another package has taken the name."""
    if BACKEND_NAME.upper() not in registry._plugins:
        if not registry._plugins:
            registry._plugins = _Plugins()
        registry.register_backend(BACKEND_NAME, create, extended_api=True, devices=["cpu"])
        # A group keeps one backend of each type. As CUSTOM, we would share ours with other plugins.
        registry.backend_type_map[BACKEND_NAME] = registry.backend_type_map["undefined"]


def _load(name: str) -> ModuleType:
    found = importlib.util.find_spec("ccl")
    if found and found.submodule_search_locations is None:
        raise ImportError(f"{found.origin} hides the ccl package from torch; give it another name")
    return importlib.import_module(name)
