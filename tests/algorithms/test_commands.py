"""`ccl topo` and `ccl predict`, on described clusters."""

import json

import pytest

from ccl.algorithms.cost import Figures, LinkFigures
from ccl.algorithms.tuning_file import Cluster, Tuning, write_tuning
from ccl.tools.main import main


@pytest.fixture
def run(capsys):
    def run(line):
        assert main(line.split()) == 0
        return capsys.readouterr().out

    return run


def test_topo_as_text(run):
    text = run("topo --ranks-per-host 2,1")
    assert text.startswith("host 0: ranks 0, 1\nhost 1: rank 2\n")
    assert "ring: 0 -shm-> 1 -tcp-> 2 -tcp-> 0\n" in text
    assert text.endswith("tree 1:\n2\n`- 1 (tcp)\n   `- 0 (shm)\n")


def test_topo_as_json(run):
    document = json.loads(run("topo --hosts 2 --ranks-per-host 2 --format JSON"))
    assert document["hosts"] == [[0, 1], [2, 3]]
    assert document["trees"][0][0] == {"parent": None, "children": [2, 1]}
    assert {"ranks": [2, 3], "transport": "shm"} in document["links"]
    assert {"ranks": [0, 3], "transport": "tcp"} in document["links"]


def test_topo_for_graphviz(run):
    text = run("topo --hosts 2 --ranks-per-host 2 --format dot")
    assert text.count("subgraph") == 2
    assert text.count("->") == 4 + 3 + 3
    assert '1 -> 2 [color=black, label="tcp"]' in text


def test_topo_prints_a_schedule(run):
    line = "topo --hosts 3 --schedule Broadcast:ring --root 2 --rank 0"
    steps = ["recv output[0] from rank 2", "send output[0] to rank 1"]
    assert run(line).endswith(f"rank 0\n  round 0    {steps[0]}\n  round 1    {steps[1]}\n")
    [schedule] = json.loads(run(f"{line} --format json"))["schedules"]
    assert schedule["rounds"] == [[step] for step in steps]


def test_predict_says_that_it_is_a_model(run):
    lines = run("predict --hosts 128 --ranks-per-host 8 --preset Ascend-910B").splitlines()
    assert "model, not a measurement" in lines[0]
    assert "# inside a host: 2 us, 28 GB/s" in lines
    assert lines[-1].split()[0] == str(1 << 30)
    assert lines[-1].split()[-1] == "two_level"


def test_predict_takes_link_speeds_from_flags_or_a_file(run, tmp_path):
    write_tuning(tmp_path / "t", Tuning(Cluster((1,)), Figures(network=LinkFigures(1000, 3)), {}))
    line = "predict --hosts 4 --ranks-per-host 2 --sizes 8 --json"
    text = run(f"{line} --network-latency 1000")
    assert run(f"{line} --tuning {tmp_path / 't'}") == text
    [result] = json.loads(text)["results"]
    assert result["time_us"]["ring"] == pytest.approx(7000, rel=0.02)
    assert result["time_us"][result["choice"]] == pytest.approx(1000, rel=0.02)


@pytest.mark.slow
def test_predict_for_100_000_ranks(run):
    assert "# ranks: 100000" in run("predict --hosts 12500 --ranks-per-host 8")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict", "give a cluster"),
        ("predict sum --hosts 2", "no collective 'sum'"),
        ("predict --hosts 0", "--hosts=0"),
        ("predict --hosts 100000 --ranks-per-host 100000", "10000000000 ranks"),
        ("predict --hosts 3 --ranks-per-host 1,2", "2 counts, expected 1 or 3"),
        ("predict --ranks-per-host two", "'two'"),
        ("predict --hosts 2 --sizes 1X", "'1X'"),
        ("predict --hosts 2 --network-bandwidth 0", "got '0'"),
        ("predict --hosts 2 --tuning /no/such/file", "cannot read"),
        ("topo --hosts 2 --ranks 2", "not both"),
        ("topo --hosts 2 --rank 1", "belong to --schedule"),
        ("topo --hosts 2 --schedule ring", "COLLECTIVE:ALGORITHM"),
        ("topo --hosts 2 --schedule gather:ring", "it has direct, tree"),
        ("topo --hosts 2 --schedule gather:tree --root 2", "--root=2"),
        ("topo --hosts 2 --schedule gather:tree --format dot", "no Graphviz form"),
        ("topo --hosts 9999 --schedule gather:tree", "pick a --rank"),
    ],
)
def test_bad_input(capsys, line, message):
    assert main(line.split()) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out
