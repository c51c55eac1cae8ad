import json
import shutil
import threading

import numpy as np

import ccl
from support import ranks
from support.tools import calls_in, command, read_records, refusal


def sequence(records):
    """What a process called, on which communicator and from where."""
    members = {r["id"]: (r["rank"], r["size"]) for r in records if "rank" in r}
    calls = []
    for call in calls_in(records):
        arguments = dict(call["arguments"])
        for name in "obj", "objs", "config":  # A stand-in's pickle is a few bytes longer.
            arguments.pop(name, None)
        if "error" in call["end"]:
            arguments = call["end"]["error"][0]
        if call["name"] != "shrink":
            what = call["name"], arguments, call["site"], "group" in call
            calls.append((*what, members[call["communicator"]]))
    return calls


def test_a_replay_makes_the_recorded_calls_under_other_settings(recordings, tmp_path, monkeypatch):
    monkeypatch.setenv("CCL_TRACE", str(tmp_path))
    flags = "--transport", "tcp", "--algorithm", "all_reduce:tree", "--json"
    result = command("replay", recordings / "everything", *flags)
    assert (result.status, result.err) == (0, ""), result.out
    before, after = read_records(recordings / "everything"), read_records(tmp_path)
    assert [sequence(records) for records in after] == [sequence(records) for records in before]
    assert {r["config"]["transport"] for r in after[0] if "config" in r} == {"tcp"}
    assert calls_in(after[0])[2]["end"]["algorithm"].startswith("tree")
    pickled = next(call for call in calls_in(after[0]) if call["name"] == "broadcast_object")
    assert 1200 < pickled["arguments"]["obj"]["pickled_bytes"] < 1300
    assert all(site["replayed_s"] > 0 for site in json.loads(result.out)["sites"])


def test_a_recorded_mismatch_comes_again_with_its_lines(tmp_path):
    def job(comm):
        comm.barrier()
        comm.all_reduce(np.zeros(4 + comm.rank))

    errors = ccl.spawn(job, 2, env={"CCL_TRACE": tmp_path}, return_exceptions=True, timeout=100)
    result = command("replay", tmp_path)
    assert result.status == 1
    assert "MismatchError, as in the recording" in result.out
    for line in str(errors[0]).splitlines()[1:3]:
        assert "test_replay.py" in line and line in result.out


def test_ranks_that_were_threads_are_replayed_as_threads(tmp_path, monkeypatch):
    def job(comm):
        with comm, comm.split(0, -comm.rank) as child:
            child.all_reduce(np.zeros(10))
            comm.all_gather_object(comm.rank)

    monkeypatch.setenv("CCL_TRACE", str(tmp_path))
    threads = [threading.Thread(target=job, args=[comm]) for comm in ccl.comm_init_all(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    result = command("replay", tmp_path, "--json")
    assert result.status == 0, result
    made = {site["call"]: site["calls"] for site in json.loads(result.out)["sites"]}
    assert made == {"init": 2, "split": 2, "all_reduce": 2, "all_gather_object": 2, "close": 4}
    assert len(list(tmp_path.iterdir())) == 1


def test_what_cannot_be_replayed_is_refused_before_anything_starts(recordings, tmp_path):
    assert "pigeon" in refusal("replay", recordings / "slow", "--transport", "pigeon")
    assert "--timeout='0'" in refusal("replay", recordings / "slow", "--timeout", "0")
    for path in sorted((recordings / "slow").iterdir())[:2]:
        shutil.copy(path, tmp_path)
    assert "no record of rank" in refusal("replay", tmp_path)


def test_a_partial_receive_is_replayed_as_one(tmp_path, monkeypatch):
    def job(comm):
        return comm.recv(np.zeros(9), 0, partial=True) if comm.rank else comm.send(np.ones(4), 1)

    monkeypatch.setenv("CCL_TRACE", str(tmp_path))
    ranks.run(job, 2)
    monkeypatch.delenv("CCL_TRACE")
    result = command("replay", tmp_path)
    assert (result.status, result.err) == (0, ""), result.out


def test_subgroups_and_named_colors_are_replayed(tmp_path, monkeypatch):
    def job(comm):
        lists = [[1, 0], [0, 1, 2]][:: -1 if comm.rank else 1]
        children = [comm.subgroup(iter(members)) for members in lists if comm.rank in members]
        children.append(comm.split(("row", comm.rank // 2)))
        for child in sorted(children, key=lambda child: child.parent_ranks):
            with child:
                child.all_reduce(np.ones(3))

    monkeypatch.setenv("CCL_TRACE", str(tmp_path / "before"))
    ranks.run(job, 3)
    monkeypatch.setenv("CCL_TRACE", str(tmp_path / "after"))
    result = command("replay", tmp_path / "before")
    assert (result.status, result.err) == (0, ""), result.out
    before, after = (
        sorted(map(repr, map(sequence, read_records(tmp_path / name))))
        for name in ("before", "after")
    )
    assert after == before
    assert "('subgroup', {'ranks': [1, 0]}" in "".join(after)
