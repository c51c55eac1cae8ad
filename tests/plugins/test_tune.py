"""`ccl tune`, and the arithmetic behind it."""

import subprocess
import sys

import pytest

from ccl.algorithms import Topology, fitting
from ccl.algorithms.collectives import COLLECTIVES
from ccl.algorithms.cost import Figures, LinkFigures
from ccl.algorithms.tuning_file import Cluster, Rule, read_tuning
from ccl.tools import timing
from ccl.tools.main import main
from support.threads import on_threads


@pytest.mark.parametrize(
    ("line", "collectives"),
    [
        ("tune --ranks 2", set(COLLECTIVES)),
        ("run -n 2 -m ccl tune --collectives AllReduce,barrier", {"all_reduce", "barrier"}),
    ],
)
def test_writes_a_file_that_a_communicator_takes(line, collectives, tmp_path, monkeypatch):
    path = tmp_path / "my tuning.json"
    command = [sys.executable, "-P", "-m", "ccl", *line.split(), "--seconds", "0.05"]
    with monkeypatch.context() as patch:
        patch.setenv("CCL_TUNER", str(path))  # As when one tunes again; it does not exist yet.
        patch.setenv("CCL_DETERMINISTIC", "1")
        output = subprocess.check_output([*command, "--max-bytes", "256", "-o", path], text=True)
    assert output.count(f"Wrote {path}") == 1
    tuning = read_tuning(path)
    assert tuning.cluster == Cluster((2,)) and set(tuning.rules) == collectives
    assert tuning.figures.shm != Figures().shm and tuning.figures.network == Figures().network
    assert on_threads(lambda comm: comm.all_reduce(comm.rank + 1), 2, tuner=path) == [3, 3]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "one rank has nothing to measure"),
        ("--ranks 1", "--ranks=1"),
        ("--ranks 2 --collectives sum", "no collective 'sum'"),
        ("--ranks 2 --max-bytes 1", "--max-bytes=1"),
        ("--ranks 2 --seconds inf", "--seconds"),
        ("--ranks 2 -o no/such/folder", "--output no/such/folder"),
    ],
)
def test_bad_input(line, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["tune", *line.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_fit_finds_a_far_and_slow_network():
    topology, truth = Topology("aabbcc"), Figures(network=LinkFigures(1000.0, 0.1))
    names = dict.fromkeys(timing.candidates("all_reduce", topology), 0.0)
    cells = {("all_reduce", nbytes): names for nbytes in (8, 1 << 16, 1 << 22)}
    found = fitting.fit_figures(fitting.predict(cells, topology, truth), topology)
    assert found.network == pytest.approx(truth.network, rel=0.1)


def test_rules_change_half_way_and_not_for_a_trifle():
    timings = {
        ("all_reduce", 1024): {"ring": 10.0, "direct": 10.2},
        ("all_reduce", 4096): {"ring": 20.0, "direct": 30.0},
        ("all_reduce", 256): {"ring": 9.0, "direct": 5.0},
        ("barrier", 0): {"star": 2.0, "tree": 1.0},
    }
    assert fitting.find_rules(timings) == {
        "all_reduce": (Rule(2048, "direct"), Rule(None, "ring")),
        "barrier": (Rule(None, "tree"),),
    }
