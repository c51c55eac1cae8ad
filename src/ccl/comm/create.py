"""The functions that make a communicator from nothing."""

import os
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

from ccl.bootstrap.environment import NO_DOUBT, Doubt, discover
from ccl.bootstrap.ids import get_unique_id
from ccl.bootstrap.unique_id import UniqueId, secret_of
from ccl.comm.communicator import Communicator, make_communicator
from ccl.comm.core import Core
from ccl.comm.lifecycle import Settings
from ccl.comm.membership import init_job
from ccl.comm.membership.start import Making
from ccl.comm.table import Identity
from ccl.config import Config, checked_int
from ccl.errors import ArgumentError
from ccl.log import logger
from ccl.npu import external
from ccl.settings import MAX_RANKS


def comm_init_rank(
    nranks: int, unique_id: UniqueId | list[UniqueId], rank: int, config: Config | None = None
) -> Communicator:
    """Join a communicator without a launcher, as `ncclCommInitRank` does.

    One rank calls `get_unique_id`, and hands the id to the others by any means. Ranks may be
    processes or threads. This blocks and raises as `init` does.

    Args:
        unique_id: An id that has not been used. In a very large job it may be a list of ids, the
            same on all ranks; the root of each then serves a block of the ranks. Lists that
            differ are a `MismatchError` if they start alike, and otherwise init times out.

    Raises:
        ArgumentError: `rank` is not below `nranks`, or the id is damaged.
        MismatchError: Two processes claim the same rank.

    Example:
        >>> uid = comm.broadcast_object(ccl.get_unique_id() if comm.rank == 0 else None)
        >>> with ccl.comm_init_rank(2, uid, comm.rank) as joined:
        ...     joined.size
        2
    """
    making = Making(_prepare_from_id, nranks, unique_id, rank, config)
    try:
        return making.finish(make_communicator)[0]
    except BaseException as error:
        making.give_up(error)
        raise


def init(config: Config | None = None) -> Communicator:
    """Join the job that `ccl run`, torchrun, mpirun or srun has started.

    A script that runs alone gets a communicator of one rank. Each call makes a new communicator,
    and blocks until all ranks have made it, unless the config has `blocking=False` or a group is
    open.

    Raises:
        MismatchError: The ranks differ in the size of the job, or in a setting that must agree.
        WaitTimeoutError: Some ranks did not come within the config's `init_timeout`.
        RankLostError: A rank ended before it had joined.
        TransportError: The ranks cannot reach each other.

    Example:
        >>> with ccl.init(ccl.Config(name="train")) as world:
        ...     world.all_reduce(1) == world.size
        True
    """
    making = Making(_prepare_from_launcher, config)
    try:
        return making.finish(make_communicator)[0]
    except BaseException as error:
        making.give_up(error)
        raise


def comm_init_all(devices: int | Iterable[int], config: Config | None = None) -> list[Communicator]:
    """Make all the ranks of a communicator in this process, as `ncclCommInitAll` does.

    `devices` is a number of simulated devices, or a list of them, and there is one rank for each.
    Blocks until all are ready. Drive them from a thread each, or from one thread inside `group()`.

    Raises:
        ArgumentError: A device does not exist, or is named twice.

    Example:
        >>> ranks = ccl.comm_init_all(3)
        >>> with ccl.group():
        ...     works = [each.all_reduce(each.rank) for each in ranks]
        >>> ccl.wait_all(works)
        [3, 3, 3]
        >>> for each in ranks:
        ...     each.close()
    """
    making = Making(_prepare_all, devices, config)
    try:
        return making.finish(make_communicator)
    except BaseException as error:
        making.give_up(error)
        raise


def _prepare_from_id(
    nranks: int, unique_id: Any, rank: int, config: Config | None, making: Making
) -> list[Core]:
    nranks = checked_int(nranks, "comm_init_rank: nranks", 1, MAX_RANKS)
    rank = checked_int(rank, "comm_init_rank: rank", 0, nranks - 1)
    ids = [*map(UniqueId, unique_id if isinstance(unique_id, (list, tuple)) else [unique_id])]
    if not 0 < len(ids) <= nranks:
        raise ArgumentError(
            f"comm_init_rank: got {len(ids)} ids, expected from 1 to nranks={nranks}"
        )
    return [_prepare_rank(nranks, ids, rank, making.settings(config))]


def _prepare_from_launcher(config: Config | None, making: Making) -> list[Core]:
    settings = making.settings(config)
    if (placement := discover(making.once)) and placement.nranks > 1:
        rank, nranks, unique_id, doubt = placement
        if doubt.is_inherited and not making.interrupt:
            logger.warning("%s", doubt.text)
        return [_prepare_rank(nranks, [unique_id], rank, settings, doubt=doubt)]
    identity = Identity(os.urandom(32), 0, 1)
    return [init_job.new_core(settings, init_job.discover_alone, identity=identity)]


def _prepare_all(devices: int | Iterable[int], config: Config | None, making: Making) -> list[Core]:
    if making.interrupt:  # There is nobody else to tell.
        return []
    if not isinstance(devices, Iterable):
        devices = range(checked_int(devices, "comm_init_all: devices", 1, MAX_RANKS))
    indices = [external.check_device_index(device) for device in devices]
    if not indices or len(set(indices)) < len(indices):
        raise ArgumentError(
            f"comm_init_all: devices={reprlib.repr(indices)}, expected one or more, each once"
        )
    settings, unique_id = making.settings(config), get_unique_id("127.0.0.1")
    return [
        _prepare_rank(len(indices), [unique_id], rank, settings, device)
        for rank, device in enumerate(indices)
    ]


def _prepare_rank(
    nranks: int,
    ids: Sequence[UniqueId],
    rank: int,
    settings: Settings,
    device: int | None = None,
    doubt: Doubt = NO_DOUBT,
) -> Core:
    return init_job.new_core(
        settings,
        init_job.discover_at_root(ids, settings, doubt=doubt),
        identity=Identity(secret_of(ids[0]), rank, nranks),
        device=device,
    )
