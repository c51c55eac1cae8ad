"""`ccl replay`: make a recorded job's calls again, on made-up data and without its program."""

import argparse
import collections
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ccl
from ccl import machine, settings
from ccl.bootstrap.address import LOOPBACK
from ccl.comm.membership.init_job import check_config
from ccl.errors import ArgumentError, plain
from ccl.launch.cores import claim_cores
from ccl.tools.arguments import Parser, unset_overrides
from ccl.tools.replay.player import DERIVING, Outcome, Script, play
from ccl.tools.replay.standins import config_from
from ccl.tools.text import counted, duration, wrapped
from ccl.tools.trace import add_trace_options, load
from ccl.tools.trace.reader import Call, Job, Site
from ccl.tools.trace.summary import calls_by_site, first_rows, missing_ranks, nranks_in

_JSON_VERSION = 1
_MOST_PROCESSES = 1024
_OVERRIDDEN = ("transport", "algorithm", "tuner")

_DESCRIPTION = """\
Make a recorded job's calls again, on zeros and back to back, and print the
recorded and the replayed time of each call site. Processes, threads,
communicators, groups and overlap are as recorded.

Recorded times include waiting for late ranks, and a replay has no computing to
wait for. So to compare settings, compare two replays.

All ranks run on this host. Those of different hosts are kept apart with
CCL_HOSTID, so they use the same transports and algorithms, but over loopback.
A call on a stream or in a graph becomes an asynchronous one. The child of a
shrink or a grow is made by an init. A rank that was killed closes instead.
Another library's ufunc becomes a sum.

A recorded mismatch happens again, with the program's own lines in the message,
and a recorded deadlock ends after --timeout. Any failed call makes the exit
status 1."""


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv)
    job, remark = load(arguments)
    report = _report(job, _replay(job, arguments))
    if arguments.json:
        print(json.dumps(report))
    else:
        print(*[wrapped(remark)] * bool(remark), *_render(report), sep="\n")
    return 1 if report["errors"] else 0


def _parser() -> Parser:
    parser = Parser(
        prog="ccl replay",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_trace_options(parser)
    for field in _OVERRIDDEN:
        parser.add_argument(
            f"--{field}", metavar="NAME", help="replaces the recorded one; auto removes it"
        )
    parser.add_argument(
        "--timeout",
        default="30",
        metavar="S",
        help="give up after S seconds without progress (default 30)",
    )
    return parser


def _replay(job: Job, arguments: argparse.Namespace) -> dict[Call, Outcome]:
    if gap := next(missing_ranks(job), None):
        raise ArgumentError(f"the trace has {gap}; put the files of all hosts in one folder")
    if len(job.processes) > _MOST_PROCESSES:
        raise ArgumentError(
            f"the job had {len(job.processes)} processes, and a replay, which runs on one host, "
            f"starts up to {_MOST_PROCESSES}"
        )
    timeout_s = settings.parse_seconds(arguments.timeout, "--timeout")
    overrides = {
        field: None if value.strip().lower() in ("auto", "none") else value
        for field in _OVERRIDDEN
        if (value := getattr(arguments, field)) is not None
    }
    unset_overrides(overrides)
    configs = {
        member: config_from(member.config | overrides, timeout_s)
        for process in job.processes
        for member in process.members.values()
    }
    for config in set(configs.values()):
        check_config(config)
    unique_ids = {
        index: ccl.get_unique_id(LOOPBACK)
        for index, members in enumerate(job.communicators)
        if not any(each.made_by and each.made_by.name in DERIVING for each in members.values())
    }
    scripts = [
        Script(list(p.calls.values()), {m.id: configs[m] for m in p.members.values()}, unique_ids)
        for p in job.processes
    ]
    # The communicator that `spawn` makes is no part of the recording, nor of a new one.
    env = [{"CCL_HOSTID": f"host {p.host!a}", "CCL_TRACE": None} for p in job.processes]
    with claim_cores(len(scripts)) as cores:
        outcomes = ccl.spawn(
            _play_rank,
            len(scripts),
            *(scripts, _new_trace_folder(arguments.folder), cores),
            config=ccl.Config(timeout=math.inf),
            env=env,
        )
    return {
        process.calls[call_id]: outcome
        for process, own in zip(job.processes, outcomes, strict=True)
        for call_id, outcome in own.items()
    }


def _new_trace_folder(source: Path) -> str | None:
    """A replay is traced like any job, but never into the folder that it reads."""
    folder = settings.read("CCL_TRACE")
    is_source = folder and Path(os.path.expanduser(folder)).resolve() == source.resolve()
    return None if is_source else folder


def _play_rank(
    harness: ccl.Communicator,
    scripts: list[Script],
    trace_folder: str | None,
    cores: list[set[int]] | None,
) -> dict[int, Outcome]:
    if trace_folder:
        os.environ["CCL_TRACE"] = trace_folder
    if cores:
        machine.bind_to(cores[harness.rank])
    harness.barrier()
    return play(scripts[harness.rank])


def _report(job: Job, outcomes: dict[Call, Outcome]) -> dict[str, Any]:
    sites = []
    for (site, name), recorded in calls_by_site(job).items():
        if calls := [call for call in recorded if call in outcomes]:
            nranks = nranks_in(calls)
            sites.append(
                {"file": site.file, "line": site.line, "call": name}
                | {"ranks": nranks, "calls": len(calls)}
                | {"recorded_s": sum(c.ended_ns - c.began_ns for c in calls) / 1e9 / nranks}
                | {"replayed_s": sum(outcomes[call].time_s for call in calls) / nranks}
            )
    failed = collections.defaultdict(list)
    for call, (_, error) in outcomes.items():
        if error and not (call.is_refused and error[0] == "ArgumentError"):
            failed[error[0]].append(call)
    errors = [
        {
            "type": kind,
            "message": next(e[1] for call in calls if (e := outcomes[call].error)),
            "was_recorded": any(call.error and call.error[0] == kind for call in calls),
        }
        for kind, calls in failed.items()
    ]
    header = {"version": _JSON_VERSION, "processes": len(job.processes)}
    return header | {"sites": sites, "errors": errors}


def _render(report: dict[str, Any]) -> Iterator[str]:
    sites = report["sites"]
    n_calls = sum(site["calls"] for site in sites)
    yield f"Replayed {counted(n_calls, 'call')} in {counted(report['processes'], 'process')}."
    yield "\nTime by call site, for a mean rank:"
    rows = [
        [
            *(str(Site(site["file"], site["line"])), site["call"]),
            *(f"{site['calls'] / site['ranks']:.0f}", duration(site["recorded_s"])),
            *(duration(site["replayed_s"]), ""),
        ]
        for site in sites
    ]
    yield from first_rows(["site", "call", "calls", "recorded", "replayed", ""], rows, "<<>>>")
    total_s = sum(
        site["replayed_s"] * site["ranks"] / report["processes"]
        for site in sites
        if site["call"] not in ("init", "close")
    )
    yield f"\nReplayed in all, without init and close: {duration(total_s)}"
    for error in report["errors"]:
        yield f"\n{error['type']}, {'as' if error['was_recorded'] else 'not'} in the recording:"
        yield from (wrapped(plain(line), "  ", 6) for line in error["message"].split("\n"))
