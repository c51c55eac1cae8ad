"""The benchmark's command line."""

import argparse
import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path

from ccl import settings
from ccl.comm.membership.init_job import check_config
from ccl.config import Config
from ccl.errors import ArgumentError
from ccl.machine import MEMORY_BYTES
from ccl.tools.arguments import Parser, unset_overrides, whole_number
from ccl.tools.bench.values import DTYPES, OPS
from ccl.tools.bench.workloads import WORKLOADS
from ccl.tools.text import counted

AVERAGES = ("rank 0", "mean", "min", "max")

_DEFAULT_BYTES = 32 << 20
_MOST_SIZES = 100_000
_MOST_ITERATIONS = 100_000_000

_DEVICE_MEMORY = "use --memory device, which peers read in place"
_NO_KERNELS = "leave it out, as no call runs in a device's kernels"
# Flags of nccl-tests that we take only at their defaults: long name, default, and the remedy.
_FIXED = {
    "-p": ("parallel_init", "0", "leave it out, as each rank is a process and inits by itself"),
    "-z": ("blocking", "0", "every call blocks already; --percentiles times them one by one"),
    "-y": ("stream_null", "0", "leave it out, as --memory device uses the default stream"),
    "-G": ("cudagraph", "0", "use -m, which makes several calls as one group"),
    "-C": ("report_cputime", "0", "leave it out, as the time is that of the calling thread"),
    "-S": ("report_timestamps", "0", "CCL_TRACE records the time of each call"),
    "-R": ("local_register", "0", _DEVICE_MEMORY),
    "-x": ("cta_policy", "0", _NO_KERNELS),
    "-D": ("device_implementation", "0", _NO_KERNELS),
    "-V": ("device_cta_count", "16", _NO_KERNELS),
    "-H": ("host_rma_implementation", "0", _DEVICE_MEMORY),
    "-M": ("memory_report", "0", "run it under `/usr/bin/time -v` to see its memory"),
    "-u": ("unalign", "0", "time a script of your own that passes x[1:]"),
    "-K": ("per_iter_skip", "0", "use -w, which adds untimed iterations"),
    "-U": ("tuning", "0", "`ccl predict` shows the choice of algorithm"),
}

_DESCRIPTION = """\
Time a collective and check its results. The flags, the 13 columns and the
closing lines are those of nccl-tests, so its parsers can read the output."""

_EPILOG = """\
collectives:
  algbw is the size over the time, in 10^9 bytes a second. For n ranks:

                                count is the length of    busbw / algbw
  all_reduce                    the buffer                2(n-1)/n
  reduce, scan, broadcast,      the buffer                1
    sendrecv
  all_gather, reduce_scatter,   a rank's share            (n-1)/n
    gather, scatter, alltoall
  alltoallv                     a rank's mean share       (n-1)/n
  hypercube                     a rank's share            1
  barrier                       nothing

  hypercube needs n to be a power of two, and its algbw counts n-1 shares.

checks:
  Results are compared bit for bit, except that a floating-point avg may be off
  by 2 units in the last place. Wrong values are counted under #wrong, and make
  the exit status 1.

differences from nccl-tests:
  - Its flags for CUDA and NCCL, such as -z, -G, -p and -R, are accepted at
    their defaults. Any other value is refused, with what to use instead.
  - An unknown flag, type or op is an error. -b 0, -r all and -e without -b
    work, and shares are not rounded to 16 bytes.
  - Every iteration uses the same buffers, so sizes that fit in a cache are
    timed warm.
  - reduce_scatter and scatter never write into their input, so the in-place
    and out-of-place columns time the same call.
  - -J replaces its file, saves no environment, and writes plain numbers and
    booleans.
  - A terminal gets a progress bar, and fewer columns if it is narrow. A pipe
    or a file always gets all columns.

examples:
  ccl bench all_reduce --ranks 4 -b 8 -e 128M -f 2
  mpirun -n 16 ccl bench all_gather -b 1M -e 1G -f 4"""


@dataclasses.dataclass(frozen=True)
class Options:
    """A checked command line."""

    collective: str
    nranks: int | None
    """None if a launcher starts the ranks."""
    config: Config
    memory: str
    min_bytes: int
    max_bytes: int
    step_bytes: int
    step_factor: int
    sizes: Sequence[int]
    dtypes: Sequence[str]
    ops: Sequence[str]
    root: int | None
    """None for each rank in turn."""
    n_iterations: int
    n_warmups: int
    n_aggregated: int
    n_checks: int
    n_cycles: int
    """0 for no end."""
    average: str
    percentiles: bool
    json_path: Path | None
    plot_path: Path | None


