"""`ccl run`: torchrun's command line, read into a JobSpec."""

import argparse
import os
import re
import shutil
import signal
import sys
from collections.abc import Sequence
from typing import Any

from ccl import machine, npu, settings
from ccl.bootstrap.address import LOOPBACK, parse_address
from ccl.errors import ArgumentError
from ccl.launch.job import run_job
from ccl.launch.spec import STDERR, STDOUT, JobSpec, OutputSpec, RendezvousSpec
from ccl.log import logger
from ccl.tools.arguments import MAX_LOCAL_RANKS, Parser, whole_number

_STATIC_PORT, _C10D_PORT = 29500, 29400
_TORCH_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_USE_TORCHRUN = "start the job with torchrun, under which ccl.init() works too"

# Name: short form, placeholder (None for a switch), default, help.
_FLAGS: dict[str, tuple[str | None, str | None, str | None, str]] = {
    "nproc-per-node": ("-n", "N", "1", "ranks on this node: a number, auto, cpu or npu"),
    "module": ("-m", None, None, "run SCRIPT as `python -m` does"),
    "no-python": (None, None, None, "run SCRIPT as a program of its own"),
    "run-path": (None, None, None, "run SCRIPT with this Python, whatever else is set"),
    "replace": (None, "NAMES", None, f"run on ccl in place of: {', '.join(settings.REPLACEABLE)}"),
    "bind": (None, "cores|none", "cores", "share the cores out among the ranks, or do not"),
    "max-restarts": (None, "N", "0", "how often to start all ranks again after a failure"),
    "keep-going": (None, None, None, "when a rank fails, leave the others running"),
    "monitor-interval": (None, "SECONDS", "0.5", "how long ranks run on after a failure"),
    "shutdown-timeout": (None, "SECONDS", None, "how long ranks get before SIGKILL (10)"),
    "signals-to-handle": (None, "LIST", "TERM,INT,HUP,QUIT", "signals that end the job"),
    "nnodes": (None, "N", "1", "how many nodes run this command"),
    "node-rank": (None, "N", None, "this node's number, from 0"),
    "master-addr": (None, "HOST", None, "where node 0 is"),
    "master-port": (None, "PORT", None, f"its port ({_STATIC_PORT}; on one node, any free one)"),
    "rdzv-backend": (None, "static|c10d", "static", "c10d hands out the node ranks"),
    "rdzv-endpoint": (None, "HOST:PORT", None, "where the nodes meet, in place of --master-addr"),
    "rdzv-id": (None, "ID", "none", "the job's name, equal on all nodes"),
    "rdzv-conf": (None, "KEY=VALUE,...", "", "join_timeout=SECONDS, is_host=0|1"),
    "local-addr": (None, "HOST", None, "MASTER_ADDR for the ranks, if this is node 0"),
    "standalone": (None, None, None, "one node, whatever the --rdzv flags say"),
    "log-dir": (None, "FOLDER", None, "where to keep the ranks' output"),
    "redirects": ("-r", "STREAMS", None, "to files only: 1 stdout, 2 stderr, 3 both; or 0:1,1:3"),
    "tee": ("-t", "STREAMS", None, "to files and the console"),
    "log-line-prefix-template": (None, "TEMPLATE", None, "the label of each line ('[${rank}] ')"),
    "local-ranks-filter": (None, "LIST", None, "the local ranks to show on the console"),
    "role": (None, "NAME", "default", "ROLE_NAME for the ranks"),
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
    "event-log-handler": (True, f"leave it out, or {_USE_TORCHRUN}"),
    "print-completion": (True, "`ccl run --help` lists the flags"),
    "virtual-local-rank": (False, "choose the device by LOCAL_RANK or comm.local_rank"),
}
# The values of refused flags that describe what we do.
_HONOURED = {"start-method": "spawn", "event-log-handler": "null"}


def main(argv: Sequence[str]) -> int:
    return run_job(read_spec(argv))


def read_spec(argv: Sequence[str]) -> JobSpec:
    """Check everything that can be checked before a process starts."""
    flags, script = _split(argv)
    args = _parser().parse_args(flags)
    for name, (_, instead) in _REFUSED.items():
        value = getattr(args, name.replace("-", "_"))
        if value and str(value).strip().lower() != _HONOURED.get(name):
            flag = f"--{name}" if value is True else f"--{name}={value}"
            raise ArgumentError(f"{flag} is not supported; {instead}")
    local_size = _local_size(args.nproc_per_node)
    rendezvous = _rendezvous(args)
    master_addr = None
    if args.local_addr:
        master_addr = parse_address(args.local_addr, "--local-addr").host
    elif args.master_addr and not (rendezvous or args.standalone):
        master_addr = parse_address(args.master_addr, "--master-addr").host
    grace = args.shutdown_timeout or settings.read("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") or "10"
    return JobSpec(
        local_size=local_size,
        rendezvous=rendezvous,
        master_addr=master_addr,
        master_port=0 if args.standalone else _port(args.master_port or "0"),
        run_id=args.rdzv_id.strip(),
        role=args.role,
        replaced=_replaced(args.replace),
        max_restarts=whole_number(args.max_restarts, "--max-restarts", 0, sys.maxsize - 1),
        keep_going=args.keep_going,
        bind=_choice(args.bind, "--bind", "cores", "none") == "cores",
        signals=[_signal(name) for name in _items(args.signals_to_handle)],
        unwind_s=_delay(args.monitor_interval, "--monitor-interval"),
        grace_s=_delay(grace, "--shutdown-timeout"),
        output=_output(args, local_size, script),
        command=_command(args, script),
    )


