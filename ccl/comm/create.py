"""The functions that make a communicator from nothing."""

import os
import reprlib
from collections.abc import Iterable

from ccl.bootstrap.environment import discover
from ccl.bootstrap.ids import get_unique_id
from ccl.bootstrap.unique_id import UniqueId, secret_of
from ccl.comm import init_job
from ccl.comm.communicator import Communicator, hand_over
from ccl.comm.core import Core
from ccl.comm.init_job import Settings
from ccl.config import Config, checked_int
from ccl.errors import ArgumentError
from ccl.npu import external
from ccl.settings import MAX_RANKS


def comm_init_rank(
    nranks: int, unique_id: UniqueId, rank: int, config: Config | None = None
) -> Communicator:
    """Join the communicator of `nranks` ranks that `unique_id` stands for, as `rank`.

    Blocks until all have joined, unless the config says otherwise or a group is open.
    """
    nranks = checked_int(nranks, "comm_init_rank: nranks", 1, MAX_RANKS)
    rank = checked_int(rank, "comm_init_rank: rank", 0, nranks - 1)
    if not isinstance(unique_id, UniqueId):
        unique_id = UniqueId(unique_id)
    return hand_over([_prepare_rank(nranks, unique_id, rank, init_job.check_config(config))])[0]


def init(config: Config | None = None) -> Communicator:
    """Join the job that `ccl run`, torchrun, mpirun or srun started; alone, a world of one.

    Each call makes a new communicator.
    """
    settings = init_job.check_config(config)
    if (placement := discover()) and placement.nranks > 1:
        core = _prepare_rank(placement.nranks, placement.unique_id, placement.rank, settings)
    else:
        core = init_job.new_core(settings.config)
        core.identify(os.urandom(32), 0, 1)
        init_job.prepare(core, init_job.muster_alone)
    return hand_over([core])[0]


def comm_init_all(devices: int | Iterable[int], config: Config | None = None) -> list[Communicator]:
    """All the ranks of a communicator in this process, one for each device.

    `devices` is a count or a list. Drive the ranks from threads, or from one inside `group()`.
    """
    if not isinstance(devices, Iterable):
        devices = range(checked_int(devices, "comm_init_all: devices", 1, MAX_RANKS))
    indices = [external.check_device_index(device) for device in devices]
    if not indices or len(set(indices)) < len(indices):
        raise ArgumentError(
            f"comm_init_all: devices={reprlib.repr(indices)}, expected one or more, each once"
        )
    settings, unique_id = init_job.check_config(config), get_unique_id("127.0.0.1")
    cores: list[Core] = []
    try:
        for rank, device in enumerate(indices):
            cores.append(_prepare_rank(len(indices), unique_id, rank, settings, device))
    except BaseException:
        for core in cores:
            core.close()
        raise
    return hand_over(cores)


def _prepare_rank(
    nranks: int, unique_id: UniqueId, rank: int, settings: Settings, device: int | None = None
) -> Core:
    core = init_job.new_core(settings.config, device)
    core.identify(secret_of(unique_id), rank, nranks)
    return init_job.prepare(core, init_job.muster_at_root(unique_id, settings))
