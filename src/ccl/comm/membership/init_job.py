"""Making a communicator, by the steps of NCCL's `ncclCommInitRank`.

`new_core` runs in the caller. The rest is the init job: it discovers the members, at a root or from
a parent communicator, and then builds the rank's parts. If that may block, it has a thread.
"""

import copy
import dataclasses
import functools
import logging
import os
import secrets
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from ccl import _os, log, machine
from ccl.algorithms.selection import Selector, check_settings, names_plugins
from ccl.algorithms.topology import Topology
from ccl.bootstrap import protocol
from ccl.bootstrap.address import LOOPBACK
from ccl.bootstrap.checkin import check_in, withdraw
from ccl.bootstrap.control import Mailbox
from ccl.bootstrap.environment import NO_DOUBT, Doubt
from ccl.bootstrap.table import Place, Table, pack_table
from ccl.bootstrap.unique_id import UniqueId
from ccl.comm import lifetime
from ccl.comm.core import Core
from ccl.comm.diagnosis.evidence import Origin
from ccl.comm.events import Events
from ccl.comm.lifecycle import Fate, Settings
from ccl.comm.plane.planner import Planner, Plans, shared_plans
from ccl.comm.table import Identity, Members, Membership, Reader, own_entry
from ccl.config import Config, checked_int, resolve_config
from ccl.engine import _engine as native
from ccl.errors import Error, TransportError
from ccl.log import logger
from ccl.npu import devices, external
from ccl.plugins import PATIENT, Supervisor
from ccl.settings import parse_size, read
from ccl.threads import POLL_INTERVAL_S, start_thread
from ccl.transports.registry import AUTOMATIC, find_transport, load_transport
from ccl.version import VERSION

_FROM_PARENT, _IS_INHERITED = 1, 2  # A rank's flags in the table.


class Discovered(NamedTuple):
    """The ranks of a new communicator."""

    identity: Identity
    members: Members
    nonce: int
    parent_ranks: tuple[int | None, ...] | None = None
    least_ranks_per_core: float = 0.0
    """After a split, the parent's other ranks are still on the same cores."""
    origin: Origin = Origin()
    terms: dict[str, object] | None = None


Discovery = Callable[[Core], Discovered]
"""Finds the members, and gives the core its identity and its mailbox on the way. It may block."""


def check_config(config: Config | None, inherited: Settings | None = None) -> Settings:
    """Apply the environment, and refuse what cannot work, before anything has been started."""
    environment = _os.variables_with_prefix("CCL_")
    if inherited and config is None:
        if inherited.environment == environment and not inherited.has_plugins:
            return inherited
        config = inherited.config
    log.configure()
    config = resolve_config(config)
    if config.deterministic is None:
        config = dataclasses.replace(config, deterministic=external.deterministic_default())
    supervisor = Supervisor(config.init_timeout)
    if config.transport:
        find_transport(config.transport, supervisor)
    fields = ("transport", "min_channels", "max_channels", "deterministic")
    agreed: dict[str, object] = {"ccl version": VERSION, **{f: getattr(config, f) for f in fields}}
    agreed |= check_settings(config.algorithm, config.tuner, supervisor)
    has_plugins = _has_plugin_transport(config) or names_plugins(config.algorithm, config.tuner)
    return Settings(config, agreed, environment, has_plugins, _read_eager_bytes())


def _read_eager_bytes() -> int:
    text = read("CCL_EAGER_BYTES")
    nbytes = native.EAGER_BYTES if text is None else parse_size(text, "CCL_EAGER_BYTES")
    return checked_int(nbytes, "CCL_EAGER_BYTES", 0, native.EAGER_BYTES)


def _has_plugin_transport(config: Config) -> bool:
    return config.transport is not None and config.transport not in AUTOMATIC


def new_core(
    settings: Settings,
    discover_members: Discovery,
    *,
    identity: Identity | None = None,
    device: int | None = None,
    parent: Core | None = None,
    fate: Fate | None = None,
) -> Core:
    """A core with its init job, which is started once someone is there to close the core.

    With no device, it takes its parent's, or the current one, or else one by its local rank.
    """
    config, plugin = settings.config, None
    if parent:
        device = parent.membership.device
    elif device is None and devices.is_initialized():
        device = external.device_for_rank(0)
    if _has_plugin_transport(config):
        plugin = load_transport(str(config.transport), Supervisor(config.init_timeout))
    if not parent:
        machine.require_gil()
        machine.fill_standard_descriptors()
    lifetime.close_all_at_exit(os.getpid())
    core = Core(settings, plugin, parent, fate)
    core.life.identity, core.is_child = identity, parent is not None
    core.engine.handler = Events(core)
    core.init_job = functools.partial(_run, discover_members, device)
    return core


