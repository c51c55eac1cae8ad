"""Choosing how to run a call. All ranks choose alike: from its arguments and the topology alone."""

import functools
import os
import zlib
from typing import TYPE_CHECKING, NamedTuple

from ccl.algorithms import catalog, cost
from ccl.algorithms.collectives import CHUNK_PER_RANK, ROOTED
from ccl.algorithms.definition import Algorithm
from ccl.algorithms.model import Demands, Model, sizes_of_class
from ccl.algorithms.schedule import Schedule
from ccl.algorithms.topology import Topology
from ccl.algorithms.tuner import Tuner, TunerFactory, find_tuner, known_tuners
from ccl.config import MAX_CHANNELS, checked_int
from ccl.errors import ArgumentError
from ccl.plugins import PATIENT, PluginThread, Supervisor, normal_name

if TYPE_CHECKING:
    from ccl.algorithms.tuning_file import Tuning

_MAX_UNSTRIPED_BYTES = 128 << 10  # Of a chunk, as is the next.
_BYTES_PER_CHANNEL = 1 << 20
_MOST_AUTOMATIC_CHANNELS = 4


class Choice(NamedTuple):
    """How this rank runs a call. All but the schedule is the same on every rank."""

    algorithm: str
    """A plugin may be another program on another rank, so its name ends in a fingerprint."""
    schedule: Schedule
    tile_bytes: int
    channels: int


def check_settings(
    algorithm: str | None, tuner: str | None, supervisor: Supervisor = PATIENT
) -> dict[str, str]:
    """Refuse unknown names and damaged files, and give what all ranks must agree on."""
    forced = catalog.parse_setting(algorithm, supervisor).values()
    agreed = {"algorithm": ";".join(f"{a.collective}:{a.name}" for a in forced) or "auto"}
    factory, tuning = _resolve_tuner(tuner, supervisor)
    if tuning:
        return agreed | {"tuner": f"a file with digest {tuning.digest()}"}
    return agreed | {"tuner": normal_name(tuner) if tuner and factory else "none"}


def names_plugins(algorithm: str | None, tuner: str | None) -> bool:
    """Whether settings that have been checked may run a plugin's code."""
    factory, tuning = _resolve_tuner(tuner, PATIENT)
    advised = (
        [(name, rule.algorithm) for name, rules in tuning.rules.items() for rule in rules]
        if tuning
        else []
    )
    return (
        factory is not None
        or not all(map(catalog.is_built_in, catalog.parse_setting(algorithm).values()))
        or not {(a.collective, a.name) for a in catalog.BUILT_IN}.issuperset(advised)
    )


def channels_for_sends(topology: Topology, fewest: int | None, most: int | None) -> int:
    """Over how many connections a long send to a network peer is striped."""
    wanted = _MOST_AUTOMATIC_CHANNELS if _gains_by_channels(topology) else 1
    return min(max(wanted, fewest or 1), most or MAX_CHANNELS)


def _gains_by_channels(topology: Topology) -> bool:
    """More connections lift the limit on one flow, not that of a busy processor."""
    return topology.n_hosts > 1 and topology.ranks_per_core <= 1


