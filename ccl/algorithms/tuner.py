"""Tuner plugins, which may overrule the cost model."""

from collections.abc import Callable, Mapping

from ccl import plugins
from ccl.errors import ArgumentError
from ccl.plugins import Supervisor, checked_name, normal_name

_GROUP = "ccl.tuners"


class Tuner:
    """The base of tuner plugins. Each rank of each communicator makes its own, during init.

    Every rank must give the same answers, so they may depend on nothing but the arguments.
    Answers are remembered: a repeated call need not ask again.
    """

    def __init__(self, nranks: int, n_hosts: int) -> None:
        self.nranks = nranks
        self.n_hosts = n_hosts

    def choose(self, collective: str, nbytes: int, costs_us: Mapping[str, float]) -> str | None:
        """The algorithm for a call, or None for the cheapest in the model's table, `costs_us`."""
        return None

    def channels(self, collective: str, nbytes: int, algorithm: str) -> int | None:
        """Over how many connections to stripe, or None to leave it. The config's limits hold."""
        return None

    def close(self) -> None:
        """The communicator is closing."""


TunerFactory = Callable[[int, int], Tuner]

_factories: dict[str, TunerFactory] = {}


def register_tuner(name: str, factory: TunerFactory) -> None:
    """Let `Config(tuner=name)` call `factory(nranks, n_hosts)`, in this process."""
    if not callable(factory):
        raise ArgumentError(f"register_tuner: factory={factory!r}, expected a subclass of Tuner")
    _factories[checked_name(name, "register_tuner")] = factory


def find_tuner(text: str, supervisor: Supervisor) -> TunerFactory | None:
    """The plugin of that name, if there is one."""
    name = normal_name(text)
    if name in _factories or not name.isidentifier():
        return _factories.get(name)
    loaded = plugins.load(_GROUP, name, supervisor)
    if loaded is None:
        return None
    if callable(loaded):  # Kept, so that the init job never waits for its own caller's import.
        return _factories.setdefault(name, loaded)
    raise ArgumentError(f"the {_GROUP} plugin {name!r} is {loaded!r}, expected a subclass of Tuner")


def known_tuners() -> list[str]:
    return sorted({*_factories, *plugins.installed(_GROUP)})
