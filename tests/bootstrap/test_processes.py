"""The rendezvous among real processes that die, stop, fork and run out of descriptors."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from ccl import RankLostError, TransportError, UniqueId, WaitTimeoutError, get_unique_id
from ccl.bootstrap import checkin
from ccl.bootstrap.checkin import withdraw
from ccl.bootstrap.connection import State
from ccl.bootstrap.ids import id_from_comm_id, one_host_id
from support.launching import unused_port
from support.rendezvous import DEADLINE_S, ProcessRank, ThreadRank

PRELUDE = """
import os, resource, socket
import ccl
from ccl.abort import AbortFlag
from ccl.bootstrap.checkin import check_in
from ccl.bootstrap.root import Root
def alone(uid):
    return check_in(uid, 0, 1, lambda ip: {"ip": ip}, {}, 30, AbortFlag())[0]["ip"]
"""


def run(code, prefix=()):
    command = [*prefix, sys.executable, "-P", "-c", PRELUDE + textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout


def stop(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)


@pytest.fixture
def new_network():
    prefix = ["unshare", "--net"]
    if subprocess.run(["sh", "-c", "unshare --net ip link"], capture_output=True).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    return prefix


@pytest.mark.parametrize("unix", [False, True])
def test_a_killed_rank_is_named_though_its_forked_child_lives(unix, tmp_path):
    uid = one_host_id(str(tmp_path)) if unix else get_unique_id()
    survivor = ThreadRank(uid, 0, 3)
    with ProcessRank(uid=str(uid), rank=2, nranks=3, announce=True, fork=True) as victim:
        assert victim.report() == "waiting"
        victim.kill()
        first = survivor.failure(RankLostError)
        # Only now has the root seen the death. Any sooner, the last rank would complete the table.
        late = ThreadRank(uid, 1, 3).failure(RankLostError)
        for error in (first, late):
            assert error.ranks == (2,)
            assert f"pid {victim.pid}" in str(error)


@pytest.mark.parametrize(("kind", "host_rank"), [("own", 2), ("comm id", 0), ("one host", 0)])
def test_the_death_of_the_rank_with_the_root_names_it(kind, host_rank, tmp_path, await_warning):
    uid = {
        "own": "make",
        "comm id": str(id_from_comm_id(f"127.0.0.1:{unused_port()}")),
        "one host": str(one_host_id(str(tmp_path))),
    }[kind]
    with ProcessRank(uid=uid, rank=host_rank, nranks=4, announce=True, fork=True) as host:
        uid = UniqueId(host.report() if kind == "own" else uid)
        survivor = ThreadRank(uid, 1, 4)
        assert host.report() == "waiting"
        await_warning(f"for ranks {2 - host_rank}, 3 of 4")
        host.kill()
        assert survivor.failure(RankLostError).ranks == (host_rank,)


def test_a_root_that_is_no_rank_stops_and_dies(monkeypatch, await_warning):
    dial = checkin._Visit._dial

    def dial_until_connected(*args):  # A timeout that expires sooner says that nothing answers.
        connection = dial(*args)
        while connection.state is State.DIALING:
            connection.poll()
        return connection

    monkeypatch.setattr(checkin._Visit, "_dial", dial_until_connected)
    monkeypatch.setattr(checkin, "ANSWER_S", 0.05)
    with ProcessRank(uid="make") as host:
        uid = UniqueId(host.report())
        waiting = ThreadRank(uid, 0, 3)
        await_warning("to check in")
        stop(host)
        await_warning("is it stopped?")
        late = ThreadRank(uid, 1, 3, timeout_s=0.1)
        assert "is it stopped" in str(late.failure(WaitTimeoutError))
        host.kill()
        assert "must run until init ends" in str(waiting.failure(TransportError))


def test_rank_0_may_exit_at_once_and_a_stopped_rank_is_only_slow(tmp_path):
    uid, nranks = one_host_id(str(tmp_path)), 40
    with (
        ProcessRank(uid=str(uid), rank=0, nranks=nranks, entry_bytes=4000) as host,
        ProcessRank(uid=str(uid), rank=1, nranks=nranks, announce=True) as slow,
    ):
        assert slow.report() == "waiting"
        stop(slow)
        ranks = [ThreadRank(uid, rank, nranks) for rank in range(2, nranks)]
        assert {len(rank.table()) for rank in ranks} == {nranks}
        assert host.wait() == 0
        slow.send_signal(signal.SIGCONT)
        assert slow.report() == host.report()


def test_a_rank_0_that_failed_stays_for_late_comers(tmp_path, patient_goodbye):
    uid = one_host_id(str(tmp_path))
    with ProcessRank(
        uid=str(uid), rank=0, nranks=3, announce=True, late_comer_s=DEADLINE_S
    ) as host:
        assert host.report() == "waiting"
        withdraw(uid, 1, 3, ValueError("no data"))
        assert "no data" in host.report()
        assert "no data" in str(ThreadRank(uid, 2, 3).exception(30))
        assert host.wait() == 0


def test_cycles_leak_nothing_and_a_forked_child_gets_its_own_root():
    run("""
        import time, warnings
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # From Python 3.12.
        def usage():
            return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]
        alone(ccl.get_unique_id())
        before = usage()
        for _ in range(100):
            alone(ccl.get_unique_id())
            with Root() as root:
                alone(root.new_id())
        deadline = time.monotonic() + 10  # The root closes its end a moment after the rank.
        while any(now > then for now, then in zip(usage(), before)):
            assert time.monotonic() < deadline, (before, usage())
        uid = ccl.get_unique_id()
        with Root() as root:
            if os.fork() == 0:
                own = ccl.get_unique_id()
                assert repr(own).split()[-1] != repr(uid).split()[-1]
                alone(own), alone(uid)
            else:
                assert os.wait()[1] == 0
                alone(root.new_id()), alone(ccl.get_unique_id())
    """)


def test_few_descriptors_give_an_error_and_never_a_signal():
    output = run("""
        uid = ccl.get_unique_id()
        alone(uid)
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        held = []
        try:
            while True:
                held.append(os.dup(0))
        except OSError:
            pass
        for _ in range(40):
            try:
                with Root() as root:
                    print(alone(root.new_id()))
            except ccl.TransportError as error:
                print("ulimit" if "ulimit -n" in str(error) else error)
            os.close(held.pop())
    """).splitlines()
    assert (output[0], output[-1]) == ("ulimit", "127.0.0.1")
    assert set(output) == {"ulimit", "127.0.0.1"}


def test_a_loopback_id_in_another_namespace(new_network):
    with ProcessRank(prefix=new_network, uid=str(get_unique_id()), rank=0, nranks=2) as rank:
        assert 'get_unique_id("auto")' in rank.report()


def test_real_interfaces_and_a_host_name_that_means_loopback(new_network):
    output = run(
        """
        os.system('''
            ip link set lo up
            ip link add eth0 index 9 type veth peer name six0 index 8
            ip address add 10.9.0.1/24 dev eth0
            ip address add fd00:9::1/64 dev six0 nodad
            ip link set eth0 up; ip link set six0 up
            until [ "$(ip -o link | grep -c 'state UP')" = 2 ]; do sleep 0.01; done
            until ip -6 route show table local | grep -q fd00:9::1; do sleep 0.01; done
        ''')
        print(alone(ccl.get_unique_id()), alone(ccl.get_unique_id("auto")))
        print(alone(ccl.get_unique_id("0.0.0.0")))
        real = socket.getaddrinfo
        socket.getaddrinfo = lambda host, *rest, **options: real("127.0.1.1", *rest, **options)
        print(alone(ccl.get_unique_id("debian:5000")))
        socket.create_connection(("10.9.0.1", 5000)).close()
        try:
            ccl.get_unique_id("10.9.0.2")
        except ccl.TransportError as error:
            assert "such as fd00:9::1" in str(error)
            os.environ["CCL_SOCKET_IFNAME"] = "eth"
            print(alone(ccl.get_unique_id()))
        """,
        new_network,
    )
    assert output.split() == ["127.0.0.1", "fd00:9::1", "10.9.0.1", "fd00:9::1", "10.9.0.1"]
