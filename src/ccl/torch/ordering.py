"""What the backend needs of the npu device. Until that is loaded, groups have no streams."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch


class PlacedCall(Protocol):
    """A call on tensors of the device. The current stream's earlier work has run."""

    device: torch.device
    args: tuple[Any, ...]
    """With each tensor as a CPU tensor on the same memory."""

    def check(self, is_async: bool) -> None:
        """Before anything is sent. Raises RaceError."""

    def issue(self, work: Any) -> None:
        """The communicator has taken the call. A blocking one has no work."""

    def finish(self) -> None:
        """Its outputs are written."""

    def join(self) -> None:
        """The program has waited for it, on the current stream."""

    def observe(self) -> None:
        """The program has learnt that it is over."""


class GroupStreams(Protocol):
    def place(
        self, name: str, args: tuple[Any, ...], writes: bool, peer: Hashable = None
    ) -> PlacedCall | None:
        """None for tensors on the CPU. With `writes`, those of the first argument are outputs."""

    def synchronize(self) -> None:
        """For a barrier: wait for the current stream, and for the group's collectives."""

    def close(self) -> None: ...


make_group_streams: Callable[[str], GroupStreams] | None = None
"""It takes the group's name."""
