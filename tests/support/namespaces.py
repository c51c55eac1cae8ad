"""Hosts for tests: network namespaces on a bridge, which no packet leaves.

with Network(2) as network:
    subprocess.Popen(network.hosts[0].command(sys.executable, "job.py", network.hosts[0].ip))
    network.silence(network.hosts[1])
"""

import contextlib
import os
import shutil
import subprocess

import pytest

_SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
_IP = shutil.which("ip", path=_SEARCH_PATH)
_NFT = shutil.which("nft", path=_SEARCH_PATH)
INTERFACE = "eth0"


def need_nftables():
    """A test whose ranks drop packets calls this first: a skip inside a rank is a failure."""
    if not _NFT:
        pytest.skip("dropping packets needs nftables")


def _run(*command, script=None):
    result = subprocess.run(command, input=script, text=True, capture_output=True, timeout=30)
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)}: {result.stderr.strip()}")


def _batch(namespace, *lines):
    _run(_IP, "-n", namespace, "-batch", "-", script="\n".join(lines))


class Host:
    """One namespace, with `lo` and `eth0`. Packets are dropped on arrival, unseen by the sender."""

    def __init__(self, name, number):
        self.name = name
        self.ip = f"10.77.0.{number}"
        self.ipv6 = f"fd77::{number:x}"

    def command(self, *command):
        """`command`, changed to run on this host. It keeps the pid that Popen reports."""
        return [_IP, "netns", "exec", self.name, *map(str, command)]

    def run(self, *command, **options):
        return subprocess.run(self.command(*command), **options)

    def drop_incoming(self, match=""):
        """Drop what arrives on eth0 and fits the nftables expression `match`."""
        need_nftables()
        script = (
            "add table inet faults\n"
            "add chain inet faults input { type filter hook input priority 0; }\n"
            f"add rule inet faults input iifname {INTERFACE} {match} drop\n"
        )
        _run(*self.command(_NFT, "-f", "-"), script=script)

    def lose_packets(self, percent=2):
        self.drop_incoming(f"numgen random mod 100 < {percent}")

    def heal(self):
        if _NFT:
            _run(*self.command(_NFT, "flush", "ruleset"))


class Network:
    """`hosts` that can all reach each other. Entering skips the test if they cannot be made.

    The bridge has a namespace of its own, so the machine's network is never touched. End the
    processes that you started on the hosts before leaving.
    """

    def __init__(self, n_hosts):
        self._switch = f"ccl-test-{os.getpid()}-{os.urandom(3).hex()}"
        self.hosts = [Host(f"{self._switch}-{index}", index + 1) for index in range(n_hosts)]

    def __enter__(self):
        if os.geteuid() != 0 or not _IP:
            pytest.skip("network namespaces need root and the ip command")
        with contextlib.ExitStack() as cleanup:
            try:
                self._add_namespace(self._switch, cleanup)
                _batch(self._switch, "link add bridge0 type bridge", "link set bridge0 up")
            except RuntimeError as error:
                pytest.skip(f"cannot make network namespaces here: {error}")
            for index, host in enumerate(self.hosts):
                self._add_namespace(host.name, cleanup)
                self._plug_in(host, f"port{index}")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    def partition(self, *groups):
        """Let no packet pass between hosts of different groups."""
        for group in groups:
            strangers = [host for other in groups if other is not group for host in other]
            for host in group if strangers else ():
                host.drop_incoming(f"ip saddr {{ {', '.join(h.ip for h in strangers)} }}")
                host.drop_incoming(f"ip6 saddr {{ {', '.join(h.ipv6 for h in strangers)} }}")

    def silence(self, host):
        """Cut `host` off from all the others, in both directions."""
        self.partition([host], [other for other in self.hosts if other is not host])

    def lose_packets(self, percent=2):
        for host in self.hosts:
            host.lose_packets(percent)

    def heal(self):
        for host in self.hosts:
            host.heal()

    @staticmethod
    def _add_namespace(name, cleanup):
        _run(_IP, "netns", "add", name)
        cleanup.callback(_run, _IP, "netns", "delete", name)

    def _plug_in(self, host, port):
        _batch(
            self._switch,
            f"link add {port} type veth peer name {INTERFACE} netns {host.name}",
            f"link set {port} master bridge0 up",
        )
        has_ipv6 = os.path.exists("/proc/net/if_inet6")
        _batch(
            host.name,
            "link set lo up",
            f"address add {host.ip}/24 dev {INTERFACE}",
            *[f"address add {host.ipv6}/64 dev {INTERFACE} nodad"] * has_ipv6,
            f"link set {INTERFACE} up",
        )