class Selector:
    """One rank's choices on one topology: by setting, else by tuner, else by the model."""

    def __init__(
        self,
        topology: Topology,
        rank: int,
        *,
        algorithm: str | None = None,
        tuner: str | None = None,
        min_channels: int | None = None,
        max_channels: int | None = None,
        inherited: bool = False,
        supervisor: Supervisor = PATIENT,
    ) -> None:
        """With `inherited`, the settings are a parent's, and may be meant for another shape.

        Of a tuning file for another shape, the figures then hold and the rules do not. Otherwise
        such a file is refused.
        """
        self._culprit = f"tuner {tuner!r}"
        self._topology = topology
        self._supervisor, self._plugin_thread = supervisor, PluginThread()
        self._min_channels = min_channels or 1
        self._max_channels = max_channels or MAX_CHANNELS
        self._forced = catalog.parse_setting(algorithm, supervisor)
        build = functools.partial(_build, topology, rank, supervisor)
        self._schedule = functools.lru_cache(64)(build)  # There is one for each root.
        for forced in self._forced.values():
            self._works_here(forced)  # A broken plugin fails the init, not some later call.

        factory, self._tuning = _resolve_tuner(tuner, supervisor)
        if self._tuning and not self._tuning.fits(topology):
            if not inherited:
                raise self._tuning.misfit(f"tuning file {tuner}", topology)
            self._tuning = self._tuning._replace(rules={})
        self._model = Model(topology, self._tuning.figures if self._tuning else cost.Figures())
        self._tuner: Tuner | None = None
        if factory:
            counts = topology.size, topology.n_hosts
            self._tuner = supervisor.call(self._culprit, factory, *counts)
            if not isinstance(self._tuner, Tuner):
                raise ArgumentError(f"{self._culprit} made {self._tuner!r}, expected a Tuner")
        # Later calls into plugins are frequent, so they share one thread.
        self._supervisor = supervisor._replace(thread=self._plugin_thread)

    def choose(
        self,
        collective: str,
        nbytes: int,
        *,
        root: int = 0,
        rank_order: bool = False,
        compute_once: bool = False,
        ragged: bool = False,
    ) -> Choice:
        """How to run a call whose whole buffer has `nbytes`; 0 for a ragged all_to_all.

        The keywords ask for an algorithm that makes the claim of the same name.
        """
        demands = Demands(rank_order, compute_once, ragged and collective == "all_to_all")
        algorithm = self._forced_for(collective, demands) or self._best(collective, nbytes, demands)
        name, schedule = self._schedule(algorithm, root if collective in ROOTED else 0)
        # A ragged all_to_all's size is unknown, so be ready for a large one.
        expected = _BYTES_PER_CHANNEL * self._topology.size if demands.ragged else nbytes
        tile_bytes = self._model.estimate(algorithm, expected).tile_bytes
        chunk_bytes = expected // self._model.profile(algorithm).n_chunks
        return Choice(name, schedule, tile_bytes, self._channels(algorithm, nbytes, chunk_bytes))

    def sizes_alike(self, collective: str, nbytes: int, choice: Choice) -> range:
        """Sizes around `nbytes` for which `choose` gives what it gave for that."""
        if self._tuner is not None:
            return range(nbytes, nbytes + 1)  # It is asked for each.
        n_chunks = self._topology.size if collective in CHUNK_PER_RANK else choice.schedule.n_chunks
        striped = [n * _BYTES_PER_CHANNEL for n in range(1, _MOST_AUTOMATIC_CHANNELS + 1)]
        rules = self._tuning.rules.get(collective, ()) if self._tuning else ()
        sizes = sizes_of_class(nbytes)
        starts = [  # Of the ranges within which nothing changes.
            *(sizes.start, sizes.stop),
            *(n_chunks * chunk_bytes for chunk_bytes in (_MAX_UNSTRIPED_BYTES + 1, *striped)),
            *(rule.max_bytes + 1 for rule in rules if rule.max_bytes is not None),
        ]
        return range(max(n for n in starts if n <= nbytes), min(n for n in starts if n > nbytes))

    def close(self) -> None:
        """Finalise the tuner plugin, once. It gets its time even if the communicator has failed."""
        tuner, self._tuner = self._tuner, None
        self._plugin_thread.end()
        if tuner is not None:
            Supervisor(self._supervisor.timeout_s).call(self._culprit, tuner.close)

    def _forced_for(self, collective: str, demands: Demands) -> Algorithm | None:
        forced = self._forced.get(collective)
        if forced is None or not self._works_here(forced):
            return None
        if demands.rank_order and not forced.rank_order:
            able = [a.name for a in catalog.BUILT_IN if a.collective == collective and a.rank_order]
            raise ArgumentError(
                f"{forced} cannot reduce in rank order, as deterministic=True requires; "
                f"leave the algorithm automatic, or force {' or '.join(able)}"
            )
        return forced if demands.met_by(forced) else None

    def _best(self, collective: str, nbytes: int, demands: Demands) -> Algorithm:
        name = self._tuning.best(collective, nbytes) if self._tuning else None
        if name and (advised := self._if_able(collective, name, demands)):
            return advised
        cheapest, costs_us = self._model.table(collective, nbytes, demands)
        if self._tuner is not None:
            question = collective, nbytes, dict(costs_us)
            name = self._supervisor.call(self._culprit, self._tuner.choose, *question)
            if name is not None and (advised := self._if_able(collective, str(name), demands)):
                return advised
        return cheapest

    def _if_able(self, collective: str, name: str, demands: Demands) -> Algorithm | None:
        algorithm = catalog.find(collective, name, self._culprit, self._supervisor)
        return algorithm if demands.met_by(algorithm) and self._works_here(algorithm) else None

    def _works_here(self, algorithm: Algorithm) -> bool:
        if catalog.is_built_in(algorithm):
            return True
        if not self._supervisor.call(str(algorithm), algorithm.needs, self._topology):
            return False
        self._schedule(algorithm, 0)  # Prove what the model will read, whatever the call's root.
        return True

    def _channels(self, algorithm: Algorithm, nbytes: int, chunk_bytes: int) -> int:
        topology = self._topology
        spans_hosts = topology.n_hosts > 1
        if chunk_bytes <= _MAX_UNSTRIPED_BYTES or not (spans_hosts or topology.network_only):
            return 1
        wanted = None
        if self._tuner is not None:
            question = algorithm.collective, nbytes, algorithm.name
            wanted = self._supervisor.call(self._culprit, self._tuner.channels, *question)
        if wanted is not None:
            wanted = checked_int(wanted, f"{self._culprit}: channels", 1, MAX_CHANNELS)
        elif _gains_by_channels(topology):
            wanted = min(chunk_bytes // _BYTES_PER_CHANNEL, _MOST_AUTOMATIC_CHANNELS)
        return min(max(wanted or 1, self._min_channels), self._max_channels)


def _build(
    topology: Topology, rank: int, supervisor: Supervisor, algorithm: Algorithm, root: int
) -> tuple[str, Schedule]:
    """The name for a Choice, and this rank's schedule."""
    if catalog.is_built_in(algorithm):
        return algorithm.name, algorithm.schedule(rank, topology, root).without_idle_rounds()
    from ccl.algorithms.checker import check

    # Each is built once, so that what runs is what was proved, even if the plugin is not pure.
    proved = algorithm._replace(build=functools.cache(algorithm.build))
    supervisor.watch(str(algorithm), lambda: check(proved, topology, root))
    schedules = [proved.schedule(member, topology, root) for member in range(topology.size)]
    fingerprint = zlib.crc32(repr(schedules).encode())
    return f"{algorithm.name}#{fingerprint:08x}", schedules[rank].without_idle_rounds()


def _resolve_tuner(
    text: str | None, supervisor: Supervisor
) -> "tuple[TunerFactory | None, Tuning | None]":
    """A plugin if there is one of that name, else a file."""
    if not (text := (text or "").strip()):
        return None, None
    if factory := find_tuner(text, supervisor):
        return factory, None
    if not os.path.isfile(os.path.expanduser(text)):
        raise ArgumentError(
            f"tuner={text!r} is neither a tuning file nor a plugin (known plugins: "
            f"{', '.join(known_tuners()) or 'none'}); `ccl tune` makes a file"
        )
    from ccl.algorithms.tuning_file import read_tuning  # Brings json and hashlib, so only now.

    return None, read_tuning(text)
