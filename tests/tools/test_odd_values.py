"""Control characters, huge values, NaN and NUL, wherever a user can put them."""

import copy
import json
import math
import random

import pytest

import ccl
from ccl.algorithms import tuning_file
from ccl.npu import options
from ccl.tools.bench import results
from support.tools import command, read_records, refusal

FORGERY = "x\x1b[2J\nFORGED\u202e"
ODD_VALUES = [math.nan, math.inf, -math.inf, -1, 10**400, "\0", "\ud800", FORGERY, "y" * 10**5]
ODD_VALUES += [None, [], {}, [math.nan]]


def check_text(text):
    assert len(text) < 20_000 and text.replace("\n", "").isprintable(), ascii(text[:500])
    assert "\nFORGED" not in text


def paths_in(value):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from [(key,), *((key, *rest) for rest in paths_in(item))]


def mutations(document, most=math.inf):
    """Copies of a JSON document, each with one odd value in it."""
    changes = [(path, value) for path in paths_in(document) for value in ODD_VALUES]
    for (*parents, key), value in random.Random(0).sample(changes, min(most, len(changes))):
        mutant = holder = copy.deepcopy(document)
        for parent in parents:
            holder = holder[parent]
        holder[key] = value
        yield mutant


def test_an_abort_reason_cannot_forge_a_line(caplog):
    caplog.set_level("INFO", "ccl")
    with ccl.init() as comm:
        comm.abort(FORGERY + "z" * 10**7)
        with pytest.raises(ccl.AbortedError) as caught:
            comm.barrier()
    for text in str(caught.value), caplog.text:
        check_text(text)
        assert r"x\x1b[2J\nFORGED" in text


def test_a_variable_cannot_forge_a_line(caplog, monkeypatch):
    caplog.set_level("INFO", "ccl")
    monkeypatch.setenv("CCL_TUNER", FORGERY)
    with pytest.raises(ccl.ArgumentError):
        ccl.init()
    assert "FORGED" in caplog.text
    check_text(caplog.text)


@pytest.mark.parametrize("value", [FORGERY, "y" * 10**7, "a\0b"], ids=["forgery", "huge", "nul"])
def test_text_in_arguments(value):
    with ccl.init() as comm:
        for call in [
            lambda: comm.all_reduce(1, value),
            lambda: comm.broadcast(1, root=value),
            lambda: ccl.UniqueId(value),
            lambda: ccl.get_unique_id(value),
            *(
                lambda field=field: ccl.init(ccl.Config(**{field: value}))
                for field in ("timeout", "transport", "algorithm", "tuner")
            ),
        ]:
            with pytest.raises(ccl.Error) as caught:
                call()
            check_text(str(caught.value))


@pytest.mark.parametrize("value", [FORGERY, "y" * 10**5], ids=["forgery", "huge"])
def test_text_on_command_lines(value):
    for *words, last in map(
        str.split,
        [
            *("bench --tuner", "bench -d", "bench -b", "bench -z", "bench --unknown", "bench --"),
            *("run --", "run -n", "run --bind", "trace --", "replay --", "topo --ranks"),
        ],
    ):
        check_text(refusal(*words, last, value))
    check_text(refusal(value))


def test_npu_configs(tmp_path, monkeypatch):
    monkeypatch.setenv("CCL_NPU_CONFIG", str(path := tmp_path / "npu.json"))
    for mutant in mutations(options.Options()._asdict() | {"version": 1}):
        path.write_text(json.dumps(mutant))
        try:
            config = options.read_config()
        except ccl.ArgumentError as error:
            check_text(str(error))
            assert "twice" not in str(error)
        else:
            assert "nan" not in repr(config) and r"\x00" not in repr(config)


def test_tuning_files(tmp_path):
    path = tmp_path / "tuning.json"
    document = {"format": tuning_file.FORMAT, "version": 1, "cluster": {"ranks_per_host": [2]}}
    document["algorithms"] = {"all_reduce": [{"max_bytes": 64, "algorithm": "ring"}]}
    path.write_text(json.dumps(document))
    tuning_file.write_tuning(path, tuning_file.read_tuning(path))
    for mutant in mutations(json.loads(path.read_text())):
        path.write_text(json.dumps(mutant))
        try:
            figures = repr(tuning_file.read_tuning(path).figures)
        except ccl.ArgumentError as error:
            check_text(str(error))
        else:
            assert "nan" not in figures and "inf" not in figures


def test_traces(recordings, tmp_path):
    (folder := tmp_path / "trace").mkdir()
    for mutant in mutations(read_records(recordings / "slow"), most=300):
        for rank, records in enumerate(mutant):
            lines = map(json.dumps, records if isinstance(records, list) else [records])
            (folder / f"{rank}.ccl.jsonl").write_text("".join(f"{line}\n" for line in lines))
        for flags in (), ("--json", "-o", tmp_path / "timeline.json"):
            result = command("trace", folder, *flags)
            assert result.status in (0, 2)
            check_text(result.err + result.out * (not flags))
        if result.status == 0:
            for text in result.out, (tmp_path / "timeline.json").read_text():
                json.loads(text, parse_constant=pytest.fail)


def test_benchmark_results(tmp_path):
    path = tmp_path / "run.json"
    assert command("bench", "-b", 8, "-e", 8, "-J", path).status == 0
    for mutant in mutations(json.loads(path.read_text())):
        path.write_text(json.dumps(mutant))
        try:
            curves = results.read(str(path))
        except ccl.ArgumentError as error:
            check_text(str(error))
        else:
            for traits, *columns in curves:
                check_text(" ".join(traits))
                assert all(0 <= float(x) < math.inf for column in columns for x in column)
