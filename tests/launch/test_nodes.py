"""`ccl run` on several nodes. Where the network is beside the point, they share loopback."""

import signal
import socket

import pytest

from support.launching import (
    CCL_RUN,
    ccl_run_after,
    finish,
    run,
    run_together,
    shell,
    started,
    unused_port,
    write_script,
)
from support.namespaces import Network
from support.processes import alive, wait_until

TRANSPORTS = """
import ccl
with ccl.init() as comm:
    peers = [comm.transport_to(peer) for peer in range(comm.size) if peer != comm.rank]
    print(comm.all_reduce(comm.rank + 1), comm.local_rank, *peers)
"""


@pytest.fixture
def node():
    """Gives the beginning of the command line for a node."""
    port = unused_port()
    return lambda rank, nnodes=2: (
        *CCL_RUN,
        "--nnodes",
        nnodes,
        "--node-rank",
        rank,
        "--master-port",
        port,
    )


def test_two_nodes_use_shared_memory_inside_and_tcp_between(tmp_path):
    script = write_script(tmp_path, TRANSPORTS)
    with Network(2) as network:
        flags = ["-n", 2, "--nnodes", 2, "--master-addr", network.hosts[0].ip]
        first, second = run_together(
            *(
                host.command(*CCL_RUN, *flags, "--node-rank", rank, script)
                for rank, host in enumerate(network.hosts)
            )
        )
    assert (first.status, second.status) == (0, 0), first.err + second.err
    assert first.lines == ["[0] 10 0 shm tcp tcp", "[1] 10 1 shm tcp tcp"]
    assert second.lines == ["[2] 10 0 tcp tcp shm", "[3] 10 1 tcp tcp shm"]


@pytest.mark.parametrize("master", ["IPv6", "a name that is 127.0.1.1 at home"])
def test_addresses_of_the_master(tmp_path, master):
    script = write_script(tmp_path, TRANSPORTS)
    with Network(2) as network:
        address = f"[{network.hosts[0].ipv6}]" if master == "IPv6" else "alpha"
        commands = []
        # The second node's own name is in no hosts file.
        for host, name, ip in zip(
            network.hosts, ["alpha", "beta"], ["127.0.1.1", network.hosts[0].ip], strict=True
        ):
            hosts_file = write_script(tmp_path, f"{ip} alpha\n", f"hosts of {name}")
            disguise = f'hostname {name} && mount --bind "$0" /etc/hosts && exec "$@"'
            flags = ["--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", address]
            commands.append(
                host.command(
                    "unshare", "-um", "sh", "-c", disguise, hosts_file, *CCL_RUN, *flags, script
                )
            )
        results = run_together(*commands)
    assert results == [(0, "[0] 3 0 tcp\n", ""), (0, "[1] 3 0 tcp\n", "")]


def test_node_ranks_are_handed_out_and_sizes_may_differ():
    flags = ["--nnodes=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{unused_port()}"]
    job = shell("echo $GROUP_RANK $WORLD_SIZE $MASTER_PORT")
    results = run_together(*((*CCL_RUN, *flags, "-n", size, *job) for size in (1, 2, 1)))
    assert [result.status for result in results] == [0, 0, 0]
    labels, nodes, sizes, ports = zip(
        *sorted(line.split() for r in results for line in r.lines), strict=True
    )
    assert labels == ("[0]", "[1]", "[2]", "[3]")
    assert sorted(nodes) == list(nodes) and set(nodes) == set("012")
    assert set(sizes) == {"4"} and len(set(ports)) == 1


def test_a_failure_restarts_and_then_ends_every_node(node, tmp_path):
    # Rank 0 is done at once, rank 1 would run for ever, and rank 2 fails once they are that far.
    job = shell("""
        n=$TORCHELASTIC_RESTART_COUNT; echo $n; echo $$ > $RANK.$n
        case $RANK in 0) exit;; 1) exec sleep 100; esac
        until [ -s 0.$n ] && [ -s 1.$n ] && [ ! -e /proc/$(cat 0.$n) ]; do sleep 0.01; done
        exit 5
    """)
    commands = [(*node(rank, 3), "--max-restarts", 1, *job) for rank in range(3)]
    results = run_together(*commands, cwd=tmp_path)
    for rank, result in enumerate(results):
        assert (result.status, result.lines) == (5, [f"[{rank}] 0", f"[{rank}] 1"])
        assert result.err.count("first cause: rank 2") == 2
        assert result.err.endswith("then rank 1: stopped by the launcher\n")


