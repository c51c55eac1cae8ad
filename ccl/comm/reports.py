"""What a rank tells the others of itself when a wait has gone slow, and how they ask.

The control thread answers, so a rank reports while its program computes, sleeps or waits.
"""

import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ccl.abort import POLL_INTERVAL_S
from ccl.comm import deadlock
from ccl.comm.call import describe, site_of
from ccl.comm.deadlock import Chain
from ccl.comm.position import position_of
from ccl.engine import _engine as native

if TYPE_CHECKING:
    from ccl.comm.core import Core

_N_REPORTED_CALLS = 8
_N_REPORTED_SENDS = 64
_MAX_TEXT_CHARS = 1000
_FIRST_REPEAT_S = 0.002
_MOST_RANKS_SURVEYED = 64  # Past this, a survey follows who waits for whom.


class PastCall(NamedTuple):
    number: int
    hash: int
    text: str
    site: str
    method: str
    peer: int
    """For a send."""


class Report(NamedTuple):
    """One rank's account of one communicator. It travels as a list."""

    n_collectives: int = 0
    collectives: Sequence[PastCall] = ()
    """The latest, up to the one that was asked about."""
    sends: Sequence[PastCall] = ()
    """Its latest to the asker, or in a farewell to anybody. Each has its tag for a number."""
    last_call: str = ""
    is_waiting: bool = False
    waits_for: Sequence[int] = ()
    chain: Chain = ()
    is_closing: bool = False
    remark: str = ""
    """The exception that it closed on, if any."""
    is_presumed: bool = False
    """No account at all: the rank had gone before this one first called it."""
    position: str = ""
    """Where its program is now; given only to a rank that is about to complain."""

    @classmethod
    def unpack(cls, data: Any, size: int) -> "Report":
        """Raises ValueError for anything but a report from one of `size` ranks."""
        if not _has_form(data, _REPORT_FORM):
            raise ValueError("this is no report")
        report = cls(*data)
        if not all(0 <= rank < size for rank in report.waits_for):
            raise ValueError("the report names a rank that does not exist")
        return report._replace(
            collectives=[PastCall(*fields) for fields in report.collectives],
            sends=[PastCall(*fields) for fields in report.sends],
        )

    def call(self, number: int) -> PastCall | None:
        return next((call for call in self.collectives if call.number == number), None)

    def sends_to(self, rank: int) -> list[PastCall]:
        return [send for send in self.sends if send.peer == rank]


_CALLS_FORM = [(int, int, str, str, str, int)]
_REPORT_FORM = (int, _CALLS_FORM, _CALLS_FORM, str, bool, [int], [(str, str)], bool, str, bool, str)


def _has_form(value: object, form: object) -> bool:
    """In a form, a tuple stands for so many fields, and a list for any number of one kind."""
    if not isinstance(value, list):
        return type(value) is form
    if isinstance(form, list):
        return all(_has_form(item, form[0]) for item in value)
    return isinstance(form, tuple) and len(value) == len(form) and all(map(_has_form, value, form))


def past_call(run: native.Run, number: int) -> PastCall:
    text, site = _plain(str(run.call)), _plain(site_of(run))
    return PastCall(number, run.hash, text, site, run.call.method, run.peer)


def own_report(core: "Core", asker: int | None = None, number: int = 0, remark: str = "") -> Report:
    """For a rank that waits in the collective with that number, or with 0 in none."""
    runs = core.engine.runs(True)
    newest = min(number or core.engine.n_collectives, core.engine.n_collectives)
    collectives = [
        past_call(run, run.number)
        for run in runs
        if not run.call.is_message and newest - _N_REPORTED_CALLS < run.number <= newest
    ]
    sends = [run for run in runs if run.call.is_send and asker in (run.peer, None)]
    sends.sort(key=lambda run: run.order)
    distinct_sends = list({(run.peer, run.tag, run.hash): run for run in sends}.values())
    last = max(runs, key=lambda run: run.order, default=None)
    return Report(
        n_collectives=core.engine.n_collectives,
        collectives=collectives,
        sends=[past_call(run, run.tag) for run in distinct_sends[-_N_REPORTED_SENDS:]],
        last_call=_plain(describe(last)) if last else "",
        is_waiting=bool(last and last.state == native.RUN_PENDING),
        waits_for=core.stalls.waits_for()[:_MOST_RANKS_SURVEYED],
        chain=[(key, _plain(line)) for key, line in deadlock.chain_for(core, number)],
        is_closing=core.is_closed,
        remark=_plain(remark),
    )


def current_activity(core: "Core") -> str:
    """Such as 'in barrier(), call #4, at train.py:9', to follow a verb."""
    runs = core.engine.runs(True)
    if pending := [run for run in runs if run.state == native.RUN_PENDING]:
        return f"in {describe(pending[0])}"
    if runs:
        return f"after {describe(max(runs, key=lambda run: run.order))}"
    return "before its first call" if core.settled.is_set() else "during init"


