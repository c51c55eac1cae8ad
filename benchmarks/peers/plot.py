"""Draws the leads in a file from `--json`: `python benchmarks/peers/plot.py FILE PICTURE`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

TICKS = {
    8: "8 B",
    1 << 10: "1 K",
    1 << 16: "64 K",
    1 << 20: "1 M",
    1 << 24: "16 M",
    1 << 27: "128 M",
}


def draw(axes, name, setting):
    curves = {}
    for cell, figures in setting["results"]["ccl"].items():
        collective, nbytes = cell.split()
        curves.setdefault(collective, {})[int(nbytes)] = figures["lead"]
    for collective, leads in curves.items():
        axes.loglog(leads.keys(), leads.values(), "o-", label=collective)
    axes.axhline(1, color="black", linewidth=1)
    axes.set_xticks(list(TICKS), TICKS.values(), fontsize=8)
    axes.set_yticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.set_title(name)


def main():
    source, picture = sys.argv[1:]
    settings = json.loads(Path(source).read_text())["settings"]
    names = [name for name in ("shm", "4-ranks", "8-ranks", "tcp") if name in settings]
    figure = Figure(figsize=(3.2 * len(names), 3.2), layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        draw(axes, name, settings[name])
    panels[0].set_ylabel("fastest peer's time / ccl's")
    panels[0].legend(fontsize=8)
    figure.savefig(picture, dpi=90)


main()
