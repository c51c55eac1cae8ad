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
    """Join the communicator of `nranks` ranks that `unique_id` stands for, as `rank`.

    Blocks until all have joined, unless the config says otherwise or a group is open. With a list
    of ids, the same on all ranks, the root of each takes the check-ins of a block of the ranks.
    """
    making = Making(_prepare_from_id, nranks, unique_id, rank, config)
    try:
        return making.finish(make_communicator)[0]
    except BaseException as error:
        making.give_up(error)
        raise


def init(config: Config | None = None) -> Communicator:
    """Join the job that `ccl run`, torchrun, mpirun or srun started; alone, a world of one.

    Each call makes a new communicator.
    """
    making = Making(_prepare_from_launcher, config)
    try:
        return making.finish(make_communicator)[0]
    except BaseException as error:
        making.give_up(error)
        raise


def comm_init_all(devices: int | Iterable[int], config: Config | None = None) -> list[Communicator]:
    """All the ranks of a communicator in this process, one for each device.

    `devices` is a count or a list. Drive the ranks from threads, or from one inside `group()`.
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
