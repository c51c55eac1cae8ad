"""The tests that every transport must pass, for its author to run with pytest.

Subclass a contract in a file that pytest collects, and name your transport in it. The tests take
some seconds, and use loopback only.
"""

import concurrent.futures
import contextlib
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.testing import assert_array_equal, assert_equal, assert_raises
from numpy.typing import NDArray

import ccl
from ccl.abort import AbortFlag
from ccl.transports import Meeting, StreamLink, Transport, register_transport
from ccl.transports.registry import find_transport, load_transport

__all__ = ["StreamContract", "TransportContract"]

_T = TypeVar("_T")
_DEADLINE_S = 30.0
_LARGE_BYTES = (12 << 20) + 5  # More than sockets and queues hold, so that a writer has to wait.
_MOST_UNREAD_BYTES = 256 << 20


class TransportContract:
    """Tests that drive a transport through communicators.

    They cover sizes, order, channels, closing, aborts, leaks of descriptors and threads, forks, and
    peers that are stopped or killed. `shm`, `tcp` and `zmq` pass them. Use this class only if your
    links are no `StreamLink`, as when they come from a built-in transport.

    Example:
        >>> import ccl.testing
        >>> class TestTcp(ccl.testing.TransportContract):
        ...     transport = "tcp"
    """

    transport: ClassVar[str]
    """The name of the transport, which must be installed, or registered before the tests run."""

    def test_messages_of_any_size_cross_both_ways_at_once(self) -> None:
        def exchange(comm: ccl.Communicator) -> None:
            peer = 1 - comm.rank
            for nbytes in 0, 1, 31, 33, 8191, 8192, 8193, 65_537, _LARGE_BYTES:
                received = np.zeros(nbytes, np.uint8)
                comm.sendrecv(_random_bytes(comm.rank, nbytes), peer, received, peer)
                assert_array_equal(received, _random_bytes(peer, nbytes))

        with self._ranks(2) as comms:
            _in_threads(exchange, comms)

    def test_a_backlog_of_messages_keeps_its_order(self) -> None:
        messages = [_random_bytes(index, 37 * index) for index in range(400)]
        with self._ranks(2) as (sender, receiver):
            works = [sender.send(message, 1, async_op=True) for message in messages]
            for message in messages:
                received = np.zeros_like(message)
                receiver.recv(received, 0)
                assert_array_equal(received, message)
            for work in works:
                work.wait()

    def test_collectives_reduce_in_place_over_several_channels(self) -> None:
        def reduce(comm: ccl.Communicator) -> None:
            for n_elems in 0, 1, 1001, 400_003:
                inputs = np.random.default_rng(n_elems).integers(1 << 40, size=(3, n_elems))
                assert_array_equal(comm.all_reduce(inputs[comm.rank].copy()), inputs.sum(axis=0))

        with self._ranks(3, min_channels=3) as comms:
            _in_threads(reduce, comms)

    def test_what_was_sent_outlives_the_sender_and_then_the_link_ends(self) -> None:
        message = _random_bytes(0, 4000)
        with self._ranks(2) as (sender, receiver):
            receiver.send(message, 0)  # Never received, which must not cost the others.
            sender.send(message, 1)
            sender.close()
            received = np.zeros_like(message)
            receiver.recv(received, 0)
            assert_array_equal(received, message)
            assert_raises(ccl.RankLostError, receiver.recv, received, 0)

    def test_abort_ends_a_wait(self) -> None:
        with self._ranks(2) as (waiter, aborter):
            work = waiter.all_reduce(_random_bytes(0, _LARGE_BYTES), async_op=True)
            aborter.abort()
            assert_raises(ccl.AbortedError, work.wait)

    def test_closing_frees_every_descriptor_and_thread(self) -> None:
        def cycle() -> tuple[int, int]:
            with self._ranks(3) as comms:
                _in_threads(lambda comm: comm.barrier(), comms)
            return _count_fds_and_threads()

        before = cycle()  # The first may start what a process keeps for good.
        for _ in range(3):
            cycle()
        deadline = time.monotonic() + _DEADLINE_S
        while any(now > then for now, then in zip(_count_fds_and_threads(), before, strict=True)):
            if time.monotonic() > deadline:
                raise AssertionError(
                    f"descriptors and threads grew from {before} to {_count_fds_and_threads()}"
                )
            time.sleep(0.01)

    def test_a_stopped_peer_is_slow_and_a_killed_one_is_lost(self) -> None:
        survivor, _ = self._spawn(_stop_and_kill_the_peer)
        assert_equal(survivor, (1,))

    def test_a_forked_child_neither_harms_a_link_nor_keeps_it_open(self) -> None:
        assert_equal(self._spawn(_fork_and_leave), [(1,), None])

    def _config(self, **fields: Any) -> ccl.Config:
        limits: dict[str, Any] = {"timeout": _DEADLINE_S, "init_timeout": _DEADLINE_S}
        return ccl.Config(transport=self.transport, **limits, **fields)

    @contextlib.contextmanager
    def _ranks(self, nranks: int, **fields: Any) -> Iterator[list[ccl.Communicator]]:
        comms = ccl.comm_init_all(nranks, self._config(**fields))
        try:
            yield comms
        except BaseException:
            for comm in comms:
                comm.abort("the test failed")
            raise
        finally:
            _in_threads(lambda comm: comm.close(), comms)

    def _spawn(self, job: Callable[[ccl.Communicator], object]) -> list[Any]:
        arguments = job, find_transport(self.transport), self._config()
        return ccl.spawn(
            _in_process, 2, *arguments, timeout=3 * _DEADLINE_S, return_exceptions=True
        )