def start(core: Core) -> None:
    """Start the init job, or run it here if it cannot block. It ends by setting `settled`."""
    try:
        if core.init_may_block:
            start_thread("init", core.run_init_job)
            return
    except TransportError as error:
        core.life.abort.set(error)
    core.run_init_job()


def discover_at_root(
    unique_id: UniqueId | Sequence[UniqueId],
    settings: Settings,
    timeout_s: float | None = None,
    doubt: Doubt = NO_DOUBT,
) -> Discovery:
    """For a core that has its identity, from this id. `timeout_s` replaces `init_timeout`."""

    def discover_members(core: Core) -> Discovered:
        life, identity = core.life, core.life.identity
        assert identity
        if error := life.abort.error:  # It has only to say so, and can give that more time.
            withdraw(unique_id, identity.rank, identity.size, error)
            raise error

        def introduce(local_ip: str) -> dict[str, object]:
            entry = _own_entry(core, identity, local_ip)
            entry |= {"inherited": doubt.text} if doubt.is_inherited else {}
            return entry if identity.rank else entry | {"nonce": secrets.randbits(63)}

        limit_s = timeout_s or life.config.init_timeout
        life.caveat = doubt.text
        table = check_in(
            *(unique_id, identity.rank, identity.size, introduce, settings.agreed),
            *(limit_s, life.abort),
            caveat=doubt.text,
            flags=_FROM_PARENT * core.is_child | _IS_INHERITED * doubt.is_inherited,
        )
        flags, members = set(table.flags), Members(Reader(table, identity.rank))
        life.caveat = (
            _warn_of_inherited_rank(table, identity.rank) if flags - {0, _FROM_PARENT} else ""
        )
        if not flags - {0, _IS_INHERITED}:
            return Discovered(identity, members, table[0]["nonce"])
        core.is_child = True  # A grow, which is how its newcomers learn that.
        kept = [n if each & _FROM_PARENT else None for n, each in enumerate(table.flags)]
        return Discovered(identity, members, table[0]["nonce"], tuple(kept))

    return discover_members


def _warn_of_inherited_rank(table: Table, rank: int) -> str:
    """One true rank warns too: a tool's own output may be captured, and never shown."""
    are_inherited = [bool(flags & _IS_INHERITED) for flags in table.flags]
    caveat: str = table[are_inherited.index(True)]["inherited"]
    if False in are_inherited and rank == are_inherited.index(False):
        logger.warning("%s", caveat)
    return caveat


def discover_alone(core: Core) -> Discovered:
    """For a world of one, which needs no root."""
    identity = core.life.identity
    assert identity
    place = Place.of_this_process((LOOPBACK, ""), LOOPBACK, 0)
    packed = pack_table([place], [protocol.pack(_own_entry(core, identity, LOOPBACK))])
    return Discovered(identity, Members(Reader(Table(packed), 0)), 0)


def _own_entry(core: Core, identity: Identity, local_ip: str) -> dict[str, object]:
    core.mailbox = mailbox = core.mailbox or Mailbox(identity.secret, identity.rank, local_ip)
    return own_entry(mailbox.contact, core.lease.connections.serve(mailbox.endpoint))


def new_core_in_turn(parent: Core, settings: Settings, discover_members: Discovery) -> Core:
    """The child of a shrink or a grow. Its discovery follows those of earlier ones.

    It never shares its parent's fate, even with `split_share`: each is to outlive the other.
    """
    earlier = [other for other in list(parent.pending_children) if other.is_resize]
    handles = [parent.handle and parent.handle()]  # Dropping it would close the mailbox.

    def discover_in_turn(child: Core) -> Discovered:
        try:
            for other in earlier:
                while not (other.life.settled.wait(POLL_INTERVAL_S) or child.life.abort.error):
                    pass
            return discover_members(child)
        finally:
            parent.life.fate.is_known |= parent.life.abort.error is not None
            handles.clear()

    child = new_core(settings, discover_in_turn, parent=parent)
    child.is_resize = True
    return child


