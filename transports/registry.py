"""Transports by name: the built-in ones, entry points in `ccl.transports`, and calls."""

import pkgutil

from ccl.errors import ArgumentError
from ccl.transports.interface import Transport

AUTOMATIC = ("shm", "tcp")
"""The transports tried for a pair of ranks, in order, unless the config names one."""

_known: dict[str, type[Transport] | str] = {
    "shm": "ccl.transports.shm:ShmTransport",
    "tcp": "ccl.transports.tcp:TcpTransport",
}


def register_transport(name: str, transport: type[Transport]) -> None:
    """Make `Config(transport=name)` use this class. Every rank must do so before its init."""
    name = name.strip().lower()
    if not (isinstance(transport, type) and issubclass(transport, Transport)):
        raise ArgumentError(f"transport {name!r}: {transport!r} is not a subclass of Transport")
    if _known.setdefault(name, transport) is not transport:
        raise ArgumentError(f"there is already a transport called {name!r}; choose another name")


def load_transport(name: str) -> Transport:
    """A new instance of the transport of that name."""
    known = _known if name in _known else _installed() | _known
    if name not in known:
        raise ArgumentError(f"transport={name!r}, expected one of {', '.join(sorted(known))}")
    source = known[name]
    try:
        transport = (pkgutil.resolve_name(source) if isinstance(source, str) else source)()
        if not isinstance(transport, Transport):
            raise TypeError("it is not a subclass of ccl.transports.Transport")
    except Exception as error:
        raise ArgumentError(
            f"transport {name!r} ({source}) failed to load: {type(error).__name__}: {error}"
        ) from error
    return transport


def _installed() -> dict[str, type[Transport] | str]:
    import importlib.metadata  # Slow, and not needed for the built-in names.

    entries = importlib.metadata.entry_points(group="ccl.transports")
    return {entry.name.lower(): f"{entry.module}:{entry.attr}" for entry in entries}
