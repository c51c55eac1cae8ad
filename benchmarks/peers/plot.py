"""Draws the leads in a file from `--json`: `python benchmarks/peers/plot.py FILE PICTURE`.

The file must have the settings shm, 4-ranks and tcp.
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

TICKS = {8: "8 B", 1 << 10: "1 KiB", 1 << 16: "64 KiB", 1 << 20: "1 MiB", 1 << 27: "128 MiB"}
PANELS = {
    "2 ranks, numpy arrays": ("shm", "ccl"),
    "2 ranks, ccl.empty arrays": ("shm", "ccl-empty"),
    "4 ranks on 2 cores": ("4-ranks", "ccl"),
    "2 ranks over TCP": ("tcp", "ccl"),
}


def draw(axes, title, cells):
    curves = {}
    for cell, figures in cells.items():
        collective, nbytes = cell.split()
        curves.setdefault(collective, {})[int(nbytes)] = figures["lead"]
    for collective, leads in curves.items():
        axes.loglog(leads.keys(), leads.values(), "o-", label=collective)
    axes.axhline(1, color="black", linewidth=1)
    axes.set_xticks(list(TICKS), TICKS.values(), fontsize=8)
    axes.set_yticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.set_title(title)


def main():
    source, picture = sys.argv[1:]
    settings = json.loads(Path(source).read_text())["settings"]
    figure = Figure(figsize=(3.2 * len(PANELS), 3), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (title, (name, ours)) in zip(panels, PANELS.items(), strict=True):
        draw(axes, title, settings[name]["results"][ours])
    panels[0].set_ylabel("fastest peer's time / ccl's")
    panels[0].legend(fontsize=8)
    figure.savefig(picture, dpi=90)


main()
