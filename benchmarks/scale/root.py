"""How a real root's time and memory grow with the number of ranks.

    python benchmarks/scale/root.py [RANKS ...]

Each row starts a fresh `ccl root` on loopback. The clients speak the real protocol under CURVE but
are not ranks, so the one that the root names as the first fetches the table, and the rest hang up
once they know where they would get it.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import zmq
from rows import check_in_of

from ccl.bootstrap import protocol, sockets
from ccl.bootstrap.ids import get_unique_id
from ccl.bootstrap.protocol import Kind
from ccl.bootstrap.relay import Route
from ccl.bootstrap.unique_id import fields_of, name_of

SILENCE_MS = 120_000
CLIENTS_PER_PROCESS = 2048


def check_in_all(uid, ranks, nranks):
    fields, name = fields_of(uid), name_of(uid)
    server_key = zmq.curve_public(sockets.curve_secret(fields.root_key))
    public_key, secret_key = zmq.curve_keypair()
    sockets.make_room_for(2 * len(ranks))
    with zmq.Context() as context:
        context.set(zmq.MAX_SOCKETS, len(ranks) + 1)
        clients = [context.socket(zmq.DEALER) for _ in ranks]
        for rank, client in zip(ranks, clients, strict=True):
            client.linger, client.rcvtimeo, client.curve_serverkey = 0, SILENCE_MS, server_key
            client.curve_publickey, client.curve_secretkey = public_key, secret_key
            client.connect(f"tcp://{fields.host}:{fields.port}")
            client.send(protocol.pack([Kind.HELLO]))
            client.recv()
            client.send(check_in_of(name, rank, nranks))
        for client in clients:
            kind, answer = protocol.unpack(client.recv())
            assert kind == Kind.ROUTE, answer
            if (route := Route(*answer)).source is None:
                client.send(protocol.pack([Kind.FETCH]))
                assert len(protocol.unpack(client.recv())[1]) == route.nbytes
            client.close()
    return route.nbytes


def usage(pid):
    """A process's CPU seconds so far, and its peak resident MiB."""
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9, int(peak_kib) / 1024


def measure(nranks):
    """The table's bytes, the seconds in all, and the root's CPU seconds and peak MiB."""
    os.environ["CCL_TOKEN"] = os.urandom(16).hex()
    command = [sys.executable, "-P", "-m", "ccl", "root", "127.0.0.1"]
    blocks = [
        range(nranks)[n : n + CLIENTS_PER_PROCESS] for n in range(0, nranks, CLIENTS_PER_PROCESS)
    ]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as root,
        ProcessPoolExecutor(len(blocks), get_context("spawn")) as pool,
    ):
        try:
            uid = get_unique_id(server=root.stdout.readline().split()[4])
            idle_cpu_s, began = usage(root.pid)[0], time.perf_counter()
            jobs = [pool.submit(check_in_all, uid, block, nranks) for block in blocks]
            (table_bytes,) = {job.result() for job in jobs}
            elapsed_s, (cpu_s, peak_mib) = time.perf_counter() - began, usage(root.pid)
        finally:
            root.terminate()
    return table_bytes, elapsed_s, cpu_s - idle_cpu_s, peak_mib


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="*", default=[1024, 4096, 16384])
    print(" ranks  table KiB  in all, s  root's CPU for each, us  root's peak MiB")
    for nranks in parser.parse_args().ranks:
        table_bytes, elapsed_s, cpu_s, peak_mib = measure(nranks)
        print(
            f"{nranks:>6} {table_bytes / 1024:>10.0f} {elapsed_s:>10.2f} "
            f"{cpu_s / nranks * 1e6:>24.0f} {peak_mib:>16.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
