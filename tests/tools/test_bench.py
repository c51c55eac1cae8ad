import contextlib
import io
import itertools
import json
import os
import re
import statistics

import numpy as np
import pytest

import ccl
from ccl.bootstrap import environment
from ccl.tools import bench
from ccl.tools.bench import options
from ccl.tools.bench.table import Screen
from ccl.tools.bench.values import DTYPES, OPS, Values
from support import launching, ranks
from support.namespaces import Network
from support.tools import command, refusal

# For 4 ranks: bus over algorithm bandwidth, and shares in a size.
ARITHMETIC = {
    "all_reduce": (1.5, 1),
    "reduce": (1, 1),
    "scan": (1, 1),
    "broadcast": (1, 1),
    "sendrecv": (1, 1),
    "all_gather": (0.75, 4),
    "reduce_scatter": (0.75, 4),
    "gather": (0.75, 4),
    "scatter": (0.75, 4),
    "alltoall": (0.75, 4),
    "alltoallv": (0.75, 4),
    "hypercube": (1, 4),
}


def rows_of(text):
    return [line.split() for line in text.splitlines() if not line.startswith("#")]


def outputs(comm, lines, screen=(None, None)):
    texts = []
    for line in lines:
        parsed = options.parse(options.parser().parse_args(line.split()))
        with contextlib.redirect_stdout(io.StringIO()) as out:
            bench.run(comm, parsed, Screen(*screen))
        texts.append(out.getvalue())
    return texts


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    sweep = "-b 0 -e 160K -i 80008 -n 2 -r 3"
    lines = {name: f"{name} {sweep} -J {folder}/{name}.json" for name in ARITHMETIC}
    lines |= {f"{name} on devices": f"{name} -e 70K -n 1 --memory device" for name in ARITHMETIC}
    lines |= {
        "types": "all_reduce -e 1K -n 1 -w 0 -d all -o all",
        "roots": "Reduce_perf -e 1kb -n 1 -r all -N 2 -m 3 -a 3 -d Float64 -o MAX",
        "percentiles": "all-gather -e 1K -n 5 -c 0 -a 0 --percentiles",
        "barrier": "barrier -n 3",
    }
    texts = ranks.run(outputs, 4, list(lines.values()), placement="mixed")[0]
    return dict(zip(lines, texts, strict=True)) | {"folder": folder}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_columns_and_bandwidths(tables, name):
    factor, n_shares = ARITHMETIC[name]
    rows, saved = rows_of(tables[name]), json.loads((tables["folder"] / f"{name}.json").read_text())
    assert [int(row[1]) for row in rows] == [n // 4 // n_shares for n in (0, 80008, 160016)]
    for row, result in zip(rows, saved["results"], strict=True):
        assert len(row) == 13
        assert int(row[0]) == int(row[1]) * 4 * n_shares == result["size"]
        assert row[2:5] == [
            "float",
            "sum" if "reduce" in name or name == "scan" else "none",
            "3" if name in ("reduce", "broadcast", "gather", "scatter") else "-1",
        ]
        moved = int(row[0]) * (0.75 if name == "hypercube" else 1)
        for first, half in (5, result["out_of_place"]), (9, result["in_place"]):
            time_us, algbw, busbw, n_wrong = map(float, row[first : first + 4])
            assert time_us == pytest.approx(half["time"], abs=0.006, rel=1e-4)
            assert half["alg_bw"] == pytest.approx(moved / half["time"] / 1e3)
            assert half["bus_bw"] == pytest.approx(half["alg_bw"] * factor)
            assert [algbw, busbw] == pytest.approx([half["alg_bw"], half["bus_bw"]], abs=0.006)
            assert n_wrong == 0
    mean = statistics.fmean(
        row[half]["bus_bw"] for row in saved["results"] for half in ("out_of_place", "in_place")
    )
    printed = re.search(r"^# Avg bus bandwidth    : (\S+)$", tables[name], re.MULTILINE)
    assert float(printed[1]) == pytest.approx(mean, rel=1e-5)
    for text in tables[name], tables[f"{name} on devices"]:
        assert "\n# Out of bounds values : 0 OK\n" in text


def test_every_type_and_op_comes_out_right(tables):
    rows = rows_of(tables["types"])
    assert [row[2:4] for row in rows] == [[dtype, op] for dtype in DTYPES for op in OPS]
    assert {(row[8], row[12]) for row in rows} == {("0", "0")}


def test_roots_cycles_percentiles_and_barrier(tables):
    assert [row[2:5] for row in rows_of(tables["roots"])] == [
        ["double", "max", root] for root in "01230123"
    ]
    (row,) = rows_of(tables["percentiles"])
    assert (row[8], row[12], len(row)) == ("N/A", "N/A", 17)
    assert 0 < float(row[13]) <= float(row[14]) and 0 < float(row[15]) <= float(row[16])
    assert [row[0] for row in rows_of(tables["barrier"])] == ["0"]
    assert "hosts: 2 transport: shm+tcp" in tables["barrier"]


@pytest.mark.parametrize("dtype", ["int8", "float8_e5m2", "bfloat16"])
@pytest.mark.parametrize("op", ["sum", "prod"])
def test_inputs_are_exact_in_any_order_for_many_ranks(dtype, op):
    values = Values(np.dtype(dtype), op, 200, seed=1)
    combine = {"sum": np.add, "prod": np.multiply}[op]
    total = values.of(0, 5, 3000)
    for rank in np.random.default_rng(0).permutation(range(1, 200)):
        total = combine(total, values.of(int(rank), 5, 3000))
    assert values.count_wrong(total, values.reduced(200, 5, 3000)) == 0
    assert values.count_wrong(total, values.reduced(200, 6, 3000)) > 1500


def test_corrupted_results_are_counted_and_fail_a_launched_job(tmp_path):
    script = launching.write_script(
        tmp_path,
        """
        import sys, ccl
        from ccl.tools.main import main

        honest = ccl.Communicator.all_gather
        def corrupting(comm, x, out):
            honest(comm, x, out=out)
            if comm.rank == 1 and len(out) == 64:
                out[[3, 40, 63]] += 1
        ccl.Communicator.all_gather = corrupting
        sys.exit(main("bench all_gather -b 128 -e 256 -f 2 -n 1".split()))
        """,
    )
    no_labels = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": ""}
    result = launching.run(*launching.CCL_RUN, "-n", 2, script, env=no_labels)
    assert result.status == 1
    rows = rows_of(result.out)
    assert [(row[8], row[12]) for row in rows] == [("0", "0"), ("3", "3")]
    assert "# Out of bounds values : 2 FAILED" in result.out


def test_own_ranks_with_chosen_transport_saved_and_drawn(tables, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path))
    monkeypatch.setenv("CCL_TOKEN", "a-secret-that-is-long-enough")
    monkeypatch.setenv("CCL_TRANSPORT", "shm")
    saved, first, second = tmp_path / "$x^$.json", tmp_path / "one.PNG", tmp_path / "two.svg"
    flags = "--ranks 2 -b 8 -e 1K -f 8 -n 1 --transport tcp --algorithm ring"
    result = command("bench", *flags.split(), "-J", saved, "--plot", first)
    assert (result.status, result.err) == (0, "")
    assert "transport: tcp algorithm: ring" in result.out
    assert [row[0] for row in rows_of(result.out)] == ["8", "64", "512"]
    assert "a-secret" not in saved.read_text() + result.out
    assert first.read_bytes().startswith(b"\x89PNG")

    saved.write_text(saved.read_text(), "utf-16", newline="\r\n")
    assert command("bench", saved, tables["folder"] / "reduce.json", "--plot", second).status == 0
    assert "$x^$, all_reduce, 2 ranks, tcp, algorithm ring" in second.read_text()


