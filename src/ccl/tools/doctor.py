"""`ccl doctor`: checks the install and the machine, and says what to change."""

import argparse
import importlib.metadata
import json
import os
import platform
import resource
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import ccl
from ccl import machine, plugins, settings
from ccl.errors import Error, UsageError, plain
from ccl.tools.arguments import Parser
from ccl.tools.text import counted, duration, wrapped
from ccl.torch_extension import Extension

_JSON_VERSION = 1
_SECRET_VARIABLES = ("CCL_TOKEN", "CCL_JOB_ID")
_DEPENDENCIES = ("numpy", "pyzmq", "msgpack", "msgspec", "ml_dtypes", "cloudpickle")
_ENOUGH_DESCRIPTORS = 1024
_PROBE_BYTES = 4 << 20
_PROBE_TIMEOUT_S = 60.0

_DESCRIPTION = """\
Check the install and the machine. Each finding is ok, warn or FAIL, and says
what to change. Any FAIL makes the exit status 1."""

_EPILOG = """\
checks:
  install    the compiled modules and the dependencies
  kernels    which reduction kernels this CPU gets
  cores      the allowed cores, the cgroup quota and the load
  memory     shared memory, and whether ranks may read each other's arrays
  network    the interfaces, and the address that other hosts are offered
  files      the limit on file descriptors
  variables  the CCL_ variables, misspelt ones too; secrets are hidden
  torch      whether torch's npu device is built, or can be
  transport  a checked all_reduce on two ranks, over each installed transport"""


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "FAIL"]
    text: str
    advice: str = ""


Check = Callable[[], Iterator[Finding]]


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="ccl doctor",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--quick", action="store_true", help="skip the transports, and so start no ranks"
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON, for scripts and bug reports"
    )
    arguments = parser.parse_args(argv)
    checks: dict[str, Check] = {
        "install": _install,
        "kernels": _kernels,
        "cores": _cores,
        "memory": _memory,
        "network": _network,
        "files": _descriptors,
        "variables": _variables,
        "torch": _torch_device,
    }
    if not arguments.quick:
        checks["transport"] = _transports
    findings = []
    for topic, check in checks.items():
        for finding in _guarded(check):
            findings.append({"topic": topic, **finding._asdict()})
            if not arguments.json:
                prefix = f"{finding.verdict:5} {topic:10} "
                print(wrapped(plain(finding.text), prefix), flush=True)
                if finding.advice:
                    print(wrapped(plain(finding.advice), "-> ".rjust(len(prefix))))
    n_failures, n_warnings = (sum(f["verdict"] == v for f in findings) for v in ("FAIL", "warn"))
    if arguments.json:
        print(json.dumps({"version": _JSON_VERSION, "findings": findings}))
    elif n_failures or n_warnings:
        print(f"\n{counted(n_failures, 'failure')}, {counted(n_warnings, 'warning')}.")
    else:
        print("\nNothing to change.")
    return 1 if n_failures else 0


def _guarded(check: Check) -> Iterator[Finding]:
    """Checks import what they need themselves, so that a broken install is a finding too."""
    try:
        yield from check()
    except ImportError as error:
        yield Finding("FAIL", str(error), "Reinstall: `pip install --force-reinstall .` in ccl.")
    except (Error, OSError) as error:
        yield Finding("FAIL", str(error))


def _install() -> Iterator[Finding]:
    for name in ("ccl._os", "ccl.engine._engine", "ccl.transports._links", "zmq", "msgpack"):
        importlib.import_module(name)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _DEPENDENCIES)
    system = f"Python {platform.python_version()}, Linux {platform.release()} {platform.machine()}"
    yield Finding("ok", f"ccl {ccl.__version__} in {ccl.__path__[0]}; {system}; {versions}")
    if not importlib.import_module("zmq").has("curve"):
        yield Finding(
            "FAIL",
            "this pyzmq has no CURVE, which ranks need to find each other",
            "Install its wheel: `pip install --force-reinstall --only-binary pyzmq pyzmq`.",
        )


def _torch_device() -> Iterator[Finding]:
    """Few programs use it, so that it cannot be had is a fault only where it is asked for."""
    try:
        extension = Extension()
        if not extension.is_built():
            extension.check_can_build()
    except UsageError as error:
        is_wanted = "torch_npu" in (settings.read("CCL_REPLACE") or "").lower()
        yield Finding("FAIL" if is_wanted else "ok", str(error))
        return
    state = "is built" if extension.is_built() else "will be built on first use"
    device = f"the npu device for torch {extension.torch_version}"
    yield Finding("ok", f"{device} {state}, as {extension.path}")


def _kernels() -> Iterator[Finding]:
    from ccl.engine._kernels import kernel_set

    text = f"{kernel_set()} for float16, bfloat16 and float8; numpy's for the other dtypes"
    if kernel_set() == "portable" and platform.machine() == "x86_64":
        advice = "This CPU shows no AVX2. In a virtual machine, pass the host's CPU type through."
        yield Finding("warn", text, advice)
    else:
        yield Finding("ok", text)


def _cores() -> Iterator[Finding]:
    n_allowed, quota = len(os.sched_getaffinity(0)), machine.quota_cores()
    text = f"{n_allowed} of {os.cpu_count()} allowed, "
    text += "no quota" if quota is None else f"with a quota of {quota:g}"
    if quota is not None and quota < n_allowed:
        advice = f"More than {counted(machine.usable_cores(), 'rank')} will be throttled."
        yield Finding("warn", text, f"{advice} Raise the quota (docker's --cpus), or run fewer.")
    elif n_allowed == 1:
        yield Finding("warn", text, "Ranks will take turns on it; allow more (taskset, srun -c).")
    else:
        yield Finding("ok", text)
    if (load := os.getloadavg()[0]) > (os.cpu_count() or 1):
        advice = "Ranks will wait for cores; stop other work before you time anything."
        yield Finding("warn", f"the machine is busy, with a load of {load:.1f}", advice)


