import collections
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import ccl
from ccl.comm.trace import recorder
from support import launching
from support.processes import wait_until
from support.tools import calls_in, command, read_records, refusal, wait_for_calls


def summary_of(folder, *flags):
    result = command("trace", folder, "--json", *flags)
    assert result.status == 0, result.err
    return json.loads(result.out)


def timeline_of(folder, path):
    assert command("trace", folder, "-o", path).status == 0
    return json.loads(path.read_text())["traceEvents"]


def write_records(folder, files):
    folder.mkdir(exist_ok=True)
    for rank, records in enumerate(files):
        lines = "".join(f"{json.dumps(record)}\n" for record in records)
        (folder / f"{len(os.listdir(folder))}-{rank}.ccl.jsonl").write_text(lines)
    return folder


def test_every_call_of_a_communicator_is_traced():
    methods = {name for name in dir(ccl.Communicator) if callable(getattr(ccl.Communicator, name))}
    public = {name for name in methods if not name.startswith("_")}
    untraced = public - vars(recorder.traced(ccl.Communicator)).keys()
    assert untraced == {"wait_ready", "transport_to", "window"}


def test_nothing_is_in_the_way_when_off():
    program = "import ccl, sys; print(type(ccl.init()).__name__, 'ccl.comm.trace' in sys.modules)"
    assert launching.run(sys.executable, "-P", "-c", program).out == "Communicator False\n"


def test_records_hold_arguments_algorithms_tensors_and_lines(recordings):
    calls = calls_in(read_records(recordings / "everything")[2])
    assert all(call["end"] and call["ns"] <= call["end"]["ns"] for call in calls)
    assert [call["name"] for call in calls[:3]] == ["init", "barrier", "all_reduce"]
    file, line = calls[2]["site"]
    assert Path(file).read_text().splitlines()[line - 1].strip() == 'comm.all_reduce(x, "max")'
    x = {"dtype": "float32", "shape": [6, 5], "memory": "host"}
    assert calls[2]["arguments"] == {"x": x, "op": "max"}
    assert "tiles of" in calls[2]["end"]["algorithm"]
    by_name = {call["name"]: call for call in calls}
    assert by_name["split"]["arguments"]["color"] == 5
    assert by_name["all_gather"]["arguments"]["x"]["offset_in_out"] == 8
    assert (by_name["recv"]["end"]["sender"], by_name["recv_object"]["end"]["sender"]) == (1, 0)
    assert by_name["recv"]["group"] == by_name["send"]["group"]
    on_weights = [call for call in calls if call.get("tensor", [0, ""])[1] == "weights"]
    assert [call["mode"] for call in on_weights] == ["blocking", "stream", "stream", "stream"]
    assert all(call["end"]["algorithm"] for call in on_weights)


def test_no_data_and_no_secret_is_recorded(recordings):
    text = "".join(path.read_text() for path in (recordings / "everything").iterdir())
    assert "confidential" not in text and "123.456" not in text


def test_the_slow_rank_is_named_and_not_the_one_that_waits_for_it(recordings):
    summary = summary_of(recordings / "slow")
    assert summary["straggler"] == "rank 2"
    assert summary["ranks"][2]["caused_s"] > 1.0
    (recv,) = (site for site in summary["sites"] if site["call"] == "recv")
    assert (recv["calls"], recv["ranks"]) == (4, 2) and recv["waited_s"] > 0.5
    assert "The others wait for rank 2, most of all" in command("trace", recordings / "slow").out


def test_the_timeline_follows_the_trace_event_format(recordings, tmp_path):
    events = timeline_of(recordings / "everything", tmp_path / "timeline.json")
    by_phase, tracks = collections.defaultdict(list), collections.defaultdict(list)
    for event in events:
        assert type(event["pid"]) is int and type(event["name"]) is str
        by_phase[event["ph"]].append(event)
    assert by_phase.keys() == {"M", "X", "s", "f"}
    names = [e["args"]["name"][:6] for e in by_phase["M"] if e["name"] == "process_name"]
    assert names == ["rank 0", "rank 1", "rank 2"]
    calls = [event for event in by_phase["X"] if event["cat"] == "ccl"]
    for event in calls:
        assert type(event["tid"]) is int and event["ts"] >= 0 and event["dur"] >= 0
        tracks[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    for track in tracks.values():  # Perfetto drops slices that cross.
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(track)))
    assert len(by_phase["s"]) == 3 + 3 + 1
    for start, finish in zip(by_phase["s"], by_phase["f"], strict=True):
        assert start["id"] == finish["id"] and start["ts"] < finish["ts"]
        for end in start, finish:
            assert any(a <= end["ts"] <= b for a, b in tracks[end["pid"], end["tid"]])
    assert "p\x1b[2Jair" in {event["args"]["communicator"] for event in calls}


def test_an_arrow_points_at_a_slice_that_began_after_its_send(recordings, tmp_path):
    """Perfetto turns any other arrow round. Here each receive is posted long before its send."""
    events = timeline_of(recordings / "slow", tmp_path / "timeline.json")
    starts, finishes = ([e for e in events if e["ph"] == phase] for phase in "sf")
    assert len(starts) == 4
    for start, finish in zip(starts, finishes, strict=True):
        slices = [e for e in events if e["ph"] == "X" and e["tid"] == finish["tid"]]
        assert max(e["ts"] for e in slices if e["ts"] <= finish["ts"]) > start["ts"]


