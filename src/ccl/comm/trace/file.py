"""What `CCL_TRACE` writes: for each process a file, with one JSON record on each line.

A record goes to the kernel in one write, so it outlives a process that is killed. Arguments are
recorded by their shapes and sizes, never by their contents.

A file is named `*.ccl.jsonl`. Each record's `record` field gives its kind, and `ns` is the host's
monotonic clock. A file that is cut off is read up to its last whole record.

process
    The first record. It has `format`, `version` (1), `ccl_version`, `pid` and `hostname`; `host`
    and `clock`, which are equal in processes that share those; and `wall_ns` and `ns` of one
    moment.
call
    Written before the call blocks. It has `id`, `name`, `communicator`, `site` (file and line),
    `arguments`, `thread`, `ns` and `mode`, which is `blocking`, `async`, `group` or `stream`. It
    may have `group`, and `tensor` (id and name). A call in a captured graph is recorded at each
    replay.
end
    It has the call's `id`, and `ns`. It may have `algorithm`, `sender` and `tag`, `error` (type
    and message) or `withdrawn`. A call that first exchanges its lengths, such as an object call,
    has no `algorithm`. If a call has several ends, the first counts.
communicator
    It has `id`, `config` and `made_by` (the split, subgroup, shrink or grow); and `hash`, `rank`
    and `size` once they are known. If a communicator has several records, the last counts.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
import numbers
import os
import pickle
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ccl import machine, settings
from ccl.comm.calls.checks import check_dtype
from ccl.comm.calls.kinds import Array
from ccl.comm.calls.operations import Peer
from ccl.config import Config
from ccl.engine._engine import view_of
from ccl.engine.ops import PremulSum
from ccl.errors import ArgumentError, plain
from ccl.log import logger
from ccl.npu.tensors import Tensor
from ccl.version import VERSION

FORMAT, FORMAT_VERSION = "ccl trace", 1
SUFFIX = ".ccl.jsonl"

Record: TypeAlias = dict[str, Any]

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_files: "dict[tuple[int, str], TraceFile]" = {}
_opening = threading.Lock()


class TraceFile:
    """This process's file in one folder. Any thread may write."""

    def __init__(self, folder: Path) -> None:
        hostname = socket.gethostname()
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{hostname}-{os.getpid()}-{os.urandom(2).hex()}"
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / (name + SUFFIX)
        self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o666)
        self._is_broken = False
        self._unreported = threading.Lock()  # Taken for good by the first thread that fails.
        self.call_ids = itertools.count()
        self.communicator_ids = itertools.count()
        host = settings.read("CCL_HOSTID") or machine.namespace_id("net")
        header = {"record": "process", "format": FORMAT, "version": FORMAT_VERSION}
        self.write(
            header
            | {"ccl_version": VERSION, "pid": os.getpid(), "hostname": hostname}
            | {"host": _digest(host), "clock": _digest(machine.namespace_id("time"))}
            | {"wall_ns": time.time_ns(), "ns": time.monotonic_ns()}
        )

    @staticmethod
    def in_folder(folder: str) -> "TraceFile":
        key = os.getpid(), folder
        try:
            with _opening:
                if key not in _files:
                    _files[key] = TraceFile(Path(os.path.expanduser(folder)))
        except OSError as error:
            raise ArgumentError(
                f"CCL_TRACE={folder!r}: cannot write there ({error.strerror}); "
                "name a folder that you may write to"
            ) from None
        return _files[key]

    def write(self, record: Record) -> None:
        """A full disk ends the trace, and not the job."""
        if self._is_broken:
            return
        line = f"{_encode(record)}\n".encode()
        try:
            if os.write(self._fd, line) == len(line):
                return
            reason = "only a part of a record was written"
        except OSError as error:
            reason = str(error.strerror)
        self._is_broken = True
        if self._unreported.acquire(blocking=False):
            logger.warning(
                "CCL_TRACE: %s ends here (%s); the job goes on", plain(self._path), reason
            )


def describe_arguments(arguments: Mapping[str, Any], sends_objects: bool) -> Record:
    """A call's arguments, by name, as plain data. One that is not valid is described too."""
    described: Record = {}
    views: dict[str, Array] = {}
    for name, value in arguments.items():
        if value is None or name == "reason":
            continue
        if name == "unique_id":  # As text too, it holds the secret.
            described[name] = _opaque(value)
        elif name in ("x", "out"):
            try:
                check_dtype((view := view_of(value, name)).dtype, name)
            except ArgumentError:
                described[name] = _opaque(value)
            else:
                described[name], views[name] = _describe_array(value, view), view
        elif name == "obj":
            described[name] = _describe_object(value if sends_objects else None)
        elif name == "objs" and isinstance(value, Sequence):
            described[name] = [_describe_object(each if sends_objects else None) for each in value]
        else:
            described[name] = _describe_value(value)
    if len(views) == 2 and np.may_share_memory(views["x"], views["out"]):
        x, out = views["x"], views["out"]
        described["x"]["offset_in_out"] = (x.ctypes.data - out.ctypes.data) // out.itemsize
    return described


def describe_config(config: Config) -> Record:
    return {
        field: "inf" if value == math.inf else value
        for field, value in dataclasses.asdict(config).items()
        if value is not None
    }


def _describe_array(value: object, view: Array) -> Record:
    is_number = isinstance(value, int | float | complex | np.generic)
    memory = "number" if is_number else "device" if isinstance(value, Tensor) else "host"
    described = {"dtype": _dtype_name(view.dtype), "shape": view.shape, "memory": memory}
    return described if view.flags.c_contiguous else described | {"strided": True}


@functools.lru_cache(64)
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.str if dtype.names or issubclass(dtype.type, np.flexible) else dtype.name


def _describe_object(obj: object) -> Record:
    try:
        return {"pickled_bytes": len(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL))}
    except Exception:  # The call itself has other ways, and the right error.
        return {"pickled_bytes": 0}


def _describe_value(value: Any) -> object:
    if type(value) in (bool, str) or (type(value) is int and value.bit_length() <= 64):
        return value
    if isinstance(value, Peer):
        return value.value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, numbers.Integral):
        return int(value) if abs(int(value)) < 1 << 64 else _opaque(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, np.ufunc):
        return value.__name__
    if isinstance(value, PremulSum):
        return "premul_sum"
    if isinstance(value, Config):
        return {"config": describe_config(value)}
    if isinstance(value, set | frozenset):  # Of ranks, which count in rising order.
        return sorted(
            map(_describe_value, value), key=lambda each: each if type(each) is int else -1
        )
    if isinstance(value, list | tuple | range):
        return [_describe_value(each) for each in value]
    if hasattr(value, "tolist") and type(listed := value.tolist()) is not type(value):
        return _describe_value(listed)
    return _opaque(value)


def _opaque(value: object) -> Record:
    return {"type": type(value).__name__}


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=6).hexdigest()
