import dataclasses
import threading
import time

import pytest

from support.control import greet, start_all
from support.processes import wait_until

QUICK_SILENCE = "from ccl.bootstrap.control import sockets; sockets.SILENCE_LIMIT_S = 1"
# The child lives until the test hangs up. It must not read, or it would take the parent's orders.
FORK = "if not {}(): import select; p = select.poll(); p.register(0, 0); p.poll(); os._exit(0)"


def test_a_killed_process_is_lost_though_its_forked_child_lives(pair):
    first, second = pair
    greet(first, 0, second, 1)
    second.run(FORK.format("os.fork"))
    greet(first, 0, second, 1)
    second.kill()
    kind, rank, reason = first.next()
    assert (kind, rank) == ("lost", 1)
    assert reason.startswith("its process ended")


@pytest.mark.parametrize("connected", [True, False])
def test_a_pidfd_sees_past_a_child_that_c_code_forked(local, remote, connected):
    here, there = start_all(local(0), remote(1))
    if connected:
        greet(here, 0, there, 1)
    there.run("import ctypes\n" + FORK.format("ctypes.PyDLL(None).fork"))
    there.kill()
    here.watch(1)
    assert here.next()[:2] == ("lost", 1)


def test_every_known_rank_of_a_process_is_lost_once(local, remote):
    here, there = local(0), remote(1)
    table = [here.contact, *[there.contact] * 4]
    here.start(table)
    there.run(
        "ranks = [me, Rank(2), Rank(3), Rank(4)]; [rank.start(table) for rank in ranks]\n"
        "ranks[2].watch(0); ranks[2].close()",
        table=table,
    )
    assert here.next() == ("farewell", 3, {"bye": 3})
    here.watch(2)
    here.watch(3)
    greet(there, 1, here, 0)
    there.kill()
    assert [event[:2] for event in here.take(2)] == [("lost", 1), ("lost", 2)]
    for rank in range(1, 5):
        here.send(rank, {})
    assert here.next() == ("lost", 4, "its process ended, or closed its last communicator")
    greet(here, 0, here, 0)


def test_a_farewell_survives_an_exit_before_any_connection_was_made(pair):
    first, second = pair
    second.begin("me.send(0, {'last': bytes(200_000)}); me.close(); os._exit(0)")
    second.process.wait()
    assert first.take(2) == [
        ("message", 1, {"last": bytes(200_000)}, []),
        ("farewell", 1, {"bye": 1}),
    ]
    first.watch(1)
    greet(first, 0, first, 0)


def test_a_stopped_watcher_reads_the_farewell_of_a_process_long_gone(pair):
    first, second = pair
    greet(first, 0, second, 1)
    first.stop()
    second.begin("me.close(); os._exit(0)")
    second.process.wait()
    first.resume()
    first.send(1, {"too late": 1})
    assert first.next() == ("farewell", 1, {"bye": 1})
    greet(first, 0, first, 0)


def test_a_watcher_that_is_still_connecting_gets_the_farewell(local, remote):
    here, there = start_all(local(0), remote(1))
    there.run(
        "import threading; held = threading.Event()\n"
        "me.box.call_later(0, lambda: (held.set(), os.read(0, 1), me.close())); held.wait()\n"
        "pickle.dump((None, None), sys.stdout.buffer); sys.stdout.flush(); signal.pause()"
    )
    here.watch(1)
    wait_until(lambda: _unix_table().count(there.contact.process_id.hex()) == 2)
    there.process.stdin.write(b".")
    there.process.stdin.flush()
    assert here.next() == ("farewell", 1, {"bye": 1})


def _unix_table():
    with open("/proc/net/unix", errors="replace") as table:
        return table.read()


def test_a_farewell_is_said_from_an_exit_hook(local, remote):
    here, there = start_all(local(0), remote(1))
    there.begin("import atexit; atexit.register(me.close); me.watch(0); sys.exit()")
    assert here.next() == ("farewell", 1, {"bye": 1})
    assert there.process.wait() == 0


