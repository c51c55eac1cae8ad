"""A tuning file holds what `ccl tune` measured on one shape of cluster. It is JSON::

    {
      "format": "ccl-tuning",
      "version": 1,
      "cluster": {"ranks_per_host": [2, 2, 2, 2], "network_only": false},
      "figures": {"network": {"latency_us": 1000, "bandwidth_gb_s": 1.2}},
      "algorithms": {
        "all_reduce": [
          {"max_bytes": 65536, "algorithm": "two_level_leader"},
          {"max_bytes": null, "algorithm": "two_level"}
        ]
      }
    }

`algorithms` has rules for each collective, in rising order of size. The first rule whose
`max_bytes` covers the call's whole buffer decides, and null covers any size. The cost model decides
the other calls, with `figures` in place of its defaults. Those may be the links `shm`, `tcp` and
`network`, and the numbers `copy_gb_s` and `switch_us`.

All ranks must read the same contents, under any path. A file for another `cluster` is refused at
init. A child communicator of another shape keeps the figures and drops the rules.
"""

import hashlib
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ccl.algorithms import catalog
from ccl.algorithms.collectives import collective_named
from ccl.algorithms.cost import Figures, LinkFigures
from ccl.algorithms.topology import Topology
from ccl.errors import ArgumentError
from ccl.settings import is_path

FORMAT = "ccl-tuning"
VERSION = 1
_MAX_FILE_BYTES = 4 << 20
_LINK_KINDS = ("shm", "tcp", "network")
_RATES = ("copy_gb_s", "switch_us")


class Cluster(NamedTuple):
    """What must be the same for measurements to carry over."""

    ranks_per_host: tuple[int, ...]
    """Largest first."""
    network_only: bool = False

    @classmethod
    def of(cls, topology: Topology) -> "Cluster":
        return cls(tuple(sorted(map(len, topology.hosts), reverse=True)), topology.network_only)

    def __str__(self) -> str:
        runs = [(len(list(run)), n) for n, run in itertools.groupby(self.ranks_per_host)]
        text = " and ".join(
            f"{n_hosts} host{'s' * (n_hosts > 1)} of {n} rank{'s' * (n > 1)}" for n_hosts, n in runs
        )
        return f"{text} without shared memory" if self.network_only else text


class Rule(NamedTuple):
    """The best algorithm for the sizes above the previous rule's, up to `max_bytes` if given."""

    max_bytes: int | None
    algorithm: str


class Tuning(NamedTuple):
    """The contents of a tuning file. What no rule covers is left to the model, with `figures`."""

    cluster: Cluster
    figures: Figures
    rules: Mapping[str, Sequence[Rule]]
    """By collective, in rising order of size."""

    def best(self, collective: str, nbytes: int) -> str | None:
        for max_bytes, algorithm in self.rules.get(collective, ()):
            if max_bytes is None or nbytes <= max_bytes:
                return algorithm
        return None

    def fits(self, topology: Topology) -> bool:
        return self.cluster == Cluster.of(topology)

    def misfit(self, what: str, topology: Topology) -> ArgumentError:
        return ArgumentError(
            f"{what} is for another cluster: it was measured on {self.cluster}, and this "
            f"communicator has {Cluster.of(topology)}; run `ccl tune` here, or do without it"
        )

    def digest(self) -> str:
        """Equal for files that mean the same, however they were saved."""
        return hashlib.sha256(json.dumps(_encode(self), sort_keys=True).encode()).hexdigest()[:16]


