"""The algorithms by name: ours, those registered by a call, and those of installed packages."""

from ccl import plugins
from ccl.algorithms import bruck, direct, hypercube, pairwise, ring, tree, two_level
from ccl.algorithms.collectives import COLLECTIVES, collective_named
from ccl.algorithms.definition import Algorithm
from ccl.errors import ArgumentError
from ccl.plugins import PATIENT, Supervisor, normal_name

_GROUP = "ccl.algorithms"

# Of two that the model rates alike, the earlier is chosen.
BUILT_IN = tuple(
    value
    for module in (direct, ring, hypercube, tree, pairwise, bruck, two_level)
    for value in vars(module).values()
    if isinstance(value, Algorithm)
)
_BUILT_IN_NAMES = frozenset(algorithm.name for algorithm in BUILT_IN)
_by_name: dict[str, dict[str, Algorithm]] = {}
for _algorithm in BUILT_IN:
    _by_name.setdefault(_algorithm.name, {})[_algorithm.collective] = _algorithm


def register_algorithm(algorithm: Algorithm) -> Algorithm:
    """Make an algorithm known by its name in this process, and return it.

    Every rank must call this before it makes the communicator. It also works as a decorator above
    `@algorithm`. The algorithm runs only where `Config.algorithm`, a tuning file or a tuner names
    it, and only once it has passed `check`. It replaces an earlier plugin of the same name and
    collective, and hides an entry point of that name.

    Raises:
        ArgumentError: It is no `Algorithm`, or it has the name of a built-in one.

    Example:
        >>> from ccl.algorithms import Buffer, Recv, Schedule, Send, Span
        >>> from ccl.algorithms import algorithm, register_algorithm
        >>> @register_algorithm
        ... @algorithm("broadcast", "fan_out")
        ... def fan_out(rank, topology, root):
        ...     if rank != root:
        ...         return Schedule([[Recv(root, Span(Buffer.OUTPUT, 0))]])
        ...     peers = [peer for peer in range(topology.size) if peer != root]
        ...     return Schedule([[Send(peer, Span(Buffer.INPUT, 0)) for peer in peers]])
        >>> with comm.split(0, config=ccl.Config(algorithm="fan_out")) as child:
        ...     child.broadcast(10 + child.rank, root=1)
        11
    """
    if not isinstance(algorithm, Algorithm):
        raise ArgumentError(
            f"register_algorithm: got {algorithm!r}, expected a function under "
            "@ccl.algorithms.algorithm(collective, name)"
        )
    if is_built_in(algorithm):
        raise ArgumentError(f"register_algorithm: {algorithm.name!r} is built in; rename yours")
    _by_name.setdefault(algorithm.name, {})[algorithm.collective] = algorithm
    return algorithm


def is_built_in(algorithm: Algorithm) -> bool:
    return algorithm.name in _BUILT_IN_NAMES


def find_all(text: str, what: str, supervisor: Supervisor) -> dict[str, Algorithm]:
    """The algorithms of one name, by collective. `what` names the source of `text` for errors."""
    name = normal_name(text)
    if name not in _by_name and (loaded := plugins.load(_GROUP, name, supervisor)) is not None:
        offered = loaded if type(loaded) in (list, tuple) else [loaded]
        found = [a for a in offered if isinstance(a, Algorithm) and a.name == name]  # type: ignore[attr-defined]
        if not found:
            raise ArgumentError(
                f"{what}: the {_GROUP} plugin {name!r} is {loaded!r}, expected an algorithm "
                "of that name, or a list of them"
            )
        _by_name[name] = {algorithm.collective: algorithm for algorithm in found}
    if name not in _by_name:
        known = sorted({*_by_name, *plugins.installed(_GROUP)})
        raise ArgumentError(
            f"{what}: no algorithm {text!r}; there are {', '.join(known)}. One of your own needs "
            "ccl.algorithms.register_algorithm first"
        )
    return _by_name[name]


def find(collective: str, text: str, what: str, supervisor: Supervisor = PATIENT) -> Algorithm:
    """One collective's algorithm of that name."""
    if (algorithm := find_all(text, what, supervisor).get(collective)) is None:
        known = sorted(name for name, offered in _by_name.items() if collective in offered)
        raise ArgumentError(
            f"{what}: {collective} has no algorithm {text!r}; it has {', '.join(known)}"
        )
    return algorithm


def parse_setting(setting: str | None, supervisor: Supervisor = PATIENT) -> dict[str, Algorithm]:
    """What a setting such as 'ring;all_reduce:tree' forces, by collective.

    An entry for one collective beats the general one, and may be 'auto'.
    """
    what = f"algorithm={setting!r}"
    general: list[str] = []
    special: dict[str, str] = {}
    for entry in filter(str.strip, (setting or "").split(";")):
        if "=" in entry:
            raise ArgumentError(f"{what}: write a colon after the collective, as 'all_reduce:tree'")
        collective, colon, name = entry.rpartition(":")
        if colon:
            special[collective_named(collective.strip(), what)] = name.strip()
        else:
            general.append(name.strip())
    if len(general) > 1:
        raise ArgumentError(
            f"{what}: {general[0]!r} and {general[1]!r} are both for every collective; "
            "write it as in 'ring;all_reduce:tree'"
        )
    forced = {}
    if general and normal_name(general[0]) != "auto":
        forced.update(find_all(general[0], what, supervisor))
    for collective, name in special.items():
        forced.pop(collective, None)
        if normal_name(name) != "auto":
            forced[collective] = find(collective, name, what, supervisor)
    return {collective: forced[collective] for collective in COLLECTIVES if collective in forced}
