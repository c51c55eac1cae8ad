"""The flags that describe a cluster, for commands that need no real one."""

import argparse

from ccl import settings
from ccl.algorithms import Topology
from ccl.config import checked_int
from ccl.errors import ArgumentError
from ccl.tools.arguments import Parser, whole_number


def add_shape_options(parser: Parser) -> None:
    """Add --hosts and --ranks-per-host."""
    parser.add_argument("--hosts", type=int, help="how many hosts the cluster has (default 1)")
    parser.add_argument(
        "--ranks-per-host",
        metavar="N[,N...]",
        help="ranks on every host (default 1), or on each host in turn",
    )


def shape_from(
    arguments: argparse.Namespace, ranks_per_core: float = 1.0, network_only: bool = False
) -> Topology:
    """The cluster that the options of `add_shape_options` describe."""
    flag, most = "--ranks-per-host", settings.MAX_RANKS
    texts = ("1" if arguments.ranks_per_host is None else arguments.ranks_per_host).split(",")
    counts = [whole_number(text, flag, 1, most) for text in texts]
    if arguments.hosts is not None:
        n_hosts = checked_int(arguments.hosts, "--hosts", 1, most)
        if len(counts) not in (1, n_hosts):
            raise ArgumentError(f"{flag} has {len(counts)} counts, expected 1 or {n_hosts}")
        counts *= n_hosts // len(counts)
    if sum(counts) > most:
        raise ArgumentError(f"that makes {sum(counts)} ranks, and a communicator has up to {most}")
    host_ids = [host for host, count in enumerate(counts) for _ in range(count)]
    return Topology(host_ids, ranks_per_core, network_only)
