"""Latency and bus bandwidth by size, as a picture."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from ccl.errors import ArgumentError, plain
from ccl.tools.arguments import cannot, check_writable
from ccl.tools.bench.results import Curve

_SUFFIXES = (".png", ".svg", ".pdf")
_MARKERS = "osD^vPX"


def check_target(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ArgumentError(f"--plot {plain(path)}: expected a name in {', '.join(_SUFFIXES)}")
    check_writable(path, "--plot")
    if importlib.util.find_spec("matplotlib") is None:
        raise ArgumentError("--plot needs matplotlib; install it with `pip install matplotlib`")


def draw(curves: Sequence[Curve], path: Path) -> None:
    """What all curves share goes in the title, and what tells them apart in the legend."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    if not any(size > 0 for curve in curves for size in curve.sizes):
        raise ArgumentError("--plot: there is no result with a size above 0 to draw")
    is_shared = [len(set(each)) == 1 for each in zip(*(c.traits for c in curves), strict=True)]

    def label(curve: Curve, shared: bool) -> str:
        pairs = zip(curve.traits, is_shared, strict=True)
        traits = [trait for trait, is_common in pairs if trait and is_common == shared]
        return ", ".join(dict.fromkeys(traits))

    # A file's name is text, even with dollar signs in it.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        n_legend_rows = -(-len(curves) // 3)
        figure = Figure(figsize=(11, 4.2 + 0.25 * n_legend_rows), layout="constrained")
        latency, bandwidth = figure.subplots(1, 2, sharex=True)
        for index, curve in enumerate(curves):
            drawn = slice(sum(size <= 0 for size in curve.sizes), None)
            for axes, values in (latency, curve.times_us), (bandwidth, curve.bus_gb_s):
                marker = _MARKERS[index % len(_MARKERS)]
                axes.plot(curve.sizes[drawn], values[drawn], marker=marker, markersize=4)
        latency.set(yscale="log", ylabel="time per call (µs)", title="Latency")
        latency.yaxis.set_major_locator(LogLocator(subs=_ticks_in_a_decade(*latency.get_ylim())))
        latency.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        latency.yaxis.set_minor_formatter(NullFormatter())
        bandwidth.set(ylabel="GB/s", title="Bus bandwidth")
        bandwidth.set_ylim(bottom=0)
        for axes in latency, bandwidth:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: _size(value)))
            axes.set_xlabel("size (bytes)")
            axes.grid(alpha=0.3)
        figure.suptitle(f"{label(curves[0], True)}, in place".lstrip(", "))
        if len(curves) > 1:
            labels = [label(curve, False) for curve in curves]
            figure.legend(latency.lines, labels, loc="outside lower center", ncols=3, frameon=False)
        try:
            figure.savefig(path, dpi=110)
        except OSError as error:
            raise cannot("write", path, error) from None


def _ticks_in_a_decade(lowest: float, highest: float) -> Sequence[float]:
    return [1] if highest > 100 * lowest else [1, 2, 5] if highest > 5 * lowest else range(1, 10)


def _size(nbytes: float) -> str:
    power = min(4, max(0, int(nbytes).bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:g}{' KMGT'[power]}".rstrip()
