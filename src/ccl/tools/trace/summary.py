"""A job's trace in figures: as plain data, and that as text."""

import collections
import time
from collections.abc import Iterator
from typing import Any, TypeAlias

from ccl.errors import name_ranks, plain_line
from ccl.tools.text import counted, duration, table, wrapped
from ccl.tools.trace.analysis import absences, blame, find_waits, match_collectives
from ccl.tools.trace.reader import Call, Job, Site

Summary: TypeAlias = dict[str, Any]

_JSON_VERSION = 1
_MOST_ROWS = 15
_MOST_PROBLEMS = 8
# A rank stands out if it causes this much of all waiting, and that matters to the job.
_STRAGGLER_SHARE_OF_WAITS = 2 / 3
_STRAGGLER_SHARE_OF_JOB = 0.02


def calls_by_site(job: Job) -> dict[tuple[Site, str], list[Call]]:
    """The costliest first. The init of a child is part of the call that made it."""
    by_site = collections.defaultdict(list)
    for call in job.calls():
        if not (call.name == "init" and call.member.made_by):
            by_site[call.site, call.name].append(call)
    return dict(sorted(by_site.items(), key=lambda item: -_total_s(item[1])))


def nranks_in(calls: list[Call]) -> int:
    return len({call.member.who for call in calls})


def summarise(job: Job) -> Summary:
    """For a job whose clocks have been aligned."""
    waits = find_waits(job)
    waited_ns: collections.Counter[object] = collections.Counter()
    for who, own in waits.items():
        for wait in own:
            for key in who, (wait.call.site, wait.call.name):
                waited_ns[key] += wait.ended_ns - wait.began_ns
    caused_ns: dict[str, collections.Counter[Site]] = collections.defaultdict(collections.Counter)
    for late, nanoseconds in blame(waits):
        caused_ns[late.member.who][late.site] += nanoseconds

    sites = [
        {
            "file": site.file,
            "line": site.line,
            "call": name,
            "ranks": (nranks := nranks_in(calls)),
            "calls": len(calls),
            "time_s": _total_s(calls) / nranks,
            "waited_s": waited_ns[site, name] / 1e9 / nranks,
            "algorithms": sorted({c.algorithm.partition(",")[0] for c in calls if c.algorithm}),
        }
        for (site, name), calls in calls_by_site(job).items()
    ]
    ranks: list[dict[str, Any]] = [
        {
            "name": who,
            "pid": process.pid,
            "hostname": process.hostname,
            "waited_s": waited_ns[who] / 1e9,
            "caused_s": caused_ns[who].total() / 1e9,
            "latest_to": next((str(site) for site, _ in caused_ns[who].most_common(1)), None),
        }
        for process in job.processes
        for who in dict.fromkeys(member.who for member in process.members.values())
    ]
    first, elapsed_s = job.processes[0], max(call.ended_ns for call in job.calls()) / 1e9
    worst = max(ranks, key=lambda rank: rank["caused_s"])
    bar_s = max(
        _STRAGGLER_SHARE_OF_WAITS * sum(rank["caused_s"] for rank in ranks),
        _STRAGGLER_SHARE_OF_JOB * elapsed_s,
    )
    began_ns = min(member.made_ns for member in first.members.values()) + first.wall_offset_ns
    return {
        "version": _JSON_VERSION,
        "start_time": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(began_ns / 1e9)),
        "elapsed_s": elapsed_s,
        "hosts": len({process.host for process in job.processes}),
        "communicators": len(job.communicators),
        "sites": sites,
        "ranks": ranks,
        "straggler": worst["name"] if worst["caused_s"] > bar_s else None,
        "problems": list(_problems(job)),
    }


