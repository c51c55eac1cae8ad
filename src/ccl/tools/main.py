"""The `ccl` command: finds the subcommand, and turns our errors into one line and a status.

A subcommand is the module of its name beside this one, with `main(argv) -> int`. Only the one
that was asked for is imported.
"""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from ccl import machine
from ccl.errors import ArgumentError, Error, show
from ccl.version import VERSION

SUBCOMMANDS = {
    "run": "start a script on several ranks, as torchrun does",
    "bench": "time and check a collective, as nccl-tests does",
    "root": "serve unique ids to jobs on any host",
    "topo": "show hosts, rings, trees and transports, or a schedule",
    "predict": "model the time of each algorithm on any cluster",
    "tune": "time the algorithms here, and write a tuning file",
    "trace": "summarise a job that CCL_TRACE recorded, and draw its timeline",
    "replay": "make the calls of a recorded job again, without its program",
    "status": "show what the ranks of your running jobs are doing",
    "doctor": "check the install and the machine",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line. The status is 2 for bad input and 1 for any other error of ours."""
    _undo_inherited_state()
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: ccl COMMAND [ARGUMENT ...]\n")
        for command, purpose in SUBCOMMANDS.items():
            print(f"  {command:<9}{purpose}")
        print("\n`ccl COMMAND --help` says more; `ccl --version` gives the version.")
        print("A bad flag or file gives status 2. Every JSON output has a `version` key.")
        return 0
    if name == "--version":
        print(f"ccl {VERSION}")
        return 0
    if name not in SUBCOMMANDS:
        print(f"ccl: no command {show(name)}; there are {', '.join(SUBCOMMANDS)}", file=sys.stderr)
        return 2
    try:
        status: int = importlib.import_module(f"ccl.tools.{name}").main(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`. Python would fail again on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Error as error:
        print(f"ccl {name}: {error}", file=sys.stderr)
        return 2 if isinstance(error, ArgumentError) else 1
    except KeyboardInterrupt:
        return 130
    return status


def _undo_inherited_state() -> None:
    """What a parent may have left, and our ranks would inherit in turn."""
    machine.fill_standard_descriptors()
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115 (For good.)
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # The kernel would discard statuses.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
