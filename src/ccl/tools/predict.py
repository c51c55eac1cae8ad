"""`ccl predict`: the cost model's times for any cluster. Nothing is run or measured."""

import argparse
import gc
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from ccl import settings
from ccl.algorithms import Topology, catalog
from ccl.algorithms.collectives import COLLECTIVES, collective_named
from ccl.algorithms.cost import Figures, LinkFigures
from ccl.algorithms.model import Demands, Model
from ccl.algorithms.tuning_file import read_tuning
from ccl.config import checked_int
from ccl.errors import ArgumentError
from ccl.tools.arguments import Parser
from ccl.tools.shape import add_shape_options, shape_from
from ccl.tools.text import duration, table, terminal_columns

Result: TypeAlias = dict[str, Any]
"""One size, as --json gives it."""

_JSON_VERSION = 1
_PIPE_COLUMNS = 80
_MAX_BYTES = 1 << 50
_LINK_KINDS = {"shm": "inside a host", "tcp": "TCP inside a host", "network": "between hosts"}

# Eight devices in a full mesh. HCCS is quoted at 56 GB/s a link, taken here as 28 each way. The
# latencies and the 200 Gbit/s network port on each device are assumptions.
_HCCS = LinkFigures(2.0, 28.0)
_PRESETS = {
    "default": Figures(),
    "ascend-910b": Figures(_HCCS, _HCCS, LinkFigures(10.0, 25.0), copy_gb_s=800.0, mesh=True),
}

_DESCRIPTION = """\
Print the cost model's time for each algorithm and size, and the algorithm that
ccl would choose. Nothing is run or measured. Describe the cluster with --hosts,
--ranks-per-host or both."""
_EPILOG = """\
examples:
  ccl predict --hosts 1024 --ranks-per-host 8 --network-bandwidth 25
  ccl predict all_gather --hosts 16 --ranks-per-host 8 --preset ascend-910b

the model:
  Times come from the schedules themselves. A round costs the flight of its
  messages plus its bottleneck: the busiest sender and receiver, the cores that
  ranks share, or a host's network port, whose bandwidth its ranks share. Where
  data flows one way, later tiles cost only the busiest rank's work. By default
  a local copy or reduction runs at 20 GB/s, and handing a core to another rank
  takes 2 us.

  Opening a link takes about a millisecond. So in the choice, though not in the
  times shown, each link beyond a rank's first 16 adds 10 us. Above 256 ranks,
  algorithms that link one rank to every other are considered only if nothing
  else can serve. The pairwise all_to_all is the exception.

its limits:
  It knows nothing of caches, of switches, or of the root's place. Above 8 ranks
  (64 for short schedules), up to nine sampled ranks stand for all. That is
  close for rings and hypercubes, and can be out by a factor of two for trees
  and chains. On many ranks, a schedule with a step or a chunk for each rank is
  extrapolated from three small clusters of equal hosts. That underrates bruck
  by up to half, and is only a rough guide where hosts are very unequal.

  The ascend-910b preset is a full mesh of 28 GB/s links inside a server. Its
  latencies (2 and 10 us) and its 25 GB/s network port for each device are
  assumptions, and it has not been compared with hardware."""


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.hosts is None and arguments.ranks_per_host is None:
        raise ArgumentError("give a cluster, such as --hosts 1024 --ranks-per-host 8")
    collective = collective_named(arguments.collective, "collective")
    sizes = [0] if collective == "barrier" else _sizes(arguments.sizes)
    figures = _figures(arguments)
    topology = shape_from(arguments, arguments.ranks_per_core, arguments.network_only)
    model = Model(topology, figures)
    results = _predict(model, collective, sizes, Demands(rank_order=arguments.deterministic))
    if arguments.json:
        document = {"version": _JSON_VERSION, "source": "model", "collective": collective}
        shape = {"ranks": topology.size, "hosts": topology.n_hosts}
        print(json.dumps(document | shape | {"results": results}))
    else:
        print(*_heading(collective, topology, figures), *_tables(results), sep="\n")
    return 0


