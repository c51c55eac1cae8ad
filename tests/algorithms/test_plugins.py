import pytest

from ccl.algorithms import Schedule, Topology, Tuner, algorithm, register_algorithm, register_tuner
from ccl.algorithms.catalog import find
from ccl.algorithms.selection import Selector, check_settings
from ccl.errors import ArgumentError

FOUR = Topology("aabb")


def borrowed(built_in, **options):
    return algorithm("all_reduce", "mine", **options)(find("all_reduce", built_in, "test").build)


def tuned(**methods):
    register_tuner("mine", type("Mine", (Tuner,), methods))
    return Selector(FOUR, 0, tuner="Mine", max_channels=6)


def test_a_registered_algorithm_runs_only_when_named():
    mine = register_algorithm(borrowed("direct"))
    choice = Selector(FOUR, 3, algorithm="mine").choose("all_reduce", 8)
    assert choice.algorithm.startswith("mine#") and choice.schedule == mine.schedule(3, FOUR)
    assert Selector(Topology("aa"), 0).choose("all_reduce", 8).algorithm == "direct"


def test_a_broken_algorithm_fails_the_init():
    register_algorithm(algorithm("all_reduce", "mine")(lambda rank, topology: Schedule([])))
    with pytest.raises(ArgumentError, match=r"'mine' is wrong for size 4.* never written"):
        Selector(FOUR, 0, algorithm="mine")


def test_each_root_is_checked_before_it_runs():
    good = find("broadcast", "ring", "test").build
    register_algorithm(algorithm("broadcast", "mine")(lambda rank, t, root: good(rank, t, 0)))
    selector = Selector(FOUR, 0, algorithm="mine")
    assert selector.choose("broadcast", 8).algorithm.startswith("mine#")
    with pytest.raises(ArgumentError, match="root 1"):
        selector.choose("broadcast", 8, root=1)


def test_an_algorithm_is_left_out_where_its_needs_are_not_met():
    register_algorithm(borrowed("ring", needs=lambda topology: topology.size == 4))
    for host_ids, used in ("aaaa", True), ("aaa", False):
        choice = Selector(Topology(host_ids), 0, algorithm="mine").choose("all_reduce", 8)
        assert choice.algorithm.startswith("mine#") is used


def test_ranks_with_different_algorithms_of_one_name_disagree():
    agreed = []
    for built_in in ("ring", "ring", "tree"):
        register_algorithm(borrowed(built_in))
        agreed.append(Selector(FOUR, 0, algorithm="mine").choose("all_reduce", 8).algorithm)
    assert agreed[0] == agreed[1] != agreed[2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: register_algorithm(print), "expected a function under"),
        (lambda: register_algorithm(algorithm("gather", "Ring")(print)), "'ring' is built in"),
        (lambda: algorithm("all_reduce", "a;b"), "name='a;b'"),
        (lambda: algorithm("sum", "mine"), "no collective 'sum'"),
        (lambda: register_tuner("auto", Tuner), "name='auto'"),
        (lambda: register_tuner("mine", 3), "factory=3"),
    ],
)
def test_bad_registrations(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


def test_a_tuners_life_cycle():
    events = []

    def choose(self, collective, nbytes, costs_us):
        events.append((self.nranks, self.n_hosts, collective, nbytes))
        slowest = max(costs_us, key=costs_us.get)
        costs_us.clear()
        return slowest if nbytes == 9 else None

    selector = tuned(choose=choose, close=lambda self: events.append("close"))
    assert selector.choose("all_reduce", 9).algorithm == "ring"
    assert selector.choose("all_reduce", 10) == Selector(FOUR, 0).choose("all_reduce", 10)
    selector.close()
    selector.close()
    assert events == [(4, 2, "all_reduce", 9), (4, 2, "all_reduce", 10), "close"]


def test_a_tuner_cannot_break_a_calls_needs_or_the_configs_limits():
    selector = tuned(choose=lambda *_: "ring", channels=lambda *_: 9)
    assert selector.choose("all_reduce", 8, rank_order=True).algorithm != "ring"
    assert selector.choose("all_reduce", 1 << 22).channels == 6


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        *(
            ({name: lambda *_: 1 / 0}, "raised ZeroDivisionError")
            for name in ("__init__", "choose", "channels", "close")
        ),
        ({"choose": lambda *_: "rign"}, "no algorithm 'rign'"),
        ({"choose": lambda *_: "bruck"}, "all_reduce has no algorithm 'bruck'"),
        ({"channels": lambda *_: 0}, "channels=0"),
        ({"__new__": lambda *_: 3}, "expected a Tuner"),
    ],
)
def test_a_failing_tuner_is_named(methods, message):
    with pytest.raises(ArgumentError, match=f"tuner 'Mine'.*{message}"):
        selector = tuned(**methods)
        selector.choose("all_reduce", 1 << 24)
        selector.close()


def test_the_manuals_package(install, manuals_package):
    install(*manuals_package)
    assert check_settings("relay", "Prefer-Ring")["tuner"] == "prefer_ring"
    for size in range(1, 6):
        selector = Selector(Topology([0] * size), 0, algorithm="relay", tuner="prefer-ring")
        assert selector.choose("broadcast", 8, root=size - 1).algorithm.startswith("relay#")
        assert selector.choose("all_reduce", 1 << 26).algorithm == "ring"
    with pytest.raises(ArgumentError, match=r"known plugins: prefer_ring"):
        check_settings(None, "other")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", r"'mine' \(my_plugin:thing\) raised ModuleNotFoundError"),
        ("raise SystemExit(3)", "'mine' .* raised SystemExit"),
        ("thing = 3", "'mine' is 3, expected"),
    ],
)
def test_a_package_that_fails_to_load_is_named_and_harms_no_other_setting(install, source, message):
    install(
        source, "[ccl.algorithms]\nmine = my_plugin:thing\n[ccl.tuners]\nmine = my_plugin:thing"
    )
    for settings in ("mine", None), (None, "mine"):
        with pytest.raises(ArgumentError, match=message):
            check_settings(*settings)
    with pytest.raises(ArgumentError, match=r"there are .* mine,"):
        check_settings("other", None)