def _memory() -> Iterator[Finding]:
    from ccl.segment import Segment

    try:
        Segment(_PROBE_BYTES).free()
    except OSError as error:
        advice = "Allow memfd_create, and raise `ulimit -v` and `ulimit -f`; or CCL_TRANSPORT=tcp."
        yield Finding("FAIL", f"cannot make shared memory: {error.strerror}", advice)
        return
    yield Finding("ok", "shared memory works; it is memfd, so /dev/shm's size does not matter")
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and (level := scope.read_text().strip()) != "0":
        unless = " unless ccl run or torchrun starts the ranks" * (level == "1")
        yield Finding(
            "ok",
            f"kernel.yama.ptrace_scope is {level}, so large arrays may be copied twice{unless}",
            "Those from ccl.empty, and ccl.npu tensors, are read in place whatever it is.",
        )


def _network() -> Iterator[Finding]:
    from ccl.bootstrap.interfaces import interface_ip, running_interfaces

    interfaces, chosen = running_interfaces(), interface_ip()
    listed = ", ".join(f"{name} {ip}" for name, ip in interfaces.items())
    if "lo" not in interfaces:
        yield Finding("FAIL", f"loopback is down; up are {listed}", "Run `ip link set lo up`.")
    elif chosen == interfaces["lo"]:
        advice = "For jobs on several hosts, bring an interface up or change CCL_SOCKET_IFNAME."
        yield Finding("warn", f"{listed}; no other host can reach {chosen}", advice)
    else:
        yield Finding("ok", f"{listed}; other hosts are offered {chosen}")


def _descriptors() -> Iterator[Finding]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    text = f"a process may open {soft} (the hard limit is {hard})"
    if soft >= _ENOUGH_DESCRIPTORS:
        yield Finding("ok", text)
    elif hard >= _ENOUGH_DESCRIPTORS:
        yield Finding("warn", text, f"Each link to a peer takes some; run `ulimit -n {hard}`.")
    else:
        yield Finding("warn", text, "Each link to a peer takes some; raise nofile in limits.conf.")


def _variables() -> Iterator[Finding]:
    from ccl.comm.membership.init_job import check_config
    from ccl.log import logger

    misspelt = settings.near_misses()
    ours, warnings = [], []
    for name in sorted(name for name in os.environ if name.upper().startswith("CCL_")):
        if name in settings.VARIABLES:
            ours.append(f"{name}={'(hidden)' if name in _SECRET_VARIABLES else os.environ[name]}")
        else:  # Its value could be anything, a misspelt token too.
            advice = (
                f"Did you mean {misspelt[name]}?"
                if name in misspelt
                else "Unset it, unless oneCCL or another library reads it."
            )
            warnings.append((f"{name} is not a ccl setting, and has no effect", advice))
    for name in sorted(os.environ):
        if name.startswith("NCCL_") and name[1:] in settings.VARIABLES - os.environ.keys():
            warnings.append((f"{name} has no effect on ccl", f"Set {name[1:]} as well."))
    yield from (Finding("warn", *warning) for warning in warnings)
    logger.disabled = True  # It would warn of the misspelt ones again.
    try:
        check_config(None)
    finally:
        logger.disabled = False
    if ours or not warnings:
        yield Finding("ok", " ".join(ours) or "no ccl setting is set")


def _transports() -> Iterator[Finding]:
    from ccl.transports.registry import AUTOMATIC

    # Each is tried on its own merits: faults in the variables have been reported.
    unset = {name: None for name in os.environ if name.upper().startswith("CCL_")}
    for name in dict.fromkeys([*AUTOMATIC, *plugins.installed("ccl.transports")]):
        try:
            config = ccl.Config(transport=name)
            results = ccl.spawn(_probe, 2, config=config, env=unset, timeout=_PROBE_TIMEOUT_S)
        except Error as error:
            advice = f"`CCL_DEBUG=INFO ccl bench --ranks 2 --transport {name}` says more."
            yield Finding("FAIL", f"{name}: {error}", advice)
            continue
        if None in results:
            yield Finding("FAIL", f"{name}: all_reduce gave wrong values", "Please report this.")
        else:
            small_s, large_s = map(max, *results)
            rate = f"{_PROBE_BYTES / large_s / 1e9:.2f} GB/s at {_PROBE_BYTES >> 20} MiB"
            yield Finding("ok", f"{name}: all_reduce works; {duration(small_s)} at 8 B, {rate}")


def _probe(comm: "ccl.Communicator") -> list[float] | None:
    """The median time of a small and of a large all_reduce; None if a result is wrong."""
    import numpy as np

    medians_s, is_right = [], True
    for nbytes, n_calls in (8, 31), (_PROBE_BYTES, 5):
        ramp = np.arange(1, nbytes // 4 + 1, dtype=np.float32)
        x, out, times_s = ramp * (comm.rank + 1), np.zeros_like(ramp), []
        for _ in range(n_calls):
            began = time.perf_counter()
            comm.all_reduce(x, out=out)
            times_s.append(time.perf_counter() - began)
        medians_s.append(statistics.median(times_s))
        is_right &= np.array_equal(out, 3 * ramp)
    return medians_s if is_right else None
