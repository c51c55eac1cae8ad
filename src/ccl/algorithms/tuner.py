"""Tuner plugins, which may overrule the cost model."""

from collections.abc import Callable, Mapping

from ccl import plugins
from ccl.errors import ArgumentError
from ccl.plugins import Supervisor, checked_name, normal_name

_GROUP = "ccl.tuners"


class Tuner:
    """The base class of tuner plugins, which may overrule the cost model.

    Each rank of each communicator makes its own instance during init. Override any of the methods.
    They run in a thread of ccl's, while the call that needs the answer waits.

    Every rank must give the same answers, or the call raises `MismatchError`. So an answer may
    depend on nothing but the arguments. Answers are remembered, and a repeated call need not ask.

    Attributes:
        nranks: The size of the communicator.
        n_hosts: The number of hosts that its ranks are on.

    Example:
        >>> from ccl.algorithms import Tuner
        >>> class Wide(Tuner):
        ...     def channels(self, collective, nbytes, algorithm):
        ...         return 8 if self.n_hosts > 1 else None
        >>> Wide(nranks=16, n_hosts=2).channels("all_reduce", 1 << 24, "ring")
        8
    """

    def __init__(self, nranks: int, n_hosts: int) -> None:
        self.nranks = nranks
        self.n_hosts = n_hosts

    def choose(self, collective: str, nbytes: int, costs_us: Mapping[str, float]) -> str | None:
        """Name the algorithm for a new kind or size of call, or return None for the cheapest.

        The name may be any algorithm's, a plugin's too. One that cannot serve the call is passed
        over. This is not asked while `Config.algorithm` forces an algorithm that can.

        Args:
            collective: Its name, such as "all_reduce".
            nbytes: The size of the call's whole buffer, or 0 for a ragged all_to_all.
            costs_us: The model's microseconds for each algorithm that it considered, by name.
        """
        return None

    def channels(self, collective: str, nbytes: int, algorithm: str) -> int | None:
        """Say over how many connections to stripe a collective, from 1 to 16, or return None.

        This is asked only for chunks above 128 KiB, and not where shared memory carries them all.
        None leaves the count automatic. `min_channels` and `max_channels` bound either answer.
        """
        return None

    def close(self) -> None:
        """Free what the tuner holds. This is called once, when the communicator closes."""


TunerFactory = Callable[[int, int], Tuner]

_factories: dict[str, TunerFactory] = {}


def register_tuner(name: str, factory: TunerFactory) -> None:
    """Make a tuner known by a name in this process, for `Config(tuner=name)`.

    Every rank must call this before it makes the communicator. `factory` is a subclass of `Tuner`,
    or any callable that makes one from `(nranks, n_hosts)`. It replaces an earlier tuner of the
    same name, and hides an entry point of that name.

    Raises:
        ArgumentError: The name is malformed or is "auto", or `factory` cannot be called.

    Example:
        >>> from ccl.algorithms import Tuner, register_tuner
        >>> class Slowest(Tuner):
        ...     def choose(self, collective, nbytes, costs_us):
        ...         return max(costs_us, key=costs_us.get)
        >>> register_tuner("slowest", Slowest)
        >>> with comm.split(0, config=ccl.Config(tuner="slowest")) as child:
        ...     child.all_reduce(1)
        2
    """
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
