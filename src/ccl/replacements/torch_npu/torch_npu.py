"""For a script that imports torch_npu before torch. Loading the device replaces this module."""

import ccl.torch.npu  # noqa: F401
