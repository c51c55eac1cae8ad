"""Trace files as processes, their communicators and their calls, sorted into jobs."""

import collections
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ccl.comm.trace.file import FORMAT, FORMAT_VERSION, SUFFIX, Record
from ccl.comm.trace.recorder import COLLECTIVES, ENDINGS, MAKERS, MESSAGES
from ccl.config import checked_int
from ccl.errors import ArgumentError, plain, plain_line
from ccl.settings import MAX_RANKS
from ccl.tools.arguments import cannot

_T = TypeVar("_T")

_NAMES = frozenset({"init", *COLLECTIVES, *MESSAGES, *MAKERS, *ENDINGS})
_MAX_LINE_CHARS = 16 << 20


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{plain_line(Path(self.file).name)}:{self.line}" if self.file else "(library)"


@dataclasses.dataclass(eq=False, slots=True)
class Member:
    """One rank of one communicator. `rank` is -1 if its init never got that far."""

    id: int
    made_ns: int
    hash: str = ""
    rank: int = -1
    size: int = 0
    config: Record = dataclasses.field(default_factory=dict)
    made_by: "Call | None" = None
    communicator: int = -1
    """Its index in the job."""
    who: str = ""
    """Such as 'rank 3', by the rank in the job's largest communicator."""


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    id: int
    name: str
    member: Member
    mode: str
    thread: int
    group: int | None
    site: Site
    tensor: Any
    arguments: Record
    began_ns: int
    began_line: int
    ended_ns: int = 0
    """For a call that never ended, the job's last moment."""
    ended_line: int | None = None
    algorithm: str = ""
    sender: int | None = None
    found_tag: int | None = None
    error: tuple[str, str] | None = None
    is_withdrawn: bool = False

    @property
    def was_made(self) -> bool:
        """Whether the other ranks could have seen anything of it."""
        is_misuse = self.error is not None and self.error[0] in ("UsageError", "TypeError")
        return not (self.is_withdrawn or is_misuse)

    @property
    def is_refused(self) -> bool:
        return self.error is not None and self.error[0] == "ArgumentError"


@dataclasses.dataclass(eq=False)
class Process:
    path: Path
    pid: int
    hostname: str
    host: str
    clock: str
    wall_offset_ns: int
    """Added to one of its times, this gives that host's time of day."""
    members: dict[int, Member] = dataclasses.field(default_factory=dict)
    calls: dict[int, Call] = dataclasses.field(default_factory=dict)
    is_cut_off: bool = False


class Job(NamedTuple):
    """Processes that shared communicators, and the members of each of those, by rank."""

    processes: list[Process]
    communicators: list[dict[int, Member]]

    def calls(self) -> Iterator[Call]:
        return (call for process in self.processes for call in process.calls.values())


def read_jobs(path: Path) -> list[Job]:
    """All that was recorded in a folder or a file, oldest first."""
    try:
        paths = [path]
        if path.is_dir():
            paths = sorted(each for each in path.iterdir() if each.name.lower().endswith(SUFFIX))
    except OSError as error:
        raise cannot("read", path, error) from None
    processes = [p for each in paths if (p := _read_process(each)) and p.members]
    if not processes:
        raise ArgumentError(
            f"{plain(path)} holds no trace; record one by running a job with CCL_TRACE=FOLDER"
        )
    return _sort_into_jobs(processes)


def _read_process(path: Path) -> Process | None:
    process = None
    try:
        with path.open("rb") as binary:
            encoding = json.detect_encoding(binary.read(4))
        with path.open(encoding=encoding, errors="replace") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARS), ""), 1):
                if not line.strip():
                    continue
                try:
                    record = json.loads(line, parse_constant=str)  # We write no NaN.
                except (RecursionError, ValueError):
                    if file.read(1) or (line.endswith("\n") and not process):
                        raise _damaged(path, number, "it is not JSON") from None
                    if process:
                        process.is_cut_off = True
                    break
                try:
                    if process is None:
                        process = _begin(path, record)
                    else:
                        _add(process, record, number)
                except ArgumentError:
                    raise
                except KeyError as error:
                    raise _damaged(path, number, f"{error} is missing") from None
                except (OverflowError, TypeError, ValueError) as error:
                    raise _damaged(path, number, str(error)) from None
    except OSError as error:
        raise cannot("read", path, error) from None
    return process


def _damaged(path: Path, line: int, why: str) -> ArgumentError:
    return ArgumentError(
        f"{plain(path)}, line {line}, is not as CCL_TRACE writes it ({plain(why)}); "
        f"{'cut the file off there, or ' if line > 1 else ''}record it again"
    )


def _field(record: Record, key: str, kind: type[_T]) -> _T:
    value = record[key]
    if not isinstance(value, kind) or (isinstance(value, int) and value.bit_length() > 63):
        raise TypeError(f"{key} is not of type {kind.__name__}")
    return value


def _optional(record: Record, key: str, kind: type[_T]) -> _T | None:
    return None if record.get(key) is None else _field(record, key, kind)


