"""Which releases of torch will do, and what the older of them cannot."""

import re

import torch

from ccl.errors import UsageError

_RELEASE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

HAS_PYTHON_BACKENDS = _RELEASE >= (2, 14)
"""Python can subclass `c10d.Backend`."""

OLDER_LIMIT = (
    f"in torch {torch.__version__} a backend in Python stands for its whole group, and is called "
    "past torch's dispatcher. Upgrade to torch 2.14"
)


def check_release() -> None:
    """A release that is newer than any we know is tried."""
    if _RELEASE < (2, 8):
        raise UsageError(
            f"ccl needs torch 2.8 or newer, and this is {torch.__version__}; upgrade it with "
            "`pip install -U torch`, or use Gloo"
        )


def check_can_mix_backends(names_by_device: dict[str, str]) -> None:
    if not HAS_PYTHON_BACKENDS:
        names = ",".join(f"{device}:{name}" for device, name in names_by_device.items())
        raise UsageError(
            f"CCL_REPLACE: cannot replace Gloo alone in {names!r}, because {OLDER_LIMIT}, or make "
            "a group for each backend"
        )
