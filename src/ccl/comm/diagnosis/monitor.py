"""The diagnosis of one rank: it watches this rank's runs, and answers the others' questions.

The control thread answers, so a rank reports while its program computes, sleeps or waits.
"""

from typing import Any

from ccl.comm.control.peers import Peers
from ccl.comm.control.report import Report
from ccl.comm.diagnosis import deadlock, mismatch
from ccl.comm.diagnosis.call import current_activity
from ccl.comm.diagnosis.evidence import Evidence, Origin
from ccl.comm.diagnosis.reports import own_position, own_report, own_status
from ccl.comm.diagnosis.stalls import Stalls
from ccl.comm.diagnosis.survey import Surveyor
from ccl.comm.diagnosis.watchdog import Watchdog
from ccl.comm.lifecycle import Lifecycle
from ccl.comm.plane.links import Links
from ccl.comm.table import Membership
from ccl.engine._engine import Engine


class Monitor:
    def __init__(
        self,
        membership: Membership,
        life: Lifecycle,
        peers: Peers,
        engine: Engine,
        links: Links,
        origin: Origin,
    ) -> None:
        self.stalls = Stalls()
        surveyor = Surveyor(membership, life, peers)
        self.evidence = Evidence(
            membership, life, peers, engine, links, self.stalls, surveyor, origin
        )
        self.watchdog = Watchdog(self.evidence)
        peers.on("ask", self._on_ask)

    def start(self) -> None:
        deadlock.evidence_by_engine[self.evidence.engine] = self.evidence

    def report_to(self, rank: int, number: int) -> None:
        self.evidence.peers.send(rank, "report", report=own_report(self.evidence, rank, number))

    def confirm_last_call(self) -> None:
        mismatch.confirm_last_call(self.evidence)

    def close(self) -> None:
        self.stalls.table = {}
        deadlock.evidence_by_engine.pop(self.evidence.engine, None)

    # ---- For the control plane ----

    def activity(self) -> str:
        return current_activity(self.evidence.engine, self.evidence.life)

    def farewell(self, remark: str) -> Report:
        return own_report(self.evidence, remark=remark)

    def status(self) -> dict[str, Any]:
        return own_status(self.evidence)

    def _on_ask(self, rank: int, message: dict[str, Any], _: list[int]) -> None:
        report = own_report(self.evidence, rank, message["number"])
        if message.get("in_detail") and not report.is_waiting:
            report = report._replace(position=own_position(self.evidence))
        self.evidence.peers.send(rank, "report", report=report)