def _begin(path: Path, header: Record) -> Process:
    if header["format"] != FORMAT:
        raise ValueError("it has another format")
    if header["version"] != FORMAT_VERSION:
        raise ArgumentError(
            f"{plain(path)} has format version {header['version']!r}, and this ccl reads "
            f"{FORMAT_VERSION}; use the ccl that recorded it"
        )
    hostname, host, clock = (_field(header, key, str) for key in ("hostname", "host", "clock"))
    offset_ns = _field(header, "wall_ns", int) - _field(header, "ns", int)
    return Process(path, _field(header, "pid", int), hostname, host, clock, offset_ns)


def _add(process: Process, record: Record, line: int) -> None:
    kind, number = record["record"], _field(record, "id", int)
    if kind == "call":
        name, began_ns = _field(record, "name", str), _field(record, "ns", int)
        if name not in _NAMES:
            raise ValueError(f"there is no call {name!r}")
        member_id = _field(record, "communicator", int)
        if name == "init":
            process.members[member_id] = Member(member_id, began_ns)
        file, site_line = record["site"] or ("", 0)
        process.calls[number] = Call(
            id=number,
            name=name,
            member=process.members[member_id],
            mode=_field(record, "mode", str),
            thread=_field(record, "thread", int),
            group=_optional(record, "group", int),
            site=Site(str(file), int(site_line or 0)),
            tensor=record.get("tensor"),
            arguments=_field(record, "arguments", dict),
            began_ns=began_ns,
            began_line=line,
        )
    elif kind == "end":
        if (call := process.calls[number]).ended_line is not None:
            return  # Two threads saw it end.
        call.ended_ns, call.ended_line = _field(record, "ns", int), line
        call.algorithm = _optional(record, "algorithm", str) or ""
        call.sender = _optional(record, "sender", int)
        call.found_tag = _optional(record, "tag", int)
        call.is_withdrawn = bool(record.get("withdrawn"))
        if record.get("error"):
            error_name, message = record["error"]
            call.error = str(error_name), str(message)
    elif kind == "communicator":
        member = process.members[number]
        member.config = _field(record, "config", dict)
        if record["made_by"] is not None:
            member.made_by = process.calls[record["made_by"]]
        if "hash" in record:
            member.hash, member.size = _field(record, "hash", str), _field(record, "size", int)
            member.rank = _field(record, "rank", int)
            if not 0 <= member.rank < member.size <= MAX_RANKS:
                raise ValueError(f"it has rank {member.rank} of {member.size}")
    else:
        raise ValueError(f"there is no record {kind!r}")


def _sort_into_jobs(processes: Sequence[Process]) -> list[Job]:
    # Some launchers give each run the same hash, so a rank that comes again begins a new one.
    owner = {member: p for p in processes for member in p.members.values()}
    latest: dict[str, dict[int, Member]] = {}
    communicators: list[dict[int, Member]] = []
    for member in sorted(owner, key=lambda each: each.made_ns + owner[each].wall_offset_ns):
        if not member.hash or member.rank in latest.get(member.hash, [member.rank]):
            communicators.append({})
            latest[member.hash] = communicators[-1]
        latest[member.hash][member.rank] = member

    circle_of = {process: {process} for process in processes}
    for members in communicators:
        circles = {id(c): c for member in members.values() if (c := circle_of[owner[member]])}
        if len(circles) > 1:
            merged = set[Process]().union(*circles.values())
            circle_of |= dict.fromkeys(merged, merged)
    by_circle = collections.defaultdict(list)
    for members in communicators:
        by_circle[id(circle_of[owner[next(iter(members.values()))]])].append(members)
    return [_make_job(each, owner) for each in by_circle.values()]


def _make_job(communicators: list[dict[int, Member]], owner: dict[Member, Process]) -> Job:
    world = max(communicators, key=len)
    processes = {owner[world[rank]]: None for rank in sorted(world)}
    ranks_in_world = collections.defaultdict(list)
    for rank, member in world.items():
        ranks_in_world[owner[member]].append(rank)
    for index, members in enumerate(communicators):
        for member in members.values():
            processes[owner[member]] = None
            ancestor, ranks = member, ranks_in_world[owner[member]]
            while ancestor.made_by and ancestor.made_by.member.id < ancestor.id:
                ancestor = ancestor.made_by.member
            if len(ranks) > 1:  # Ranks that are threads.
                ranks = [ancestor.rank]
            member.communicator = index
            member.who = f"rank {ranks[0]}" if ranks else f"pid {owner[member].pid}"
    return Job(list(processes), communicators)


def choose_job(jobs: Sequence[Job], number: int | None) -> tuple[Job, str]:
    """By default the latest. The remark says so, if there are others."""
    number = checked_int(len(jobs) if number is None else number, "--job", 1, len(jobs))
    remark = f"This is job {number} of the {len(jobs)} that were recorded; --job picks another."
    return jobs[number - 1], remark if len(jobs) > 1 else ""
