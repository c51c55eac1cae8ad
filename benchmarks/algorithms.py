"""The automatic choice against every forced algorithm, with the model's times beside them.

    python benchmarks/algorithms.py             # one host: 2, 4 and 8 ranks
    python benchmarks/algorithms.py --network   # 4 namespaces of 2 ranks, 1 ms apart; needs root

Times are microseconds a call. "model" has the default figures, and "fitted" those that explain this
run best, as `ccl tune` would write them. A star marks what each would choose.
"""

import argparse
import datetime
import functools
import json
import statistics
import sys
import tempfile

import numpy as np

import ccl
from ccl.algorithms import Topology, fitting
from ccl.algorithms.cost import Figures
from ccl.algorithms.model import Demands, Model
from ccl.tools import timing

COLLECTIVES = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "barrier"]
HOST_SIZES = [8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 16 << 20]
NETWORK_SIZES = [8, 16 << 10, 256 << 10, 2 << 20]
N_HOSTS, RANKS_PER_HOST, DELAY_S = 4, 2, 0.001
DEADLINE_S = 600


def measure(comm, collectives, sizes, seconds):
    cells = {
        (collective, nbytes): ["auto", *timing.candidates(collective, comm.topology)]
        for collective in collectives
        for nbytes in timing.whole_sizes(collective, sizes, comm.size)
    }
    return dict(timing.time_algorithms(comm, cells, seconds))


def report(topology, timings):
    """Print every time, and how far each way of choosing is from the best forced algorithm."""
    automatic_us = {cell: times_us.pop("auto") for cell, times_us in timings.items()}
    figures = {"model": Figures(), "fitted": fitting.fit_figures(timings, topology)}
    predicted = {label: fitting.predict(timings, topology, each) for label, each in figures.items()}
    models = {label: Model(topology, each) for label, each in figures.items()}
    ratios = {"automatic": [], **{f"{label}'s choice": [] for label in models}}
    print(f"\n## {topology.size} ranks, {len(topology.hosts)} host(s), ", end="")
    print(f"{topology.ranks_per_core:g} rank(s) a core")
    heading = None
    for cell, times_us in timings.items():
        if heading != (heading := f"\n{cell[0]:<19}" + "".join(f"{n:>19}" for n in times_us)):
            print(f"{heading}{'auto':>12}  auto/best")
        best_us = min(times_us.values())
        ratios["automatic"].append(automatic_us[cell] / best_us)
        measured = row(times_us, min(times_us, key=times_us.get))
        print(f"{cell[1]:>9} measured {measured}{automatic_us[cell]:>12.1f}", end="")
        print(f"{ratios['automatic'][-1]:>11.2f}")
        for label, model in models.items():
            choice = model.table(*cell, Demands()).cheapest.name
            ratios[f"{label}'s choice"].append(times_us[choice] / best_us)
            print(f"{'':>9} {label:<9}{row(predicted[label][cell], choice)}")
    print()
    for label, each in ratios.items():
        mean = statistics.geometric_mean(each)
        print(f"{label} over best forced: geometric mean {mean:.2f}, worst {max(each):.2f}")
    for label, each in figures.items():
        factor = np.exp(abs(fitting.log_errors(timings, topology, each)).mean())
        print(f"{label} times are out by a factor of {factor:.2f} on average: {each}")
    sys.stdout.flush()


def row(times_us, starred):
    return "".join(f"{us:>18.1f}{'*' if name == starred else ' '}" for name, us in times_us.items())


def record(path, topology, timings):
    """Keep the measurements, so that other figures or another model can be tried on them."""
    if path:
        hosts = [topology.host_of(rank) for rank in range(topology.size)]
        cells = [[*cell, times_us] for cell, times_us in timings.items()]
        with open(path, "a") as file:
            print(json.dumps([hosts, topology.ranks_per_core, cells]), file=file)


def on_one_host(arguments):
    seconds = (arguments.seconds or 27) / len(arguments.ranks)

    def job(comm):
        timings = measure(comm, arguments.collectives, HOST_SIZES, seconds)
        return comm.topology.ranks_per_core, timings

    for nranks in arguments.ranks:
        ranks_per_core, timings = ccl.spawn(job, nranks, timeout=DEADLINE_S)[0]
        topology = Topology([0] * nranks, ranks_per_core)
        record(arguments.record, topology, timings)
        report(topology, timings)


def on_the_network(arguments):
    import torch.distributed  # noqa: F401 (once, before the ranks are forked)
    from delayed_network import run_on_hosts

    with tempfile.TemporaryDirectory() as folder:
        run_rank = functools.partial(network_rank, folder, arguments)
        run_on_hosts(run_rank, N_HOSTS, RANKS_PER_HOST, DELAY_S)


def network_rank(folder, arguments, rank):
    import torch
    import torch.distributed as dist

    size, limit = N_HOSTS * RANKS_PER_HOST, datetime.timedelta(seconds=60)
    with ccl.comm_init_rank(size, ccl.get_unique_id(), rank) as comm:
        timings = measure(comm, arguments.collectives, NETWORK_SIZES, arguments.seconds or 15)
        dist.init_process_group("gloo", f"file://{folder}/store", limit, size, rank)
        with comm.split(0, config=ccl.Config(algorithm="ring")) as ring:
            small = {}
            for nbytes in 8, 4096:
                x = np.zeros(nbytes // 4, np.float32)
                calls = {
                    "ccl": [lambda x=x: comm.all_reduce(x)],
                    "flat ring": [lambda x=x: ring.all_reduce(x)],
                    "Gloo": [lambda x=x: dist.all_reduce(torch.from_numpy(x))],
                }
                small[nbytes] = timing.time_calls(comm, calls, batch_s=0.1)
        dist.destroy_process_group()
        topology = comm.topology
    if rank == 0:
        record(arguments.record, topology, timings)
        report(topology, timings)
        print(f"\nall_reduce with {1e3 * DELAY_S:g} ms between hosts, one way")
        for nbytes, times_us in small.items():
            cells = (f"{n} {us:.0f} us ({us / times_us['ccl']:.1f}x)" for n, us in times_us.items())
            print(f"{nbytes:>9} B: {', '.join(cells)}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--network", action="store_true")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8], help="on one host")
    parser.add_argument("--collectives", nargs="+", default=COLLECTIVES)
    parser.add_argument("--seconds", type=float, help="of timed batches; large calls add to it")
    parser.add_argument("--record", metavar="FILE", help="append the measurements, as JSON lines")
    arguments = parser.parse_args()
    (on_the_network if arguments.network else on_one_host)(arguments)


if __name__ == "__main__":
    main()