class StreamContract(TransportContract):
    """The tests of `TransportContract`, and tests of each promise that a `StreamLink` makes.

    The added ones call both ends of a link directly. They catch a `wait_for` that is always ready
    or that loses a wake-up, a `write` that keeps its view or never pushes back, and a `close` that
    drops bytes.

    Example:
        >>> import ccl.testing
        >>> class TestZmq(ccl.testing.StreamContract):
        ...     transport = "zmq"
    """

    def test_an_idle_link_gives_nothing_and_lets_its_reader_sleep(self) -> None:
        with self._links() as (link, _):
            wakings = []
            for _attempt in range(20):  # Some wakings for nothing are allowed.
                assert_equal(link.read_into(memoryview(bytearray(8))), 0)
                wakings.append(_poll(link, True, False, 0.002))
            assert_equal(all(wakings), False, "wait_for's descriptor is always ready")

    def test_a_write_arrives_with_no_further_call_and_from_no_kept_view(self) -> None:
        with self._links() as (writer, reader):
            for index in range(100):
                data = bytearray([index])
                _write_all(writer, data)
                data[0] = 255
                assert_equal(_read_exactly(reader, 1), bytes([index]))

    def test_no_waking_is_lost_to_another_call(self) -> None:
        with self._links() as (link, peer):
            for _ in range(20):
                assert_equal(link.read_into(memoryview(bytearray(1))), 0)
                _write_all(peer, b"a")
                time.sleep(0.003)  # Let it arrive, so that the next call could take the news.
                _write_all(link, b"b")
                assert_equal(_poll(link, True, False, _DEADLINE_S), True, "a waking was lost")
                assert_equal(_read_exactly(link, 1) + _read_exactly(peer, 1), b"ab")

    def test_a_writer_is_held_back_until_its_peer_reads(self) -> None:
        block = _random_bytes(0, 1 << 20).data
        with self._links() as (writer, reader):
            n_unread = 0
            while (n_taken := writer.write(block)) or _poll(writer, False, True, 0.1):
                if (n_unread := n_unread + n_taken) > _MOST_UNREAD_BYTES:
                    raise AssertionError(f"write took {n_unread} bytes that nobody has read")
            _read_exactly(reader, n_unread)
            assert_equal(_poll(writer, False, True, _DEADLINE_S), True, "a waking was lost")

    def test_close_delivers_what_was_written_and_then_the_end_shows(self) -> None:
        data = _random_bytes(0, _LARGE_BYTES).tobytes()
        with self._links() as links, concurrent.futures.ThreadPoolExecutor() as pool:
            writer, reader = links.pop(0), links[0]
            _write_all(reader, b"never read")
            reading = pool.submit(_read_exactly, reader, len(data))
            _write_all(writer, data)
            writer.close(_DEADLINE_S)
            assert_equal(reading.result() == data, True, "the bytes differ")
            try:
                _read_exactly(reader, 1)
            except AssertionError:
                raise
            except Exception:
                return
            raise AssertionError("read_into gave a byte that was never written")

    @contextlib.contextmanager
    def _links(self) -> Iterator[list[StreamLink]]:
        """Both ends of a link, opened as a communicator would."""
        secret, abort = os.urandom(32), AbortFlag()
        transports = [load_transport(self.transport) for _ in range(2)]

        def meet(rank: int) -> Any:
            with sockets[rank] as sock:
                return transports[rank].open(Meeting(rank, 1 - rank, sock, secret, doorbell, abort))

        with contextlib.ExitStack() as stack:
            doorbell = os.eventfd(0)
            stack.callback(os.close, doorbell)
            sockets = socket.socketpair() if transports[0].same_host_only else _tcp_pair()
            links = _in_threads(meet, [0, 1])
            stack.callback(lambda: [link.close(0) for link in links])
            yield links


