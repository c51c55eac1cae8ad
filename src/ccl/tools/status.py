"""`ccl status`: what the ranks of this user's running jobs are doing, stuck or not."""

import argparse
import collections
import json
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ccl import machine, settings
from ccl.bootstrap.control import query_local_processes
from ccl.errors import name_ranks, plain
from ccl.tools.arguments import Parser
from ccl.tools.text import counted, duration, table, wrapped

Entry: TypeAlias = dict[str, Any]

_JSON_VERSION = 1
_STUCK_AFTER_S = 1.0  # Shorter waits are part of any healthy job.
_SILENT_STATES = ("stopped", "no answer")

_DESCRIPTION = """\
Show what the ranks of your running jobs are doing, even if they are stuck.

Jobs need no set-up for this. Ranks answer only their own user on their own
host, so run it on each host of a job. Once a wait has lasted a second, the
ranks that hold it up are marked with *."""

_EPILOG = """\
states of a rank:
  waiting       in a call that makes no progress; `for` says for how long
  in a call     in a call that does make progress
  outside       in no call: it computes, sleeps or waits for something else
  elsewhere     waiting in another communicator
  stopped       stopped by a signal or a debugger
  no answer     frozen, or holding the GIL for all of --timeout
  initializing, failed, closed
                its communicator is in that state"""


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="ccl status",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--pid",
        type=int,
        nargs="+",
        action="extend",
        help="ask only these processes and their descendants, such as a launcher's ranks",
    )
    parser.add_argument(
        "--timeout", default="2", metavar="S", help="seconds to wait for answers (default 2)"
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON, with whole paths, instead of tables"
    )
    arguments = parser.parse_args(argv)
    timeout_s = settings.parse_seconds(arguments.timeout, "--timeout")
    status = survey(timeout_s, arguments.pid and _with_descendants(arguments.pid))
    if arguments.json:
        print(json.dumps(status))
    elif status["communicators"] or status["other_processes"]:
        print("\n".join(_render(status)).lstrip("\n"))
    else:
        where = "under --pid; leave that out to see all" if arguments.pid else "on this host"
        print(f"No running job of yours was found {where}.")
    return 0


def survey(timeout_s: float, pids: Collection[int] | None) -> Entry:
    """Every communicator that has a rank here, and the processes that showed none."""
    answers = query_local_processes(timeout_s, pids)
    silent = {answer.pid for answer in answers if answer.mailboxes is None}
    reports: list[Entry] = [report | {"pid": pid} for pid, own in answers for report in own or ()]
    waiting_in = {r["pid"]: r["name"] or r["hash"] for r in reports if r["waiting_s"] is not None}
    by_communicator = collections.defaultdict(list)
    for report in reports:
        by_communicator[report["hash"]].append(report)
    communicators = [_communicator(own, silent, waiting_in) for own in by_communicator.values()]
    placed = {rank["pid"] for each in communicators for rank in each["ranks"]}
    others = [
        {"pid": pid, "program": _program(pid), "state": _silence(pid) if own is None else "idle"}
        for pid, own in answers
        if pid not in placed
    ]
    return {"version": _JSON_VERSION, "communicators": communicators, "other_processes": others}


def _communicator(reports: list[Entry], silent: set[int], waiting_in: dict[int, str]) -> Entry:
    first = reports[0]
    ranks = [_rank(report, waiting_in.get(report["pid"])) for report in reports]
    unknown: Entry = dict.fromkeys(ranks[0]) | {"waits_for": []}
    ranks += [
        unknown | {"rank": rank, "pid": pid, "state": _silence(pid)}
        for rank, pid in first["local_pids"]
        if pid in silent
    ]
    odd_ranks = _odd_ones_out(ranks)
    return {
        **{key: first[key] for key in ("hash", "name", "size")},
        "program": _program(first["pid"]),
        "ranks": sorted(ranks, key=lambda rank: rank["rank"]),
        "odd_ranks": odd_ranks,
    }


def _rank(report: Entry, waits_in: str | None) -> Entry:
    if report["state"] != "ready":
        state = report["state"]
    elif report["waiting_s"] is not None:
        state = "waiting"
    else:
        state = "in a call" if report["in_call"] else "elsewhere" if waits_in else "outside"
    keys = ("rank", "pid", "n_collectives", "last_call", "waiting_s", "waits_for", "error")
    return {key: report[key] for key in keys} | {
        "state": state,
        "position": report["position"] or None,
        "waits_in": waits_in if state == "elsewhere" else None,
    }