def render(summary: Summary) -> Iterator[str]:
    sites, ranks = summary["sites"], summary["ranks"]
    yield wrapped(
        f"{counted(len(ranks), 'rank')} on {counted(summary['hosts'], 'host')}, "
        f"{counted(summary['communicators'], 'communicator')}, "
        f"{counted(sum(site['calls'] for site in sites), 'call')} in "
        f"{duration(summary['elapsed_s'])}, from {summary['start_time']}"
    )
    yield "\nTime by call site, for a mean rank:"
    rows = [
        [
            *(str(Site(site["file"], site["line"])), site["call"]),
            *(f"{site['calls'] / site['ranks']:.0f}", duration(site["time_s"])),
            duration(site["time_s"] * site["ranks"] / site["calls"]),
            f"{site['waited_s'] / site['time_s']:.0%}" if site["waited_s"] else "-",
            plain_line(", ".join(site["algorithms"])),
        ]
        for site in sites
    ]
    titles = ["site", "call", "calls", "total", "each", "waiting", "algorithm"]
    yield from first_rows(titles, rows, "<<>>>>")
    if len(ranks) > 1:
        yield "\nWho waits for whom:"
        worst_first = sorted(ranks, key=lambda rank: -rank["caused_s"])
        rows = [
            [
                *(rank["name"], duration(rank["caused_s"]), duration(rank["waited_s"])),
                f"pid {rank['pid']} on {plain_line(rank['hostname'])}",
            ]
            for rank in worst_first
        ]
        yield from first_rows(["", "kept others", "waited", "process"], rows, "<>>")
        worst = worst_first[0]
        if summary["straggler"]:
            verdict = f"The others wait for {worst['name']}, most of all at {worst['latest_to']}."
            yield "\n" + wrapped(verdict)
        elif not summary["problems"]:  # Else the times may lack the very wait that matters.
            yield "\nNo rank stands out as slow."
    if problems := summary["problems"]:
        yield "\nProblems:"
        for problem in problems[:_MOST_PROBLEMS]:
            first_line, *others = problem.split("\n")
            yield wrapped(plain_line(first_line), "- ")
            yield from (wrapped(plain_line(line.strip()), "    ") for line in others)
        if len(problems) > _MOST_PROBLEMS:
            yield f"and {len(problems) - _MOST_PROBLEMS} more, which --json gives"


def first_rows(titles: list[str], rows: list[list[str]], alignments: str) -> Iterator[str]:
    yield table([titles, *rows[:_MOST_ROWS]], alignments)
    if len(rows) > _MOST_ROWS:
        yield f"and {len(rows) - _MOST_ROWS} more, which --json gives"


def missing_ranks(job: Job) -> Iterator[str]:
    for members in job.communicators:
        any_member = next(iter(members.values()))
        if missing := set(range(any_member.size)) - members.keys():
            name = plain_line(any_member.hash)
            yield f"no record of {name_ranks(missing)} of communicator {name}"


def _total_s(calls: list[Call]) -> float:
    return sum(call.ended_ns - call.began_ns for call in calls) / 1e9


def _problems(job: Job) -> Iterator[str]:
    """Ranks that stopped short come first, as they are the likely cause of the others' errors."""
    missed: dict[str, Call] = {}
    for calls in match_collectives(job):
        for call in absences(job, calls):
            missed.setdefault(call.member.who, call)
    for who, call in missed.items():
        yield f"{who} never came to the {call.name} that others waited in at {call.site}"
    failures: dict[tuple[str, str], Call] = {}
    for process in job.processes:
        calls = list(process.calls.values())
        for call in calls:
            if call.error:
                failures.setdefault(call.error, call)
        if unfinished := [call for call in calls if call.ended_line is None]:
            call = unfinished[0]
            yield (
                f"{call.member.who} never finished {call.name} at {call.site}, whose time counts "
                "only up to the job's last record"
            )
        if process.is_cut_off:
            yield f"{process.path.name} is cut off inside a record, and was read up to there"
    yield from missing_ranks(job)
    for (kind, message), call in sorted(failures.items(), key=lambda item: item[1].ended_ns):
        yield f"{call.member.who}, {call.name} at {call.site}: {kind}: {message}"