def test_another_hosts_clock_is_aligned_despite_offset_and_drift(recordings, tmp_path):
    def barriers(header, clock):
        """One every 10 s, which all leave together."""
        rank = header["pid"]
        yield header | {"ns": clock(0)}
        for number in range(60):
            begun = {"record": "call", "name": "barrier" if number else "init", "communicator": 0}
            begun |= {"mode": "blocking", "site": None, "arguments": {}, "id": number, "thread": 1}
            yield begun | {"ns": clock(10 * number + rank)}
            if not number:
                member = {"hash": "a", "rank": rank, "size": 2, "config": {}, "made_by": None}
                yield {"record": "communicator", "id": 0} | member
            yield {"record": "end", "id": number, "ns": clock(10 * number + 2)}

    header = read_records(recordings / "slow")[0][0]
    other = header | {"pid": 1, "clock": "other", "wall_ns": header["wall_ns"] - 7 * 10**9}
    files = [
        barriers(header | {"pid": 0}, lambda s: int(1e9 * s)),
        barriers(other, lambda s: int(1e9 * (5000 + s * 1.00005))),
    ]
    events = timeline_of(write_records(tmp_path / "trace", files), tmp_path / "timeline.json")
    starts_us = np.array([event["ts"] for event in events if event["ph"] == "X"]).reshape(2, 60)
    np.testing.assert_allclose(starts_us[1] - starts_us[0], 1e6, atol=1)
    assert summary_of(tmp_path / "trace")["straggler"] == "rank 1"


def test_a_rank_killed_inside_a_call_has_left_its_record(tmp_path):
    def job(comm):
        pid = comm.broadcast(os.getpid(), root=1)
        if comm.rank == 0:
            wait_for_calls(tmp_path, "recv", 1)
            os.kill(pid, signal.SIGKILL)
        comm.recv(np.zeros(3), 1 - comm.rank)

    ccl.spawn(job, 2, env={"CCL_TRACE": tmp_path}, return_exceptions=True, timeout=100)
    first, second = summary_of(tmp_path)["problems"]
    assert first.startswith("rank 1 never finished recv at test_trace.py:")
    assert second.startswith("rank 0, recv at test_trace.py:") and "RankLostError" in second
    assert "No rank stands out" not in command("trace", tmp_path).out


def test_the_rank_that_never_came_to_a_collective_is_blamed(tmp_path):
    def job(comm):
        comm.barrier()
        if comm.rank == 1:
            return wait_until(lambda: comm.error)
        if comm.rank == 0:
            wait_for_calls(tmp_path, "all_reduce", 1)
        return comm.all_reduce(np.zeros(3), timeout=None if comm.rank else 1)

    ccl.spawn(job, 3, env={"CCL_TRACE": tmp_path}, return_exceptions=True, timeout=100)
    summary = summary_of(tmp_path)
    assert summary["problems"][0].startswith("rank 1 never came to the all_reduce that others")
    assert max(summary["ranks"], key=lambda rank: rank["caused_s"])["name"] == "rank 1"


def test_a_file_cut_off_anywhere_is_read_up_to_there(recordings, tmp_path):
    folder = shutil.copytree(recordings / "slow", tmp_path / "trace")
    path = next(folder.iterdir())
    whole, counts = path.read_bytes(), []
    for length in [*range(0, len(whole), 97), len(whole) - 2]:
        path.write_bytes(whole[:length])
        summary = summary_of(folder, "--job", 1)
        counts.append(sum(site["calls"] for site in summary["sites"]))
    assert counts[-1] == sum(site["calls"] for site in summary_of(recordings / "slow")["sites"])
    assert any("cut off" in problem for problem in summary["problems"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(recordings, tmp_path, encoding):
    for path in (recordings / "slow").iterdir():
        (tmp_path / path.name).write_text(path.read_text() + "\n", encoding, newline="\r\n")
    assert summary_of(tmp_path) == summary_of(recordings / "slow")


def test_runs_in_one_folder_are_kept_apart_even_with_one_hash(recordings, tmp_path):
    files = read_records(recordings / "slow")
    write_records(tmp_path, files)
    for header, *_ in files:
        header["wall_ns"] += 100 * 10**9
        header["hostname"] = "later\x1b[2J"
    write_records(tmp_path, files)
    assert summary_of(tmp_path, "--job", 1) == summary_of(recordings / "slow")
    text = command("trace", tmp_path).out
    assert "job 2 of the 2" in text and "later\\x1b[2J" in text and "\x1b" not in text
    assert "--job=3" in refusal("trace", tmp_path, "--job", 3)


@pytest.mark.parametrize("tool", ["trace", "replay"])
def test_bad_traces(recordings, tmp_path, tool):
    assert "holds no trace" in refusal(tool, tmp_path)
    assert "No such file" in refusal(tool, tmp_path / "absent")
    header, init, *rest = read_records(recordings / "slow")[0]
    cases = {
        "version 2": [header | {"version": 2}, init],
        "line 1": [[1, 2], init],
        "ns is not of type int": [header, init | {"ns": "soon"}],
        "no call '__init__'": [header, init | {"name": "__init__"}],
        "no record 'End'": [header, init, {"record": "End", "id": 0}],
        "line 2": [header, *rest],
    }
    for index, (complaint, records) in enumerate(cases.items()):
        assert complaint in refusal(tool, write_records(tmp_path / str(index), [records]))


def test_a_folder_that_cannot_be_made_fails_the_init(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CCL_TRACE", str(tmp_path / "file" / "trace"))
    with pytest.raises(ccl.ArgumentError, match=r"CCL_TRACE=.*Not a directory"):
        ccl.init()


def test_a_full_disk_ends_the_trace_and_not_the_job(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CCL_TRACE", str(tmp_path))
    with ccl.init() as comm, open("/dev/full", "wb") as full:
        comm.barrier()
        os.dup2(full.fileno(), comm._tracer.file._fd)
        assert [comm.all_reduce(2), comm.all_reduce(3)] == [2, 3]
    assert caplog.text.count("No space left") == 1
