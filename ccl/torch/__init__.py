"""The PyTorch backend: `torch.distributed.init_process_group("ccl")`.

Importing this registers the backend, if torch has not. Everything else is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING

from _ccl_autoload import register as _register

if TYPE_CHECKING:
    from ccl.torch.hooks import bfloat16_hook
    from ccl.torch.lookup import communicator
    from ccl.torch.memory import keep_gradients_on_device, to_device_memory

__all__ = ["bfloat16_hook", "communicator", "keep_gradients_on_device", "to_device_memory"]

_MODULE_BY_NAME = {
    "bfloat16_hook": "hooks",
    "communicator": "lookup",
    "keep_gradients_on_device": "memory",
    "to_device_memory": "memory",
}


def _resolve(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'ccl.torch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ccl.torch.{_MODULE_BY_NAME[name]}"), name)


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.
    __getattr__ = _resolve


def __dir__() -> list[str]:
    return __all__


try:
    importlib.import_module("torch")
except ModuleNotFoundError as error:
    if error.name == "torch":
        error.add_note("ccl.torch needs PyTorch: pip install torch")
    raise
_register()
