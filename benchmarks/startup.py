"""How long a job takes to start. Needs torch, for the comparison.

    python benchmarks/startup.py [--repeats 5]

Launch: from the start of the launcher to the end of the last rank's first all_reduce, for
`ccl run` and for torchrun with Gloo. Init: from the last rank's call of `comm_init_rank` to the
last return. The status is 1 if a target is missed.
"""

import argparse
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ccl

LAUNCH_RANKS, MOST_OF_TORCHRUN = 4, 0.25
INIT_RANKS, MOST_INIT_S = 8, 0.1

CCL_SCRIPT = """
import os, time, ccl, numpy as np
with ccl.init() as comm:
    x = comm.all_reduce(np.ones(1024, np.float32))
    os.write(1, f"done {time.monotonic()} {x[0]}\\n".encode())
"""
GLOO_SCRIPT = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(x := torch.ones(1024))
os.write(1, f"done {time.monotonic()} {x[0]}\\n".encode())
dist.destroy_process_group()
"""
# Fresh processes each time, so that it is their first init. The clock starts after the imports.
INIT_SCRIPT = """
import sys, time, ccl
init, uid, rank = ccl.comm_init_rank, ccl.UniqueId(input()), int(sys.argv[2])
print(flush=True)
input()
arrived = time.monotonic()
with init(int(sys.argv[1]), uid, rank):
    print(arrived, time.monotonic(), flush=True)
    input()
"""


def time_launch(launcher: list[str], script: Path) -> float:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = [f"--nproc-per-node={LAUNCH_RANKS}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    began = time.monotonic()
    job = subprocess.run(
        [sys.executable, "-P", "-m", *launcher, *flags, script],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    ends = re.findall(rf"done (\S+) {LAUNCH_RANKS}\.0\n", job.stdout)
    if job.returncode or len(ends) != LAUNCH_RANKS:
        sys.exit(f"{' '.join(launcher)} failed:\n{job.stdout}{job.stderr}")
    return max(map(float, ends)) - began


def time_init() -> float:
    ranks = [
        subprocess.Popen(
            [sys.executable, "-P", "-c", INIT_SCRIPT, str(INIT_RANKS), str(rank)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(INIT_RANKS)
    ]

    def exchange(line: object) -> list[str]:
        for rank in ranks:
            print(line, file=rank.stdin, flush=True)
        return [rank.stdout.readline() for rank in ranks if rank.stdout]

    exchange(ccl.get_unique_id())
    arrivals, returns = zip(*(map(float, line.split()) for line in exchange("go")), strict=True)
    exchange("close")
    for rank in ranks:
        rank.communicate()
    return max(returns) - max(arrivals)


def report(what: str, times_s: list[float]) -> float:
    median_s = statistics.median(times_s)
    spread = f"{min(times_s) * 1e3:.0f} to {max(times_s) * 1e3:.0f}"
    print(f"{what:<34}{median_s * 1e3:8.0f} ms  ({spread})")
    return median_s


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=5)
    repeats = range(max(1, parser.parse_args().repeats))
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "with_ccl.py"), Path(folder, "with_gloo.py")
        ours.write_text(CCL_SCRIPT)
        theirs.write_text(GLOO_SCRIPT)
        # An installed package has its bytecode; a checkout gets it from this first, untimed run.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        time_launch(["ccl", "run"], ours)
        pairs = [
            (time_launch(["ccl", "run"], ours), time_launch(["torch.distributed.run"], theirs))
            for _ in repeats
        ]
    print(f"median of {len(repeats)} on {len(os.sched_getaffinity(0))} cores")
    ccl_s = report(f"ccl run, {LAUNCH_RANKS} ranks", [pair[0] for pair in pairs])
    torch_s = report(f"torchrun with Gloo, {LAUNCH_RANKS} ranks", [pair[1] for pair in pairs])
    print(f"{'ratio':<34}{ccl_s / torch_s:8.2f}     (target: at most {MOST_OF_TORCHRUN})")
    init_s = report(
        f"init of {INIT_RANKS} ranks (target: {MOST_INIT_S * 1e3:.0f} ms)",
        [time_init() for _ in repeats],
    )
    return int(ccl_s > MOST_OF_TORCHRUN * torch_s or init_s >= MOST_INIT_S)


if __name__ == "__main__":
    sys.exit(main())