def parser() -> Parser:
    parser = Parser(
        prog="ccl bench",
        usage="ccl bench [COLLECTIVE] [options]\n       ccl bench RUN.json ... --plot FILE",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "what",
        nargs="*",
        metavar="COLLECTIVE",
        help="one of those below (default all_reduce); or the JSON files of earlier runs, to draw",
    )

    add = parser.add_argument_group("ranks").add_argument
    add(
        "--ranks",
        metavar="N",
        help="start N ranks here, each on its own cores if enough are free; under a launcher, "
        "leave this out",
    )
    add("-g", "--ngpus", default="1", metavar="N", help="multiplies the ranks that start here")
    add("-t", "--nthreads", default="1", metavar="N", help="multiplies them too")

    add = parser.add_argument_group("sizes, in bytes; K, M and G are powers of 1024").add_argument
    add("-b", "--minbytes", metavar="SIZE", help="the first size, such as 8 or 64K (default 32M)")
    add("-e", "--maxbytes", metavar="SIZE", help="the last size (default 32M)")
    add("-i", "--stepbytes", default="1M", metavar="SIZE", help="add this each time (default 1M)")
    add("-f", "--stepfactor", default="1", metavar="N", help="if above 1, multiply by this instead")

    add = parser.add_argument_group("calls").add_argument
    add("-o", "--op", default="sum", help=f"{', '.join(OPS)} or all (default sum)")
    add(
        "-d",
        "--datatype",
        default="float",
        metavar="TYPE",
        help=f"{', '.join(DTYPES)}, numpy's name for one of them, or all (default float)",
    )
    add("-r", "--root", default="0", help="the root's rank, or all (default 0)")
    add(
        "--memory",
        default="host",
        metavar="KIND",
        help="host for numpy arrays (the default), or device for ccl.npu tensors",
    )

    add = parser.add_argument_group("settings, which beat their CCL_ variables").add_argument
    add("--transport", metavar="NAME", help="shm, tcp or a plugin (default: by pair of ranks)")
    add("--algorithm", metavar="NAME", help="such as ring or tree (default: by size)")
    add("--tuner", metavar="NAME", help="a tuning file or a plugin")
    add(
        "-T",
        "--timeout",
        default="0",
        metavar="S",
        help="give up after S seconds without progress (default: CCL_TIMEOUT, or 600)",
    )

    add = parser.add_argument_group("timing and checking").add_argument
    add("-n", "--iters", default="20", metavar="N", help="timed iterations (default 20)")
    add("-w", "--warmup_iters", default="1", metavar="N", help="untimed ones first (default 1)")
    add(
        "-m",
        "--agg_iters",
        default="1",
        metavar="N",
        help="calls in each iteration, made in one ccl.group() (default 1)",
    )
    add(
        "-N",
        "--run_cycles",
        default="1",
        metavar="N",
        help="sweeps through the sizes; 0 goes on until interrupted (default 1)",
    )
    add(
        "-c",
        "--check",
        default="1",
        metavar="N",
        help="checks of each result, untimed and on fresh data (default 1)",
    )
    add(
        "-a",
        "--average",
        default="1",
        metavar="N",
        help="whose time to show: 0 rank 0's, 1 the mean (the default), 2 the least, 3 the most",
    )

    add = parser.add_argument_group("output").add_argument
    add(
        "--percentiles",
        action="store_true",
        help="add columns for the median and the p99 of single iterations",
    )
    add("-I", "--per_iter_timing", default="0", metavar="0|1", help="1 is --percentiles")
    add("-J", "--output_file", type=Path, metavar="FILE", help="save the results as JSON")
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw the in-place latency and bus bandwidth as .png, .svg or .pdf; needs matplotlib",
    )
    for flag, (name, default, _) in _FIXED.items():
        add(flag, f"--{name}", default=default, help=argparse.SUPPRESS)
    return parser


def parse(arguments: argparse.Namespace) -> Options:
    if len(arguments.what) > 1:
        raise ArgumentError(f"got {arguments.what}, expected one collective")
    _check_fixed(arguments)
    name = (arguments.what or ["all_reduce"])[0].strip().lower().removesuffix("_perf")
    collective = _choice(name, "collective", WORKLOADS)
    min_bytes, max_bytes = _range(arguments.minbytes, arguments.maxbytes)
    step_bytes = settings.parse_size(arguments.stepbytes, "-i")
    step_factor = _count(arguments.stepfactor, "-f", 1)
    sizes = _sizes(min_bytes, max_bytes, step_bytes, step_factor)
    n_cycles = _count(arguments.run_cycles, "-N", 0)
    if not n_cycles and (arguments.output_file or arguments.plot):
        raise ArgumentError(
            "-N 0 never ends, so -J and --plot would never be written; give a count"
        )
    every_root = arguments.root.strip().lower() in ("all", "-1")
    return Options(
        collective=collective,
        nranks=_nranks(arguments),
        config=_config(arguments),
        memory=_choice(arguments.memory, "--memory", ("host", "device")),
        min_bytes=min_bytes,
        max_bytes=max_bytes,
        step_bytes=step_bytes,
        step_factor=step_factor,
        sizes=[0] if collective == "barrier" else sizes,
        dtypes=_one_or_all(_dtype_name(arguments.datatype), "-d", DTYPES),
        ops=_one_or_all(arguments.op, "-o", OPS),
        root=None if every_root else _count(arguments.root, "-r", 0, settings.MAX_RANKS - 1),
        n_iterations=_count(arguments.iters, "-n", 1),
        n_warmups=_count(arguments.warmup_iters, "-w", 0),
        n_aggregated=_count(arguments.agg_iters, "-m", 1, 100_000),
        n_checks=_count(arguments.check, "-c", 0),
        n_cycles=n_cycles,
        average=AVERAGES[_count(arguments.average, "-a", 0, len(AVERAGES) - 1)],
        percentiles=arguments.percentiles or bool(_count(arguments.per_iter_timing, "-I", 0, 1)),
        json_path=arguments.output_file,
        plot_path=arguments.plot,
    )