def _predict(model: Model, collective: str, sizes: list[int], demands: Demands) -> list[Result]:
    gc.disable()  # A long schedule is millions of objects with no cycles among them.
    try:
        costs = [model.table(collective, nbytes, demands) for nbytes in sizes]
    finally:
        gc.enable()
    algorithms = [catalog.find(collective, name, "predict") for name in costs[0].costs_us]
    return [
        {
            "bytes": nbytes,
            "choice": cost.cheapest.name,
            "time_us": {a.name: model.estimate_exactly(a, nbytes).time_us for a in algorithms},
        }
        for nbytes, cost in zip(sizes, costs, strict=True)
    ]


def _parser() -> Parser:
    parser = Parser(
        prog="ccl predict",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "collective",
        nargs="?",
        default="all_reduce",
        help=f"one of {', '.join(COLLECTIVES)} (default %(default)s)",
    )
    add_shape_options(parser)
    parser.add_argument(
        "--sizes",
        default="8,1K,32K,1M,32M,1G",
        metavar="SIZE[,SIZE...]",
        help="bytes of the whole buffer, where K is 1024 (default %(default)s)",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--preset",
        type=str.lower,
        choices=_PRESETS,
        help="start from these figures, which the flags for latency and bandwidth override",
    )
    source.add_argument(
        "--tuning", metavar="FILE", help="start from the figures in this file from `ccl tune`"
    )
    for kind, where in _LINK_KINDS.items():
        latency_us, gb_s = getattr(Figures(), kind)
        parser.add_argument(
            f"--{kind}-latency",
            type=_positive,
            metavar="US",
            help=f"{where}: a small message's microseconds one way (default {latency_us:g})",
        )
        parser.add_argument(
            f"--{kind}-bandwidth",
            type=_positive,
            metavar="GB/S",
            help=f"{where}: a long stream's 10^9 bytes a second (default {gb_s:g})",
        )
    parser.add_argument(
        "--ranks-per-core",
        type=_positive,
        default=1.0,
        metavar="N",
        help="how many ranks take turns on each core (default 1)",
    )
    parser.add_argument(
        "--network-only", action="store_true", help="use TCP inside a host, and no shared memory"
    )
    parser.add_argument(
        "--deterministic",
        action="store_true",
        help="consider only the algorithms that reduce in rank order",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return parser


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 1e-9 <= number <= 1e9:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a number from 1e-9 to 1e9")
    return number


def _sizes(text: str) -> list[int]:
    sizes = [settings.parse_size(part, "--sizes") for part in text.split(",")]
    return [checked_int(nbytes, "--sizes", 0, _MAX_BYTES) for nbytes in sizes]


def _figures(arguments: argparse.Namespace) -> Figures:
    if arguments.tuning is None:
        figures = _PRESETS[arguments.preset or "default"]
    else:
        figures = read_tuning(arguments.tuning).figures
    shm, tcp, network = (
        LinkFigures(
            getattr(arguments, f"{kind}_latency") or getattr(figures, kind).latency_us,
            getattr(arguments, f"{kind}_bandwidth") or getattr(figures, kind).bandwidth_gb_s,
        )
        for kind in _LINK_KINDS
    )
    return figures._replace(shm=shm, tcp=tcp, network=network)


def _heading(collective: str, topology: Topology, figures: Figures) -> Iterator[str]:
    yield f"# A model, not a measurement: {collective}"
    yield f"# ranks: {topology.size}, hosts: {topology.n_hosts}"
    for kind, where in _LINK_KINDS.items():
        if not (figures.mesh and kind == "tcp"):
            latency_us, gb_s = getattr(figures, kind)
            yield f"# {where}: {latency_us:g} us, {gb_s:g} GB/s"
    if figures.mesh:
        yield "# each rank has a link to each other of its host, and its own network port"


def _tables(results: list[Result]) -> Iterator[str]:
    """The times, with as many sizes abreast as fit; then the choice for each size."""
    names = ["bytes", *results[0]["time_us"]]
    name_width, line_width = max(map(len, names)), terminal_columns() or _PIPE_COLUMNS
    lines: list[str] = []
    for result in results:
        cells = [str(result["bytes"]), *(duration(t / 1e6) for t in result["time_us"].values())]
        width = 2 + max(map(len, cells))
        if not lines or len(lines[0]) + width > line_width:
            yield from lines
            yield ""
            lines = [name.ljust(name_width) for name in names]
        lines = [line + cell.rjust(width) for line, cell in zip(lines, cells, strict=True)]
    yield from lines
    yield ""
    yield table([["bytes", "choice"], *([str(r["bytes"]), r["choice"]] for r in results)], ">")
