"""Links that carry bytes between two ranks, and the interface for transport plugins."""

from ccl.transports.interface import Link, Meeting, StreamLink, Transport
from ccl.transports.registry import register_transport

__all__ = ["Link", "Meeting", "StreamLink", "Transport", "register_transport"]
