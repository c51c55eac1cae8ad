"""What a lost rank costs: rounds of kill, shrink and grow, at random moments.

    python benchmarks/recovery.py [--rounds 40] [--ranks 4] [--transport tcp] [--seed 0]

Ranks make all_reduces without a pause, and check every result. In a quarter of the rounds a second
rank is killed during the recovery; the times are those of the other rounds. From a third of the
way on, one process is spared, to show whether descriptors or memory pile up. The status is 1 on a
wrong result, a second membership, a hang, a leak, or a missed target.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import select
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ccl
from ccl import Communicator, comm_init_rank  # Loaded here, so that a forked rank starts at once.

MOST_RECOVERY_S, HANG_S = 0.25, 30.0
MOST_GROWTH_DESCRIPTORS, MOST_GROWTH_BYTES = 4, 8 << 20
LENGTHS = (1024, 1, 70_000, 33)
STEPS_BEFORE_GROW = 2

Event = dict[str, Any]


class Rank:
    """One process, through all the communicators that it is part of."""

    def __init__(self, pipe: int, size: int, config: ccl.Config) -> None:
        self._pipe, self._size, self._config = pipe, size, config
        self._is_member = False  # A newcomer is one once a call has worked.

    def run(self, unique_id: str, rank: int) -> None:
        try:
            comm = comm_init_rank(self._size, ccl.UniqueId(unique_id), rank, self._config)
        except ccl.Error:
            return  # The members will ask for another.
        while True:
            try:
                child = self._work_and_grow(comm)
            except (ccl.RankLostError, ccl.AbortedError, ccl.TransportError):
                if not self._is_member:
                    return
                child = comm.shrink()
            self.tell("child", parent=comm.hash, hash=child.hash)
            with contextlib.suppress(ccl.RankLostError):  # The child will report that too.
                comm.close()
            comm = child

    def tell(self, kind: str, **fields: object) -> None:
        event = {"kind": kind, "pid": os.getpid(), "at": time.monotonic(), **fields}
        os.write(self._pipe, json.dumps(event).encode() + b"\n")

    def _work_and_grow(self, comm: Communicator) -> Communicator:
        for step in itertools.count() if comm.size == self._size else range(STEPS_BEFORE_GROW):
            pattern = np.arange(LENGTHS[step % len(LENGTHS)]) + step
            total = comm.all_reduce(pattern << comm.rank)
            if not np.array_equal(total, pattern * ((1 << comm.size) - 1)):
                raise ValueError(f"wrong result in step {step} of {comm}")
            if step == 0:
                self._is_member = True
                self.tell("shrunk" if comm.size < self._size else "grown", hash=comm.hash)
            if step == len(LENGTHS):
                self.tell("steady", hash=comm.hash, rank=comm.rank)
        unique_id = ccl.get_unique_id() if comm.rank == comm.size - 1 else None
        if unique_id:
            self.tell("wanted", id=str(unique_id), ranks=[*range(comm.size, self._size)])
        return comm.grow(self._size, unique_id)


class Supervisor:
    """Forks and kills. It never uses ccl itself, so it has no threads."""

    def __init__(self, size: int, config: ccl.Config) -> None:
        self.members: list[int] = []
        """The pids of the latest full communicator, by rank."""
        self._size, self._pids = size, set[int]()
        self._children: dict[int, int] = {}
        self._reader, writer = os.pipe()
        self._rank = Rank(writer, size, config)
        self._unread = b""

    def start(self) -> None:
        def first() -> None:
            unique_id = str(ccl.get_unique_id())
            self._rank.tell("wanted", id=unique_id, ranks=[*range(1, self._size)])
            self._rank.run(unique_id, 0)

        self._fork(first)
        self.await_full_size([])

    def kill(self, pid: int) -> float:
        now = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        return now

    def listen(self, duration_s: float) -> list[Event]:
        """Serve the ranks until something comes, for at most so long."""
        if select.select([self._reader], [], [], max(0, duration_s))[0]:
            self._unread += os.read(self._reader, 1 << 16)
        *lines, self._unread = self._unread.split(b"\n")
        events = [json.loads(line) for line in lines]
        for event in events:
            self._serve(event)
        for pid in [pid for pid in self._pids if os.waitpid(pid, os.WNOHANG)[0]]:
            self._pids.remove(pid)
        return events

    def await_full_size(self, events: list[Event], without: frozenset[int] = frozenset()) -> None:
        """Add to `events` until all ranks of a communicator without those pids work steadily."""
        deadline = time.monotonic() + HANG_S
        while time.monotonic() < deadline:
            steady = [e for e in events if e["kind"] == "steady" and e["pid"] not in without]
            latest = {e["rank"]: e["pid"] for e in steady if e["hash"] == steady[-1]["hash"]}
            if len(latest) == self._size:
                self.members = [latest[rank] for rank in range(self._size)]
                return
            events += self.listen(deadline - time.monotonic())
        sys.exit(f"no recovery in {HANG_S:g} s, after {[(e['kind'], e['pid']) for e in events]}")

    def stop(self) -> None:
        for number, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), self._pids):
            os.kill(pid, number)
        for pid in self._pids:
            os.waitpid(pid, 0)

    def _serve(self, event: Event) -> None:
        match event["kind"]:
            case "wanted":
                for rank in event["ranks"]:
                    self._fork(self._rank.run, event["id"], rank)
            case "child" if (
                self._children.setdefault(event["parent"], event["hash"]) != event["hash"]
            ):
                sys.exit(f"communicator {event['parent']:016x} has two successors")
            case "crash":
                sys.exit(f"process {event['pid']} failed")

    def _fork(self, function: Callable[..., None], *args: object) -> None:
        if pid := os.fork():
            self._pids.add(pid)
            return
        try:
            function(*args)
        except BaseException:
            traceback.print_exc()
            self._rank.tell("crash")
        finally:
            os._exit(0)


def play_round(job: Supervisor, dice: random.Random, spared: int | None) -> dict[str, float]:
    """Seconds from the kill to the last rank's first all_reduce, by phase; none for two kills."""
    targets = [pid for pid in job.members if pid != spared]
    victims = dice.sample(targets, 2 if dice.random() < 0.25 and len(job.members) > 2 else 1)
    events: list[Event] = []
    for victim in victims:
        until = time.monotonic() + dice.uniform(0, 0.05)
        while time.monotonic() < until:
            events += job.listen(until - time.monotonic())
        killed_at = job.kill(victim)
    job.await_full_size(events, without=frozenset(victims))
    return {
        phase: max(event["at"] for event in events if event["kind"] == phase) - killed_at
        for phase in ("shrunk", "grown")
        if len(victims) == 1
    }


