"""The interface for writing a transport, which carries bytes between two ranks.

A `Transport` opens links, and a `StreamLink` is an ordered, reliable stream of bytes to one peer
and back. ccl does the rest: framing, tags, channels, timeouts, and noticing dead ranks.
`ccl.testing` has the tests that a transport must pass.

The transports `shm` and `tcp` are built in. A third, `zmq`, ships with ccl as an ordinary plugin,
and the examples below build on it. It carries all data over ZeroMQ with CURVE, within a host too:

- Each direction of each link has its own key, derived from the communicator's secret.
- Control messages, which have the names and shapes of calls and the text of errors, are
  authenticated but not encrypted.
- A link takes 6 descriptors, and queues up to 4 MiB each way. Both ranks listen on a port that the
  kernel picks.
- A communicator's links share one thread that encrypts, which bounds their bandwidth.
"""

from ccl.transports.interface import Link, Meeting, StreamLink, Transport
from ccl.transports.registry import register_transport

__all__ = ["Link", "Meeting", "StreamLink", "Transport", "register_transport"]
