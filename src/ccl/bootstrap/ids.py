"""Where unique ids come from: a root in this process, a `ccl root`, or an address and a token."""

import itertools
import os
import time
from collections import defaultdict

from ccl import settings
from ccl.bootstrap.address import WILDCARDS, Address, fit_in_id, parse_address, resolve
from ccl.bootstrap.connection import Connection
from ccl.bootstrap.hosting import own_root
from ccl.bootstrap.root import choose_address, random_id
from ccl.bootstrap.tokens import read_token, root_key_for
from ccl.bootstrap.unique_id import Fields, Hosting, UniqueId, derive_id, derive_key
from ccl.errors import ArgumentError
from ccl.tracebacks import entry_point

SERVER_S = 5.0
"""How long a `ccl root` may take to answer."""

_calls: defaultdict[Address, "itertools.count[int]"] = defaultdict(itertools.count)


@entry_point
def get_unique_id(address: str | None = None, *, server: str | None = None) -> UniqueId:
    """Make an id with which processes form a communicator without a launcher.

    As with `ncclGetUniqueId`, one process calls this and hands the id to all ranks, which pass it
    to `comm_init_rank`. An id makes one communicator.

    The ranks find each other at a *root*, a small server whose address is in the id. By default it
    runs in this process, which must then live until init ends, and the id's secret is random. The
    call waits only to resolve a host name, or up to 5 s for `server` to answer.

    With no argument and `CCL_COMM_ID=host:port`, nothing has to be handed round: each process's
    nth call gives the same id, and rank 0 starts the root during init. In that case and with
    `server`, all who make the id need the same token (`CCL_TOKEN`, or else the token file).

    Args:
        address: Where the root listens. The default is loopback, so for ranks on other machines
            pass `"auto"`, `"auto:port"`, `"host"`, `"host:port"` or `"[v6]:port"`. `"auto"` takes
            the best network interface, and is implied if `CCL_SOCKET_IFNAME` is set.
        server: The `"host:port"` of a running `ccl root`, to use in place of a root here.

    Raises:
        ArgumentError: An address is malformed, both arguments are given, or the token is unusable.
        TransportError: The root cannot listen there, or `server` cannot be reached or has another
            token.

    Example:
        >>> unique_id = comm.broadcast_object(ccl.get_unique_id() if comm.rank == 0 else None)
        >>> with ccl.comm_init_rank(2, unique_id, comm.rank) as other:
        ...     other.all_reduce(1)
        2
    """
    if server is not None:
        if address is not None:
            raise ArgumentError(f"address={address!r} and server={server!r}: give only one")
        return _id_from_server(_parse_remote(server, "server"))
    if address is None and (text := settings.read("CCL_COMM_ID")):
        shared = _parse_remote(text, "CCL_COMM_ID")
        return derive_id(computed_id(shared), f"call {next(_calls[shared])}")
    return own_root(choose_address(address)).new_id()


def id_from_comm_id(text: str) -> UniqueId:
    """The id that all compute who have this 'host:port' and the same token."""
    return computed_id(_parse_remote(text, "CCL_COMM_ID"))


def computed_id(address: Address, label: str = "", hosting: Hosting = Hosting.RANK_0) -> UniqueId:
    """The id that all compute who have this address, this label and the same token.

    With `Hosting.LAUNCHER`, a launcher on that host starts the root, by `Root.serving(uid)`.
    """
    token = read_token(one_host=address.is_loopback)
    nonce = derive_key(token, f"computed id {label}")
    return Fields(*fit_in_id(address), root_key_for(token, address.port), nonce, hosting).to_id()


def one_host_id(job_key: str) -> UniqueId:
    """The id that all of this user's processes on this host compute from `job_key`.

    Its root has an abstract Unix socket, so it takes no port and leaves no file.
    """
    name = derive_key(os.fsencode(job_key), f"socket of user {os.geteuid()}").hex()
    return computed_id(Address(f"@ccl-root-{name}"), job_key)


def _parse_remote(text: str, what: str) -> Address:
    address = parse_address(text, what, needs_port=True)
    if address.host in WILDCARDS:
        raise ArgumentError(f"{what}={text!r}: expected an address at which ranks reach the root")
    return address


def _id_from_server(server: Address) -> UniqueId:
    root_key = root_key_for(read_token(), server.port)
    with Connection(resolve(server), root_key) as connection:
        if not connection.greet(time.monotonic() + SERVER_S):
            raise connection.explain(server)
    return random_id(fit_in_id(server), root_key)
