"""ccl beside Open MPI, MPICH, Intel MPI and Gloo: `python benchmarks/peers [SETTING ...]`.

Every library is called from Python through its public interface, under its own launcher. A cell's
time is the slowest rank's mean per call, the median of five batches, and then the median of the
rounds. The libraries take turns in each cell. A lead is a peer's time over ours in the median
round, for the peer that makes it least. Beside ours run bare loops in C, which show what the
machine allows. Run it on a machine that does nothing else.
"""

import argparse
import contextlib
import json
import random
import statistics
from pathlib import Path
from typing import NamedTuple

from contenders import earlier_ccl
from job import Job
from patterns import PATTERNS

from ccl.settings import parse_size

FORMAT_VERSION = 1
MPIS = ("Open MPI", "MPICH", "Intel MPI")
IN_SHARED_MEMORY = ("ccl-empty", "ccl-device")
ALL_KINDS = ("ccl", *IN_SHARED_MEMORY)
ODD_SIZES = "12,3000,100000,300000,3000000,50000000"
BARE_COLLECTIVES = {"all_reduce", "broadcast", "all_gather"}
ALL_PATTERNS = ",".join(PATTERNS)
ACCESSES = "put_signal,get,fetch_add"
APART = "subgroup"
"""It times the making of a communicator, so it is left out of the mean of the calls."""


class Setting(NamedTuple):
    ours: tuple[str, ...]
    peers: tuple[str, ...]
    nranks: int = 2
    collectives: str = "all_reduce,broadcast,all_gather"
    sizes: str = "8,1K,64K,1M,16M,128M"
    tcp: bool = False
    rewrite: bool = False
    on_two_hosts: bool = False

    def cells(self):
        sizes = [parse_size(size, "--sizes") for size in self.sizes.split(",")]
        for name in self.collectives.split(","):
            own_sizes = [0] if name in PATTERNS else [8] if name == "fetch_add" else sizes
            yield from ((name, nbytes) for nbytes in own_sizes)

    def bare_twins(self):
        """For each of ours, the bare loops on the same kind of memory, if they can run this."""
        can_run = set(self.collectives.split(",")) <= BARE_COLLECTIVES
        if not can_run or "ccl-mpi4py" in self.ours or self.nranks > (2 if self.tcp else 16):
            return {}
        bare = "bare-tcp" if self.tcp else "bare"
        return {name: "bare-shared" if name in IN_SHARED_MEMORY else bare for name in self.ours}


SETTINGS = {
    "shm": Setting((*ALL_KINDS, "ccl-refused"), MPIS),
    "rewritten": Setting(ALL_KINDS, MPIS, sizes="64K,1M,16M", rewrite=True),
    "odd-sizes": Setting(("ccl",), MPIS, sizes=ODD_SIZES),
    "odd-sizes-3-ranks": Setting(("ccl",), ("Open MPI", "Intel MPI"), 3, sizes=ODD_SIZES),
    "4-ranks": Setting(("ccl",), ("Open MPI", "Intel MPI"), nranks=4),
    "8-ranks": Setting(("ccl",), ("Open MPI", "Intel MPI"), nranks=8),
    "tcp": Setting(("ccl",), ("Open MPI", "Gloo"), tcp=True),
    "gloo": Setting(("ccl",), ("Gloo",), collectives="all_reduce"),
    "others": Setting(("ccl",), MPIS, collectives="reduce,reduce_scatter,all_to_all,ping_pong"),
    "windows": Setting(("ccl",), MPIS, collectives=ACCESSES, sizes="8,1K,64K,1M,16M"),
    "windows-tcp": Setting(
        ("ccl",), ("Open MPI",), 2, ACCESSES, "8,1K,64K,1M,16M", on_two_hosts=True
    ),
    "mpi4py": Setting(("ccl-mpi4py",), MPIS),
    "patterns": Setting(("ccl", "ccl-mpi4py"), MPIS, collectives=ALL_PATTERNS),
    "patterns-4-ranks": Setting(("ccl",), ("Open MPI", "Intel MPI"), 4, ALL_PATTERNS),
    "patterns-tcp": Setting(("ccl",), ("Open MPI",), collectives=ALL_PATTERNS, tcp=True),
}


def run_round(setting, number):
    """Each contender's figures by cell. They take turns within a cell, since a virtual machine's
    speed can change threefold from one second to the next."""
    with contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(Job(name, setting))
            for name in dict.fromkeys(
                (*setting.ours, *setting.bare_twins().values(), *setting.peers)
            )
        }
        figures = {name: {} for name in jobs}
        shuffler = random.Random(number)  # Each meets what the last one left the kernel to do.
        for collective, nbytes in setting.cells():
            for name, job in shuffler.sample(list(jobs.items()), len(jobs)):
                figures[name][f"{collective} {nbytes}"] = job.ask(
                    (collective, nbytes, setting.rewrite)
                )
        return figures