def check_memory(nbytes: int, n_local_ranks: int) -> None:
    """Allocating too much would succeed, and filling it would wake the out-of-memory killer."""
    if 2 * nbytes * n_local_ranks > MEMORY_BYTES:
        raise ArgumentError(
            f"each rank needs two buffers of {nbytes} bytes, and this machine has {MEMORY_BYTES} "
            f"for {counted(n_local_ranks, 'rank')}; ask for a smaller size"
        )


def _check_fixed(arguments: argparse.Namespace) -> None:
    if arguments.memory.strip().isdigit():  # To nccl-tests, --memory is -M.
        arguments.memory_report, arguments.memory = arguments.memory, "host"
    for flag, (name, default, instead) in _FIXED.items():
        if (value := getattr(arguments, name)).strip() != default:
            raise ArgumentError(f"{flag} {value} (--{name}) is not supported; {instead}")


def _count(text: str, flag: str, lowest: int, highest: int = _MOST_ITERATIONS) -> int:
    return whole_number(text, flag, lowest, highest)


def _choice(text: str, what: str, names: Collection[str]) -> str:
    def squeezed(name: str) -> str:
        return name.strip().lower().replace("_", "").replace("-", "")

    for name in names:
        if squeezed(name) == squeezed(text):
            return name
    raise ArgumentError(f"{what}={text!r}, expected one of {', '.join(names)}")


def _one_or_all(text: str, flag: str, names: Collection[str]) -> list[str]:
    chosen = _choice(text, flag, [*names, "all"])
    return list(names) if chosen == "all" else [chosen]


def _dtype_name(text: str) -> str:
    """numpy's names are taken too."""
    return next((name for name, own in DTYPES.items() if own == text.strip().lower()), text)


def _range(first: str | None, last: str | None) -> tuple[int, int]:
    max_bytes = _DEFAULT_BYTES if last is None else settings.parse_size(last, "-e")
    if first is None:
        return min(_DEFAULT_BYTES, max_bytes), max_bytes
    min_bytes = settings.parse_size(first, "-b")
    if last is not None and min_bytes > max_bytes:
        raise ArgumentError(f"-b {first.strip()} is above -e {last.strip()}; swap them")
    return min_bytes, max(min_bytes, max_bytes)


def _sizes(min_bytes: int, max_bytes: int, step_bytes: int, step_factor: int) -> Sequence[int]:
    check_memory(max_bytes, 1)
    if step_factor > 1:
        sizes = [min_bytes]
        while (following := sizes[-1] * step_factor or 1) <= max_bytes:
            sizes.append(following)
        return sizes
    if max_bytes - min_bytes > step_bytes * _MOST_SIZES:
        raise ArgumentError(
            f"-i {step_bytes} makes over {_MOST_SIZES} sizes; raise it, or use -f 2"
        )
    return range(min_bytes, max_bytes + 1, step_bytes or 1)


def _nranks(arguments: argparse.Namespace) -> int | None:
    n_devices = _count(arguments.ngpus, "-g", 1, settings.MAX_RANKS)
    n_devices *= _count(arguments.nthreads, "-t", 1, settings.MAX_RANKS // n_devices)
    if arguments.ranks is None and n_devices == 1:
        return None
    if arguments.ranks is None:
        return n_devices
    return _count(arguments.ranks, "--ranks", 1, settings.MAX_RANKS // n_devices) * n_devices


def _config(arguments: argparse.Namespace) -> Config:
    given = {field: getattr(arguments, field) for field in ("transport", "algorithm", "tuner")}
    if arguments.timeout.strip() != "0":
        given["timeout"] = settings.parse_seconds(arguments.timeout, "-T")
    unset_overrides(field for field, value in given.items() if value is not None)
    config = Config(**given)
    check_config(config)
    return config
