"""What a call asked for: as a hash that ranks compare, and as text for when they differ."""

import contextlib
import dataclasses
import hashlib
import os
import reprlib
from typing import Any

import numpy as np

from ccl.engine._engine import LIBRARY_FOLDERS, Run

LIBRARY_FOLDERS.append(os.path.dirname(os.path.dirname(__file__)) + os.sep)
LIBRARY_FOLDERS.append(contextlib.__file__)  # It stands between a `with` of ours and the user.

# No rank can finish one of these unless every rank has made the same call.
_SYNCHRONISING = frozenset(
    {"all_reduce", "all_gather", "all_gather_object", "reduce_scatter", "all_to_all"}
    | {"barrier", "split"}
)
_brief = reprlib.Repr()
_brief.maxlist = 16


@dataclasses.dataclass(frozen=True, slots=True)
class Call:
    """The arguments of a call that ranks must agree on, and those that explain it."""

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[int | None, ...] = ()
    """None stands for an axis whose length may differ between ranks."""
    op: str | None = None
    root: int | None = None
    counts: tuple[int, ...] | None = None
    form: str = ""
    """The argument that picks this variant of the call, as its user would write it."""
    remark: str = ""
    """Shown, and not compared."""
    method: str = ""
    """How the call is run, which must agree too."""
    is_refused: bool = False

    @property
    def is_message(self) -> bool:
        return self.name.startswith(("send", "recv"))

    @property
    def is_send(self) -> bool:
        return self.name.startswith("send")

    @property
    def is_receive(self) -> bool:
        return self.name.startswith("recv")

    @property
    def synchronises(self) -> bool:
        return self.name in _SYNCHRONISING and not self.is_refused

    def digest(self) -> int:
        """Equal for calls that match, and run by the same method."""
        agreed = (str(self.dtype), self.shape, self.op, self.root, self.counts, self.form)
        text = repr((not self.is_message and self.name, agreed, self.method))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

    def __str__(self) -> str:
        shape = ", ".join("*" if length is None else str(length) for length in self.shape)
        parts = [
            self.dtype is not None and f"{self.dtype}[{shape}]",
            self.op and f"op={self.op}",
            self.root is not None and f"root={self.root}",
            self.counts is not None and f"counts={show_counts(self.counts)}",
            self.form,
            self.remark,
        ]
        return f"{self.name}({', '.join(part for part in parts if part)})"


def show_counts(counts: tuple[int, ...]) -> str:
    return _brief.repr(list(counts))


def site_of(run: Run) -> str:
    """Where the user's code made the call, and on which tensor if that has a name."""
    text = "at {}:{}".format(*site) if (site := run.site) else "from inside a library"
    if run.subject:
        tensor_id, name = run.subject
        text += f" on tensor {tensor_id}" + (f" {name!r}" if name else "")
    return text


def describe(run: Run) -> str:
    """Such as 'all_reduce(float32[8], op=sum), call #3, at train.py:20'."""
    label = f"tag {run.tag}" if run.call.is_message else f"call #{run.number}"
    return f"{run.call}, {label}, {site_of(run)}"
