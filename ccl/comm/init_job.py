"""Making a communicator, by the steps of NCCL's `ncclCommInitRank`.

`new_core` runs in the caller. The rest runs in a thread of its own, the init job: first a *muster*,
which finds the table of ranks (at a root, or from a parent communicator), then `_build`.
"""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable

from ccl import log
from ccl.algorithms.selection import Selector, check_settings
from ccl.algorithms.topology import Topology
from ccl.bootstrap.checkin import check_in
from ccl.bootstrap.control import Mailbox
from ccl.bootstrap.unique_id import UniqueId
from ccl.comm.core import Core, Family
from ccl.comm.planner import Planner
from ccl.comm.progress import start_thread
from ccl.comm.table import Member, ranks_per_core
from ccl.config import Config, resolve_config
from ccl.errors import Error, TransportError
from ccl.log import logger
from ccl.npu import devices, external
from ccl.plugins import Supervisor
from ccl.transports.registry import AUTOMATIC, find_transport, load_transport
from ccl.version import VERSION


@dataclasses.dataclass(frozen=True)
class Settings:
    """A checked config, and what all ranks must agree on."""

    config: Config
    agreed: dict[str, object]


Muster = Callable[[Core], None]
"""Gives the core its identity, its mailbox and its members. It may block."""


def check_config(config: Config | None) -> Settings:
    """Apply the environment, and refuse what cannot work, before anything has been started."""
    log.configure()
    config = resolve_config(config)
    if config.deterministic is None:
        config = dataclasses.replace(config, deterministic=external.deterministic_default())
    supervisor = Supervisor(config.init_timeout)
    if config.transport:
        find_transport(config.transport, supervisor)
    fields = ("transport", "min_channels", "max_channels", "deterministic")
    agreed: dict[str, object] = {"ccl version": VERSION, **{f: getattr(config, f) for f in fields}}
    return Settings(config, agreed | check_settings(config.algorithm, config.tuner, supervisor))


def new_core(config: Config, device: int | None = None, family: Family | None = None) -> Core:
    """With no device, the communicator takes the current one, or else one by its local rank."""
    if device is None and devices.is_initialized():
        device = external.device_for_rank(0)
    names = [config.transport] if config.transport else AUTOMATIC
    supervisor = Supervisor(config.init_timeout)
    core = Core(config, {name: load_transport(name, supervisor) for name in names}, family)
    if device is not None:
        core.device = device
    return core


def prepare(core: Core, muster: Muster) -> Core:
    """Give the core its init job, which is started once someone is there to close the core."""
    core.init_job = functools.partial(_run, muster)
    return core


def start(core: Core) -> None:
    """Start the init job. It ends by setting `core.settled`."""
    try:
        start_thread("init", core.run_init_job)
    except TransportError as error:
        core.abort.set(error)
        core.init_job = None
        core.finish_init()


def muster_at_root(
    unique_id: UniqueId, settings: Settings, timeout_s: float | None = None
) -> Muster:
    """For a core that has been identified with this id. `timeout_s` replaces `init_timeout`."""

    def muster(core: Core) -> None:
        def introduce(local_ip: str) -> dict[str, object]:
            core.mailbox = Mailbox(core.secret, core.rank, local_ip)
            member = Member.of_this_process(core.mailbox.contact)
            return member.pack() | {"from parent": core.is_child}

        limit_s = timeout_s or core.config.init_timeout
        table = check_in(
            unique_id, core.rank, core.size, introduce, settings.agreed, limit_s, core.abort
        )
        core.members = [Member.unpack(entry) for entry in table]
        kept = [entry["from parent"] for entry in table]
        if any(kept):  # A grow, which is how its newcomers learn that. Members keep their ranks.
            core.is_child = True
            core.parent_ranks = tuple(rank if was else None for rank, was in enumerate(kept))

    return muster


def muster_alone(core: Core) -> None:
    """For a world of one, which needs no root."""
    core.mailbox = Mailbox(core.secret, 0, "127.0.0.1")
    core.members = [Member.of_this_process(core.mailbox.contact)]


def _run(muster: Muster, core: Core) -> None:
    try:
        began = time.perf_counter()
        if not core.is_child and core.rank == 0 and log.version_wanted():
            logger.log(log.VERSION, "ccl version %s", VERSION)
        muster(core)
        _build(core, began)
    except Error as error:
        core.abort.set(error)
    except Exception as error:
        failure = TransportError(f"init of {core.label} failed: {type(error).__name__}: {error}")
        logger.info("%s", failure, exc_info=True)
        core.abort.set(failure)


def _build(core: Core, began: float) -> None:
    mustered = time.perf_counter()
    _build_topology(core)
    core.peers.start()
    _choose_device(core)
    who = f"comm {core.hash:016x} rank {core.rank} nranks {core.size} device {core.device}"
    who += f" name {core.config.name!r}" if core.config.name else ""
    logger.info("%s - Init START", who)
    _log_topology(core)
    _load_tuner(core)
    tuned = time.perf_counter()
    _connect_ring(core)
    ended = time.perf_counter()
    spans_ms = [1e3 * s for s in (ended - began, mustered - began, tuned - mustered, ended - tuned)]
    logger.info(
        "%s - Init COMPLETE in %.1f ms (check-in %.1f, topology and tuner %.1f, links %.1f)",
        *(who, *spans_ms),
    )


def _build_topology(core: Core) -> None:
    crowding = max(ranks_per_core(core.members), core.least_ranks_per_core)
    transport = core.config.transport
    network_only = bool(transport and not find_transport(transport).same_host_only)
    core.topology = Topology([member.host_id for member in core.members], crowding, network_only)
    core.engine.crowded = crowding > 1


def _choose_device(core: Core) -> None:
    if core.device < 0:
        local_rank = core.topology.local_rank(core.rank)
        core.device = local_rank % max(1, devices.device_count())
        if not devices.is_initialized():
            external.device_for_rank(local_rank)
    core.engine.device = core.device


def _log_topology(core: Core) -> None:
    if logger.isEnabledFor(logging.INFO):
        topology, rank = core.topology, core.rank
        trees = [
            f"{list(tree.children)} -> {rank} -> {tree.parent}" for tree in topology.trees(rank)
        ]
        logger.info(
            "host %d of %d; Ring %d -> %d -> %d; Trees %s and %s",
            *(topology.host_of(rank), len(topology.hosts)),
            *(topology.predecessor(rank), rank, topology.successor(rank), *trees),
        )


def _load_tuner(core: Core) -> None:
    config = core.config
    selector = Selector(
        core.topology,
        core.rank,
        algorithm=config.algorithm,
        tuner=config.tuner,
        min_channels=config.min_channels,
        max_channels=config.max_channels,
        inherited=core.is_child,
        supervisor=Supervisor(config.timeout, core.raise_if_failed, core.abandon),
    )
    deterministic = bool(config.deterministic)
    core.planner = Planner(core.engine, selector, core.topology, core.rank, deterministic)


def _connect_ring(core: Core) -> None:
    neighbours = {core.topology.predecessor(core.rank), core.topology.successor(core.rank)}
    core.links.wait_open(neighbours - {core.rank}, core.config.init_timeout)