@pytest.mark.parametrize("started", [True, False])
def test_a_closed_mailbox_answers_with_its_farewell(local, remote, started):
    here, there = local(0), remote(1)
    table = [here.contact, there.contact]
    here.start(table)
    if started:
        there.start(table)
    there.run("other = Rank(0, secret=b'other'); me.close(); me.close()")
    here.send(1, {})
    here.send(1, {})
    assert here.next() == ("farewell", 1, {"bye": 1})
    there.run("other.close()")
    wait_until(lambda: there.contact.process_id not in here.box.endpoint.router.peers)
    greet(here, 0, here, 0)


def test_a_second_claim_to_a_rank_leaves_the_first_alone(local):
    first, second = start_all(local(0), local(1))
    local(1).close()
    greet(first, 0, second, 1)


def test_close_gives_up_on_a_stopped_peer_and_frees_the_thread(local, remote):
    here, there = start_all(local(0), remote(1))
    there.stop()
    here.watch(1)
    since = time.monotonic()
    here.close(0.1)
    assert time.monotonic() - since >= 0.1
    assert here.next(0) is None
    assert "ccl-control" not in [thread.name for thread in threading.enumerate()]


def test_a_wrong_key_is_trouble_and_no_death(local, remote):
    here, there = local(0), remote(1)
    here.start([here.contact, dataclasses.replace(there.contact, key=bytes(32))])
    here.watch(1)
    kind, _, error = here.next()
    assert (kind, error.ranks) == ("trouble", (1,))
    assert "another key" in str(error)


def test_a_loopback_address_in_another_namespace_is_explained(network, remote):
    first, _ = start_all(remote(0, network.hosts[0]), remote(1, network.hosts[1], ip="127.0.0.1"))
    first.watch(1)
    kind, _, error = first.next()
    assert kind == "trouble"
    assert "listens on loopback" in str(error)


def test_stopped_hosts_are_slow_and_never_lost(network, remote):
    ranks = [remote(r, host, prelude=QUICK_SILENCE) for r, host in enumerate(network.hosts)]
    sender, connected, unconnected = start_all(*ranks)
    greet(sender, 0, connected, 1)
    messages = [{"n": n} for n in range(2000)] + [{"big": bytes(1_000_000)}] * 8
    connected.stop()
    unconnected.stop()
    sender.run("[me.send(to, m) for m in messages for to in (1, 2)]", messages=messages)
    assert sender.next(3) is None
    for rank in connected, unconnected:
        rank.resume()
        assert [event[2] for event in rank.take(len(messages))] == messages


@pytest.mark.parametrize(
    "prelude", [QUICK_SILENCE, pytest.param("", marks=pytest.mark.slow)], ids=["quick", "default"]
)
def test_a_silent_host_is_lost_whether_idle_written_to_or_dialled(network, remote, prelude):
    ranks = [remote(r, host, prelude=prelude) for r, host in enumerate(network.hosts)]
    silent, writer, latecomer = start_all(*ranks)
    greet(writer, 1, silent, 0)
    network.silence(network.hosts[0])
    writer.send(0, {})
    latecomer.watch(0)
    assert silent.next() == ("lost", 1, "its host fell silent")
    assert writer.next() == ("lost", 0, "its host fell silent")
    assert latecomer.next()[2].startswith("its host fell silent")


def test_packet_loss_only_slows_things_over_ipv6(network, remote):
    first, second = start_all(*[remote(r, h, ip=h.ipv6) for r, h in enumerate(network.hosts[:2])])
    network.lose_packets(2)
    messages = [{n: bytes([n]) * 5000} for n in range(100)]
    first.run("[me.send(1, m) for m in messages]; me.close()", messages=messages)
    assert [event[2] for event in second.take(101)] == [*messages, {"bye": 0}]