def _odd_ones_out(ranks: list[Entry]) -> list[int]:
    """Those whom stuck ranks wait for, and who do not wait here themselves."""
    stuck = [rank for rank in ranks if (rank["waiting_s"] or 0) >= _STUCK_AFTER_S]
    if not stuck:
        return []
    awaited = {peer for rank in stuck for peer in rank["waits_for"]}
    furthest = max(rank["n_collectives"] for rank in stuck)
    others = [rank for rank in ranks if rank["state"] != "waiting"]
    absent = [
        rank["rank"]
        for rank in others
        if rank["state"] in _SILENT_STATES
        or rank["rank"] in awaited
        or rank["n_collectives"] < furthest
    ]
    if absent or len(stuck) < len(ranks):
        return sorted(absent)
    # All wait, so it is a deadlock, or the cause is on another host. Do most agree on their place?
    usual, n_usual = collections.Counter(rank["n_collectives"] for rank in stuck).most_common(1)[0]
    deviants = [rank["rank"] for rank in stuck if rank["n_collectives"] != usual]
    return sorted(deviants) if 2 * n_usual > len(stuck) else []


def _render(status: Entry) -> Iterator[str]:
    for each in status["communicators"]:
        name = f" {each['name']!r}" if each["name"] else ""
        size = counted(each["size"], "rank")
        yield "\n" + wrapped(plain(f"{each['program']}: communicator {each['hash']}{name}, {size}"))
        rows = [
            [
                f"{'*' if rank['rank'] in each['odd_ranks'] else ' '} {rank['rank']:4}",
                *(str(rank["pid"]), rank["state"]),
                "" if rank["waiting_s"] is None else duration(rank["waiting_s"]),
                _last_call(rank),
            ]
            for rank in each["ranks"]
        ]
        yield table([["  rank", "pid", "state", "for", "last call"], *rows], ">><>")
        yield from _remarks(each)
    if status["other_processes"]:
        yield "\nProcesses with no communicator to show (idle: in init, or between two):"
        rows = [[str(p["pid"]), p["state"], plain(p["program"])] for p in status["other_processes"]]
        yield table([["pid", "state", "program"], *rows], "><")


def _last_call(rank: Entry) -> str:
    if rank["state"] in _SILENT_STATES:
        return ""
    head, at, site = (rank["last_call"] or "init").partition(", at ")
    path, colon, rest = site.partition(":")
    return plain(head + at + os.path.basename(path) + colon + rest)


def _remarks(communicator: Entry) -> Iterator[str]:
    ranks = communicator["ranks"]
    for rank in ranks:
        if rank["rank"] in communicator["odd_ranks"]:
            yield wrapped(plain(f"rank {rank['rank']} is the odd one out: {_reason(rank)}."), "* ")
    if unseen := set(range(communicator["size"])) - {rank["rank"] for rank in ranks}:
        awaited = unseen & {peer for rank in ranks for peer in rank["waits_for"]}
        remark = f"Not seen here: {name_ranks(unseen)} (ended, or on another host)."
        yield wrapped(remark + (f" Ranks here wait for {name_ranks(awaited)}." if awaited else ""))
    if error := next((rank["error"] for rank in ranks if rank["error"]), None):
        yield from (wrapped(plain(line), "", 4) for line in f"Failed: {error}".split("\n"))


def _reason(rank: Entry) -> str:
    position = f"; it is now {rank['position']}" if rank["position"] else ""
    return {
        "outside": f"it is outside any call, while others wait for it{position}",
        "elsewhere": f"it waits in communicator {rank['waits_in']}",
        "stopped": f"it is stopped; `kill -CONT {rank['pid']}` resumes it",
        "no answer": "it does not answer, so it is frozen or holds the GIL",
        "waiting": "it waits in another call than the rest",
    }.get(rank["state"], "others wait for it")


def _proc(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def _silence(pid: int) -> str:
    stat = machine.process_stat(pid)
    return "stopped" if stat and stat.state in "Tt" else "no answer"


def _program(pid: int) -> str:
    """The script or module alone, since arguments may hold secrets."""
    words = _proc(pid, "cmdline").split("\0")
    for word in words[1:]:
        if word == "-c":
            break
        if word and not word.startswith("-"):
            if word.endswith(".py") or "-m" in words[: words.index(word)]:
                return os.path.basename(word)
            break
    return _proc(pid, "comm").strip() or "?"


def _with_descendants(pids: Collection[int]) -> set[int]:
    real_pids = [pid for pid in pids if pid > 0]  # All processes descend from 0.
    return set(machine.with_descendants(real_pids, machine.process_table()))
