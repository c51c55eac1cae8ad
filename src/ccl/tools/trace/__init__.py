"""`ccl trace`: where a recorded job's time went, and a timeline of it."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from ccl.errors import plain
from ccl.tools.arguments import Parser, check_writable
from ccl.tools.text import wrapped
from ccl.tools.trace import summary, timeline
from ccl.tools.trace.analysis import align_clocks
from ccl.tools.trace.reader import Job, choose_job, read_jobs

_DESCRIPTION = """\
Summarise a job that CCL_TRACE recorded: the time of each call site, who waited
for whom, and at the bottom any errors and calls that never ended.

Waiting is the time in a call before the last rank came to it. A rank that is
late because it waits for another passes the blame on. Ranks are numbered as in
the job's largest communicator. Calls that overlap, as asynchronous and grouped
ones do, each count in full towards the total. Long tables are cut short,
and --json gives all rows.

For a job on several hosts, put all their files in one folder. Their clocks are
aligned, drift included, by the calls that all ranks leave together, so the
error is about one network latency."""


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="ccl trace",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_trace_options(parser)
    parser.add_argument(
        "-o",
        "--timeline",
        type=Path,
        metavar="FILE",
        help="write a timeline for ui.perfetto.dev, with a slice for each call and its arguments, "
        "and an arrow for each message",
    )
    arguments = parser.parse_args(argv)
    if arguments.timeline:
        check_writable(arguments.timeline, "--timeline")
    job, remark = load(arguments)
    figures = summary.summarise(job)
    if arguments.timeline:
        timeline.write(job, arguments.timeline)
    if arguments.json:
        print(json.dumps(figures))
        return 0
    if remark:
        print(wrapped(remark))
    print(*summary.render(figures), "", sep="\n")
    if arguments.timeline:
        print(wrapped(f"Open {plain(arguments.timeline)} at https://ui.perfetto.dev."))
    else:
        print("For a timeline, add -o timeline.json.")
    return 0


def add_trace_options(parser: Parser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder that CCL_TRACE named")
    parser.add_argument(
        "--job",
        type=int,
        metavar="N",
        help="if the folder has several jobs, take the Nth (default: last)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def load(arguments: argparse.Namespace) -> tuple[Job, str]:
    """The job that the options of `add_trace_options` name, and perhaps a remark on the choice."""
    job, remark = choose_job(read_jobs(arguments.folder), arguments.job)
    align_clocks(job)
    return job, remark
