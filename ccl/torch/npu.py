"""Importing this makes `npu` a device of torch, on the simulated devices.

See docs/guides/torch-npu.md.
"""

from ccl.torch.device.loading import load as _load

_load()

from ccl.torch.device.sharing import as_ccl, as_torch  # noqa: E402

__all__ = ["as_ccl", "as_torch"]
