"""Draws the manual's diagrams beside this file: `python docs/pictures/draw.py`.

The numbers in the picture of a collective come from making that call.
"""

import itertools
from html import escape
from pathlib import Path

import numpy as np

import ccl

FOLDER = Path(__file__).parent
COLORS = "#a6cee3", "#fdbf6f", "#b2df8a"
N_RANKS = len(COLORS)
CELL_WIDTH, CELL_HEIGHT, ROW_HEIGHT = 38, 26, 34

COLLECTIVES = {  # The length of each rank's input, and the call.
    "all_reduce": (3, lambda comm, x: comm.all_reduce(x)),
    "reduce": (3, lambda comm, x: comm.reduce(x, root=0)),
    "scan": (3, lambda comm, x: comm.scan(x)),
    "reduce_scatter": (3, lambda comm, x: comm.reduce_scatter(x)),
    "broadcast": (3, lambda comm, x: comm.broadcast(x, root=0)),
    "all_gather": (2, lambda comm, x: comm.all_gather(x)),
    "gather": (2, lambda comm, x: comm.gather(x, root=0)),
    "scatter": (3, lambda comm, x: comm.scatter(None if comm.rank else x, root=0)),
    "all_to_all": (3, lambda comm, x: comm.all_to_all(x)),
}

# The parties, and then the steps: from whom to whom, and what happens.
ONE_INIT = (
    ["caller", "init job", "root", "other ranks"],
    [
        (0, 1, "1. find the rank and the id"),
        (1, 2, "2. check in"),
        (3, 2, "check in"),
        (2, 1, "the table of ranks"),
        (1, 1, "3. build the ring and the trees"),
        (1, 1, "4. make the planner and the engine"),
        (1, 3, "5. connect to the neighbours on the ring"),
        (1, 0, "ready"),
    ],
)
ONE_CALL = (
    ["your program", "binding (C)", "planner (Python)", "core (C)", "link to a peer"],
    [
        (0, 1, "comm.all_reduce(x)"),
        (1, 1, "1. take and check arguments"),
        (1, 2, "2. if the call is new"),
        (2, 1, "a program and a kernel"),
        (1, 3, "3. bind the lengths, number and sign the run"),
        (3, 4, "4. send a tile"),
        (4, 3, "receive, compare, reduce"),
        (3, 1, "all tiles are done"),
        (1, 0, "5. the result"),
    ],
)


def text(x, y, words, anchor="middle", weight="normal"):
    style = f'text-anchor="{anchor}" font-weight="{weight}"'
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'


def box(x, y, width, height, fill):
    return f'<rect x="{x:g}" y="{y}" width="{width:g}" height="{height}" fill="{fill}"/>'


def arrow(from_x, to_x, y):
    back = 9 if to_x < from_x else -9
    head = f"M{to_x} {y} l{back} -4 v8 z"
    return f'<path d="M{from_x} {y} H{to_x} {head}" stroke="#444" fill="#444"/>'


def save(name, width, height, shapes):
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    font = 'font-family="sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    lines = [opening, box(0, 0, width, height, "white"), *shapes, "</svg>\n"]
    (FOLDER / f"{name}.svg").write_text("\n".join(lines))


def buffers(left, arrays):
    """A row for each rank. A number has a digit, and a color, for each rank that it comes from."""
    for rank, array in enumerate(arrays):
        top = 10 + rank * ROW_HEIGHT
        yield text(left, top + 18, f"rank {rank}", "start")
        for index, number in enumerate([] if array is None else array.tolist()):
            x = left + 52 + index * (CELL_WIDTH + 2)
            colors = [color for r, color in enumerate(COLORS) if number // 10**r % 10]
            width = CELL_WIDTH / len(colors)
            for place, color in enumerate(colors):
                yield box(x + place * width, top, width, CELL_HEIGHT, color)
            yield text(x + CELL_WIDTH // 2, top + 18, str(number))


def run_collective(comm, name):
    n_elems, call = COLLECTIVES[name]
    x = np.arange(1, n_elems + 1) * 10**comm.rank
    has_input = comm.rank == 0 or name not in ("broadcast", "scatter")
    return x.copy() if has_input else None, call(comm, x)


def draw_collective(name):
    before, after = zip(*ccl.spawn(run_collective, N_RANKS, name), strict=True)
    middle = [text(255, 48, name, weight="bold"), arrow(200, 310, 58)]
    save(name, 630, 114, [*buffers(10, before), *middle, *buffers(330, after)])


def draw_sequence(name, parties, steps):
    column_width, height = 190, 60 + len(steps) * ROW_HEIGHT
    centres = [75 + index * column_width for index in range(len(parties))]
    shapes = []
    for x, party in zip(centres, parties, strict=True):
        shapes += [box(x, 36, 1, height - 44, "#ccc"), box(x - 68, 8, 136, 28, COLORS[0])]
        shapes.append(text(x, 27, party, weight="bold"))
    for y, (source, target, words) in zip(itertools.count(68, ROW_HEIGHT), steps):
        if source == target:
            shapes += [box(centres[source] - 3, y - 14, 7, 18, COLORS[1])]
        else:
            shapes.append(arrow(centres[source], centres[target], y + 6))
        shapes.append(text(centres[min(source, target)] + 12, y, words, "start"))
    save(name, centres[-1] + 75, height, shapes)


if __name__ == "__main__":
    for collective in COLLECTIVES:
        draw_collective(collective)
    draw_sequence("one_init", *ONE_INIT)
    draw_sequence("one_call", *ONE_CALL)