def own_status(core: "Core") -> dict[str, Any]:
    """For `ccl status`."""
    report = own_report(core)
    return {
        "hash": f"{core.hash:016x}",
        "name": core.config.name and _plain(core.config.name),
        "rank": core.rank,
        "size": core.size,
        "state": core.state.value,
        "error": core.abort.error and _plain(str(core.abort.error)),
        "n_collectives": report.n_collectives,
        "last_call": report.last_call,
        "waiting_s": core.stalls.longest_s(),
        "waits_for": report.waits_for,
        "in_call": report.is_waiting,
        "position": None if report.is_waiting else _plain(position_of(core.calling_thread)),
        "local_pids": [
            [rank, member.contact.pid]
            for rank, member in enumerate(core.members)
            if member.host_id == core.members[core.rank].host_id
        ],
    }


def _plain(text: str) -> str:
    """Short enough, and with nothing that a message cannot encode, such as a file's odd bytes."""
    return text[:_MAX_TEXT_CHARS].encode(errors="replace").decode()


class Reports:
    """The latest report from each rank that was asked."""

    def __init__(self, core: "Core") -> None:
        self._core = core
        self._latest: dict[int, tuple[float, Report]] = {}
        self._unanswered: set[int] = set()  # One question each, so a stopped rank gets no backlog.
        core.peers.on("ask", self._on_ask)
        core.peers.on("report", self._on_report)

    def of(self, rank: int, since: float = 0.0) -> Report | None:
        """A rank's farewell, or else its latest report if that came after `since`."""
        received_at, report = self._latest.get(rank, (-1.0, None))
        return self._core.peers.left.get(rank) or (report if received_at >= since else None)

    def since(self, ranks: Iterable[int], since: float) -> dict[int, Report]:
        """What `of` knows of these ranks, in their order."""
        return {rank: report for rank in sorted(ranks) if (report := self.of(rank, since))}

    def ask(self, ranks: Iterable[int], number: int, in_detail: bool = False) -> None:
        peers = self._core.peers
        for rank in set(ranks) - self._unanswered - peers.left.keys() - {self._core.rank}:
            self._unanswered.add(rank)
            peers.send(rank, "ask", number=number, in_detail=in_detail)

    def tell(self, rank: int, number: int) -> None:
        self._core.peers.send(rank, "report", report=own_report(self._core, rank, number))

    def survey(
        self, suspects: Iterable[int], number: int, timeout_s: float, everybody: bool = True
    ) -> dict[int, Report | None]:
        """Fresh reports from the suspects and, if `everybody`, from the other ranks too."""
        core, began = self._core, time.monotonic()
        ranks = set(suspects)
        if everybody and core.size <= _MOST_RANKS_SURVEYED:
            ranks.update(range(core.size))

        def complete() -> bool:
            reports = {rank: self.of(rank, began) for rank in ranks - {core.rank}}
            if everybody:
                ranks.update(*(report.waits_for for report in reports.values() if report))
            silent = [rank for rank in ranks - {core.rank} if not reports.get(rank)]
            self.ask(silent, number, in_detail=True)
            return not silent

        core.peers.wait_until(complete, timeout_s)
        return {rank: self.of(rank, began) for rank in sorted(ranks - {core.rank})}

    def survey_call(
        self, suspects: Iterable[int], number: int, timeout_s: float, everybody: bool = True
    ) -> dict[int, Report | None]:
        """As `survey`, but asks again those that have not yet made the collective."""
        core, deadline = self._core, time.monotonic() + timeout_s
        reports = self.survey(suspects, number, timeout_s, everybody)
        interval_s = _FIRST_REPEAT_S
        while absent := [
            rank
            for rank, report in reports.items()
            if report and not (report.call(number) or report.is_closing)
        ]:
            time.sleep(interval_s)
            if core.abort.error or time.monotonic() > deadline:
                break
            again = self.survey(absent, number, deadline - time.monotonic(), everybody=False)
            reports |= {rank: report for rank, report in again.items() if report}
            interval_s = min(2 * interval_s, POLL_INTERVAL_S)
        return reports

    def _on_ask(self, rank: int, message: dict[str, Any], _: list[int]) -> None:
        core = self._core
        report = own_report(core, rank, message["number"])
        if message.get("in_detail") and not report.is_waiting:
            report = report._replace(position=_plain(position_of(core.calling_thread)))
        core.peers.send(rank, "report", report=report)

    def _on_report(self, rank: int, message: dict[str, Any], _: list[int]) -> None:
        report = Report.unpack(message["report"], self._core.size)
        with self._core.peers.news:
            self._unanswered.discard(rank)
            self._latest[rank] = time.monotonic(), report
            self._core.peers.news.notify_all()
