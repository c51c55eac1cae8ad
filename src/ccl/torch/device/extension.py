"""The C++ half, from csrc/. Importing this builds it, if it is not in the cache."""

import importlib.util
from typing import Any

import torch  # noqa: F401 (The extension links to the libraries that this loads.)

from ccl.errors import UsageError, plain
from ccl.torch_extension import MODULE_NAME, Extension


def _load() -> Any:
    extension = Extension()
    extension.build()
    spec = importlib.util.spec_from_file_location(MODULE_NAME, extension.path)
    assert spec and spec.loader
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise UsageError(
            f"cannot load the npu device ({error}); delete {plain(extension.path)} to have it "
            "built again, or name another folder in CCL_CACHE_DIR"
        ) from None
    return module


native = _load()
