"""What follows from a job's calls: one clock for all ranks, and who waited for whom."""

import bisect
import collections
import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ccl.comm.trace.recorder import COLLECTIVES, MESSAGES
from ccl.tools.trace.reader import Call, Job

# No rank finishes one of these before all have begun it, so all finish at nearly one moment.
_SYNCHRONISING = {"init", "barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"}
_DRIFT_AFTER_NS = 10e9  # Over less time, noise hides the drift between two clocks.
_LONGEST_CHAIN = 16


class Wait(NamedTuple):
    """A time in which a rank was in a call that another had not yet come to."""

    began_ns: int
    ended_ns: int
    call: Call
    awaited: Call


def match_collectives(job: Job) -> list[list[Call]]:
    """The calls that met, since each was its rank's nth on one communicator."""
    n_seen: collections.Counter[object] = collections.Counter()
    meetings = collections.defaultdict(list)
    for call in job.calls():
        if call.name in (*COLLECTIVES, "init", "split", "grow") and call.was_made:
            n_seen[call.member] += 1
            meetings[call.member.communicator, n_seen[call.member]].append(call)
    return list(meetings.values())


def absences(job: Job, calls: list[Call]) -> list[Call]:
    """If a collective hung: the calls that others never began, as if begun at its very end."""
    if all(c.ended_line and (c.error or ("",))[0] != "WaitTimeoutError" for c in calls):
        return []
    present, ended_ns = {call.member for call in calls}, max(call.ended_ns for call in calls)
    return [
        dataclasses.replace(calls[0], member=member, began_ns=ended_ns)
        for member in job.communicators[calls[0].member.communicator].values()
        if member not in present
    ]


def match_messages(job: Job) -> Iterator[tuple[Call, Call]]:
    """Each send with its receive."""
    sends, receives = collections.defaultdict(list), collections.defaultdict(list)
    for call in job.calls():
        if call.name in MESSAGES and call.name != "probe" and call.was_made and not call.is_refused:
            arguments, scope, rank = call.arguments, call.member.communicator, call.member.rank
            tag = arguments.get("tag", 0)
            found_tag = arguments.get("recv_tag", tag) if call.found_tag is None else call.found_tag
            sender = arguments.get("src") if call.sender is None else call.sender
            sends[scope, str(tag), str(rank), str(arguments.get("dst"))].append(call)
            receives[scope, str(found_tag), str(sender), str(rank)].append(call)
    for key, calls in sends.items():
        yield from zip(calls, receives[key], strict=False)


def align_clocks(job: Job) -> None:
    """Put all times on the first rank's clock, counted from the job's first call.

    Processes of one kernel share a clock. Another kernel's is matched by the calls that end
    together on both, and for want of those by the time of day.
    """
    clock_of = {call: p.clock for p in job.processes for call in p.calls.values()}
    first = job.processes[0]
    samples = collections.defaultdict(list)
    for calls in match_collectives(job):
        if all(c.name in _SYNCHRONISING and c.ended_line and not c.error for c in calls):
            ends_ns = {clock_of[call]: call.ended_ns for call in calls}
            for clock, end_ns in ends_ns.items() if first.clock in ends_ns else ():
                samples[clock].append((end_ns, ends_ns[first.clock] - end_ns))
    for process in job.processes:
        if process.clock != first.clock:
            by_time_of_day = [(0, process.wall_offset_ns - first.wall_offset_ns)]
            at_ns, offset_ns, drift = _fit(samples.setdefault(process.clock, by_time_of_day))
            for call in process.calls.values():
                call.began_ns += offset_ns + round(drift * (call.began_ns - at_ns))
                call.ended_ns += offset_ns + round(drift * (call.ended_ns - at_ns))
    first_ns = min(call.began_ns for call in job.calls())
    last_ns = max(c.ended_ns if c.ended_line else c.began_ns for c in job.calls())
    for process in job.processes:
        group_starts = {call.group: call.began_ns for call in process.calls.values()}
        for call in process.calls.values():
            ended_ns = call.ended_ns if call.ended_line else last_ns
            if call.group is not None and not call.is_refused:  # It ran after the group's last.
                call.began_ns = group_starts[call.group]
            call.began_ns -= first_ns
            call.ended_ns = max(call.began_ns, ended_ns - first_ns)


def _fit(samples: list[tuple[int, int]]) -> tuple[int, int, float]:
    """A moment, the offset then, and its drift. By medians, as some ranks wake late."""

    def centre(part: Sequence[tuple[int, int]]) -> list[int]:
        return [round(statistics.median(column)) for column in zip(*part, strict=True)]

    samples, n_half = sorted(samples), (len(samples) + 1) // 2
    (early_ns, early_offset_ns), (late_ns, late_offset_ns) = map(
        centre, (samples[:n_half], samples[-n_half:])
    )
    if late_ns - early_ns < _DRIFT_AFTER_NS:
        return 0, centre(samples)[1], 0.0
    return early_ns, early_offset_ns, (late_offset_ns - early_offset_ns) / (late_ns - early_ns)


def find_waits(job: Job) -> dict[str, list[Wait]]:
    """Each rank's waits, in order and with no overlap. Those in init are left out."""
    pairs = [pair for both in match_messages(job) for pair in (both, both[::-1])]
    for calls in match_collectives(job):
        last = max([*absences(job, calls), *calls], key=lambda call: call.began_ns)
        pairs += [(call, last) for call in calls if call.name != "init"]
    waits: dict[str, list[Wait]] = collections.defaultdict(list)
    for call, awaited in sorted(pairs, key=lambda pair: pair[0].began_ns):
        own = waits[call.member.who]
        began_ns = max(call.began_ns, own[-1].ended_ns if own else 0)
        ended_ns = min(call.ended_ns, awaited.began_ns)
        if began_ns < ended_ns and awaited.member.who != call.member.who:
            own.append(Wait(began_ns, ended_ns, call, awaited))
    return waits


def blame(waits: dict[str, list[Wait]]) -> Iterator[tuple[Call, int]]:
    """Nanoseconds of waiting, each with the late call that caused them.

    A rank that is late because it waits itself passes the blame on.
    """

    def causes(late: Call, began_ns: int, ended_ns: int, depth: int) -> Iterator[tuple[Call, int]]:
        own, rest_ns = waits.get(late.member.who, []), ended_ns - began_ns
        index = bisect.bisect_right(own, began_ns, key=lambda wait: wait.ended_ns)
        while depth and index < len(own) and (wait := own[index]).began_ns < ended_ns:
            if wait.call.mode in ("blocking", "group"):
                shared = max(began_ns, wait.began_ns), min(ended_ns, wait.ended_ns)
                rest_ns -= shared[1] - shared[0]
                yield from causes(wait.awaited, *shared, depth - 1)
            index += 1
        yield late, rest_ns

    for own in waits.values():
        for wait in own:
            yield from causes(wait.awaited, wait.began_ns, wait.ended_ns, _LONGEST_CHAIN)
