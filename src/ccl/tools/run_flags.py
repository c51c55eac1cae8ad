"""The flags of `ccl run`, which are torchrun's, and its help."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ccl import settings
from ccl.errors import ArgumentError
from ccl.tools.arguments import MAX_LOCAL_RANKS, Parser

STATIC_PORT, C10D_PORT = 29500, 29400
USE_TORCHRUN = "start the job with torchrun, under which ccl.init() works too"

_DESCRIPTION = """\
Start a script on several ranks. Everything after SCRIPT is passed on to it.

The flags are torchrun's. Each may be spelled with underscores, and takes its
default from the variable PET_<NAME>. Elastic jobs (--nnodes 1:4), etcd, any
--start-method but spawn, and torchrun's other flags are refused, with what to
use instead."""

_EPILOG = """\
environment of the ranks:
  Ranks get torchrun's variables, such as RANK, LOCAL_RANK, WORLD_SIZE,
  MASTER_ADDR and TORCHELASTIC_RESTART_COUNT, so torch's env:// works. On
  several nodes the launchers keep --master-port for themselves, and
  MASTER_PORT is another, free port on node 0. OMP_NUM_THREADS, unless it is
  set, is each rank's share of the cores or of the cgroup quota. CCL_JOB_ID
  holds the job's secret, so keep it out of logs.

waiting for nodes:
  A node waits 30 s for node 0 to answer, and then all wait for the rest until
  300 s after the latest arrival. A name that does not resolve, a missing
  route, a busy port, a different --nnodes or a repeated --node-rank fails at
  once. So does a node with another token. Since that one may belong to another
  job, node 0 reports it and gives the rest 10 s more. join_timeout or
  CCL_INIT_TIMEOUT replaces all three times.

signals:
  A second Ctrl-C skips --shutdown-timeout, and Ctrl-Z suspends the ranks too.
  No descendant of a rank outlives the job, not even a daemon. If the launcher
  gets SIGKILL, the kernel kills each rank's process group.

exit status:
  When a rank fails, it is that of the first cause, or 128 plus the signal that
  killed it; so 137 may be the out-of-memory killer. Otherwise it is:
    0      every rank succeeded
    1      the nodes could not meet, or a launcher was lost; no restart follows
    2      the command line or a setting is bad
    128+N  the launcher got signal N, or the reader of its output left (141)

