"""A job as a timeline in the Trace Event Format, which Perfetto and chrome://tracing open."""

import collections
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ccl.tools.arguments import cannot
from ccl.tools.trace.analysis import match_messages
from ccl.tools.trace.reader import Call, Job

Event = dict[str, Any]


def write(job: Job, path: Path) -> None:
    """For a job whose clocks have been aligned."""
    try:
        with path.open("w", encoding="ascii") as file:
            file.write('{"displayTimeUnit": "ns", "traceEvents": [')
            for index, event in enumerate(_events(job)):
                file.write(f"{',' if index else ''}\n{json.dumps(event)}")
            file.write("\n]}\n")
    except OSError as error:
        raise cannot("write", path, error) from None


def _events(job: Job) -> Iterator[Event]:
    places: dict[Call, Event] = {}
    track_ids = itertools.count(1)  # Viewers take these for thread ids, unique across processes.
    for process in job.processes:
        by_rank = collections.defaultdict(list)
        for call in process.calls.values():
            if not (call.name == "init" and call.member.made_by and call.mode == "blocking"):
                by_rank[call.member.who].append(call)
        for who, calls in by_rank.items():
            pid = next(track_ids)
            title = f"{who} (pid {process.pid} on {process.hostname})"
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
            yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
            for name, track in _tracks(calls):
                place = {"pid": pid, "tid": next(track_ids)}
                yield {"ph": "M", "name": "thread_name", **place, "args": {"name": name}}
                for call in track:
                    places[call] = place
                    yield _slice(call) | place
    for number, (send, receive) in enumerate(match_messages(job)):
        yield from _arrow(number, send, receive, places)


def _arrow(number: int, send: Call, receive: Call, places: dict[Call, Event]) -> Iterator[Event]:
    """Its ends belong to the innermost slices around them.

    Perfetto draws it from whichever of those began first. So a receive that was posted before its
    send gets a slice of no length at its end, for the arrow to point at.
    """
    arrived_ns = max(receive.began_ns, receive.ended_ns - 1)
    if arrived_ns <= send.began_ns:
        return
    arrow = {"name": "message", "cat": "message", "id": number}
    arrival = places[receive] | {"ts": arrived_ns / 1e3}
    if receive.began_ns <= send.began_ns:
        yield arrival | {"ph": "X", "name": f"from {send.member.who}", "cat": "message", "dur": 0}
    yield arrow | places[send] | {"ph": "s", "ts": send.began_ns / 1e3}
    yield arrow | arrival | {"ph": "f", "bp": "e"}


def _tracks(calls: list[Call]) -> Iterator[tuple[str, list[Call]]]:
    """Slices on one track may not cross, so calls that are in flight together get one each."""
    threads = list(dict.fromkeys(call.thread for call in calls if call.mode == "blocking"))
    tracks: dict[str, list[list[Call]]] = collections.defaultdict(list)
    for call in sorted(calls, key=lambda call: (call.mode != "blocking", call.began_ns)):
        name = f"thread {threads.index(call.thread)}" if call.mode == "blocking" else "in flight"
        free = next((each for each in tracks[name] if each[-1].ended_ns < call.began_ns), None)
        if free:
            free.append(call)
        else:
            tracks[name].append([call])
    return ((name, track) for name, each in tracks.items() for track in each)


def _slice(call: Call) -> Event:
    member = call.member
    details = {
        "site": call.site.file and f"{call.site.file}:{call.site.line}",
        "communicator": member.config.get("name") or member.hash,
        "rank": f"{member.rank} of {member.size}",
        "mode": call.mode,
        "algorithm": call.algorithm,
        "tensor": call.tensor,
        "error": call.error and ": ".join(call.error),
        "unfinished": call.ended_line is None,
    }
    return {
        "ph": "X",
        "name": call.name,
        "cat": "ccl",
        "ts": call.began_ns / 1e3,
        "dur": (call.ended_ns - call.began_ns) / 1e3,
        "args": call.arguments | {key: value for key, value in details.items() if value},
    }
