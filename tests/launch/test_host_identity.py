"""Ranks share a host if they can connect, whatever their kernels say."""

import sys

import pytest

from support.launching import run_together, unused_port
from support.namespaces import Network

JOB = """
import os, sys, ccl, ccl.machine
os.environ["RANK"], identity = sys.argv[1:]
ccl.machine.kernel_id = lambda: identity
ccl.machine.namespace_id = lambda kind: identity
with ccl.init() as comm:
    print(comm.all_reduce(comm.rank + 1), comm.local_size, comm.transport_to(1 - comm.rank))
"""
PYTHON = sys.executable, "-P", "-c", JOB


@pytest.mark.parametrize("host_ids", [("", ""), ("a", "b")])
def test_machines_cloned_from_one_snapshot(host_ids):
    with Network(2) as network:
        env = {"WORLD_SIZE": "2", "CCL_COMM_ID": f"{network.hosts[0].ip}:7000"}
        commands = [
            host.command("env", f"CCL_HOSTID={host_id}", *PYTHON, rank, "clone")
            for rank, (host, host_id) in enumerate(zip(network.hosts, host_ids, strict=True))
        ]
        results = run_together(*commands, env=env)
    assert [result.out for result in results] == ["3 1 tcp\n"] * 2, results


def test_a_sandbox_that_gives_each_process_another_identity():
    env = {"WORLD_SIZE": "2", "CCL_COMM_ID": f"127.0.0.1:{unused_port()}"}
    results = run_together((*PYTHON, 0, "one"), (*PYTHON, 1, "other"), env=env)
    assert [result.out for result in results] == ["3 2 shm\n"] * 2, results


def test_one_host_whose_ranks_take_different_routes():
    at_root = "ip address add 10.78.0.1/24 dev eth0; ip address add 10.99.0.1/32 dev lo"
    multipath = """
        ip address add 10.78.0.2/24 dev eth0
        echo 1 >/proc/sys/net/ipv4/fib_multipath_hash_policy
        ip route add 10.99.0.1 nexthop via 10.77.0.1 nexthop via 10.78.0.1
    """
    job = *PYTHON[:-1], "import ccl; c = ccl.init(); print(c.local_size); c.barrier()"
    with Network(2) as network:
        root, other = network.hosts
        if (
            root.run("sh", "-ec", at_root).returncode
            or other.run("sh", "-ec", multipath).returncode
        ):
            pytest.skip("cannot make a multipath route here")
        hosts = [root, *[other] * 5]
        results = run_together(
            *(host.command("env", f"RANK={rank}", *job) for rank, host in enumerate(hosts)),
            env={"WORLD_SIZE": "6", "CCL_COMM_ID": "10.99.0.1:7000"},
        )
    assert [result.out for result in results] == ["1\n"] + ["5\n"] * 5, results