def _run(discover_members: Discovery, device: int | None, core: Core) -> None:
    life = core.life
    try:
        began = time.perf_counter()
        if not core.lease.is_taken:
            life.abort.check()
        is_first = life.identity and life.identity.rank == 0 and not core.is_child
        if is_first and log.version_wanted():
            logger.log(log.VERSION, "ccl version %s", VERSION)
        _build(core, discover_members(core), device, began)
    except Error as error:  # A copy: its traceback may hold the caller's frames, and so the handle.
        life.abort.set(copy.copy(error))
    except Exception as error:
        failure = TransportError(f"init of {life.label} failed: {type(error).__name__}: {error}")
        logger.info("%s", failure, exc_info=True)
        life.abort.set(failure)


def _build(core: Core, found: Discovered, device: int | None, began: float) -> None:
    discovered, config = time.perf_counter(), core.life.config
    membership = _membership_of(found, config, device)
    rank, topology = membership.rank, membership.topology
    core.assemble(membership, found.origin)
    if is_logged := logger.isEnabledFor(logging.INFO):
        who = f"comm {membership.hash:016x} rank {rank} nranks {membership.size} "
        who += f"device {membership.device}" + (f" name {config.name!r}" if config.name else "")
        logger.info("%s - Init START", who)
        _log_topology(topology, rank)
    core.planner = core.planner or Planner(_plans_for(core, topology, rank))
    core.engine.use_planner(core.planner, core.planner.plans.dtypes)
    tuned = time.perf_counter()
    # A plugin may fail to open a link, and that is for init to find; but a subgroup never waits.
    if not found.origin.parent or (_has_plugin_transport(config) and not core.life.subgroup):
        neighbours = {topology.predecessor(rank), topology.successor(rank)} - {rank}
        core.links.wait_open(neighbours, config.init_timeout)
    core.engine.is_open = not (core.life.abort.error or core.life.is_closed)
    if is_logged:
        ended = time.perf_counter()
        spans_s = ended - began, discovered - began, tuned - discovered, ended - tuned
        logger.info(
            "%s - Init COMPLETE in %.1f ms (check-in %.1f, topology and tuner %.1f, links %.1f)",
            *(who, *(1e3 * span_s for span_s in spans_s)),
        )


def _membership_of(found: Discovered, config: Config, device: int | None) -> Membership:
    identity, members = found.identity, found.members
    network_only = bool(config.transport and not find_transport(config.transport).same_host_only)
    topology = members.topology(found.least_ranks_per_core, network_only)
    if device is None:
        local_rank = topology.local_rank(identity.rank)
        device = local_rank % max(1, devices.device_count())
        if not devices.is_initialized():
            external.device_for_rank(local_rank)
    addresses = cast(
        "Sequence[int]", found.parent_ranks if found.origin.parent else range(identity.size)
    )
    return Membership(
        *(identity.secret, identity.rank, identity.size, members, topology, device),
        *(found.parent_ranks, addresses, found.nonce, found.terms),
    )


def _log_topology(topology: Topology, rank: int) -> None:
    trees = [f"{list(tree.children)} -> {rank} -> {tree.parent}" for tree in topology.trees(rank)]
    logger.info(
        "host %d of %d; Ring %d -> %d -> %d; Trees %s and %s",
        *(topology.host_of(rank), topology.n_hosts),
        *(topology.predecessor(rank), rank, topology.successor(rank), *trees),
    )


def _plans_for(core: Core, topology: Topology, rank: int) -> Plans:
    """A plugin belongs to its communicator. Without one, equal communicators share their plans."""
    life, settings, config = core.life, core.life.settings, core.life.config

    def make(supervisor: Supervisor = PATIENT) -> Plans:
        selector = Selector(
            topology,
            rank,
            algorithm=config.algorithm,
            tuner=config.tuner,
            min_channels=config.min_channels,
            max_channels=config.max_channels,
            inherited=core.is_child,
            supervisor=supervisor,
        )
        return Plans(selector, topology, rank, bool(config.deterministic))

    if settings.has_plugins:
        return make(Supervisor(config.timeout, life.raise_if_failed, life.abandon))
    is_lenient = bool(config.tuner) and core.is_child
    choosing = config.algorithm, config.tuner, settings.agreed.get("tuner"), is_lenient
    limits = config.min_channels, config.max_channels, config.deterministic
    return shared_plans((topology, rank, choosing, limits), make)
