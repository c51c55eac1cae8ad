"""The environment that a rank starts with: torchrun's variables, and the job's id."""

import dataclasses
import os
import socket
from collections.abc import Sequence

from ccl import machine
from ccl.bootstrap.address import LOOPBACK
from ccl.bootstrap.unique_id import UniqueId
from ccl.errors import TransportError


@dataclasses.dataclass(frozen=True, kw_only=True)
class NodePlacement:
    """Where this host's ranks stand in one attempt at a job."""

    job_id: UniqueId
    size: int
    local_size: int
    master_port: int
    master_addr: str = LOOPBACK
    first_rank: int = 0
    node_rank: int = 0
    nnodes: int = 1


def rank_environments(
    placement: NodePlacement, cores: Sequence[set[int]] | None = None
) -> list[dict[str, str]]:
    """Our own environment as each local rank should see it."""
    threads = max(1, machine.usable_cores() // placement.local_size)
    threads = min([threads, *map(len, cores or ())])
    shared = {"OMP_NUM_THREADS": str(threads), **os.environ}  # OpenBLAS and MKL follow it too.
    shared.pop("CCL_ALONE", None)  # That was for us: a tool may be a launcher.
    shared |= {
        "CCL_JOB_ID": str(placement.job_id),
        "CCL_LAUNCHER_PID": str(os.getpid()),
        "WORLD_SIZE": str(placement.size),
        "LOCAL_WORLD_SIZE": str(placement.local_size),
        "GROUP_RANK": str(placement.node_rank),
        "GROUP_WORLD_SIZE": str(placement.nnodes),
        "MASTER_ADDR": placement.master_addr,
        "MASTER_PORT": str(placement.master_port),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # So rank 0 opens torch's store, if it wants one.
    }
    return [
        shared | {"RANK": str(placement.first_rank + local_rank), "LOCAL_RANK": str(local_rank)}
        for local_rank in range(placement.local_size)
    ]


def reserve_port(port: int = 0) -> socket.socket:
    """A socket that holds a port for torch's store, until it is closed.

    It is bound but does not listen. So the kernel gives the port to no other job, and yet a server
    that sets SO_REUSEADDR, as the store does, can take it.
    """
    holder = socket.socket()
    try:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", port))
    except OSError as error:
        holder.close()
        raise TransportError(
            f"cannot use port {port} ({error.strerror}); choose another --master-port, "
            "or leave it out to get a free one"
        ) from None
    return holder
