"""`ccl tune`: time every algorithm on real ranks, and write a file for `Config(tuner=...)`."""

import argparse
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import ccl
from ccl import settings
from ccl.algorithms.collectives import COLLECTIVES, collective_named
from ccl.algorithms.tuning_file import Cluster, Tuning, write_tuning
from ccl.config import checked_int
from ccl.errors import ArgumentError, plain
from ccl.tools import text
from ccl.tools.arguments import Parser, check_writable, unset_overrides
from ccl.tools.ranks import check_own_ranks, on_launched_ranks

if TYPE_CHECKING:
    from ccl.algorithms import Topology
    from ccl.algorithms.fitting import Timings

_SMALLEST_BYTES = 64
_LARGEST_BYTES = 1 << 30
_SIZE_FACTOR = 4
_SUSPECT_FACTOR = 2.0
_OVERRIDES = ("algorithm", "tuner", "deterministic")  # These would restrict what is timed.

_DESCRIPTION = """\
Time the algorithms on real ranks, and write a tuning file for CCL_TUNER=FILE or
Config(tuner=FILE). With no --ranks, it joins the job of the launcher that
started it, and rank 0 writes the file."""
_EPILOG = """\
examples:
  ccl tune --ranks 8
  ccl run -n 8 -m ccl tune --collectives all_reduce,all_gather -o mine.json

the method:
  It times every algorithm that the automatic choice would consider, on float32
  sums, at sizes that grow fourfold up to --max-bytes. It ignores CCL_ALGORITHM,
  CCL_TUNER and CCL_DETERMINISTIC. The fastest algorithms become the file's
  rules. The file's figures are those with which the cost model best explains
  all the times, so they include ccl's own work. A figure that the run cannot
  show, such as the network's on one host, keeps its default."""


class _Plan(NamedTuple):
    collectives: list[str]
    sizes: list[int]
    seconds: float
    output: Path


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv)
    names = [collective_named(name, "--collectives") for name in arguments.collectives.split(",")]
    max_bytes = settings.parse_size(arguments.max_bytes, "--max-bytes")
    checked_int(max_bytes, "--max-bytes", _SMALLEST_BYTES, _LARGEST_BYTES)
    seconds = settings.parse_seconds(arguments.seconds, "--seconds")
    if not 0 < seconds < math.inf:
        raise ArgumentError(f"--seconds {arguments.seconds}: expected a time above 0, such as 30")
    sizes = [max_bytes]
    while sizes[0] >= _SIZE_FACTOR * _SMALLEST_BYTES:
        sizes.insert(0, sizes[0] // _SIZE_FACTOR)
    plan = _Plan(list(dict.fromkeys(names)), sizes, seconds, arguments.output.expanduser())
    unset_overrides(_OVERRIDES)

    if arguments.ranks is None:
        report = on_launched_ranks(lambda comm: _check(comm, plan), lambda comm: _tune(comm, plan))
    else:
        check_own_ranks(arguments.ranks, fewest=2)
        check_writable(plan.output, "--output")
        report = ccl.spawn(_tune, arguments.ranks, plan)[0]
    if report:
        print(report)
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="ccl tune",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--ranks", "-n", type=int, metavar="N", help="start this many ranks here, 2 or more"
    )
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        default="ccl-tuning.json",
        metavar="FILE",
        help="the file to write or replace (default %(default)s)",
    )
    parser.add_argument(
        "--collectives",
        default=",".join(COLLECTIVES),
        metavar="NAME[,NAME...]",
        help=f"which to time (default all): {', '.join(COLLECTIVES)}",
    )
    parser.add_argument(
        "--max-bytes",
        default="16M",
        metavar="SIZE",
        help="the largest buffer, from 64 to 1G, where K is 1024 (default %(default)s)",
    )
    parser.add_argument(
        "--seconds",
        default="30",
        help="about how long to measure in all (default %(default)s); slow calls make it longer",
    )
    return parser


def _check(comm: "ccl.Communicator", plan: _Plan) -> None:
    if comm.size == 1:
        raise ArgumentError(
            "one rank has nothing to measure; give --ranks, or start this under your launcher, "
            "as in `ccl run -n 4 -m ccl tune`"
        )
    check_writable(plan.output, "--output")


def _tune(comm: "ccl.Communicator", plan: _Plan) -> str | None:
    """Rank 0 writes the file, and returns what to say of it."""
    from ccl.algorithms import fitting  # These bring numpy, which `--help` can do without.
    from ccl.tools import timing

    topology = comm.topology
    cells = {
        (collective, nbytes): timing.candidates(collective, topology)
        for collective in plan.collectives
        for nbytes in timing.whole_sizes(collective, plan.sizes, comm.size)
    }
    timings = dict(timing.time_algorithms(comm, cells, plan.seconds))
    if comm.rank:
        return None
    figures = fitting.fit_figures(timings, topology)
    tuning = Tuning(Cluster.of(topology), figures, fitting.find_rules(timings))
    write_tuning(plan.output, tuning)
    return "\n".join(_report(tuning, timings, topology, plan.output))


def _report(
    tuning: Tuning, timings: "Timings", topology: "Topology", output: Path
) -> Iterator[str]:
    from ccl.algorithms.fitting import log_errors

    rows = [
        [collective, f"up to {limit} B" if limit is not None else "any other size", algorithm]
        for collective, rules in tuning.rules.items()
        for limit, algorithm in rules
    ]
    yield f"Measured on {tuning.cluster}:\n\n{text.table(rows, '<<')}\n"
    spans_hosts = topology.n_hosts > 1
    in_use = {
        "shm": topology.n_hosts < topology.size and not topology.network_only,
        "tcp": spans_hosts or topology.network_only,
        "network": spans_hosts,
    }
    for kind in filter(in_use.__getitem__, in_use):
        yield "{}: {:g} us, {:g} GB/s".format(kind, *getattr(tuning.figures, kind))
    factor = math.exp(abs(log_errors(timings, topology, tuning.figures)).mean())
    yield f"With these figures the model is out by a factor of {factor:.2f} on average."
    if factor > _SUSPECT_FACTOR:
        yield "That is a lot. If other programs were running, measure again without them."
    path = plain(output)
    yield f"Wrote {path}. Use it with Config(tuner={path!r}), or CCL_TUNER."
