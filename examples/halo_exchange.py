"""Heat spreads over a plate that is cut into a 2-D grid of blocks, one for each rank.

    ccl run -n 4 examples/halo_exchange.py

A block has a border of one cell, its halo, which holds copies of its neighbours' edges. The edges
travel while the inside of the block is computed. Columns are strided views, and need no copy.
"""

import math

import numpy as np

import ccl

SIDE, STEPS, DIFFUSIVITY = 96, 400, 0.2
INNER = slice(1, -1)


def initial_plate() -> np.ndarray:
    """A hot spot, off centre. The plate's surroundings stay at 0."""
    y, x = np.ogrid[:SIDE, :SIDE]
    return 100 * np.exp(-((y - 0.4 * SIDE) ** 2 + (x - 0.55 * SIDE) ** 2) / 50)


def grid_shape(nranks: int) -> tuple[int, int]:
    """As near to a square as the count allows."""
    n_rows = max(n for n in range(1, math.isqrt(nranks) + 1) if nranks % n == 0)
    return n_rows, nranks // n_rows


def diffuse(old: np.ndarray, new: np.ndarray) -> None:
    """One step for all the cells but those on the border."""
    around = old[:-2, INNER] + old[2:, INNER] + old[INNER, :-2] + old[INNER, 2:]
    new[INNER, INNER] = old[INNER, INNER] + DIFFUSIVITY * (around - 4 * old[INNER, INNER])


def simulate(comm: ccl.Communicator, n_steps: int = STEPS) -> np.ndarray | None:
    """Returns the whole plate on rank 0."""
    n_rows, n_columns = grid_shape(comm.size)
    row, column = divmod(comm.rank, n_columns)
    # At the plate's edge there is no neighbour, and that side of a call does nothing.
    up = comm.rank - n_columns if row > 0 else ccl.NOBODY
    down = comm.rank + n_columns if row < n_rows - 1 else ccl.NOBODY
    left = comm.rank - 1 if column > 0 else ccl.NOBODY
    right = comm.rank + 1 if column < n_columns - 1 else ccl.NOBODY

    band = np.array_split(initial_plate(), n_rows)[row]
    old = np.pad(np.array_split(band, n_columns, axis=1)[column], 1)
    new = old.copy()

    for step in range(n_steps + 1):
        if step % 100 == 0:
            peak = comm.reduce(float(old[INNER, INNER].max()), op="max", root=0)
            if comm.rank == 0:
                print(f"step {step:3}  hottest cell {peak:6.2f}")
        if step == n_steps:
            break
        exchanges = [
            comm.sendrecv(old[1, INNER], up, old[-1, INNER], down, async_op=True),
            comm.sendrecv(old[-2, INNER], down, old[0, INNER], up, async_op=True),
            comm.sendrecv(old[INNER, 1], left, old[INNER, -1], right, async_op=True),
            comm.sendrecv(old[INNER, -2], right, old[INNER, 0], left, async_op=True),
        ]
        diffuse(old[INNER, INNER], new[INNER, INNER])  # The cells that need no halo.
        for exchange in exchanges:
            exchange.wait()
        for edge in np.s_[:3], np.s_[-3:], np.s_[:, :3], np.s_[:, -3:]:
            diffuse(old[edge], new[edge])
        old, new = new, old

    blocks = comm.gather_object(old[INNER, INNER], root=0)
    if blocks is None:
        return None
    return np.block([blocks[first : first + n_columns] for first in range(0, comm.size, n_columns)])


if __name__ == "__main__":
    with ccl.init() as comm:
        simulate(comm)
