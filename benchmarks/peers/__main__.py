"""ccl beside Open MPI, MPICH, Intel MPI and Gloo: `python benchmarks/peers [SETTING ...]`.

Every library is called from Python through its public interface, under its own launcher. A cell's
time is the slowest rank's mean per call, the median of five batches, and then the median of the
rounds, in which the libraries take turns. A lead is the fastest peer's time over ours.
Run it on a machine that does nothing else.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from cells import RESULT_MARK
from contenders import command

from ccl.settings import parse_size

FORMAT_VERSION = 1
JOB_DEADLINE_S = 900
MPIS = ("Open MPI", "MPICH", "Intel MPI")
BOTH_KINDS = ("ccl", "ccl-device")


class Setting(NamedTuple):
    ours: tuple[str, ...]
    peers: tuple[str, ...]
    nranks: int = 2
    collectives: str = "all_reduce,broadcast,all_gather"
    sizes: str = "8,1K,64K,1M,16M,128M"
    tcp: bool = False
    rewrite: bool = False


SETTINGS = {
    "shm": Setting(BOTH_KINDS, MPIS),
    "rewritten": Setting(BOTH_KINDS, MPIS, sizes="64K,1M,16M", rewrite=True),
    "4-ranks": Setting(("ccl",), ("Open MPI", "Intel MPI"), nranks=4),
    "8-ranks": Setting(("ccl",), ("Open MPI", "Intel MPI"), nranks=8),
    "tcp": Setting(("ccl",), ("Open MPI", "Gloo"), tcp=True),
    "gloo": Setting(("ccl",), ("Gloo",), collectives="all_reduce"),
    "others": Setting(("ccl",), MPIS, collectives="reduce,reduce_scatter,all_to_all,ping_pong"),
}


def run_once(contender, setting):
    spec = {
        "collectives": setting.collectives.split(","),
        "sizes": [parse_size(size, "--sizes") for size in setting.sizes.split(",")],
        "rewrite": setting.rewrite,
    }
    argv, env = command(contender, setting.nranks, setting.tcp, Path(__file__).parent / "cells.py")
    argv = [*map(str, argv), json.dumps(spec)]
    job = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=JOB_DEADLINE_S)
    _, found, rest = job.stdout.partition(RESULT_MARK)
    if not found:
        sys.exit(f"{contender} failed:\n{job.stdout}{job.stderr}")
    return json.loads(rest.splitlines()[0])


def measure(setting, n_rounds):
    """The median over the rounds of each figure, by contender and cell."""
    contenders = setting.ours + setting.peers
    rounds = [{name: run_once(name, setting) for name in contenders} for _ in range(n_rounds)]
    return {
        name: {
            cell: {key: statistics.median(r[name][cell][key] for r in rounds) for key in figures}
            for cell, figures in rounds[0][name].items()
        }
        for name in contenders
    }


def show_size(nbytes):
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes % scale == 0:
            return f"{nbytes // scale} {unit}"
    return f"{nbytes} B"


def show_us(seconds):
    micros = seconds * 1e6
    return f"{micros:,.0f}" if micros >= 100 else f"{micros:.3g}"


def print_table(name, setting, results):
    columns = [*setting.peers, *(c for ours in setting.ours for c in (ours, "p99", "lead"))]
    print(f"\n{name}: {setting.nranks} ranks, microseconds per call")
    print(" " * 23 + "".join(f"{column:>11}" for column in columns))
    leads = {ours: {} for ours in setting.ours}
    for cell in results[setting.ours[0]]:
        peers_s = [results[peer][cell]["median_s"] for peer in setting.peers]
        row = [show_us(seconds) for seconds in peers_s]
        for ours in setting.ours:
            figures = results[ours][cell]
            leads[ours][cell] = lead = min(peers_s) / figures["median_s"]
            row += [show_us(figures["median_s"]), show_us(figures["p99_s"]), f"{lead:.2f}"]
        collective, nbytes = cell.split()
        print(f"{collective:<15}{show_size(int(nbytes)):>8}" + "".join(f"{f:>11}" for f in row))
    for ours, by_cell in leads.items():
        parts = {
            collective: statistics.geometric_mean(
                lead for cell, lead in by_cell.items() if cell.split()[0] == collective
            )
            for collective in setting.collectives.split(",")
        }
        print(
            f"{ours} leads by {statistics.geometric_mean(by_cell.values()):.2f}, lowest "
            f"{min(by_cell.values()):.2f} ({', '.join(f'{c} {x:.2f}' for c, x in parts.items())})",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(prog="benchmarks/peers", description=__doc__)
    parser.add_argument("settings", nargs="*", help=f"some of {', '.join(SETTINGS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--collectives", help="in place of the setting's, such as all_reduce")
    parser.add_argument("--sizes", help="in place of the setting's, such as 8,3K,1M")
    parser.add_argument("--nranks", type=int, help="in place of the setting's")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    if unknown := set(args.settings) - SETTINGS.keys():
        parser.error(f"no setting {unknown.pop()!r}; there are {', '.join(SETTINGS)}")
    changes = {key: getattr(args, key) for key in ("collectives", "sizes", "nranks")}
    everything = {}
    for name in args.settings or SETTINGS:
        setting = SETTINGS[name]._replace(**{key: value for key, value in changes.items() if value})
        results = measure(setting, args.rounds)
        print_table(name, setting, results)
        everything[name] = {"ours": setting.ours, "peers": setting.peers, "results": results}
        if args.json:
            args.json.write_text(json.dumps({"version": FORMAT_VERSION, "settings": everything}))


main()