@pytest.mark.parametrize(("victim", "number"), [(0, signal.SIGKILL), (1, signal.SIGTERM)])
def test_the_end_of_a_launcher_ends_the_other(node, victim, number):
    job = "--max-restarts", 3, *shell("echo $$; exec sleep 100")
    with started(*node(0), *job) as first, started(*node(1), *job) as second:
        launchers = [first, second]
        pids = [launcher.stdout.readline().split()[1] for launcher in launchers]
        launchers.pop(victim).send_signal(number)
        result = finish(launchers[0])
    assert (result.status, result.out) == (1, "")
    assert f"the launcher of node {victim}" in result.err.splitlines()[-1]
    wait_until(lambda: not alive(pids))


def test_survivors_keep_going_without_a_node(node, tmp_path):
    job = shell("""
        [ $RANK = 1 ] && echo $PPID > pid && kill -9 $PPID
        until [ -s pid ] && ! grep -qs '^State:.[^Z]' /proc/$(cat pid)/status; do sleep 0.01; done
        sleep 0.7; echo finished  # Later than a launcher would allow that did not keep going.
    """)
    first, _ = run_together(
        *((*node(rank), "--keep-going", *job) for rank in range(2)), cwd=tmp_path
    )
    assert (first.status, first.out) == (1, "[0] finished\n")


def test_nodes_that_disagree_on_the_size_are_both_told(node):
    for result in run_together((*node(0), *shell("echo ran")), (*node(1, 3), *shell("echo ran"))):
        assert (result.status, result.out) == (1, "")
        assert "nodes disagree on --nnodes" in result.err.splitlines()[-1]


def test_nodes_that_disagree_on_a_flag_are_both_told(node):
    job = shell("echo ran")
    for result in run_together((*node(0), *job), (*node(1), "--max-restarts", 2, *job)):
        assert (result.status, result.out) == (1, "")
        assert "on --max-restarts: node 0 has 0, but node 1 has 2" in result.err.splitlines()[-1]


def test_a_node_rank_given_twice_ends_all(node):
    for result in run_together(*((*node(rank, 3), *shell("echo ran")) for rank in (0, 1, 1))):
        assert (result.status, result.out) == (1, "")
        assert "with --node-rank 1; give each" in result.err.splitlines()[-1]


def test_the_master_soon_gives_up_on_a_node_with_another_token(node):
    hasty = ccl_run_after("import ccl.launch.rendezvous as r; r._AFTER_WRONG_TOKEN_S = 0.1")
    with (
        started(
            *hasty, *node(0)[len(CCL_RUN) :], *shell("echo ran"), env={"CCL_TOKEN": "ours"}
        ) as master,
        started(*node(1), *shell("echo ran"), env={"CCL_TOKEN": "theirs"}),
    ):
        result = finish(master)
    assert (result.status, result.out) == (1, "")
    assert "the same CCL_TOKEN" in result.err.splitlines()[-1]


def test_another_token_is_refused_and_harms_nobody(node):
    patient = "--rdzv-conf", "join_timeout=100"
    with started(*node(0), *patient, *shell("echo ran"), env={"CCL_TOKEN": "ours"}) as master:
        stranger = run(*node(1), *shell("echo ran"), env={"CCL_TOKEN": "theirs"})
        assert (stranger.status, stranger.out) == (1, "")
        assert "CCL_TOKEN" in stranger.err and "theirs" not in stranger.err
        assert any("another token was turned away" in line for line in master.stderr)
        assert run(*node(1), *shell("true"), env={"CCL_TOKEN": "ours"}).status == 0
        assert finish(master).status == 0


@pytest.mark.parametrize(
    ("rank", "words"), [(0, "node 1 of 2 did not"), (1, "nothing answered at")]
)
def test_a_missing_node_is_named(node, rank, words):
    result = run(*node(rank), "--rdzv-conf", "join_timeout=0.2", *shell("echo ran"))
    assert (result.status, result.out) == (1, "")
    assert "rank" not in result.err and "init" not in result.err
    last = result.err.splitlines()[-1]
    assert words in last and "join_timeout" in last


def test_a_busy_port_is_refused(node):
    with socket.create_server(("127.0.0.1", node(0)[-1])):
        result = run(*node(0), *shell("echo ran"))
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert "port is in use" in result.err


def test_a_master_with_no_route_is_refused_at_once():
    with Network(1) as network:
        flags = ["--nnodes", 2, "--node-rank", 1, "--master-addr", "10.78.0.1"]
        result = run(*network.hosts[0].command(*CCL_RUN, *flags, *shell("echo ran")))
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert "no route to the root at 10.78.0.1:29500" in result.err
