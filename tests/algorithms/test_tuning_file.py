import json

import pytest

from ccl.algorithms import Topology
from ccl.algorithms.cost import Figures, LinkFigures
from ccl.algorithms.selection import Selector, check_settings
from ccl.algorithms.tuning_file import Cluster, Rule, Tuning, read_tuning, write_tuning
from ccl.errors import ArgumentError

TOPOLOGY = Topology("abb")
TUNING = Tuning(
    Cluster.of(TOPOLOGY),
    Figures(network=LinkFigures(1e6, 1.0)),
    {"all_reduce": (Rule(1024, "star"), Rule(None, "ring")), "gather": (Rule(8, "tree"),)},
)


@pytest.fixture
def path(tmp_path):
    write_tuning(tmp_path / "my tuning.json", TUNING)
    return tmp_path / "my tuning.json"


def test_round_trip(path):
    assert read_tuning(path) == TUNING
    assert list(path.parent.iterdir()) == [path]


def test_rules_decide_and_the_model_fills_the_gaps(path):
    selector = Selector(Topology("aab"), 0, tuner=str(path))
    chosen = [selector.choose("all_reduce", nbytes).algorithm for nbytes in (0, 1024, 1025)]
    assert chosen == ["star", "star", "ring"]
    assert [selector.choose("gather", n).algorithm for n in (8, 9)] == ["tree", "direct"]
    assert selector.choose("all_reduce", 4096, rank_order=True).algorithm != "ring"
    forced = Selector(TOPOLOGY, 0, algorithm="tree", tuner=str(path))
    assert forced.choose("all_reduce", 8).algorithm == "tree"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_the_same_however_it_was_saved(path, encoding):
    agreed = check_settings(None, str(path))
    text = path.read_text().replace("\n", "\r\n").replace("1.0", "1").replace("1024", "1024.0")
    text = text.replace('"all_reduce"', '"AllReduce"').replace('"star"', '" Star"')
    other = path.with_name("other")
    other.write_bytes(text.encode(encoding))
    assert check_settings(None, str(other)) == agreed
    write_tuning(other, TUNING._replace(figures=Figures()))
    assert check_settings(None, str(other)) != agreed


def test_another_cluster(path):
    message = "another cluster.* 1 host of 2 ranks and 1 host of 1 rank, .* 16 hosts of 1 rank"
    wide = Topology(range(16))
    with pytest.raises(ArgumentError, match=message):
        Selector(wide, 0, tuner=str(path))
    with pytest.raises(ArgumentError, match="without shared memory"):
        Selector(Topology("abb", network_only=True), 0, tuner=str(path))
    # A child of a split drops the rules, and still knows that the network is far.
    child = Selector(wide, 0, tuner=str(path), inherited=True)
    assert child.choose("all_reduce", 1 << 16).algorithm == "direct"
    assert Selector(wide, 0).choose("all_reduce", 1 << 16).algorithm != "direct"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "lacks"),
        ({"version": 2}, "version 2, and this ccl reads version 1"),
        ({"algoritms": {}}, "has 'algoritms'"),
        ({"cluster": None}, "cluster is None"),
        ({"cluster": {"ranks_per_host": [2, "1"]}}, "cluster needs"),
        ({"figures": {"shm": {"latency_us": 1}}}, "figures.shm.bandwidth_gb_s is None"),
        ({"figures": {"switch_us": float("nan")}}, "figures.switch_us is nan"),
        ({"figures": {"copy_gb_s": 0}}, "figures.copy_gb_s is 0"),
        ({"algorithms": {"sum": []}}, "no collective 'sum'"),
        ({"algorithms": {"scan": "ring"}}, "expected a list"),
        ({"algorithms": {"scan": [{"algorithm": "star"}]}}, "scan has no algorithm 'star'"),
        ({"algorithms": {"scan": [{"max_bytes": 1}]}}, "expected a name"),
        ({"algorithms": {"scan": [{"algorithm": "ring"}] * 2}}, "null only last"),
        ({"algorithms": {"scan": [{"algorithm": "ring", "max_bytes": 4}] * 2}}, "rising"),
    ],
)
def test_wrong_contents(path, change, message):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ArgumentError, match=f"my tuning.json.*{message}"):
        check_settings(None, str(path))


def test_damaged_files(path):
    for data in b"", path.read_bytes()[:-20], b"\xff\x00\x80", b"[" * 100_000, b" " * (5 << 20):
        path.write_bytes(data)
        with pytest.raises(ArgumentError, match=r"my tuning.json is damaged.*ccl tune"):
            read_tuning(path)


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(ArgumentError, match="neither a tuning file nor a plugin"):
        check_settings(None, str(tmp_path / "none.json"))
    with pytest.raises(ArgumentError, match="cannot write"):
        write_tuning(tmp_path / "none" / "tuning.json", TUNING)


def test_a_bad_tuning_does_not_replace_a_good_one(path):
    with pytest.raises(ArgumentError, match="switch_us is -1"):
        write_tuning(path, TUNING._replace(figures=Figures(switch_us=-1)))
    assert read_tuning(path) == TUNING
