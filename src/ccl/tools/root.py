"""`ccl root`: a root that outlives jobs, for `get_unique_id(server=...)`."""

import argparse
import signal
from collections.abc import Sequence

from ccl import log, settings
from ccl.bootstrap.root import Root
from ccl.bootstrap.tokens import read_token, token_path
from ccl.tools.arguments import Parser

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_DESCRIPTION = """\
Run a root, the server at which ranks find each other, for any number of jobs.

ccl.get_unique_id(server="HOST:PORT") then gives an id for this root, so the
process that made the id need not live until init ends. That process must have
the same token as this one: CCL_TOKEN, or else the file ~/.config/ccl/token.

It prints its address, and serves until it gets SIGINT or SIGTERM. For ranks on
other machines, start it as in `ccl root auto:29400`."""


def main(argv: Sequence[str]) -> int:
    """Serve until interrupted or terminated."""
    parser = Parser(
        prog="ccl root",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "address",
        nargs="?",
        help="where to listen: auto (the best network interface), HOST or [IPV6], each with an "
        "optional :PORT (default: loopback, or the interface of CCL_SOCKET_IFNAME; any free port)",
    )
    address = parser.parse_args(argv).address
    log.configure()
    # Blocked before any thread starts, so that only `sigwait` sees them.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        with Root(address, token=read_token()) as root:
            source = "CCL_TOKEN" if settings.read("CCL_TOKEN") else token_path()
            print(f"ccl root: listening on {root.address} with the token in {source}", flush=True)
            if root.address.is_loopback:
                print("For other machines, start it as `ccl root auto:PORT`.", flush=True)
            signal.sigwait(_STOP_SIGNALS)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
    return 0
