"""Asks other ranks for their reports."""

import time
from collections.abc import Iterable
from typing import Any

from ccl.comm.control.peers import Peers
from ccl.comm.control.report import Report
from ccl.comm.lifecycle import Lifecycle
from ccl.comm.table import Membership
from ccl.threads import POLL_INTERVAL_S

MOST_RANKS_SURVEYED = 64  # Past this, a survey follows who waits for whom.
_FIRST_REPEAT_S = 0.002


class Surveyor:
    """The latest report from each rank that was asked."""

    def __init__(self, membership: Membership, life: Lifecycle, peers: Peers) -> None:
        self._rank, self._size = membership.rank, membership.size
        self._abort, self._peers = life.abort, peers
        self._latest: dict[int, tuple[float, Report]] = {}
        self._unanswered: set[int] = set()  # One question each, so a stopped rank gets no backlog.
        peers.on("report", self._on_report)

    def of(self, rank: int, since: float = 0.0) -> Report | None:
        """A rank's farewell, or else its latest report if that came after `since`."""
        received_at, report = self._latest.get(rank, (-1.0, None))
        return self._peers.left.get(rank) or (report if received_at >= since else None)

    def since(self, ranks: Iterable[int], since: float) -> dict[int, Report]:
        """What `of` knows of these ranks, in their order."""
        return {rank: report for rank in sorted(ranks) if (report := self.of(rank, since))}

    def ask(self, ranks: Iterable[int], number: int, in_detail: bool = False) -> None:
        peers = self._peers
        for rank in set(ranks) - self._unanswered - peers.left.keys() - {self._rank}:
            self._unanswered.add(rank)
            peers.send(rank, "ask", number=number, in_detail=in_detail)

    def survey(
        self, suspects: Iterable[int], number: int, timeout_s: float, everybody: bool = True
    ) -> dict[int, Report | None]:
        """Fresh reports from the suspects and, if `everybody`, from the other ranks too."""
        began = time.monotonic()
        ranks = set(suspects)
        if everybody and self._size <= MOST_RANKS_SURVEYED:
            ranks.update(range(self._size))

        def complete() -> bool:
            reports = {rank: self.of(rank, began) for rank in ranks - {self._rank}}
            if everybody:
                ranks.update(*(report.waits_for for report in reports.values() if report))
            silent = [rank for rank in ranks - {self._rank} if not reports.get(rank)]
            self.ask(silent, number, in_detail=True)
            return not silent

        self._peers.wait_until(complete, timeout_s)
        return {rank: self.of(rank, began) for rank in sorted(ranks - {self._rank})}

    def survey_call(
        self, suspects: Iterable[int], number: int, timeout_s: float, everybody: bool = True
    ) -> dict[int, Report | None]:
        """As `survey`, but asks again those that have not yet made the collective."""
        deadline = time.monotonic() + timeout_s
        reports = self.survey(suspects, number, timeout_s, everybody)
        interval_s = _FIRST_REPEAT_S
        while absent := [
            rank
            for rank, report in reports.items()
            if report and not (report.call(number) or report.is_closing)
        ]:
            time.sleep(interval_s)
            if self._abort.error or time.monotonic() > deadline:
                break
            again = self.survey(absent, number, deadline - time.monotonic(), everybody=False)
            reports |= {rank: report for rank, report in again.items() if report}
            interval_s = min(2 * interval_s, POLL_INTERVAL_S)
        return reports

    def _on_report(self, rank: int, message: dict[str, Any], _: list[int]) -> None:
        report = Report.unpack(message["report"], self._size)
        self._latest[rank] = time.monotonic(), report
        self._unanswered.discard(rank)
        self._peers.news.announce()
