import os
import shlex
import socket
import sys

import pytest

from ccl import machine
from ccl.errors import ArgumentError
from ccl.launch.spec import RendezvousSpec
from ccl.tools.main import main
from ccl.tools.run import read_spec
from support.launching import CCL_RUN, run, shell


@pytest.fixture(autouse=True)
def in_a_folder_with_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()


def read(line):
    return read_spec(shlex.split(line))


@pytest.mark.parametrize(
    "flags",
    [
        "-n 4",
        "--nproc_per_node=4 --nnodes=1:1",
        "--nproc 4 --nnode 1",
        "--standalone --nproc-per-node ' 4 ' --rdzv-backend etcd --monitor_interval 5",
        "--rdzv_backend=C10d --rdzv_endpoint=localhost:0 -n4 --start_method Spawn --",
    ],
)
def test_spellings_of_one_job(flags):
    spec = read(f"{flags} train.py -n 8 --my_flag")
    assert (spec.local_size, spec.rendezvous) == (4, None)
    assert spec.command == [sys.executable, "-u", "train.py", "-n", "8", "--my_flag"]


def test_what_to_replace(monkeypatch, caplog):
    assert read("train.py").replaced == []
    monkeypatch.setenv("CCL_REPLACE", "\ufeffGloo, gloo\r\n")
    assert read("train.py").replaced == ["gloo"]
    assert read("--replace= train.py").replaced == []
    with pytest.raises(ArgumentError, match=r"--replace='gloo,nccl'.*'nccl'; it knows gloo"):
        read("--replace gloo,nccl train.py")
    assert not caplog.text
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    read("train.py")
    assert "keeps torch from loading ccl" in caplog.text


def test_variables_give_defaults(monkeypatch):
    monkeypatch.setenv("PET_NPROC_PER_NODE", "\ufeffAuto\r\n")
    monkeypatch.setenv("PET_MAX_RESTARTS", "3")
    monkeypatch.setenv("PET_MODULE", "1")
    spec = read("--max-restarts 1 train")
    assert (spec.local_size, spec.max_restarts) == (machine.usable_cores(), 1)
    assert spec.command[-2:] == ["-m", "train"]


@pytest.mark.parametrize(
    ("flags", "host", "port", "node_rank", "is_host"),
    [
        ("--master-addr a --node-rank 1", "a", 29500, 1, False),
        ("--master_addr ::1 --master_port 7", "::1", 7, 0, True),
        ("--rdzv-endpoint a:8 --master-port 7", "a", 8, 0, True),
        ("--rdzv-backend c10d --rdzv-endpoint a --node-rank 1", "a", 29400, None, None),
        (
            "--rdzv-backend c10d --rdzv-endpoint [::1]:9 --rdzv-conf is_host=0",
            "::1",
            9,
            None,
            False,
        ),
    ],
)
def test_where_nodes_meet(flags, host, port, node_rank, is_host):
    assert read(f"--nnodes 2 {flags} train.py").rendezvous == RendezvousSpec(
        nnodes=2, host=host, port=port, node_rank=node_rank, is_host=is_host, timeout_s=None
    )


def test_a_rank_for_each_device():
    result = run(*CCL_RUN, "-n", "NPU", *shell("echo $WORLD_SIZE"), env={"CCL_NPU_COUNT": "3"})
    assert result.lines == ["[0] 3", "[1] 3", "[2] 3"]


def test_no_device_is_no_rank(monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "")
    with pytest.raises(ArgumentError, match="no device is visible"):
        read("-n npu train.py")


def test_run_path_takes_the_launchers_own_python(monkeypatch):
    monkeypatch.setenv("PYTHON_EXEC", "sh")
    assert read("train.py").command[0] == "sh"
    assert read("--run-path --no-python -m train.py").command == [sys.executable, "-u", "train.py"]


def test_a_delay_may_be_zero():
    spec = read("--shutdown-timeout 0.0 --monitor-interval 0s train.py")
    assert (spec.grace_s, spec.unwind_s) == (0, 0)


def test_a_log_folder_alone_keeps_everything():
    assert read("--log-dir logs train.py").output.logged == [3]
    assert read(f"--log-dir {os.devnull} -r 3 train.py").output.logged == [0]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "no script given"),
        ("trian.py", "no script 'trian.py'"),
        ("python train.py", "leave out `python`"),
        ("-m train.py", "leave out -m"),
        ("-m no_such.thing", "no module"),
        ("--no-python train.py", "executable"),
        ("--no-python -m train", "exclude each other"),
        ("-n 0 train.py", "1..4096"),
        ("-np 2 train.py", "-np is mpirun's flag; use -n"),
        ("--standalone -np=2 train.py", "-np is mpirun's flag; use -n"),
        ("-n gpu train.py", "auto, cpu or npu"),
        ("--nnodes 1:4 train.py", "torchrun"),
        ("--nnodes 2 --node-rank 2 train.py", "--node-rank=2"),
        ("--nnodes 2 --standalone train.py", "one node"),
        ("--rdzv-backend etcd train.py", "static or c10d"),
        ("--rdzv-conf read_timeout=1 train.py", "join_timeout"),
        ("--numa-binding node train.py", "--bind"),
        ("--virtual-local-rank train.py", "LOCAL_RANK"),
        ("--master-port 70000 train.py", "65535"),
        ("--tee 4 train.py", "3 (both)"),
        ("--local-ranks-filter 1 train.py", "0..0"),
        ("--signals-to-handle KILL train.py", "'KILL'"),
        ("--start-method fork train.py", "--start-method=fork is not supported; leave it out"),
        ("--monitor-interval soon train.py", "--monitor-interval='soon'"),
        ("--local-addr a:b train.py", "--local-addr='a:b'"),
        ("--rdzv-conf join_timeout=soon train.py", "join_timeout='soon'"),
        ("--rdzv-endpoint a:99999 train.py", "65535"),
        (".", "no __main__.py"),
        ("--frobnicate 3 train.py", "--frobnicate"),
    ],
)
def test_bad_input_gets_one_line(line, words, capsys):
    assert main(["run", *shlex.split(line)]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert words in message


def test_a_label_from_a_template():
    template = "${hostname}/${role_name}${rank}: "
    result = run(*CCL_RUN, "--log_line_prefix_template", template, *shell("echo hello"))
    assert result.out == f"{socket.gethostname()}/default0: hello\n"


def test_every_flag_of_torchrun_at_its_default():
    for action in pytest.importorskip("torch.distributed.run").get_args_parser()._actions:
        if action.option_strings and action.dest != "help":
            flag, default = action.option_strings[-1], action.default
            if action.nargs != 0 and default not in (None, []):
                assert read_spec([flag, str(default), "train.py"]).local_size == 1, flag
                continue
            try:
                read_spec([flag, *["1"] * (action.nargs != 0), "train.py"])
            except ArgumentError as error:
                assert "unrecognized" not in str(error), flag
