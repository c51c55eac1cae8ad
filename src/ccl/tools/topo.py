"""`ccl topo`: hosts, the ring, the trees and each link's transport; or an algorithm's schedule."""

import argparse
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ccl.algorithms import Topology, catalog, check
from ccl.algorithms.collectives import collective_named
from ccl.config import checked_int
from ccl.errors import ArgumentError, name_ranks
from ccl.tools.arguments import Parser
from ccl.tools.ranks import check_own_ranks
from ccl.tools.shape import add_shape_options, shape_from

if TYPE_CHECKING:
    from ccl.comm.communicator import Communicator

_JSON_VERSION = 1
_MAX_RANKS_SHOWN_TOGETHER = 256

_DESCRIPTION = """\
Show a communicator's hosts, its ring, its two trees and the transport of each
of their links; or show the steps of one algorithm.

With --ranks, it starts ranks here and really opens their links. With --hosts
or --ranks-per-host, it describes such a cluster and starts nothing. With none
of them, it joins the job of the launcher that started it, and rank 0 prints."""
_EPILOG = """\
examples:
  ccl topo --ranks 4
  ccl run -n 4 -m ccl topo
  ccl topo --ranks-per-host 8,8,4 --format dot
  ccl topo --hosts 4 --schedule all_reduce:tree --rank 1"""

Transports = Mapping[tuple[int, int], str]
"""By pair of ranks, the lower first."""


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv)
    given_shape = arguments.hosts is not None or arguments.ranks_per_host is not None
    if given_shape and arguments.ranks is not None:
        raise ArgumentError("give either --ranks, or --hosts and --ranks-per-host, not both")
    if not arguments.schedule and (arguments.rank is not None or arguments.root is not None):
        raise ArgumentError("--rank and --root belong to --schedule; give that too")
    if arguments.schedule and arguments.format == "dot":
        raise ArgumentError("--schedule has no Graphviz form; use --format text or json")

    if given_shape:
        topology = shape_from(arguments)
        transports: Transports = {
            pair: "shm" if topology.link_kind(*pair) == "shm" else "tcp"
            for pair in _links(topology)
        }
    elif surveyed := _survey_real_ranks(arguments.ranks):
        topology, transports = surveyed
    else:
        return 0  # Rank 0 speaks for the job.

    if arguments.schedule:
        lines = _schedule(topology, arguments)
    else:
        lines = {"text": _text, "json": _json, "dot": _dot}[arguments.format](topology, transports)
    print("\n".join(lines))
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="ccl topo",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--ranks", "-n", type=int, metavar="N", help="start this many ranks on this machine"
    )
    add_shape_options(parser)
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=["text", "json", "dot"],
        default="text",
        help="the form of the output (default text); dot is for Graphviz, and not for --schedule",
    )
    parser.add_argument(
        "--schedule",
        metavar="COLLECTIVE:ALGORITHM",
        help="print the steps of this algorithm instead, such as all_reduce:ring; an installed "
        "plugin's are checked first",
    )
    parser.add_argument(
        "--rank",
        type=int,
        help=f"print only this rank's schedule; needed above {_MAX_RANKS_SHOWN_TOGETHER} ranks",
    )
    parser.add_argument(
        "--root", type=int, help="the root for --schedule, if it has one (default 0)"
    )
    return parser


def _survey_real_ranks(nranks: int | None) -> tuple[Topology, Transports] | None:
    import ccl

    if nranks is None:
        with ccl.init() as comm:
            return _survey(comm)
    check_own_ranks(nranks)
    surveyed: tuple[Topology, Transports] = ccl.spawn(_survey, nranks)[0]
    return surveyed


def _survey(comm: "Communicator") -> tuple[Topology, Transports] | None:
    """Open every link of the ring and the trees, and tell rank 0 what carries it."""
    peers = [high for low, high in _links(comm.topology) if low == comm.rank]
    reports = comm.gather_object({(comm.rank, peer): comm.transport_to(peer) for peer in peers})
    comm.barrier()  # Nobody leaves while a peer may still be dialling it.
    if reports is None:
        return None
    return comm.topology, {pair: name for report in reports for pair, name in report.items()}


def _pair(rank: int, peer: int) -> tuple[int, int]:
    return min(rank, peer), max(rank, peer)


def _ring_edges(topology: Topology) -> list[tuple[int, int]]:
    return [(rank, topology.successor(rank)) for rank in topology.ring if topology.size > 1]


