"""A trainer pushes each new version of its weights to workers that never stop computing.

    ccl run -n 3 examples/publish_weights.py

Each worker has room for two versions. The trainer writes into the one that is not in use, and then
raises that worker's version number. The worker looks at the number between two batches, and signals
once it has moved on. Only then is the old room written again, so no worker reads a torn version.
"""

import numpy as np

import ccl

TRAINER, WIDTH, N_VERSIONS = 0, 256, 50


def weights_of(version: int) -> np.ndarray:
    """In place of training. Every element changes with every version."""
    return np.arange(WIDTH * WIDTH, dtype=np.float32).reshape(WIDTH, WIDTH) + version


def publish(rooms: ccl.Window, latest: ccl.Window, workers: range) -> None:
    for version in range(1, N_VERSIONS + 1):
        weights = weights_of(version)
        for worker in workers:
            if version > 1:
                latest.wait_signal(worker)  # It has left the room that this version takes.
            rooms.put(weights, worker, offset=version % 2 * weights.size)
            rooms.flush(worker)
            latest.fetch_add(1, worker)


def serve(rooms: ccl.Window, latest: ccl.Window, rank: int) -> int:
    """The number of batches that it has computed."""
    batch, version, n_batches = np.ones((8, WIDTH), np.float32), 0, 0
    while version < N_VERSIONS:
        if (newest := latest.fetch_add(0, rank)) > version:
            version = newest
            latest.signal(TRAINER)
        weights = rooms.local[version % 2]
        batch @ weights
        assert version == 0 or np.array_equal(weights, weights_of(version)), "a torn version"
        n_batches += 1
    return n_batches


def main(comm: ccl.Communicator) -> None:
    n_rooms = 0 if comm.rank == TRAINER else 2
    with (
        comm.window((n_rooms, WIDTH, WIDTH), np.float32) as rooms,
        comm.window(1, np.int64) as latest,
    ):
        if comm.rank == TRAINER:
            publish(rooms, latest, range(1, comm.size))
        else:
            n_batches = serve(rooms, latest, comm.rank)
            print(f"{n_batches} batches on {N_VERSIONS} versions, and none was torn")


if __name__ == "__main__":
    with ccl.init() as world:
        main(world)