@pytest.mark.parametrize("flags", ["", "--percentiles"])
def test_a_narrow_terminal_gets_a_bar_and_lines_that_fit(flags):
    with ccl.init() as comm:
        (text,) = outputs(comm, [f"-b 8 -e 16 -f 2 -n 1 {flags}"], (80, "stdout"))
    assert " 50%  16 B of float" in text
    assert max(map(len, re.split(r"\n|\r\x1b\[K", text))) <= 80


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("all_redcue", "expected one of all_reduce"),
        ("-b 8X", "-b='8X'"),
        ("-b 2M -e 1M", "-b 2M is above -e 1M"),
        ("-b 900T", "smaller size"),
        ("-b 0 -e 1M -i 0", "use -f 2"),
        ("-d float128", "-d='float128'"),
        ("-o mean", "-o='mean'"),
        ("-n 0", "-n=0"),
        ("-a 4", "-a=4"),
        ("broadcast -r 1", "-r=1, expected an integer in 0..0"),
        ("--ranks 0", "--ranks=0"),
        ("--transport pigeon", "pigeon"),
        ("--algorithm magic", "magic"),
        ("-z 1", "-z 1 (--blocking) is not supported; every call blocks"),
        ("--cudagraph 3", "use -m"),
        ("-R 1", "use --memory device"),
        ("--frobnicate", "unrecognized"),
        ("--ranks 2 -J nowhere/run.json", "nowhere/run.json"),
        ("--ranks 2 --plot run.docx", "run.docx"),
        ("-N 0 -J run.json", "never ends"),
        ("run.json", "add --plot"),
    ],
)
def test_bad_flags(flags, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert complaint in refusal("bench", *flags.split())


@pytest.mark.parametrize("line", ["bench -g 2", "tune --ranks 2", "topo --ranks 2"])
def test_ranks_are_not_started_twice(monkeypatch, line):
    launched = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    for name, value in launched.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(environment, "_calls", itertools.count())
    assert "leave out --ranks" in refusal(*line.split())


@pytest.mark.parametrize("tool", ["bench", "tune", "topo"])
def test_too_many_ranks_are_not_started(monkeypatch, tool):
    monkeypatch.setattr(ccl, "spawn", None)
    assert "..4096" in refusal(tool, "--ranks", 5000)


def test_the_buffers_of_all_ranks_must_fit_together(monkeypatch):
    monkeypatch.setattr(ccl, "spawn", None)
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert "for 8 ranks" in refusal("bench", "--ranks", 8, "-b", memory_bytes // 8)


@pytest.mark.parametrize("line", ["bench -e 1K -J", "tune -o"])
def test_a_launched_job_refuses_a_bad_file_once(tmp_path, line):
    tool = "-m", "ccl", *line.split(), tmp_path / "nowhere" / "out.json"
    result = launching.run(*launching.CCL_RUN, "-n", 2, *tool)
    assert result.status == 2
    assert "expected a file" in result.err and "rank 1" not in result.err


def test_the_launcher_leaves_the_table_unlabelled():
    result = launching.run(*launching.CCL_RUN, "-n", 2, "-m", "ccl", "bench", "-e", "1K", "-n", 1)
    assert [row[:2] for row in rows_of(result.out)] == [["1024", "256"]]


def test_across_two_hosts(tmp_path):
    tool = "-m", "ccl", "bench", "-b", "1K", "-e", "1M", "-f", 32, "-n", 1, "-J", tmp_path / "json"
    with Network(2) as network:
        nodes = "--nnodes", 2, "--master-addr", network.hosts[0].ip, "--node-rank"
        first, second = launching.run_together(
            *(
                host.command(*launching.CCL_RUN, *nodes, node, *tool)
                for node, host in enumerate(network.hosts)
            )
        )
    assert (first.status, second.status, second.out) == (0, 0, ""), first.err + second.err
    assert [row[0] for row in rows_of(first.out)] == ["1024", "32768", "1048576"]
    document = json.loads((tmp_path / "json").read_text())
    assert document["config"]["hosts"] == 2
    assert [row["in_place"]["nwrong"] for row in document["results"]] == [0, 0, 0]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "No such file"),
        ("", "not as `ccl bench -J` writes it"),
        ("[1]", "not as `ccl bench -J` writes it"),
        ('{"format": "ccl bench", "version": 1}', "no 'config'"),
        ('{"format": "ccl bench", "version": 2}', "version 2"),
    ],
)
def test_bad_files(text, complaint, tmp_path):
    pytest.importorskip("matplotlib")
    if text is not None:
        (tmp_path / "run.json").write_text(text)
    assert complaint in refusal("bench", tmp_path / "run.json", "--plot", tmp_path / "x.png")


def test_the_flags_of_nccl_tests_at_their_defaults():
    line = "-t 1 -g 1 -z 0 -G 0 -p 0 -R 0 -y 0 -C 0 -S 0 -x 0 -D 0 -V 16 -M 0 -u 0 -I 0 -b 8 -e 8"
    result = command("bench", *line.split())
    assert result.status == 0 and len(rows_of(result.out)) == 1, result
    assert command("bench", "-t", 2, "-b", 8, "-e", 8).out.count("Pid") == 2
