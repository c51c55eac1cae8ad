"""`ccl run`: checks the values of its flags, and makes a JobSpec of them."""

import argparse
import os
import re
import shutil
import signal
import sys
from collections.abc import Sequence

from ccl import machine, npu, settings
from ccl.bootstrap.address import LOOPBACK, parse_address
from ccl.errors import ArgumentError
from ccl.launch.job import run_job
from ccl.launch.spec import STDERR, STDOUT, JobSpec, OutputSpec, RendezvousSpec
from ccl.log import logger
from ccl.tools.arguments import MAX_LOCAL_RANKS, whole_number
from ccl.tools.run_flags import C10D_PORT, STATIC_PORT, USE_TORCHRUN, parse

_TORCH_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def main(argv: Sequence[str]) -> int:
    return run_job(read_spec(argv))


def read_spec(argv: Sequence[str]) -> JobSpec:
    """Check everything that can be checked before a process starts."""
    args, script = parse(argv)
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
            f"--nnodes={args.nnodes}: the number of nodes is fixed; give one, or {USE_TORCHRUN}"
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
        port=port or (STATIC_PORT if static else C10D_PORT),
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