def _parser() -> Parser:
    parser = Parser(
        prog="ccl run",
        usage="ccl run [FLAG ...] SCRIPT [ARGUMENT ...]",
        description="Start a script on several ranks. The flags are torchrun's: each may be "
        "spelled with underscores, and takes its default from PET_<NAME>.",
    )
    refused = {
        name: (None, "VALUE" if takes_value else None, None, argparse.SUPPRESS)
        for name, (takes_value, _) in _REFUSED.items()
    }
    for name, (short, placeholder, default, purpose) in (_FLAGS | refused).items():
        variable = f"PET_{name.upper().replace('-', '_')}"
        preset = settings.read(variable)
        options: dict[str, Any] = {"metavar": placeholder, "default": preset or default}
        if placeholder is None:
            switch = settings.parse_bool(preset or "0", variable)
            options = {"action": "store_true", "default": switch}
        parser.add_argument(*filter(None, [short, f"--{name}"]), help=purpose, **options)
    return parser


def _split(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our flags, spelled with hyphens; and the script with its arguments, untouched.

    argparse would look at the script's arguments too, and trip over an `--n` or a `--`.
    """
    switches = [name for name, flag in _FLAGS.items() if flag[1] is None]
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


def _command(args: argparse.Namespace, script: list[str]) -> list[str]:
    if not script:
        raise ArgumentError("no script given; try `ccl run -n 4 train.py`")
    name = script[0]
    if args.run_path:
        _check_script(name)
        return [sys.executable, "-u", *script]
    if args.no_python and args.module:
        raise ArgumentError("--no-python and --module exclude each other; leave one out")
    if args.no_python:
        if shutil.which(name):
            return script
        if os.path.isfile(name):
            raise ArgumentError(f"cannot run {name}: it must be executable, and named as ./{name}")
        raise ArgumentError(f"no program {name!r}, here or on PATH")
    python = settings.read("PYTHON_EXEC") or sys.executable
    if not shutil.which(python):
        raise ArgumentError(f"PYTHON_EXEC={python!r} is no program; mend it or unset it")
    if args.module:
        if python == sys.executable:
            _check_module(name)
        return [python, "-u", "-m", *script]
    _check_script(name)
    return [python, "-u", *script]


def _check_script(name: str) -> None:
    if os.path.isdir(name) and not os.path.exists(os.path.join(name, "__main__.py")):
        raise ArgumentError(f"{name!r} is a folder with no __main__.py; name a script in it")
    if not os.path.exists(name):
        hint = "for a program, add --no-python" if shutil.which(name) else "for a module, add -m"
        if name.startswith("python"):
            hint = f"leave out `{name}`, and begin with the script"
        raise ArgumentError(f"no script {name!r} in {os.getcwd()}; {hint}")


def _check_module(name: str) -> None:
    """Look for the outermost package as `python -m` would, without running any of it."""
    top = name.partition(".")[0]
    path = sys.path[:]
    sys.path.insert(0, os.getcwd())
    try:
        found = top and any(finder.find_spec(top, None) for finder in sys.meta_path)
    finally:
        sys.path[:] = path
    if not found or name.endswith(".py"):
        hint = "for a script, leave out -m" if os.path.exists(name) else "check the name"
        hint = "pip install mpi4py, which needs no MPI here" if top == "mpi4py" else hint
        raise ArgumentError(f"no module {name!r}, in {os.getcwd()} or installed; {hint}")


def _replaced(flag: str | None) -> list[str]:
    text = settings.read("CCL_REPLACE") or "" if flag is None else flag
    names = settings.parse_replaced(text, "CCL_REPLACE" if flag is None else "--replace")
    if {"gloo", "torch_npu"} & {*names} and (
        autoload := os.environ.get(_TORCH_AUTOLOAD, "1")
    ) != "1":
        logger.warning(
            "%s=%s keeps torch from loading ccl, so the replacement holds only in a script that "
            "imports ccl.torch or torch_npu; otherwise unset it",
            *(_TORCH_AUTOLOAD, autoload),
        )
    return names


def _local_size(text: str) -> int:
    match text.strip().lower():
        case "auto" | "cpu":
            return machine.usable_cores()
        case "npu":
            if count := npu.device_count():
                return count
            raise ArgumentError(
                "--nproc-per-node=npu, but no device is visible; check CCL_NPU_COUNT and "
                "ASCEND_RT_VISIBLE_DEVICES"
            )
        case word if not word.lstrip("+-").isdigit():
            raise ArgumentError(f"--nproc-per-node={text!r}: expected a number, auto, cpu or npu")
    return whole_number(text, "--nproc-per-node", 1, MAX_LOCAL_RANKS)


def _rendezvous(args: argparse.Namespace) -> RendezvousSpec | None:
    counts = {whole_number(n, "--nnodes", 1, settings.MAX_RANKS) for n in args.nnodes.split(":", 1)}
    if len(counts) > 1:
        raise ArgumentError(
            f"--nnodes={args.nnodes}: the number of nodes is fixed; give one, or {_USE_TORCHRUN}"
        )
    (nnodes,) = counts
    if args.standalone:
        if nnodes > 1:
            raise ArgumentError(f"--standalone means one node, not {nnodes}; leave it out")
        return None
    static = _choice(args.rdzv_backend, "--rdzv-backend", "static", "c10d") == "static"
    node_rank = (
        whole_number(args.node_rank or "0", "--node-rank", 0, nnodes - 1) if static else None
    )
    conf = {}
    for key, _, value in (item.partition("=") for item in _items(args.rdzv_conf)):
        conf[_choice(key, "--rdzv-conf key", "join_timeout", "timeout", "is_host")] = value
    flag = "--rdzv-endpoint" if args.rdzv_endpoint else "--master-addr"
    host, port = parse_address(args.rdzv_endpoint or args.master_addr or LOOPBACK, flag)
    if not port:
        port = _port(args.master_port) if args.master_port and flag == "--master-addr" else 0
    timeout, source = conf.get("join_timeout") or conf.get("timeout"), "--rdzv-conf join_timeout"
    if not timeout:
        timeout, source = settings.read("CCL_INIT_TIMEOUT"), "CCL_INIT_TIMEOUT"
    is_host = settings.parse_bool(conf["is_host"], "is_host") if "is_host" in conf else None
    timeout_s = settings.parse_seconds(timeout, source) if timeout else None
    if nnodes == 1:
        return None
    return RendezvousSpec(
        nnodes=nnodes,
        host=host,
        port=port or (_STATIC_PORT if static else _C10D_PORT),
        node_rank=node_rank,
        is_host=node_rank == 0 if static else is_host,
        timeout_s=timeout_s,
    )


def _output(args: argparse.Namespace, local_size: int, script: list[str]) -> OutputSpec:
    asked = args.redirects or args.tee
    redirected = _streams(args.redirects or "0", "--redirects", local_size)
    teed = _streams(args.tee or ("3" if args.log_dir and not asked else "0"), "--tee", local_size)
    watched = {
        whole_number(item, "--local-ranks-filter", 0, local_size - 1)
        for item in _items(args.local_ranks_filter or "")
    } or set(range(local_size))
    discard = args.log_dir == os.devnull
    # In our own commands only rank 0 prints, and programs read its tables and JSON.
    is_ours = (args.module or args.no_python) and script[:1] == ["ccl"]
    return OutputSpec(
        log_dir=None if discard else args.log_dir,
        logged=[0 if discard else redirected[r] | teed[r] for r in range(local_size)],
        shown=[
            (STDOUT | STDERR) & (teed[r] | ~redirected[r]) if r in watched else 0
            for r in range(local_size)
        ],
        label=args.log_line_prefix_template
        or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "" if is_ours else "[${rank}] "),
    )


def _streams(text: str, flag: str, local_size: int) -> list[int]:
    if re.fullmatch(r"\s*[0-3]\s*", text):
        return [int(text)] * local_size
    streams = [0] * local_size
    for item in _items(text):
        match = re.fullmatch(r"(\d+)\s*:\s*([0-3])", item)
        if not match:
            raise ArgumentError(
                f"{flag}={text!r}: expected 0, 1 (stdout), 2 (stderr) or 3 (both); "
                "or one of those per local rank, as in 0:1,1:3"
            )
        streams[whole_number(match[1], f"{flag}: local rank", 0, local_size - 1)] = int(match[2])
    return streams


def _signal(name: str) -> signal.Signals:
    number = signal.Signals.__members__.get("SIG" + name.upper().removeprefix("SIG"))
    if number is None or number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD):
        raise ArgumentError(f"--signals-to-handle: cannot handle {name!r}; try SIGTERM,SIGUSR1")
    return number


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _choice(text: str, flag: str, *choices: str) -> str:
    if (word := text.strip().lower()) not in choices:
        raise ArgumentError(f"{flag}={text!r} is not supported; use {' or '.join(choices)}")
    return word


def _delay(text: str, flag: str) -> float:
    return 0 if re.fullmatch(r"0+\.?0*s?", text.strip()) else settings.parse_seconds(text, flag)


def _port(text: str) -> int:
    return whole_number(text, "--master-port", 0, 65535)
