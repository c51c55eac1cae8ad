"""The launchers of a job acting as one: all stop when one fails, and all give the same verdict.

Each node deals with node 0 alone, which passes things on. The messages:

    stop      a rank has failed: end this attempt within `delay_s`
    ended     to node 0: no process of the attempt is left here, and these were the failures
    verdict   from node 0, when all have ended: everybody's failures, and a lost node if any
"""

import collections
import contextlib
import dataclasses
import math
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ccl.abort import AbortFlag
from ccl.bootstrap.address import LOOPBACK
from ccl.bootstrap.control import Contact, Mailbox
from ccl.bootstrap.root import Root
from ccl.bootstrap.unique_id import UniqueId, derive_id
from ccl.errors import TransportError, name_ranks
from ccl.launch.loop import Loop
from ccl.launch.rendezvous import Rendezvous, as_nodes
from ccl.launch.spec import JobSpec
from ccl.launch.variables import NodePlacement, reserve_port
from ccl.launch.verdict import Failure, abridge
from ccl.version import VERSION

_LINGER_S = 2.0
_NOTICE_S = 10.0

Message = dict[str, Any]


class Nodes:
    """This launcher's place among them. For a job on one node, `mailbox` is None."""

    def __init__(
        self, placement: NodePlacement, hosts: Sequence[str] = (), mailbox: Mailbox | None = None
    ) -> None:
        self.lost: str | None = None
        """What became of a launcher that has gone. There is no restart without it."""
        self._placement = placement
        self._hosts = hosts
        self._mailbox = mailbox
        self._is_hub = placement.node_rank == 0
        self._inbox: collections.deque[tuple[int, Message]] = collections.deque()
        self._gone: set[int] = set()
        self._attempt = -1
        self._stop_at = math.inf
        self._ended: dict[int, list[Failure]] = {}
        self._verdict: list[Failure] | None = None

    @property
    def peers(self) -> range:
        """The nodes that this one deals with."""
        return range(1, self._placement.nnodes) if self._is_hub else range(1)

    def begin_attempt(self) -> NodePlacement:
        """Where this node's ranks stand, with a fresh id."""
        self._attempt += 1
        self._stop_at, self._ended, self._verdict = math.inf, {}, None
        job_id = derive_id(self._placement.job_id, f"attempt {self._attempt}")
        return dataclasses.replace(self._placement, job_id=job_id)

    def must_stop(self) -> bool:
        """Whether the attempt has failed somewhere. Call this often: it also passes messages on."""
        # What follows a verdict belongs to the next attempt.
        while self._inbox and self._verdict is None:
            self._act_on(*self._inbox.popleft())
        return time.monotonic() >= self._stop_at

    def announce_failure(self, delay_s: float) -> None:
        """Have all nodes stop their ranks, after `delay_s` at the latest."""
        if (due := time.monotonic() + delay_s) < self._stop_at:
            self._stop_at = due
            self._tell_peers({"stop": float(delay_s)})

    def end_attempt(
        self, failures: list[Failure], loop: Loop, say: Callable[[str], None], abort: AbortFlag
    ) -> list[Failure]:
        """Wait until the attempt is over on all nodes, and return the failures of all."""

        def awaited() -> set[int]:
            abort.check()
            self.must_stop()
            if self._verdict is not None:
                return set()
            return set(self.peers) - self._gone - set(self._ended)

        if not self._is_hub:
            self._tell_peers({"ended": abridge(failures)})
        if not loop.run_until(lambda: not awaited(), _NOTICE_S):
            nodes = as_nodes(name_ranks(awaited())) if self._is_hub else "the others"
            say(f"this node's ranks have ended; waiting for {nodes}")
            loop.run_until(lambda: not awaited())
        if not self._is_hub:
            return failures if self._verdict is None else self._verdict
        verdict = abridge(failures + [f for theirs in self._ended.values() for f in theirs])
        self._tell_peers({"verdict": verdict, "lost": self.lost})
        return verdict

    def leave(self, how: str) -> None:
        """Say farewell. `how` completes 'the launcher of node 1 ...', for those who needed us."""
        if self._mailbox:
            self._mailbox.close({"gone": how}, _LINGER_S)

    def _tell_peers(self, message: Message) -> None:
        if self._mailbox:
            for node in set(self.peers) - self._gone:
                self._mailbox.send(node, message | {"attempt": self._attempt})

    def _act_on(self, node: int, message: Message) -> None:
        match message:
            case {"gone": str(how)}:
                self._gone.add(node)
                self.lost = self.lost or f"the launcher of node {node} ({self._hosts[node]}) {how}"
                self.announce_failure(0)
            case {"stop": float(delay_s), "attempt": self._attempt}:
                self.announce_failure(delay_s)
            case {"ended": list(failures), "attempt": self._attempt}:
                self._ended[node] = [Failure(*fields) for fields in failures]
            case {"verdict": list(failures), "lost": lost, "attempt": self._attempt}:
                self._verdict, self.lost = [Failure(*fields) for fields in failures], lost

    # The mailbox's handler. These run on the control thread.

    def on_message(self, rank: int, message: Message, fds: list[int]) -> None:
        self._inbox.append((rank, message))

    def on_farewell(self, rank: int, message: Message) -> None:
        self._inbox.append((rank, message))

    def on_lost(self, rank: int, reason: str) -> None:
        self._inbox.append((rank, {"gone": f"was lost: {reason}"}))

    def on_trouble(self, rank: int, error: TransportError) -> None:
        how = f"cannot be reached ({error}); check CCL_SOCKET_IFNAME"
        self._inbox.append((rank, {"gone": how}))

    def on_connection(self, rank: int, hello: Message, sock: socket.socket) -> None:
        sock.close()

    def status(self) -> Message:
        return {}