def _random_bytes(seed: int, nbytes: int) -> NDArray[np.uint8]:
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(nbytes)), np.uint8)


def _in_threads(function: Callable[[_T], Any], arguments: list[_T]) -> list[Any]:
    with concurrent.futures.ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def _count_fds_and_threads() -> tuple[int, int]:
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def _tcp_pair() -> tuple[socket.socket, socket.socket]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


def _poll(link: StreamLink, reading: bool, writing: bool, timeout_s: float) -> bool:
    poller = select.poll()
    poller.register(*link.wait_for(reading, writing))
    return bool(poller.poll(1000 * timeout_s))


def _transfer(link: StreamLink, rest: memoryview, reading: bool) -> None:
    deadline = time.monotonic() + _DEADLINE_S
    while rest:
        with rest[:] as view:
            moved = link.read_into(view) if reading else link.write(view)
        rest = rest[moved:]
        left_s = deadline - time.monotonic()
        if not moved and (left_s <= 0 or not _poll(link, reading, not reading, left_s)):
            raise AssertionError(f"the link neither woke nor ended, with {len(rest)} bytes to go")


def _write_all(link: StreamLink, data: bytes | bytearray) -> None:
    _transfer(link, memoryview(data).toreadonly(), reading=False)


def _read_exactly(link: StreamLink, nbytes: int) -> bytes:
    _transfer(link, memoryview(data := bytearray(nbytes)), reading=True)
    return bytes(data)


# ---- Jobs for two processes ----


def _in_process(
    world: ccl.Communicator,
    job: Callable[[ccl.Communicator], object],
    transport: type[Transport],
    config: ccl.Config,
) -> object:
    register_transport(str(config.transport), transport)
    comm = world.split(0, config=config)
    assert comm is not None
    world.close()
    with comm:
        return job(comm)


def _ranks_lost_in(call: Callable[..., object], *arguments: object) -> tuple[int, ...] | None:
    try:
        call(*arguments)
    except ccl.RankLostError as error:
        return error.ranks
    return None


def _stop_and_kill_the_peer(comm: ccl.Communicator) -> object:
    pid = comm.broadcast(os.getpid(), 1)
    if comm.rank == 0:
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(0.5, os.kill, (pid, signal.SIGCONT)).start()
    data = comm.broadcast(_random_bytes(comm.rank, _LARGE_BYTES))
    assert_array_equal(data, _random_bytes(0, _LARGE_BYTES))
    comm.barrier()
    if comm.rank == 1:
        comm.recv(np.zeros(1), 0)
        os.kill(pid, signal.SIGKILL)
    return _ranks_lost_in(lambda: (comm.send(np.zeros(1), 1), comm.all_reduce(data)))


def _fork_and_leave(comm: ccl.Communicator) -> object:
    data, peer = np.zeros(1), 1 - comm.rank
    comm.sendrecv(np.ones(1), peer, data, peer)
    if comm.rank == 0:
        comm.recv(data, 1)
        pid = int(data[0])
        try:
            return _ranks_lost_in(comm.recv, data, 1)
        finally:
            os.kill(pid, signal.SIGUSR1)
    # The child must outlive this rank's links, and this process must outlive the child.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    if (child := os.fork()) == 0:
        signal.sigtimedwait([signal.SIGUSR1], 2 * _DEADLINE_S)
        os._exit(0)
    comm.send(np.full(1, float(child)), 0)
    comm.close()
    os.waitpid(child, 0)
    return None
