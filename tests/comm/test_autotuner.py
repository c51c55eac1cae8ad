"""The choice among methods, in C alone and with no real time."""

from support.cbuild import compile_and_run

SOURCES = ["tests/c/test_autotuner.c", "src/ccl/engine/core/autotuner.c"]


def methods_used(phases, folder, option=0):
    args = [option, *(number for phase in phases.values() for number in (*phase, 0)[:5])]
    return dict(zip(phases, compile_and_run(SOURCES, folder, args=args).split(), strict=True))


def test_it_follows_the_fastest_method_and_seldom_tries_the_rest(tmp_path):
    phases = {
        "short job": (32, 100, 300, 200),
        "steady": (20_000, 100, 300, 200),
        "the best slows down": (600, 400, 300, 200),
        "steady again": (20_000, 400, 300, 200),
        "another speeds up": (4_400, 400, 100, 200),
        "noise": (20_000, 102, 100, 200),
    }
    used = methods_used(phases, tmp_path)
    assert set(used["short job"]) == {"0"}
    assert 19_880 < used["steady"].count("0") < 20_000
    assert used["the best slows down"].endswith("2" * 16)
    assert used["steady again"].count("2") > 19_800
    assert used["another speeds up"][-200:].count("1") > 150
    assert used["noise"][-10_000:].count("0") > 9_800


def test_the_other_methods_take_the_option_where_it_suits_the_first(tmp_path):
    phases = {
        "it suits": (4_400, 300, 200, 500, 100),
        "it no longer does": (4_400, 200, 300, 100, 500),
    }
    used = methods_used(phases, tmp_path, option=1)
    assert used["it suits"].count("3") > 4_000
    assert used["it no longer does"].count("2") > 3_800
