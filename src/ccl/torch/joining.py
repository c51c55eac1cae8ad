"""Makes a group's communicator: as a subgroup of the world's if that is ours, else by the store."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed.constants import default_pg_timeout

from ccl.comm.communicator import Communicator
from ccl.comm.create import comm_init_rank
from ccl.comm.layering import allow_subgroups_after_failure, number_subgroup
from ccl.comm.membership.init_job import check_config
from ccl.comm.state import State
from ccl.config import Config
from ccl.errors import ArgumentError, Error, name_ranks
from ccl.torch.compiling import skip_frames
from ccl.torch.lookup import calls_of
from ccl.torch.rendezvous import ADVICE, exchange_id


@skip_frames
def join(options: Any, given: object) -> Communicator:
    """Like Gloo, this returns once all the members have come."""
    config, members = _config_for(options, given), options.global_ranks_in_group
    world = calls_of(dist.group.WORLD)
    if members and world and world.comm.state is not State.CLOSED:
        if options.group_id.isdecimal():  # Any other name is a hash, on which ranks may differ.
            number_subgroup(world.comm, members, int(options.group_id))
        return _join_subgroup(world.comm, members, config)
    rank, size = options.group_rank, options.group_size
    unique_id = exchange_id(options.store, rank, size, check_config(config).config)
    comm = comm_init_rank(size, unique_id, rank, config)
    allow_subgroups_after_failure(comm)  # The survivors of a death may make a group.
    return comm


def _join_subgroup(world: Communicator, members: Sequence[int], config: Config) -> Communicator:
    comm = world.subgroup(members, config=config)
    try:
        comm.barrier(timeout=comm.config.init_timeout)
    except BaseException as error:
        if isinstance(error, Error):
            error.add_note(f"That barrier is the one in new_group; {ADVICE}.")
        comm.abort(f"{type(error).__name__} in new_group")
        comm.close()
        raise
    return comm


def _config_for(options: Any, given: object) -> Config:
    if isinstance(given, c10d.Backend.Options):  # They are for Gloo, or for another device.
        given = None
    if not isinstance(given, Config | None):
        raise ArgumentError(f"pg_options={given!r}, expected a ccl.Config or None")
    config = given or Config()
    if given is None or options.timeout != default_pg_timeout:
        timeout_s = options.timeout.total_seconds()
        config = dataclasses.replace(config, timeout=timeout_s, init_timeout=timeout_s)
    # Errors give ranks within the group, so a subgroup's name says who its members are.
    members = options.global_ranks_in_group
    name = f"torch group of global {name_ranks(members)}" if members else "torch world"
    return dataclasses.replace(config, name=config.name or name)
