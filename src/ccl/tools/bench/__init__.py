"""`ccl bench`: time a collective and check its results, with nccl-tests' flags and table."""

from collections.abc import Sequence

import ccl
from ccl import machine
from ccl.errors import ArgumentError
from ccl.launch.cores import claim_cores
from ccl.tools.arguments import check_writable
from ccl.tools.bench import plot, results
from ccl.tools.bench.measure import Bench
from ccl.tools.bench.options import Options, check_memory, parse, parser
from ccl.tools.bench.table import Screen, Table
from ccl.tools.ranks import check_own_ranks, on_launched_ranks


def main(argv: Sequence[str]) -> int:
    arguments = parser().parse_intermixed_args(argv)
    if any(name.lower().endswith(".json") for name in arguments.what):
        if arguments.plot is None:
            raise ArgumentError("JSON files are for drawing; add --plot FILE")
        plot.check_target(arguments.plot)
        plot.draw(
            [curve for name in arguments.what for curve in results.read(name)], arguments.plot
        )
        return 0
    options, screen = parse(arguments), Screen.of_this_process()
    try:
        return _join_or_spawn(options, screen)
    except BaseException:
        screen.redraw("")
        raise


def _join_or_spawn(options: Options, screen: Screen) -> int:
    if options.nranks is None:
        status = on_launched_ranks(
            lambda comm: _check_host(options, comm.local_size),
            lambda comm: run(comm, options, screen),
            options.config,
        )
        return status or 0
    check_own_ranks(options.nranks)
    _check_host(options, options.nranks)
    with claim_cores(options.nranks) as cores:
        arguments_of_rank = options, screen, cores
        return int(ccl.spawn(_run_on, options.nranks, *arguments_of_rank, config=options.config)[0])


def run(comm: ccl.Communicator, options: Options, screen: Screen) -> int:
    """One rank's part in the benchmark. Rank 0 prints and saves, and gives the exit status."""
    bench = Bench(comm, options)
    document = results.begin(comm, options)
    table = Table(options, screen) if comm.rank == 0 else None
    if table:
        table.open(document)
    for case, fraction_done in bench.cases():
        if table:
            table.show_progress(case, fraction_done)
        document["results"].append(bench.measure(case))
        if table:
            table.add(document["results"][-1])
    results.conclude(document)
    if not table:
        return 0  # Or a launcher would end rank 0 before it had said what was wrong.
    table.close(document)
    if options.json_path:
        results.write(document, options.json_path)
    if options.plot_path:
        plot.draw(results.curves(document, ""), options.plot_path)
    return 0 if document["out_of_bounds"]["okay"] else 1


def _run_on(
    comm: ccl.Communicator, options: Options, screen: Screen, cores: list[set[int]] | None
) -> int:
    if cores:
        machine.bind_to(cores[comm.rank])
    return run(comm, options, screen)


def _check_host(options: Options, n_local_ranks: int) -> None:
    check_memory(options.sizes[-1], n_local_ranks)
    if options.json_path:
        check_writable(options.json_path, "-J")
    if options.plot_path:
        plot.check_target(options.plot_path)
