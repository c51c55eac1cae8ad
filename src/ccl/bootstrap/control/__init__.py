"""Messages, liveness and fresh connections between the ranks of a communicator.

Each rank of each communicator has a *mailbox*, and its last message on closing is its *farewell*.
A process has one endpoint and one control thread, which all its mailboxes share, and one
connection to each process that it deals with. That connection carries the messages and shows the
peer's end, so a farewell always arrives before the end-of-file that follows it.

    mailbox, dial     what other threads call
    endpoint, loop    the control thread, and what it owns
    router, member    which mailbox a frame is for, and what that mailbox knows of each rank
    peer, connection  dialling another process, writing to it, and seeing it end
    reception         listeners, and callers that have not yet proved themselves
    holding, dormant  what arrives for a mailbox that has not started, and those that put that off
    handshake, frames the protocols, free of I/O
    contact, sockets  where an endpoint listens, and the sockets that lead there
    descriptors       what a forked child must drop
    probe, status     asking from outside: has a process ended, and what is it doing
"""

from ccl.bootstrap.control.contact import Contact as Contact
from ccl.bootstrap.control.descriptors import Descriptor as Descriptor
from ccl.bootstrap.control.descriptors import close_in_forked_child as close_in_forked_child
from ccl.bootstrap.control.dormant import Details as Details
from ccl.bootstrap.control.endpoint import Endpoint as Endpoint
from ccl.bootstrap.control.frames import MAX_MESSAGE_BYTES as MAX_MESSAGE_BYTES
from ccl.bootstrap.control.frames import pack_message as pack_message
from ccl.bootstrap.control.loop import Chore as Chore
from ccl.bootstrap.control.mailbox import Mailbox as Mailbox
from ccl.bootstrap.control.member import Handler as Handler
from ccl.bootstrap.control.member import Roster as Roster
from ccl.bootstrap.control.status import ProcessStatus as ProcessStatus
from ccl.bootstrap.control.status import query_local_processes as query_local_processes
