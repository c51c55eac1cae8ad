"""`ccl root`: a root that outlives jobs, for `get_unique_id(server=...)`."""

import signal
from collections.abc import Sequence

from ccl import log, settings
from ccl.bootstrap.root import Root
from ccl.bootstrap.tokens import read_token, token_path
from ccl.tools.arguments import Parser

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def main(argv: Sequence[str]) -> int:
    """Serve until interrupted or terminated."""
    parser = Parser(
        prog="ccl root",
        description='Serve ccl.get_unique_id(server="HOST:PORT") to all who have the same token: '
        "CCL_TOKEN, or else the token file.",
    )
    parser.add_argument(
        "address",
        nargs="?",
        help="auto, HOST or [V6], each with an optional :PORT (default: loopback, any free port)",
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