def medians(rounds):
    """The median over the rounds of each figure, by contender and cell."""
    return {
        name: {
            cell: {key: statistics.median(r[name][cell][key] for r in rounds) for key in figures}
            for cell, figures in cells.items()
        }
        for name, cells in rounds[0].items()
    }


def ratio(rounds, cell, above, below):
    """Taken within each round, as two medians may come from unlike states of the machine."""
    return statistics.median(
        r[above][cell]["median_s"] / r[below][cell]["median_s"] for r in rounds
    )


def measure(setting, n_rounds):
    """The figures by contender and cell. Ours have their ratios too."""
    rounds = [run_round(setting, number) for number in range(n_rounds)]
    results = medians(rounds)
    for ours in setting.ours:
        for cell, figures in results[ours].items():
            figures["lead"] = min(ratio(rounds, cell, peer, ours) for peer in setting.peers)
            if twin := setting.bare_twins().get(ours):
                figures["over_bare"] = ratio(rounds, cell, ours, twin)
    return results


def show_size(nbytes):
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes % scale == 0:
            return f"{nbytes // scale} {unit}"
    return f"{nbytes} B"


def show_us(seconds):
    micros = seconds * 1e6
    return f"{micros:,.0f}" if micros >= 100 else f"{micros:.3g}"


def print_table(name, setting, results):
    twins = setting.bare_twins()
    each = ("p99", "lead", "over bare") if twins else ("p99", "lead")
    columns = [*setting.peers, *(column for ours in setting.ours for column in (ours, *each))]
    print(f"\n{name}: {setting.nranks} ranks, microseconds per call")
    print(" " * 23 + "".join(f"{column:>12}" for column in columns))
    leads = {ours: {} for ours in setting.ours}
    for cell in results[setting.ours[0]]:
        peers_s = [results[peer][cell]["median_s"] for peer in setting.peers]
        row = [show_us(seconds) for seconds in peers_s]
        for ours in setting.ours:
            figures = results[ours][cell]
            leads[ours][cell] = lead = figures["lead"]
            row += [show_us(figures["median_s"]), show_us(figures["p99_s"]), f"{lead:.2f}"]
            if twins:
                row.append(f"{figures['over_bare']:.2f}")
        collective, nbytes = cell.split()
        size = "" if collective in PATTERNS else show_size(int(nbytes))
        print(f"{collective:<15}{size:>8}" + "".join(f"{f:>12}" for f in row))
    for ours, by_cell in leads.items():
        if len(by_cell) > 1:
            by_cell.pop(f"{APART} 0", None)
        parts = {
            collective: statistics.geometric_mean(
                lead for cell, lead in by_cell.items() if cell.split()[0] == collective
            )
            for collective in setting.collectives.split(",")
            if collective not in PATTERNS
        }
        details = ", ".join(f"{collective} {lead:.2f}" for collective, lead in parts.items())
        print(
            f"{ours} leads by {statistics.geometric_mean(by_cell.values()):.2f}, lowest "
            f"{min(by_cell.values()):.2f}" + (f" ({details})" if details else ""),
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(prog="benchmarks/peers", description=__doc__)
    parser.add_argument("settings", nargs="*", help=f"some of {', '.join(SETTINGS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--collectives", help="in place of the setting's, such as all_reduce,halo")
    parser.add_argument("--sizes", help="in place of the setting's, such as 8,3K,1M")
    parser.add_argument("--nranks", type=int, help="in place of the setting's")
    parser.add_argument("--beside", metavar="COMMIT", help="also run ccl as of this commit")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    if unknown := set(args.settings) - SETTINGS.keys():
        parser.error(f"no setting {unknown.pop()!r}; there are {', '.join(SETTINGS)}")
    changes = {key: getattr(args, key) for key in ("collectives", "sizes", "nranks")}
    everything = {}
    for name in args.settings or SETTINGS:
        setting = SETTINGS[name]._replace(**{key: value for key, value in changes.items() if value})
        if args.beside:
            setting = setting._replace(ours=(*setting.ours, earlier_ccl(args.beside)))
        results = measure(setting, args.rounds)
        print_table(name, setting, results)
        everything[name] = {"ours": setting.ours, "peers": setting.peers, "results": results}
        if args.json:
            args.json.write_text(json.dumps({"version": FORMAT_VERSION, "settings": everything}))


main()
