"""Hosts whose packets take a set time to arrive: network namespaces, joined by a relay.

The relay needs no netem. It shares the cores with the ranks, and that bounds its bandwidth.
"""

import collections
import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import select
import struct
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.namespaces import Network

INTERFACE = "far0"
MTU_BYTES = 65_000
DEADLINE_S = 600
TUNSETIFF, IFF_TUN, IFF_NO_PI, CLONE_NEWNET = 0x400454CA, 0x1, 0x1000, 0x40000000


def address_of(index):
    return f"10.78.0.{index + 1}"


def enter(path):
    """Move this thread, and those that it starts, into a network namespace."""
    with open(path) as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter {path}")


def run_on_hosts(run_rank, n_hosts, ranks_per_host, delay_s):
    """Call `run_rank(rank)` in forked processes, whose `ccl.get_unique_id()` all agree."""
    if os.geteuid() != 0:
        sys.exit("making network namespaces needs root")
    os.environ.update(
        CCL_COMM_ID=f"{address_of(0)}:29400",
        CCL_TOKEN=os.urandom(16).hex(),
        CCL_SOCKET_IFNAME=INTERFACE,
        GLOO_SOCKET_IFNAME=INTERFACE,
    )
    context = multiprocessing.get_context("fork")
    with Network(n_hosts) as network, contextlib.ExitStack() as processes:
        paths, ready = [f"/run/netns/{host.name}" for host in network.hosts], context.Event()

        def start(function, *args):
            (process := context.Process(target=function, args=args)).start()
            processes.callback(process.join)
            processes.callback(process.kill)
            return process

        def run_on_its_host(rank):
            enter(paths[rank // ranks_per_host])
            run_rank(rank)

        start(run_relay, network.hosts, paths, delay_s, ready)
        if not ready.wait(30):
            sys.exit("the relay did not start")
        ranks = [start(run_on_its_host, rank) for rank in range(n_hosts * ranks_per_host)]
        while running := [process.sentinel for process in ranks if process.is_alive()]:
            if any(process.exitcode for process in ranks) or not wait(running, DEADLINE_S):
                break
    if any(process.exitcode for process in ranks):
        sys.exit("a rank failed")


def run_relay(hosts, paths, delay_s, ready):
    devices = []
    for index, (host, path) in enumerate(zip(hosts, paths, strict=True)):
        enter(path)
        devices.append(os.open("/dev/net/tun", os.O_RDWR))
        request = struct.pack("16sH22x", INTERFACE.encode(), IFF_TUN | IFF_NO_PI)
        fcntl.ioctl(devices[-1], TUNSETIFF, request)
        script = (
            f"address add {address_of(index)}/24 dev {INTERFACE}\n"
            f"link set {INTERFACE} mtu {MTU_BYTES} txqueuelen 10000 up\n"
        )
        host.run("ip", "-batch", "-", input=script, text=True, check=True)
    with contextlib.suppress(PermissionError):  # A wire does not wait for a core.
        os.nice(-20)
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    ready.set()
    in_flight = collections.deque()
    while True:
        wait_s = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for device in select.select(devices, [], [], wait_s)[0]:
            packet = os.read(device, MTU_BYTES)
            if packet[0] >> 4 == 4 and 0 < packet[19] <= len(devices):  # IPv4, to one of ours.
                in_flight.append((time.monotonic() + delay_s, devices[packet[19] - 1], packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            os.write(*in_flight.popleft()[1:])