examples:
  ccl run -n 4 train.py --epochs 3
  ccl run -n 8 --nnodes 2 --node-rank 0 --master-addr alpha train.py
  ccl run -n 8 --nnodes 2 --rdzv-backend c10d --rdzv-endpoint alpha train.py"""


class _Flag(NamedTuple):
    name: str
    placeholder: str | None
    """None for a switch."""
    help: str
    default: str | None = None
    short: str | None = None


_FLAGS = {
    "ranks": [
        _Flag(
            "nproc-per-node",
            "N",
            f"how many ranks to start on this node, up to {MAX_LOCAL_RANKS} (default 1); "
            "auto or cpu starts one for each core, "
            "within the cgroup quota, and npu one for each device",
            "1",
            "-n",
        ),
        _Flag("module", None, "run SCRIPT as `python -m` does", short="-m"),
        _Flag("no-python", None, "run SCRIPT as a program of its own"),
        _Flag(
            "run-path",
            None,
            "run SCRIPT with the launcher's own Python, in spite of -m, --no-python or "
            "PYTHON_EXEC, the variable that names another interpreter",
        ),
        _Flag(
            "replace",
            "NAMES",
            "run an unedited program on ccl in place of these libraries: a comma list from "
            f"{', '.join(settings.REPLACEABLE)} (default: CCL_REPLACE)",
        ),
        _Flag(
            "bind",
            "cores|none",
            "cores (the default) shares out the cores, keeping hardware threads and sockets "
            "together. With too few, each core gets equally many ranks. Ranks stay unbound if "
            "that does not come out even, or if another ccl run in this network namespace has "
            "taken the cores. none leaves placement to the kernel",
            "cores",
        ),
        _Flag("role", "NAME", "ROLE_NAME for the ranks", "default"),
    ],
    "failures": [
        _Flag(
            "max-restarts",
            "N",
            "how often to start all ranks, on all nodes, again after a failure (default 0)",
            "0",
        ),
        _Flag(
            "keep-going",
            None,
            "when a rank fails, leave the others running, for example to shrink; the exit "
            "status is still that of the first cause",
        ),
        _Flag(
            "monitor-interval",
            "SECONDS",
            "how long the other ranks get to end by themselves after a failure, which is seen "
            "at once (default 0.5)",
            "0.5",
        ),
        _Flag(
            "shutdown-timeout",
            "SECONDS",
            "the time between asking ranks to end and SIGKILL (default: "
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT, or 10, where torchrun gives 30)",
        ),
        _Flag(
            "signals-to-handle",
            "LIST",
            "signals that are passed on to the ranks and end the job (default TERM,INT,HUP,QUIT)",
            "TERM,INT,HUP,QUIT",
        ),
    ],
    "several nodes": [
        _Flag(
            "nnodes", "N", "how many nodes run this command (default 1); they may differ in -n", "1"
        ),
        _Flag("node-rank", "N", "this node's number, from 0 (default 0)"),
        _Flag("master-addr", "HOST", "the name or address of node 0 (default 127.0.0.1)"),
        _Flag(
            "master-port",
            "PORT",
            f"the port on which node 0 listens (default {STATIC_PORT}); a job on one node takes "
            "any free port, so that jobs can run side by side",
        ),
        _Flag(
            "rdzv-backend",
            "static|c10d",
            "static (the default) goes by --node-rank; with c10d the launcher on the "
            "endpoint's host is node 0, and hands out the other numbers",
            "static",
        ),
        _Flag(
            "rdzv-endpoint",
            "HOST[:PORT]",
            "replaces --master-addr as the meeting place of one job; for c10d the default "
            f"port is {C10D_PORT}",
        ),
        _Flag("rdzv-id", "ID", "the job's name, which must be the same on all nodes", "none"),
        _Flag(
            "rdzv-conf",
            "KEY=VALUE,...",
            "join_timeout=SECONDS is how long to wait for other nodes; with c10d, is_host=0 or "
            "1 says whether this is node 0",
            "",
        ),
        _Flag("local-addr", "HOST", "MASTER_ADDR for the ranks, if this is node 0"),
        _Flag("standalone", None, "run on one node, whatever the --rdzv flags say"),
    ],
    "output": [
        _Flag(
            "log-dir",
            "FOLDER",
            "keep output there, in RUNID_RANDOM/attempt_N/LOCALRANK/; without -r or "
            "-t, this implies --tee 3",
        ),
        _Flag(
            "redirects",
            "STREAMS",
            "send these to files only: 1 is stdout, 2 stderr and 3 both; or by local rank, as "
            "in 0:1,1:3",
            short="-r",
        ),
        _Flag("tee", "STREAMS", "send these to files and to the console", short="-t"),
        _Flag(
            "log-line-prefix-template",
            "TEMPLATE",
            "the label of each line, which may use ${rank}, ${local_rank}, ${role_name} and "
            "${hostname}. The default is TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE, which turns "
            "labels off if it is empty, or else '[${rank}] '. ccl's own commands, such as "
            "-m ccl bench, get no label",
        ),
        _Flag(
            "local-ranks-filter", "LIST", "the local ranks to show on the console (default: all)"
        ),
    ],
}
# Name: whether it takes a value, what to do instead.
_REFUSED = {
    "numa-binding": (
        True,
        "leave it out: --bind cores, the default, keeps a rank's cores together",
    ),
    "start-method": (True, "leave it out: each rank is a fresh process, as with spawn"),
    "logs-specs": (True, "use --log-dir, --redirects and --tee"),
    "duplicate-stdout-filters": (True, "use --log-dir, and grep the files"),
    "duplicate-stderr-filters": (True, "use --log-dir, and grep the files"),
    "event-log-handler": (True, f"leave it out, or {USE_TORCHRUN}"),
    "print-completion": (True, "`ccl run --help` lists the flags"),
    "virtual-local-rank": (False, "choose the device by LOCAL_RANK or comm.local_rank"),
}
# The values of refused flags that describe what we do.
_HONOURED = {"start-method": "spawn", "event-log-handler": "null"}


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The flags' values, still as text, and the script with its arguments."""
    flags, script = _split(argv)
    args = _parser().parse_args(flags)
    for name, (_, instead) in _REFUSED.items():
        value = getattr(args, name.replace("-", "_"))
        if value and str(value).strip().lower() != _HONOURED.get(name):
            flag = f"--{name}" if value is True else f"--{name}={value}"
            raise ArgumentError(f"{flag} is not supported; {instead}")
    return args, script


def _parser() -> Parser:
    parser = Parser(
        prog="ccl run",
        usage="ccl run [FLAG ...] SCRIPT [ARGUMENT ...]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    refused = [
        _Flag(name, "VALUE" if takes_value else None, argparse.SUPPRESS)
        for name, (takes_value, _) in _REFUSED.items()
    ]
    for title, flags in (_FLAGS | {"refused": refused}).items():
        group = parser.add_argument_group(title)
        for name, placeholder, purpose, default, short in flags:
            variable = f"PET_{name.upper().replace('-', '_')}"
            preset = settings.read(variable)
            options: dict[str, Any] = {"metavar": placeholder, "default": preset or default}
            if placeholder is None:
                switch = settings.parse_bool(preset or "0", variable)
                options = {"action": "store_true", "default": switch}
            group.add_argument(*filter(None, [short, f"--{name}"]), help=purpose, **options)
    return parser


def _split(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our flags, spelled with hyphens; and the script with its arguments, untouched.

    argparse would look at the script's arguments too, and trip over an `--n` or a `--`.
    """
    switches = [flag.name for flags in _FLAGS.values() for flag in flags if not flag.placeholder]
    switches += ["help", *(name for name, (takes_value, _) in _REFUSED.items() if not takes_value)]
    flags, rest = [], list(argv)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        name, equals, value = word.partition("=")
        if re.fullmatch(r"-np\d*", name):  # argparse would take it for `-n p`.
            raise ArgumentError("-np is mpirun's flag; use -n, as in `ccl run -n 4 train.py`")
        flags.append((name := name.replace("_", "-")) + equals + value)
        if name.startswith("--"):
            complete = equals or any(switch.startswith(name[2:]) for switch in switches)
        else:
            complete = len(word) > 2 or name in ("-m", "-h")
        if rest and not complete:
            flags.append(rest.pop(0))
    return flags, rest
