"""Arguments that stand in for the recorded ones: the same shapes and sizes, and no real data."""

import collections
import math
from typing import Any

import ml_dtypes  # noqa: F401  Teaches numpy the names of its dtypes.
import numpy as np

import ccl
from ccl.comm.trace.file import Record
from ccl.engine._engine import view_of
from ccl.errors import ArgumentError, plain

_PEERS = {peer.value: peer for peer in (ccl.ANY, ccl.NOBODY)}


def config_from(fields: Record, longest_wait_s: float) -> ccl.Config:
    try:
        timeout_s = min(float(fields.get("timeout", math.inf)), longest_wait_s)
        init_timeout_s = float(fields.get("init_timeout", math.inf))
        fields = fields | {"timeout": timeout_s, "init_timeout": init_timeout_s}
        return ccl.Config(**fields)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"the trace has a config that is not valid: {plain(error)}") from None


class Buffers:
    """Zeros, each lent to one call at a time. Lengths are rounded up, so that few are needed."""

    def __init__(self) -> None:
        self._free: dict[object, list[Any]] = collections.defaultdict(list)

    def lend(
        self, n_elems: int, dtype: np.dtype[Any], device: int | None, borrowed: list[Any]
    ) -> Any:
        step = 1 << max(0, n_elems.bit_length() - 3)
        capacity = n_elems + -n_elems % step
        key = capacity, dtype, device
        try:
            buffer = self._free[key].pop()
        except IndexError:
            if device is None:
                buffer = np.empty(capacity, dtype)
            else:
                buffer = ccl.npu.empty(capacity, dtype, device=device)
            view_of(buffer, "buffer").view(np.uint8).fill(0)  # Written, so the pages are real.
        borrowed.append((key, buffer))
        return buffer[:n_elems]

    def take_back(self, borrowed: list[Any]) -> None:
        for key, buffer in borrowed:
            self._free[key].append(buffer)


def arguments_for(
    recorded: Record, device: int, buffers: Buffers, borrowed: list[Any]
) -> dict[str, Any]:
    """A call's keyword arguments. `borrowed` gets the buffers that they use."""

    def array(form: Record, inside: Any = None) -> Any:
        dtype, shape = np.dtype(form["dtype"]), tuple(form["shape"])
        if form["memory"] == "number":
            return np.zeros((), dtype)[()]
        n_elems, stride = math.prod(shape), 2 if form.get("strided") else 1
        if inside is not None and stride == 1:
            return inside.reshape(-1)[form["offset_in_out"] :][:n_elems].reshape(shape)
        place = device if form["memory"] == "device" else None
        whole = buffers.lend(n_elems * stride, dtype, place, borrowed)
        return whole.reshape(shape) if stride == 1 else whole.reshape((*shape, 2))[..., 0]

    arguments = {name: _value(name, each) for name, each in recorded.items()}
    if "dtype" in recorded.get("out", ()):
        arguments["out"] = array(recorded["out"])
    if "dtype" in recorded.get("x", ()):
        is_inside = "offset_in_out" in recorded["x"] and not recorded["out"].get("strided")
        arguments["x"] = array(recorded["x"], arguments["out"] if is_inside else None)
    return arguments


def _value(name: str, recorded: Any) -> Any:
    if name == "obj":
        return bytes(recorded["pickled_bytes"])
    if name == "objs":
        return [_value("obj", each) for each in recorded]
    if name == "op":
        return _op(str(recorded))
    if name == "timeout":
        return float(recorded)
    return _PEERS.get(recorded, recorded) if isinstance(recorded, str) else recorded


def _op(name: str) -> Any:
    """A ufunc of another library becomes a sum."""
    if name == "premul_sum":
        return ccl.premul_sum(2)
    if name.strip().upper() in ccl.Op.__members__:
        return name
    return ufunc if isinstance(ufunc := vars(np).get(name), np.ufunc) else "sum"