def write_tuning(path: str | os.PathLike[str], tuning: Tuning) -> None:
    """Replace the file in one step, so that no rank ever reads half of it."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    draft = target.parent / f".{target.name}.{os.getpid()}"
    text = json.dumps(_encode(tuning), indent=2) + "\n"
    _decode(json.loads(text), f"tuning for {os.fspath(path)}")
    try:
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ArgumentError(
            f"cannot write the tuning file {os.fspath(path)} ({error.strerror}); "
            "name a file in a folder that you may write to"
        ) from None


def read_tuning(path: str | os.PathLike[str]) -> Tuning:
    """Read and check a file."""
    what = f"tuning file {os.fspath(path)}"
    if not is_path(path):
        raise ArgumentError(f"cannot read the {what}, as no file can have that name")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read the {what} ({error.strerror})") from None
    if len(data) > _MAX_FILE_BYTES:
        raise _damaged(what, f"it is larger than {_MAX_FILE_BYTES >> 20} MiB")
    try:
        # From bytes, it takes UTF-8 and UTF-16, with or without a byte-order mark.
        document = json.loads(data, parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise _damaged(what, f"it is not JSON ({error})") from None
    return _decode(document, what)


def _number(text: str) -> float:
    """Some programs write 4096 as 4096.0."""
    return int(number) if (number := float(text)).is_integer() else number


def _encode(tuning: Tuning) -> dict[str, object]:
    figures = tuning.figures
    return {
        "format": FORMAT,
        "version": VERSION,
        "cluster": tuning.cluster._asdict(),
        "figures": {kind: getattr(figures, kind)._asdict() for kind in _LINK_KINDS}
        | {name: getattr(figures, name) for name in _RATES},
        "algorithms": {
            collective: [rule._asdict() for rule in rules]
            for collective, rules in tuning.rules.items()
        },
    }


class _DamageError(Exception):
    """What is wrong with a document, in words that follow 'is damaged:'."""


def _damaged(what: str, reason: object) -> ArgumentError:
    return ArgumentError(f"{what} is damaged: {reason}; make a new one with `ccl tune`")


def _decode(document: object, what: str) -> Tuning:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _damaged(what, f'it lacks "format": "{FORMAT}"')
    if (version := document.get("version")) != VERSION:
        raise ArgumentError(
            f"{what} has version {version!r}, and this ccl reads version {VERSION}; "
            "make a new one with `ccl tune`"
        )
    try:
        _table(document, "the file", ("format", "version", "cluster", "figures", "algorithms"))
        rules = {}
        for text, entries in _table(document.get("algorithms", {}), "algorithms").items():
            collective = collective_named(text, what)
            rules[collective] = _rules(entries, collective, what)
        return Tuning(
            _cluster(document.get("cluster")), _figures(document.get("figures", {})), rules
        )
    except _DamageError as damage:
        raise _damaged(what, damage) from None


def _table(value: object, where: str, keys: Sequence[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _DamageError(f"{where} is {value!r:.60}, expected an object")
    if keys and (unknown := [key for key in value if key not in keys]):
        raise _DamageError(f"{where} has {unknown[0]!r}, expected only {', '.join(keys)}")
    return value


def _cluster(value: object) -> Cluster:
    table = _table(value, "cluster", Cluster._fields)
    match table.get("ranks_per_host"), table.get("network_only", False):
        case [*counts], bool(network_only) if counts and all(
            type(count) is int and count > 0 for count in counts
        ):
            return Cluster(tuple(sorted(counts, reverse=True)), network_only)
    raise _DamageError(
        "cluster needs ranks_per_host, a list of counts above 0, and network_only, true or false"
    )


def _figures(value: object) -> Figures:
    changes: dict[str, Any] = {}
    for name, entry in _table(value, "figures", _LINK_KINDS + _RATES).items():
        if name in _RATES:
            changes[name] = _positive(entry, f"figures.{name}")
        else:
            table = _table(entry, f"figures.{name}", LinkFigures._fields)
            numbers = (
                _positive(table.get(key), f"figures.{name}.{key}") for key in LinkFigures._fields
            )
            changes[name] = LinkFigures(*numbers)
    return Figures(**changes)


def _positive(value: Any, where: str) -> float:
    if type(value) not in (int, float) or not 1e-9 <= value <= 1e9:
        raise _DamageError(f"{where} is {value!r:.60}, expected a number from 1e-9 to 1e9")
    return float(value)


def _rules(entries: object, collective: str, what: str) -> tuple[Rule, ...]:
    where = f"algorithms.{collective}"
    if not isinstance(entries, list):
        raise _DamageError(f"{where} is {entries!r:.60}, expected a list")
    rules: list[Rule] = []
    previous: int | None = -1
    for entry in entries:
        table = _table(entry, f"an entry of {where}", Rule._fields)
        limit, name = table.get("max_bytes"), table.get("algorithm")
        if previous is None or not (limit is None or (type(limit) is int and limit > previous)):
            raise _DamageError(
                f"{where} has max_bytes {limit!r:.60}, expected rising integers, and null only last"
            )
        if not isinstance(name, str):
            raise _DamageError(f"{where} has algorithm {name!r:.60}, expected a name")
        rules.append(Rule(limit, catalog.find(collective, name, what).name))
        previous = limit
    return tuple(rules)
