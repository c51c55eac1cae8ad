"""How the root's time and memory grow with the number of ranks.

    python benchmarks/root_scale.py [RANKS ...]

Each row starts a fresh `ccl root` on loopback. The clients speak the real protocol under CURVE,
but share this one process, so the wall time includes their work; the root's own is in its column.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import zmq

from ccl.bootstrap import protocol, sockets
from ccl.bootstrap.ids import get_unique_id
from ccl.bootstrap.protocol import Kind
from ccl.bootstrap.unique_id import UniqueId, fields_of, name_of

SILENCE_MS = 120_000


def check_in_all(uid: UniqueId, nranks: int, entry_bytes: int) -> tuple[float, float]:
    """Seconds until the first client has the table, and until the last has."""
    fields, name = fields_of(uid), name_of(uid)
    server_key = zmq.curve_public(sockets.curve_secret(fields.root_key))
    public_key, secret_key = zmq.curve_keypair()
    entries = [os.urandom(entry_bytes) for _ in range(nranks)]
    table = protocol.pack([Kind.TABLE, entries])
    arrivals = []
    with zmq.Context() as context:
        context.set(zmq.MAX_SOCKETS, nranks + 1)
        poller, rank_by_client = zmq.Poller(), {}
        start = time.perf_counter()
        for rank in range(nranks):
            client = context.socket(zmq.DEALER)
            client.linger, client.curve_serverkey = 0, server_key
            client.curve_publickey, client.curve_secretkey = public_key, secret_key
            client.connect(f"tcp://{fields.host}:{fields.port}")
            client.send(protocol.pack([Kind.HELLO]))
            poller.register(client, zmq.POLLIN)
            rank_by_client[client] = rank
        while len(arrivals) < nranks:
            ready = poller.poll(SILENCE_MS)
            if not ready:
                sys.exit(f"only {len(arrivals)} of {nranks} clients got the table")
            for client, _ in ready:
                message, rank = client.recv(), rank_by_client[client]
                if message == table:
                    arrivals.append(time.perf_counter() - start)
                    poller.unregister(client)
                    client.close()
                elif protocol.unpack(message)[0] == Kind.WELCOME:
                    request = [name, False, rank, nranks, ["client", ""], {}, entries[rank]]
                    client.send(protocol.pack([Kind.CHECK_IN, *request]))
                else:
                    sys.exit(f"client {rank} was told {protocol.unpack(message)!r:.300}")
    return arrivals[0], arrivals[-1]


def usage(pid: int) -> tuple[float, float]:
    """A process's CPU seconds so far, and its peak resident MiB."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), int(peak_kib) / 1024


def measure(nranks: int, entry_bytes: int) -> str:
    command = [sys.executable, "-P", "-m", "ccl", "root", "127.0.0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as root:
        try:
            assert root.stdout is not None
            uid = get_unique_id(server=root.stdout.readline().split()[4])
            idle_cpu_s, idle_mib = usage(root.pid)
            first_s, last_s = check_in_all(uid, nranks, entry_bytes)
            cpu_s, peak_mib = usage(root.pid)
        finally:
            root.terminate()
    return (
        f"{nranks:>6} {nranks * entry_bytes / 1024:>10.0f} {first_s:>14.2f} {last_s:>13.2f} "
        f"{cpu_s - idle_cpu_s:>11.2f} {idle_mib:>9.0f} {peak_mib:>9.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="*", default=[256, 512, 1024, 2048, 4096])
    parser.add_argument("--entry-bytes", type=int, default=256, help="size of one table entry")
    arguments = parser.parse_args()
    if not sockets.make_room_for(2 * max(arguments.ranks)):
        sys.exit("each client takes two descriptors; raise `ulimit -Hn`")
    os.environ["CCL_TOKEN"] = os.urandom(16).hex()
    print(" ranks  table KiB  first table s  last table s  root CPU s  idle MiB  peak MiB")
    for nranks in arguments.ranks:
        print(measure(nranks, arguments.entry_bytes), flush=True)


if __name__ == "__main__":
    main()