def footprint(pid: int) -> tuple[int, int]:
    """Open descriptors, and resident bytes that are the process's own."""
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    return len(os.listdir(f"/proc/{pid}/fd")), int(status["RssAnon"].split()[0]) << 10


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--ranks", type=int, default=4, choices=range(2, 33), metavar="2..32")
    parser.add_argument("--transport")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.rounds < 10:
        parser.error(f"--rounds {args.rounds}: expected 10 or more")
    job = Supervisor(args.ranks, ccl.Config(transport=args.transport))
    dice, spared, times, footprints = random.Random(args.seed), None, [], []
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(job.stop)
        job.start()
        for number in range(args.rounds):
            spared = job.members[-1] if number == args.rounds // 3 else spared
            times.append(play_round(job, dice, spared))
            footprints += [footprint(spared)] if spared else []

    n_cores, n_double = len(os.sched_getaffinity(0)), times.count({})
    print(f"{args.rounds} rounds ({n_double} with two kills), {args.ranks} ranks, {n_cores} cores")
    print(f"{'kill to first all_reduce, ms':<32}{'median':>8}{'90%':>8}{'worst':>8}")
    sorted_s = {p: sorted(each[p] for each in times if each) for p in ("shrunk", "grown")}
    for phase, label in [("shrunk", "of the survivors"), ("grown", "with a forked newcomer")]:
        figures_s = [sorted_s[phase][int(q * (len(sorted_s[phase]) - 1))] for q in (0.5, 0.9, 1)]
        print(f"  {label:<30}" + "".join(f"{1e3 * s:8.0f}" for s in figures_s))
    print(f"target for the survivors: {1e3 * MOST_RECOVERY_S:.0f} ms")
    quarter = max(1, len(footprints) // 4)
    early, late = (
        np.median(footprints[part], 0) for part in np.s_[quarter : 2 * quarter, -quarter:]
    )
    print(
        f"the spared process, in the second and last quarters of {len(footprints)} rounds: "
        f"{early[0]:.0f} and {late[0]:.0f} descriptors, "
        f"{early[1] / 2**20:.1f} and {late[1] / 2**20:.1f} MiB"
    )
    leaks = (late - early > (MOST_GROWTH_DESCRIPTORS, MOST_GROWTH_BYTES)).any()
    return int(leaks or statistics.median(sorted_s["shrunk"]) >= MOST_RECOVERY_S)


if __name__ == "__main__":
    sys.exit(main())
