"""Every algorithm and `ccl topo`, on real processes."""

import json
import subprocess
import sys

import numpy as np
import pytest

import ccl
from ccl.algorithms.catalog import BUILT_IN
from support.ranks import run

NAMES = sorted({algorithm.name for algorithm in BUILT_IN})


@pytest.mark.parametrize(
    ("hosts", "channels"), [("aa", None), ("aaaaa", None), ("abacabc", None), ("aba", 3)]
)
def test_every_algorithm_gives_numpys_values(hosts, channels):
    collectives = {name: {a.collective for a in BUILT_IN if a.name == name} for name in NAMES}

    def compare(comm, wanted, data):
        rank, size, root = comm.rank, comm.size, comm.size // 2
        n_rows = data.shape[1] // size
        total, mine = data.sum(axis=0), slice(rank * n_rows, (rank + 1) * n_rows)
        counts = [n_rows * (r % 3) // 2 for r in range(size)]  # Some ranks give nothing.
        ends = np.cumsum([0, *counts])
        ragged = slice(ends[rank], ends[rank + 1])
        joined = np.concatenate([row[:count] for row, count in zip(data, counts, strict=True)])
        cases = {
            "all_reduce": (comm.all_reduce, total),
            "reduce": (lambda x: comm.reduce(x, root=root), total if rank == root else None),
            "broadcast": (lambda x: comm.broadcast(x, root), data[root]),
            "scan": (comm.scan, data[: rank + 1].sum(axis=0)),
            "exclusive_scan": (lambda x: comm.scan(x, exclusive=True), data[:rank].sum(axis=0)),
            "all_to_all": (comm.all_to_all, data[:, mine].ravel()),
            "all_gather": (lambda x: comm.all_gather(x[: counts[rank]], counts=counts), joined),
            "gather": (
                lambda x: comm.gather(x[: counts[rank]], root, counts=counts),
                joined if rank == root else None,
            ),
            "reduce_scatter": (
                lambda x: comm.reduce_scatter(x[: ends[-1]], counts=counts),
                total[ragged],
            ),
            "scatter": (
                lambda x: comm.scatter(
                    x[: ends[-1]] if rank == root else None, root, counts=counts
                ),
                data[root, ragged],
            ),
            "barrier": (lambda x: comm.barrier(), None),
        }
        for collective in sorted(wanted):
            call, expected = cases[collective]
            label = f"{collective}:{comm.config.algorithm} of {n_rows} rows"
            np.testing.assert_array_equal(call(data[rank].copy()), expected, label)
        return len(wanted)

    def job(world):
        size, generator = world.size, np.random.default_rng(0)
        most_rows = 70_001 if channels else 70_001 // size  # Only large chunks are striped.
        inputs = [generator.integers(1 << 40, size=(size, size * n)) for n in (1, 37, most_rows)]
        n_compared = 0
        for name, wanted in collectives.items():
            with world.split(0, config=ccl.Config(algorithm=name, min_channels=channels)) as comm:
                n_compared += sum(compare(comm, wanted, data) for data in inputs)
        return n_compared

    results = run(job, len(hosts), placement=list(hosts))
    assert results == [3 * len(BUILT_IN)] * len(hosts)


@pytest.mark.parametrize(
    ("line", "transport"), [("topo --ranks 3", "shm"), ("run -n 3 -m ccl topo", "tcp")]
)
def test_topo_asks_real_ranks(line, transport, monkeypatch):
    monkeypatch.setenv("CCL_TRANSPORT", transport)
    command = [sys.executable, "-m", "ccl", *line.split(), "--format", "json"]
    document = json.loads(subprocess.check_output(command).removeprefix(b"[0] "))
    assert document["hosts"] == [[0, 1, 2]]
    assert [link["transport"] for link in document["links"]] == [transport] * 3
