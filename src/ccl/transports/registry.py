"""Transports by name: the built-in ones, entry points in `ccl.transports`, and calls."""

from ccl import plugins
from ccl.errors import ArgumentError
from ccl.plugins import PATIENT, Supervisor
from ccl.transports.interface import Transport
from ccl.transports.shm import ShmTransport
from ccl.transports.tcp import TcpTransport

AUTOMATIC = ("shm", "tcp")
"""The transports tried for a pair of ranks, in order, unless the config names one."""

_GROUP = "ccl.transports"
_by_name: dict[str, type[Transport]] = {"shm": ShmTransport, "tcp": TcpTransport}


def register_transport(name: str, transport: type[Transport]) -> None:
    """Make a transport known by a name in this process, for `Config(transport=name)`.

    Every rank must call this before it makes the communicator. It replaces an earlier plugin of the
    same name, and hides an entry point of that name.

    Raises:
        ArgumentError: The name is malformed or is that of a built-in transport, or `transport` is
            no subclass of `Transport`.

    Example:
        >>> from ccl.transports import register_transport
        >>> from ccl.transports.zeromq import ZmqTransport
        >>> register_transport("encrypted", ZmqTransport)
        >>> with comm.split(0, config=ccl.Config(transport="encrypted")) as child:
        ...     child.barrier()
        ...     child.transport_to(1 - child.rank)
        'encrypted'
    """
    name = plugins.checked_name(name, "register_transport")
    if not (isinstance(transport, type) and issubclass(transport, Transport)):
        raise ArgumentError(f"transport {name!r} is {transport!r}, expected a Transport subclass")
    if name in AUTOMATIC and transport is not _by_name[name]:
        raise ArgumentError(f"register_transport: {name!r} is built in; rename yours")
    _by_name[name] = transport


def find_transport(text: str, supervisor: Supervisor = PATIENT) -> type[Transport]:
    """The class of that name."""
    name = plugins.normal_name(text)
    if name not in _by_name and (loaded := plugins.load(_GROUP, name, supervisor)) is not None:
        register_transport(name, loaded)  # type: ignore[arg-type]
    if name not in _by_name:
        known = sorted({*_by_name, *plugins.installed(_GROUP)})
        raise ArgumentError(f"transport={text!r}, expected one of {', '.join(known)}")
    return _by_name[name]


def load_transport(name: str, supervisor: Supervisor = PATIENT) -> Transport:
    """A new instance of the transport of that name."""
    transport = find_transport(name, supervisor)
    return transport() if name in AUTOMATIC else supervisor.call(f"transport {name!r}", transport)
