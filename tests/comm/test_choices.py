"""The engine keeps each of Python's answers for many calls. That must change none of them."""

import threading

import numpy as np

from ccl.algorithms import Topology, Tuner, register_tuner
from ccl.algorithms.cost import Figures
from ccl.algorithms.tuning_file import Cluster, Rule, Tuning, write_tuning
from ccl.comm.diagnosis.call import Call
from support.threads import as_ranks, on_threads


def algorithms_at(comm, sizes_bytes):
    names = []
    for nbytes in sizes_bytes:
        work = comm.all_reduce(np.zeros(nbytes, np.uint8), async_op=True)
        work.wait()
        names.append(Call.of(work._runs[0]).method.split(",")[0])
    return names


def test_the_bounds_of_a_tuning_file_are_exact(tmp_path):
    rules = {"all_reduce": (Rule(1100, "star"), Rule(1102, "tree"), Rule(None, "ring"))}
    write_tuning(tmp_path / "t.json", Tuning(Cluster.of(Topology("aaa")), Figures(), rules))
    sizes_bytes = [1099, 1104, 1101, 1100, 1103, 1102]
    wanted = ["star", "ring", "tree", "star", "ring", "tree"]
    assert on_threads(algorithms_at, 3, sizes_bytes, tuner=str(tmp_path / "t.json")) == [wanted] * 3


def test_a_tuner_is_asked_once_for_each_size_and_on_one_thread():
    asked = {}

    class ByParity(Tuner):
        def choose(self, collective, nbytes, costs_us):
            if collective == "all_reduce":
                asked.setdefault(self, []).append((nbytes, threading.get_native_id()))
                return "ring" if nbytes % 2 else "star"
            return None

    register_tuner("by_parity", ByParity)
    sizes_bytes = list(range(1000, 1040))
    chosen = on_threads(algorithms_at, 3, sizes_bytes * 2, tuner="by_parity")
    assert chosen == [["star", "ring"] * 40] * 3
    assert len(asked) == 3
    for questions in asked.values():
        assert [nbytes for nbytes, _ in questions] == sizes_bytes
        assert len({thread for _, thread in questions}) == 1


FIELDS = [("id", "i4"), ("weight", "f4")]
EQUAL_DTYPES = [
    *(np.dtype((np.record, FIELDS)), np.dtype(FIELDS), np.dtype(FIELDS, align=True)),
    *(np.dtype("u2", metadata={"enum": {"A": 0}}), np.dtype("u2")),
]


@as_ranks(3)
def test_a_dtype_is_not_taken_for_an_equal_one_that_came_before(comm):
    comm.sendrecv(first := np.zeros(1, EQUAL_DTYPES[comm.rank]), comm.rank, first, comm.rank)
    for dtype in EQUAL_DTYPES:
        x = np.zeros(3, dtype)
        for result in comm.all_gather(x), comm.all_gather(x, counts="auto"), comm.scatter(x):
            assert (str(result.dtype), result.dtype.metadata) == (str(dtype), dtype.metadata)