def _tree_edges(topology: Topology, tree: int) -> list[tuple[int, int]]:
    return [(r, child) for r in range(topology.size) for child in topology.trees(r)[tree].children]


def _links(topology: Topology) -> list[tuple[int, int]]:
    edges = _ring_edges(topology) + _tree_edges(topology, 0) + _tree_edges(topology, 1)
    return sorted({_pair(*edge) for edge in edges})


def _text(topology: Topology, transports: Transports) -> Iterator[str]:
    def branch(tree: int, rank: int, indent: str) -> Iterator[str]:
        children = topology.trees(rank)[tree].children
        for child in children:
            joint, below = ("`- ", "   ") if child == children[-1] else ("|- ", "|  ")
            yield f"{indent}{joint}{child} ({transports[_pair(rank, child)]})"
            yield from branch(tree, child, indent + below)

    for host, ranks in enumerate(topology.hosts):
        yield f"host {host}: {name_ranks(ranks, most=len(ranks))}"
    if topology.ranks_per_core > 1:
        yield f"{topology.ranks_per_core:g} ranks share each core"
    hops = (f" -{transports[_pair(*edge)]}-> {edge[1]}" for edge in _ring_edges(topology))
    yield f"\nring: 0{''.join(hops)}"
    for tree in (0, 1):
        root = next(r for r in range(topology.size) if topology.trees(r)[tree].parent is None)
        yield f"\ntree {tree}:\n{root}"
        yield from branch(tree, root, "")


def _json(topology: Topology, transports: Transports) -> Iterator[str]:
    nodes = [topology.trees(rank) for rank in range(topology.size)]
    document = {
        "version": _JSON_VERSION,
        "size": topology.size,
        "ranks_per_core": topology.ranks_per_core,
        "hosts": topology.hosts,
        "ring": topology.ring,
        "trees": [[pair[tree]._asdict() for pair in nodes] for tree in (0, 1)],
        "links": [{"ranks": pair, "transport": name} for pair, name in sorted(transports.items())],
    }
    yield json.dumps(document)


def _dot(topology: Topology, transports: Transports) -> Iterator[str]:
    yield "digraph ccl {"
    yield '  label="ring: black; tree 0: blue; tree 1: red"'
    for host, ranks in enumerate(topology.hosts):
        yield f'  subgraph cluster_{host} {{ label="host {host}"; {"; ".join(map(str, ranks))} }}'
    for colour, edges in (
        ("black", _ring_edges(topology)),
        ("blue", _tree_edges(topology, 0)),
        ("red", _tree_edges(topology, 1)),
    ):
        for rank, peer in edges:
            label = json.dumps(transports[_pair(rank, peer)])
            yield f"  {rank} -> {peer} [color={colour}, label={label}]"
    yield "}"


def _schedule(topology: Topology, arguments: argparse.Namespace) -> Iterator[str]:
    collective, colon, name = arguments.schedule.partition(":")
    what = f"--schedule {arguments.schedule}"
    if not colon:
        raise ArgumentError(f"{what}: expected COLLECTIVE:ALGORITHM, such as all_reduce:ring")
    algorithm = catalog.find(collective_named(collective, what), name, what)
    root = checked_int(arguments.root or 0, "--root", 0, topology.size - 1)
    ranks: Iterable[int] = range(topology.size)
    if arguments.rank is not None:
        ranks = [checked_int(arguments.rank, "--rank", 0, topology.size - 1)]
    elif topology.size > _MAX_RANKS_SHOWN_TOGETHER:
        raise ArgumentError(f"{topology.size} schedules are too many to print; pick a --rank")
    if not catalog.is_built_in(algorithm):
        check(algorithm, topology, root)
    schedules = {rank: algorithm.schedule(rank, topology, root) for rank in ranks}

    if arguments.format == "json":
        entries = [
            {
                "rank": rank,
                "n_chunks": schedule.n_chunks,
                "scratch": list(map(str, schedule.scratch)),
                "rounds": [list(map(str, steps)) for steps in schedule.rounds],
            }
            for rank, schedule in schedules.items()
        ]
        names = {"collective": algorithm.collective, "algorithm": algorithm.name, "root": root}
        yield json.dumps({"version": _JSON_VERSION, **names, "schedules": entries})
        return
    yield str(algorithm)
    for rank, schedule in schedules.items():
        yield f"\nrank {rank}"
        for index, steps in enumerate(schedule.rounds):
            for position, step in enumerate(steps):
                yield f"  {'' if position else f'round {index}':<10} {step}"
