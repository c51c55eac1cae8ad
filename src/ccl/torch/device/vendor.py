"""What `import torch_npu` gives: the device, and none of Ascend's own operators."""

from collections.abc import Callable
from typing import NoReturn

import torch

from ccl.torch.device import module as npu  # noqa: F401

__path__: list[str] = []
__version__ = str(torch.__version__).partition("+")[0]  # Its releases take torch's numbers.


def _autoload() -> None:
    """The entry point of the real package, which leads here if that is installed too."""


def __getattr__(name: str) -> Callable[..., NoReturn]:
    text = f"ccl simulates the npu device, and not Ascend's torch_npu.{name}"
    if not name.startswith("npu_"):
        raise AttributeError(text)

    # Libraries import these operators as soon as they see the device, and may never call them.
    def refuse(*args: object, **named: object) -> NoReturn:
        raise NotImplementedError(f"{text}; use torch's own operators")

    return refuse
