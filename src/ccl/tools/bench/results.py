"""A run's results as JSON. Where nccl-tests saves the same thing, the key is the same."""

import json
import math
import os
import socket
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import ccl
from ccl.errors import ArgumentError, plain, plain_line, show
from ccl.tools.arguments import cannot
from ccl.tools.bench.options import Options
from ccl.tools.text import counted

Document: TypeAlias = dict[str, Any]

HALVES = ("out_of_place", "in_place")

_FORMAT, _VERSION = "ccl bench", 1
_MAX_FILE_BYTES = 256 << 20


class Curve(NamedTuple):
    """The in-place results for one dtype, op and root, by size."""

    traits: tuple[str, ...]
    sizes: list[int]
    times_us: list[float]
    bus_gb_s: list[float]


def begin(comm: ccl.Communicator, options: Options) -> Document:
    """A document with no rows yet. Every rank must call this."""
    successor = comm.topology.successor(comm.rank)
    own: dict[str, Any] = {"rank": comm.rank, "pid": os.getpid(), "hostname": socket.gethostname()}
    own |= {"device": comm.device, "transport": comm.size > 1 and comm.transport_to(successor)}
    devices = comm.all_gather_object(own)
    transports = sorted({device.pop("transport") or "none" for device in devices})
    is_geometric = options.step_factor > 1
    step = {"step_factor": options.step_factor} if is_geometric else {}
    config = {
        "collective": options.collective,
        "ranks": comm.size,
        "hosts": comm.topology.n_hosts,
        "transport": "+".join(transports),
        "algorithm": comm.config.algorithm or "auto",
        "tuner": comm.config.tuner,
        "memory": options.memory,
        "minimum_bytes": options.min_bytes,
        "maximum_bytes": options.max_bytes,
        **(step or {"step_bytes": options.step_bytes}),
        "warmup_iters": options.n_warmups,
        "iterations": options.n_iterations,
        "aggregated_iterations": options.n_aggregated,
        "validation": options.n_checks,
        "average": options.average,
        "devices": devices,
    }
    header = {"format": _FORMAT, "version": _VERSION, "ccl_version": ccl.__version__}
    return header | {"start_time": _now(), "config": config, "results": []}


def conclude(document: Document) -> None:
    halves = [row[half] for row in document["results"] for half in HALVES]
    n_failed = sum(bool(half["nwrong"]) for half in halves)
    document["out_of_bounds"] = {"count": n_failed, "okay": not n_failed}
    mean_gb_s = statistics.fmean(half["bus_bw"] for half in halves)
    document["average_bus_bandwidth"] = {"bandwidth": mean_gb_s}
    document["end_time"] = _now()


def write(document: Document, path: Path) -> None:
    try:
        path.write_text(json.dumps(document, indent=1) + "\n")
    except OSError as error:
        raise cannot("write", path, error) from None


def read(name: str) -> list[Curve]:
    """The curves of a saved run."""
    path = Path(name)
    foreign = f"{plain(path)} is not as `ccl bench -J` writes it"
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES)
        document = json.loads(data)  # From bytes, it allows for byte-order marks and UTF-16.
        if document["format"] != _FORMAT:
            raise ValueError("it has another format")
        if (version := document["version"]) == _VERSION:
            return curves(document, path.stem)
    except OSError as error:
        raise cannot("read", path, error) from None
    except KeyError as error:
        raise ArgumentError(f"{foreign}: it has no {error}") from None
    except (OverflowError, RecursionError, TypeError, ValueError) as error:
        raise ArgumentError(f"{foreign}: {error}") from None
    raise ArgumentError(
        f"{plain(path)} has format version {version!r}, and this ccl reads {_VERSION}; upgrade ccl"
    )


def curves(document: Document, name: str) -> list[Curve]:
    """Where several cycles measured one size, its median."""
    config = document["config"]
    common = (
        *(name, config["collective"], counted(int(config["ranks"]), "rank"), config["transport"]),
        *(f"algorithm {config['algorithm']}", f"{config['memory']} memory"),
    )
    points: dict[tuple[str, ...], dict[int, list[tuple[float, float]]]] = {}
    for row in document["results"]:
        op, root = row["redop"], int(row["root"])
        own = row["type"], "" if op == "none" else op, "" if root < 0 else f"root {root}"
        point = float(row["in_place"]["time"]), float(row["in_place"]["bus_bw"])
        if not (0 < point[0] < math.inf and 0 <= point[1] < math.inf):
            raise ValueError(f"a time and a bandwidth of {point}")
        by_size = points.setdefault(tuple(map(plain_line, (*common, *own))), {})
        if not 0 <= (size_bytes := int(row["size"])) <= sys.maxsize:
            raise ValueError(f"a size of {show(size_bytes)}")
        by_size.setdefault(size_bytes, []).append(point)
    return [
        Curve(
            traits,
            sorted(by_size),
            [
                statistics.median(time_us for time_us, _ in by_size[size])
                for size in sorted(by_size)
            ],
            [statistics.median(gb_s for _, gb_s in by_size[size]) for size in sorted(by_size)],
        )
        for traits, by_size in points.items()
    ]


def _now() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S")
