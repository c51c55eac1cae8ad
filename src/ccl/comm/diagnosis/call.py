"""What a run asked for, in words. The engine keeps only numbers, until somebody asks."""

import dataclasses
from typing import Any, Self

import numpy as np

from ccl.comm.lifecycle import Lifecycle
from ccl.engine import _engine as native
from ccl.engine._engine import Engine, Run
from ccl.errors import plain, show

# No rank can finish one of these unless every rank has made the same call.
_SYNCHRONISING = frozenset(
    {"all_reduce", "all_gather", "all_gather_object", "reduce_scatter", "all_to_all"}
    | {"all_to_all_object", "barrier", "split"}
)
_FORMS = {
    native.FORM_EXCLUSIVE: "exclusive=True",
    native.FORM_AUTO_COUNTS: "counts='auto'",
    native.FORM_NO_OUT: "out=None",
    native.FORM_PARTIAL: "partial=True",
    native.FORM_SYNCHRONOUS: "synchronous=True",
}
# The forms in which each rank has rows, and perhaps counts, of its own: all that they agree on.
_RAGGED_FORMS = {
    native.FORM_AUTO_COUNTS: "counts='auto'",
    native.FORM_BOTH_COUNTS: "send_counts, recv_counts",
    native.FORM_NO_RECV_COUNTS: "send_counts",
}


@dataclasses.dataclass(frozen=True, slots=True)
class Call:
    """The arguments of a call that ranks must agree on, and those that explain it."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int, ...]
    op: str | None
    root: int | None
    remark: str
    """The rest, as its user would write it; or why it was refused."""
    method: str
    """How the call is run, which must agree too."""
    is_refused: bool
    agreed_remark: str | None = None
    """For a ragged call, what is the same on all ranks."""

    @classmethod
    def of(cls, run: Run) -> Self:
        name, dtype, shape, op, form, counts, method = run.description
        remarks, root = [], None
        if run.is_in_window:
            return cls(name, dtype, shape, op, root, _remark_in_window(run, counts), "", False)
        if run.is_message and is_raw(run):
            peer = "ANY_SOURCE" if run.peer == native.ANY_PEER else run.peer
            remarks.append(f"{'dest' if run.is_send else 'source'}={peer}")
        elif run.is_message:
            if name.startswith("sendrecv"):
                name = name.replace("sendrecv", "send" if run.is_send else "recv")
            peer = "ccl.ANY" if run.peer == native.ANY_PEER else run.peer
            remarks.append(f"{'dst' if run.is_send else 'src'}={peer}")
        elif run.is_refused:
            remarks.append(run.subject or "")
        elif run.peer != native.NO_ROOT:
            root = run.peer
        if form == native.FORM_BOTH_COUNTS:
            sent, received = list(counts[: len(counts) // 2]), list(counts[len(counts) // 2 :])
            remarks.append(f"send_counts={show(sent)}, recv_counts={show(received)}")
        elif form == native.FORM_NO_RECV_COUNTS:
            remarks.append(f"send_counts={show(list(counts))}")
        elif counts:
            remarks.append(f"counts={show(list(counts))}")
        if form in _FORMS:
            remarks.append(_FORMS[form])
        agreed = _RAGGED_FORMS.get(form) or (", ".join(remarks) if counts else None)
        if run.operation.intake == native.AS_BYTES:
            is_known = shape and shape[0] != native.RAGGED_AXIS and form != native.FORM_NO_OUT
            remarks[:0], dtype = [f"{shape[0]} bytes"] if is_known else [], None
        dtype = None if form == native.FORM_NO_OUT else dtype  # Only the root knows it.
        remark = ", ".join(remarks)
        return cls(name, dtype, shape, op, root, remark, method or "", run.is_refused, agreed)

    def agreed_part(self) -> "Call | None":
        """A ragged call without the rows and counts that are this rank's own; else None."""
        if self.agreed_remark is None:
            return None
        shape = (native.RAGGED_AXIS, *self.shape[1:])
        return dataclasses.replace(self, shape=shape, remark=self.agreed_remark)

    def __str__(self) -> str:
        lengths = ["*" if length == native.RAGGED_AXIS else str(length) for length in self.shape]
        parts = [
            self.dtype is not None and f"{self.dtype}[{', '.join(lengths)}]",
            self.op and f"op={self.op}",
            self.root is not None and f"root={self.root}",
            self.remark,
        ]
        return f"{self.name}({', '.join(part for part in parts if part)})"


def _remark_in_window(run: Run, numbers: tuple[int, ...]) -> str:
    peer = "src" if run.operation.builder in ("get", "wait_signal") else "dst"
    details = [f"{'count' if run.is_receive else 'offset'}={number}" for number in numbers]
    return ", ".join([f"{peer}={run.peer}", *details])


def is_raw(run: Run) -> bool:
    """Whether the call came from the MPI layer, whose words it is then shown in."""
    return run.operation.intake != native.BY_INDEX


def takes(receive_tag: int, send_tag: int) -> bool:
    """A tag below 0 is ANY_TAG, or that of a message which a probe has reserved."""
    return receive_tag < 0 or receive_tag == send_tag


def needs_confirming(engine: Engine) -> bool:
    """Whether the last collective could end here although another rank's differs."""
    for run in engine.recent_runs():
        if run.number == engine.n_collectives and not run.is_message:
            names = run.operation.name, run.operation.builder
            return run.is_refused or _SYNCHRONISING.isdisjoint(names)
    return False


def site_of(run: Run) -> str:
    """Where the user's code made the call, and on which tensor if that has a name."""
    text = plain("at {}:{}".format(*site)) if (site := run.site) else "from inside a library"
    if run.subject and not run.is_refused:
        tensor_id, name = run.subject
        text += f" on tensor {tensor_id}" + (f" {name!r}" if name else "")
    return text


def describe(run: Run) -> str:
    """Such as 'all_reduce(float32[8], op=sum), call #3, at train.py:20'."""
    if run.is_in_window:
        return f"{Call.of(run)} {site_of(run)}"
    tag = "any tag" if run.tag < 0 else f"tag {run.tag}"
    label = tag if run.is_message else f"call #{run.number}"
    return f"{Call.of(run)}, {label}, {site_of(run)}"


def is_shown_in(text: str, run: Run) -> bool:
    """Whether the text describes the run, or is a mismatch's report that has a line for it."""
    is_listed = f"call #{run.number} of" in text and f"{Call.of(run)} {site_of(run)}" in text
    return is_listed or describe(run) in text


def current_activity(engine: Engine, life: Lifecycle) -> str:
    """Such as 'in barrier(), call #4, at train.py:9', to follow a verb."""
    runs = engine.recent_runs()
    if pending := [run for run in runs if run.state == native.RUN_PENDING]:
        return f"in {describe(min(pending, key=lambda run: run.order))}"
    if runs:
        return f"after {describe(max(runs, key=lambda run: run.order))}"
    return "before its first call" if life.settled.is_set() else "during init"
