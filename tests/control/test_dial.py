import os
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from ccl.abort import AbortFlag
from ccl.errors import AbortedError, TransportError
from support.control import greet, start_all


@pytest.mark.parametrize("is_local", [True, False], ids=["unix", "tcp"])
def test_a_link_is_handed_over_with_no_byte_consumed(local, is_local):
    first, second = start_all(local(0), local(1))
    record = second.on_connection
    second.on_connection = lambda *args: (args[2].sendall(b"at once"), record(*args))
    hello = {"pad": os.urandom(500_000)}
    with first.box.dial(1, hello, local=is_local, abort=AbortFlag()) as near:
        near.sendall(b"first bytes")
        *event, far = second.next()
        with far:
            assert event == ["connection", 0, hello]
            assert (near.recv(99), far.recv(99)) == (b"at once", b"first bytes")
            for sock in near, far:
                assert sock.family == (socket.AF_UNIX if is_local else socket.AF_INET)
                if not is_local:
                    assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
                    assert not sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)


def test_a_dial_waits_for_the_mailbox_and_an_aborted_one_never_arrives(local):
    first, second = local(0), local(1)
    first.start([first.contact] * 2)
    abort = AbortFlag()
    with ThreadPoolExecutor() as pool:
        aborted, patient = pool.submit(first.dial, 1, abort=abort), pool.submit(first.dial, 1)
        assert not wait([aborted, patient], 0.2).done
        abort.set(AbortedError("enough"))
        with pytest.raises(AbortedError, match="enough"):
            aborted.result()
        second.start([first.contact] * 2)
        patient.result().close()
    second.next()[3].close()
    greet(first, 0, second, 1)


def test_more_dials_at_once_than_callers_are_allowed_all_arrive(local, remote):
    here, there = start_all(local(0), remote(1))
    there.stop()
    with ThreadPoolExecutor(200) as pool:
        dials = [pool.submit(here.dial, 1, bool(n % 2)) for n in range(200)]
        there.resume()
    assert there.run("result = {event[0] for event in me.take(200)}") == {"connection"}
    for dial in dials:
        dial.result().close()


@pytest.mark.parametrize("is_local", [True, False], ids=["unix", "tcp"])
def test_a_dial_to_a_closed_or_dead_rank_fails(local, remote, is_local):
    here, there = start_all(local(0), remote(1))
    there.run("other = Rank(0, secret=b'other'); me.close()")
    with pytest.raises(TransportError, match=r"rank 0 cannot reach rank 1 .* has closed"):
        here.dial(1, is_local)
    if is_local:  # A port that has been set free may already be somebody else's.
        there.kill()
        with pytest.raises(TransportError, match="its process ended") as caught:
            here.dial(1)
        assert caught.value.ranks == (1,)


def test_a_link_crosses_hosts(network, remote):
    first, second = start_all(remote(0, network.hosts[0]), remote(1, network.hosts[1]))
    first.run("me.dial(1, local=False).sendall(b'across')")
    assert second.run("result = me.next()[3].recv(9)") == b"across"
    with pytest.raises(TransportError, match="another host"):
        first.dial(1, True)
