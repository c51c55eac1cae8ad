"""nccl-tests' table, and a progress bar under it.

Parsers take a row's fields by position, so ours come after theirs. Only a terminal too narrow
for the table gets fewer columns.
"""

import os
import sys
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from ccl.errors import plain
from ccl.tools.bench.measure import Case
from ccl.tools.bench.options import Options
from ccl.tools.bench.results import HALVES, Document
from ccl.tools.text import terminal_columns

_ERASE_LINE = "\r\x1b[K"
_BAR_CELLS = 24


class Screen(NamedTuple):
    """Where the output ends up, which a spawned rank cannot see for itself."""

    columns: int | None
    bar_stream: str | None

    @classmethod
    def of_this_process(cls) -> "Screen":
        terminals = [name for name in ("stdout", "stderr") if getattr(sys, name).isatty()]
        can_redraw = terminals and os.environ.get("TERM") != "dumb"
        return cls(terminal_columns(), terminals[0] if can_redraw else None)

    def redraw(self, bar: str) -> None:
        if self.bar_stream:
            print(_ERASE_LINE + bar, end="", file=getattr(sys, self.bar_stream), flush=True)


class _Column(NamedTuple):
    key: str
    title: str
    unit: str
    width: int
    half: str = ""


_SHARED = [
    _Column("size", "size", "(B)", 12),
    _Column("count", "count", "(elements)", 12),
    _Column("type", "type", "", 8),
    _Column("redop", "redop", "", 6),
    _Column("root", "root", "", 6),
]
_MEASURED = [
    _Column("time", "time", "(us)", 7),
    _Column("alg_bw", "algbw", "(GB/s)", 6),
    _Column("bus_bw", "busbw", "(GB/s)", 6),
    _Column("nwrong", "#wrong", "", 6),
]
_PERCENTILES = [_Column("p50_us", "median", "(us)", 7), _Column("p99_us", "p99", "(us)", 7)]
_TIGHT = {"size": 11, "root": 4}


class Table:
    def __init__(self, options: Options, screen: Screen) -> None:
        self._options, self._screen = options, screen
        groups = [_MEASURED, _PERCENTILES] if options.percentiles else [_MEASURED]
        self._columns = _SHARED + [
            column._replace(half=half) for group in groups for half in HALVES for column in group
        ]
        self._gap = "  "
        if screen.columns:
            self._fit(screen.columns)

    def open(self, document: Document) -> None:
        options, config = self._options, document["config"]
        is_geometric = options.step_factor > 1
        step = f"{options.step_factor}(factor)" if is_geometric else f"{options.step_bytes}(bytes)"
        self._comment(
            f"ccl version {document['ccl_version']}",
            f"Collective test starting: {options.collective}_perf",
            f"nThread 1 nGpus 1 minBytes {options.min_bytes} maxBytes {options.max_bytes} "
            f"step: {step} warmup iters: {options.n_warmups} iters: {options.n_iterations} "
            f"agg iters: {options.n_aggregated} validation: {options.n_checks} graph: 0",
            " ".join(
                f"{key}: {plain(config[key])}"
                for key in ("ranks", "hosts", "transport", "algorithm", "tuner", "memory")
                if config[key]
            ),
            *["One rank has nobody to talk to: add --ranks N, or use a launcher."]
            * (config["ranks"] == 1 and options.nranks is None),
            "",
            "Using devices",
            *(
                f" Rank {each['rank']:2} Group  0 Pid {each['pid']:6} on "
                f"{plain(each['hostname']):>10} device {each['device']:2} [{options.memory}]"
                for each in config["devices"]
            ),
            "",
        )
        self._print("#" + self._half_titles()[1:].rstrip())
        self._print("#" + self._line([column.title for column in self._columns])[1:])
        self._print("#" + self._line([column.unit for column in self._columns])[1:].rstrip())

    def show_progress(self, case: Case, fraction_done: float) -> None:
        filled = "=" * int(fraction_done * _BAR_CELLS)
        bar = f"[{filled:{_BAR_CELLS}}] {fraction_done:4.0%}  {case.nbytes} B of {case.dtype}"
        self._screen.redraw(bar[: (self._screen.columns or 80) - 1])

    def add(self, row: dict[str, Any]) -> None:
        cells = [_cell((row[c.half] if c.half else row)[c.key], c.width) for c in self._columns]
        self._print(self._line(cells))

    def close(self, document: Document) -> None:
        n_failed = document["out_of_bounds"]["count"]
        self._comment(
            f"Out of bounds values : {n_failed} {'FAILED' if n_failed else 'OK'}",
            f"Avg bus bandwidth    : {document['average_bus_bandwidth']['bandwidth']:g}",
            "",
            f"Collective test concluded: {self._options.collective}_perf",
            "",
        )

    def _fit(self, width: int) -> None:
        """Give up spare room, then what follows from other columns, then the first half."""

        def is_too_wide() -> bool:
            return len(self._line([""] * len(self._columns))) > width

        if is_too_wide():
            self._gap = " "
            self._columns = [c._replace(width=_TIGHT.get(c.key, c.width)) for c in self._columns]
        for unwanted in ("count", "alg_bw"), ("out_of_place",):
            if is_too_wide():
                self._columns = [
                    column
                    for column in self._columns
                    if column.key == "nwrong" or not {column.key, column.half} & {*unwanted}
                ]

    def _line(self, cells: Sequence[str]) -> str:
        pairs = zip(cells, self._columns, strict=True)
        return self._gap.join(cell.rjust(column.width) for cell, column in pairs)

    def _half_titles(self) -> str:
        spans: list[tuple[str, int]] = []
        for column in self._columns:
            so_far = spans.pop()[1] if spans and spans[-1][0] == column.half else 0
            spans.append((column.half, so_far + column.width + len(self._gap)))
        titles = [(half.replace("_", "-"), width) for half, width in spans]
        return "".join((t if len(t) <= w else t[:3]).center(w) for t, w in titles)

    def _comment(self, *lines: str) -> None:
        columns = self._screen.columns
        for line in lines:
            for part in (columns and textwrap.wrap(line, max(20, columns - 2))) or [line]:
                self._print(f"# {part}".rstrip())

    def _print(self, line: str) -> None:
        self._screen.redraw("")
        print(line, flush=True)


def _cell(value: object, width: int) -> str:
    if not isinstance(value, float):
        return "N/A" if value is None else str(value)
    spellings = [f"{value:.{n_decimals}f}" for n_decimals in (2, 1, 0)]
    return next((text for text in spellings if len(text) <= width), f"{value:.1e}")
