"""The private names that mpi4py's own `util.pkl5` imports from `MPI`."""

import threading

from ccl.MPI.comms import Comm, Intercomm, Intracomm


def _comm_lock_table(comm: Comm) -> dict[object, threading.Lock]:
    return comm._context.locks


def _comm_lock(comm: Comm, key: object = None) -> threading.Lock:
    return comm._context.locks.setdefault(key, threading.Lock())


def _commctx_intra(comm: Comm) -> tuple[Comm, int]:
    """A duplicate for collectives that are made of messages, and a tag. Those keep their order."""
    if not (private := comm._context.private):
        private.append((Intercomm if comm._remote else Intracomm)(comm).Dup())
    return private[0], 0


def _commctx_inter(comm: Comm) -> tuple[Comm, int, Comm, bool]:
    """Also a communicator of the local group, and whether that is the lower one."""
    context, (duplicate, tag) = comm._context, _commctx_intra(comm)
    if len(context.private) < 2:
        context.private.append(Intracomm._of(context.subgroup(context.local)))
    return duplicate, tag, context.private[1], context.local.start == 0