@contextlib.contextmanager
def join_nodes(spec: JobSpec, say: Callable[[str], None], abort: AbortFlag) -> Iterator[Nodes]:
    """Find the job's other launchers, if it has any. Node 0 runs the ranks' root meanwhile."""
    with contextlib.ExitStack() as cleanup:

        def offer(root: Root, host: str, port: int) -> tuple[bytes, str, int]:
            """What node 0 gives the job: an id, and the address for torch's store."""
            cleanup.enter_context(root)
            port = cleanup.enter_context(reserve_port(port)).getsockname()[1]
            return bytes(root.new_id()), spec.master_addr or host, port

        if spec.rendezvous is None:
            yield Nodes(_place(offer(Root(), LOOPBACK, spec.master_port), [spec.local_size], 0))
            return
        rendezvous = Rendezvous(spec.rendezvous, say, abort)
        entry: Message = {"host": socket.gethostname(), "size": spec.local_size}
        if rendezvous.root:
            entry["offer"] = offer(rendezvous.root, spec.rendezvous.host, 0)
        node_rank = rendezvous.take_rank()
        mailbox = Mailbox(rendezvous.secret, node_rank, rendezvous.local_ip)
        cleanup.callback(mailbox.close, {"gone": "has left"}, _LINGER_S)
        agreed = {
            "--rdzv-id": spec.run_id,
            "--max-restarts": spec.max_restarts,
            "--keep-going": spec.keep_going,
            "the version of ccl": VERSION,
        }
        entry |= {"contact": mailbox.contact.pack()}
        table = rendezvous.gather(node_rank, entry, agreed)
        placement = _place(table[0]["offer"], [node["size"] for node in table], node_rank)
        nodes = Nodes(placement, [node["host"] for node in table], mailbox)
        contacts = [Contact.unpack(node["contact"]) for node in table]
        located = [
            dataclasses.replace(contact, is_local=machine == table.machines[node_rank])
            for contact, machine in zip(contacts, table.machines, strict=True)
        ]
        mailbox.start(located, nodes)
        for peer in nodes.peers:
            mailbox.watch(peer)
        yield nodes


def _place(offer: tuple[bytes, str, int], sizes: Sequence[int], node_rank: int) -> NodePlacement:
    job_id, master_addr, master_port = offer
    return NodePlacement(
        job_id=UniqueId(job_id),
        size=sum(sizes),
        local_size=sizes[node_rank],
        first_rank=sum(sizes[:node_rank]),
        node_rank=node_rank,
        nnodes=len(sizes),
        master_addr=master_addr,
        master_port=master_port,
    )
