"""Text for a terminal: durations, counts, and tables that fit."""

import shutil
import sys
import textwrap
from collections.abc import Sequence

_NARROWEST_CUT_COLUMN = 16


def duration(seconds: float) -> str:
    """Such as '41.2 ms'."""
    unit, scale = next(
        (pair for pair in (("s", 1), ("ms", 1e3)) if seconds * pair[1] >= 0.9995), ("us", 1e6)
    )
    value = seconds * scale
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f} {unit}"


def counted(count: int, noun: str) -> str:
    """Such as '1 rank' or '4 ranks'."""
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def terminal_columns() -> int | None:
    """The width of stdout, or None if that is no terminal."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def wrapped(text: str, prefix: str = "", indent: int | None = None) -> str:
    """`text` after `prefix`. On a terminal it is folded, to `indent` or else under itself."""
    if (columns := terminal_columns()) is None:
        return (prefix + text).rstrip()
    margin = " " * (len(prefix) if indent is None else indent)
    width = max(columns, len(prefix) + 20)
    lines = textwrap.wrap(
        text, width, initial_indent=prefix, subsequent_indent=margin, break_on_hyphens=False
    )
    return "\n".join(lines) or prefix.rstrip()


def table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Columns aligned by '<' or '>', and after them a last one that is folded if need be.

    If that is not enough for the terminal, long cells of the first column lose their beginning.
    """
    widths = [max(len(row[column]) for row in rows) for column in range(len(alignments))]
    if columns := terminal_columns():
        longest_word = max((len(word) for row in rows for word in row[-1].split()), default=0)
        room = columns - sum(widths[1:]) - 2 * len(widths) - longest_word
        widths[0] = min(widths[0], max(room, _NARROWEST_CUT_COLUMN))
    lines = []
    for *cells, last in rows:
        if len(cells[0]) > widths[0]:
            cells[0] = "..." + cells[0][3 - widths[0] :]
        fields = zip(cells, alignments, widths, strict=True)
        lines.append(wrapped(last, "".join(f"{c:{side}{width}}  " for c, side, width in fields)))
    return "\n".join(lines)
