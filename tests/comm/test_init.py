"""Making a communicator, its settings, and what it says of itself."""

import dataclasses
import logging
import math
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ccl
from ccl import settings
from support import ranks
from support.oracle import refused
from support.processes import wait_until
from support.threads import config, each, on_threads

LAZY = config(blocking=False)


def failures_of(*claims):
    """Init with each (nranks, rank, config), and give what each raises."""
    unique_id = ccl.get_unique_id()

    def join(nranks, rank, settings):
        with pytest.raises(ccl.Error) as caught:
            ccl.comm_init_rank(nranks, unique_id, rank, settings)
        return caught.value

    with ThreadPoolExecutor(len(claims)) as pool:
        return list(pool.map(join, *zip(*claims, strict=True)))


def test_alone_init_makes_a_new_world_of_one_each_time():
    with ccl.init() as comm, ccl.init(ccl.Config(name="second")) as other:
        assert (comm.rank, comm.size, comm.local_rank, comm.local_size) == (0, 1, 0, 1)
        assert (comm.state, comm.error, comm.parent_ranks) == ("ready", None, None)
        assert comm.hash != other.hash
        assert repr(other) == "<ccl.Communicator: rank 0 of 1 in communicator 'second', ready>"
    assert comm.state is ccl.State.CLOSED
    comm.close()


def test_half_set_variables_are_not_a_world_of_one(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    refused("WORLD_SIZE", ccl.init)


def describe(comm):
    with ccl.init() as again:
        assert (again.rank, again.all_reduce(1)) == (comm.rank, comm.size)
        assert again.hash != comm.hash
    assert not ccl.npu.is_initialized()
    assert len(set(comm.all_gather_object(comm.hash))) == 1
    return comm.rank, comm.local_rank, comm.local_size, comm.device, comm.topology.hosts


def test_ranks_know_their_hosts():
    places = ranks.run(describe, 4, placement="mixed")
    assert [place[:4] for place in places] == [
        (0, 0, 3, 0),
        (1, 0, 1, 0),
        (2, 1, 3, 1),
        (3, 2, 3, 2),
    ]
    assert all(list(map(list, place[4])) == [[0, 2, 3], [1]] for place in places)


def test_ranks_may_be_threads_and_an_id_makes_one_communicator():
    unique_id = ccl.get_unique_id()

    def join(rank, form):
        with ccl.comm_init_rank(np.int64(3), form(unique_id), rank, config()) as comm:
            return comm.all_gather(rank).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(join, range(3), [lambda same: same, str, bytes])) == [[0, 1, 2]] * 3
    with pytest.raises(ccl.Error, match="get_unique_id"):
        ccl.comm_init_rank(3, unique_id, 0, config())


def test_a_non_blocking_init_may_be_polled_waited_for_or_just_used():
    unique_id = ccl.get_unique_id()
    first = ccl.comm_init_rank(3, unique_id, 0, LAZY)
    assert (first.state, first.rank, first.size, first.error) == ("initializing", 0, 3, None)
    with pytest.raises(ccl.WaitTimeoutError):
        first.wait_ready(timeout=0.01)
    with ThreadPoolExecutor(1) as pool:
        early_use = pool.submit(first.all_reduce, 1)
        second, third = (ccl.comm_init_rank(3, unique_id, rank, LAZY) for rank in (1, 2))
        wait_until(lambda: second.state == "ready")
        third.wait_ready()
        assert each(lambda comm: comm.all_reduce(1), [second, third]) == [3, early_use.result()]
    each(lambda comm: comm.close(), [first, second, third])


def test_abort_or_close_ends_an_init_that_is_waiting():
    aborted, closed = (ccl.comm_init_rank(2, ccl.get_unique_id(), 0, LAZY) for _ in range(2))
    aborted.abort("never mind")
    with pytest.raises(ccl.AbortedError, match="never mind"):
        aborted.wait_ready()
    assert (aborted.state, type(aborted.error)) == ("failed", ccl.AbortedError)
    aborted.close()
    closed.close()
    assert (aborted.state, closed.state) == ("closed", "closed")


@pytest.mark.parametrize(
    ("claims", "pattern"),
    [
        ([(3, 1, config()), (3, 1, config())], "rank 1"),
        ([(2, 0, config()), (3, 1, config())], "2.*3|3.*2"),
        ([(2, 0, config()), (2, 1, config(transport="tcp"))], "transport"),
        ([(2, 0, config()), (2, 1, config(algorithm="ring"))], "algorithm"),
        ([(2, 0, config()), (2, 1, config(deterministic=True))], "deterministic"),
        ([(2, 0, config()), (2, 1, config(max_channels=2))], "max_channels"),
    ],
)
def test_ranks_that_disagree_all_fail_at_once(claims, pattern):
    for error in failures_of(*claims):
        assert isinstance(error, ccl.MismatchError)
        assert re.search(pattern, str(error), re.DOTALL)


def test_a_rank_that_never_comes_is_named():
    (error,) = failures_of((2, 0, config(init_timeout=0.3)))
    assert (type(error), error.ranks) == (ccl.WaitTimeoutError, (1,))


def test_a_bad_argument_is_named_and_leaves_nothing_running():
    unique_id = ccl.get_unique_id()
    threads, n_descriptors = set(threading.enumerate()), len(os.listdir("/proc/self/fd"))
    for pattern, arguments in [
        (r"nranks=0, expected an integer in 1\.\.", (0, unique_id, 0)),
        ("nranks=2.0", (2.0, unique_id, 0)),
        (r"rank=2, expected an integer in 0\.\.1", (2, unique_id, 2)),
        ("rank=-1", (2, unique_id, -1)),
        ("rank='0'", (2, unique_id, "0")),
        ("(?i)id", (2, b"short", 0)),
        ("(?i)id", (2, None, 0)),
        ("expected a ccl.Config", (2, unique_id, 0, {"timeout": 1})),
        ("pigeon.*tcp", (2, unique_id, 0, ccl.Config(transport="pigeon"))),
        ("spiral.*ring", (2, unique_id, 0, ccl.Config(algorithm="spiral"))),
        ("nowhere", (2, unique_id, 0, ccl.Config(tuner="nowhere.json"))),
    ]:
        refused(pattern, ccl.comm_init_rank, *arguments)
    for devices in 0, [], [1, 1], [99], 99, None, 1.5:
        refused("device", ccl.comm_init_all, devices)
    assert set(threading.enumerate()) <= threads
    assert len(os.listdir("/proc/self/fd")) <= n_descriptors


def test_config_is_frozen_keyword_only_and_checked():
    assert (ccl.Config().timeout, ccl.Config().init_timeout) == (600, 300)
    assert ccl.Config(transport=" TCP ") == ccl.Config(transport="tcp")
    with pytest.raises(dataclasses.FrozenInstanceError):
        ccl.Config().timeout = 1
    with pytest.raises(TypeError):
        ccl.Config(False)
    for field, value in [
        ("blocking", "no"),
        ("timeout", 0),
        ("init_timeout", math.nan),
        ("transport", 1),
        ("min_channels", 0),
        ("max_channels", 17),
        ("deterministic", 2),
        ("name", b"x"),
    ]:
        refused(re.escape(f"{field}={value!r}"), ccl.Config, **{field: value})
    refused("above max_channels", ccl.Config, min_channels=3, max_channels=2)


def test_the_environment_overrides_the_config_and_says_so(monkeypatch, caplog):
    overrides = {
        "blocking": ("Off", False),
        "timeout": ("\ufeff 90s\r\n", 90),
        "init_timeout": ("inf", math.inf),
        "transport": ("TCP", "tcp"),
        "algorithm": ("ring;all_reduce:tree", "ring;all_reduce:tree"),
        "min_channels": ("2", 2),
        "max_channels": ("3", 3),
        "split_share": ("1", True),
        "deterministic": ("false", False),
    }
    for field, (text, _) in overrides.items():
        monkeypatch.setenv(f"CCL_{field.upper()}", text)
    monkeypatch.setenv("CCL_NAME", "not a setting")
    caplog.set_level(logging.INFO, "ccl")

    def look(comm):
        return comm.config, comm.transport_to(1 - comm.rank), comm.all_reduce(1)

    wanted = ccl.Config(name="mine", **{field: value for field, (_, value) in overrides.items()})
    assert on_threads(look, 2, name="mine", transport="shm") == [(wanted, "tcp", 2)] * 2
    assert all(f"CCL_{field.upper()} set by environment" in caplog.text for field in overrides)


@pytest.mark.parametrize(
    "assignment",
    ["BLOCKING=maybe", "TIMEOUT=-1", "MIN_CHANNELS=two", "MAX_CHANNELS=99", "DEBUG=LOUD"],
)
def test_a_bad_variable_is_reported_by_name(assignment, monkeypatch):
    name, value = f"CCL_{assignment}".split("=")
    monkeypatch.setenv(name, value)
    refused(f"{name}='?{value}", ccl.init)


def logged(**variables):
    script = "import ccl; [c.close() for c in ccl.comm_init_all(2, ccl.Config(name='pair'))]"
    command = [sys.executable, "-P", "-c", script]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
    return done.stderr.splitlines()


def test_init_is_silent_but_for_a_near_miss():
    (line,) = logged(CCL_TIMOUT="5")
    assert re.search("CCL_TIMOUT .* CCL_TIMEOUT", line)


def test_nccls_names_are_near_misses_and_oneccls_are_not(monkeypatch):
    meant = {"CCL_ALGO": "CCL_ALGORITHM", "CCL_NET": "CCL_TRANSPORT", "ccl_debug": "CCL_DEBUG"}
    meant |= {"CCL_TUNER_PLUGIN": "CCL_TUNER"}
    for name in [*meant, "CCL_ROOT", "CCL_WORKER_COUNT", "CCL_BLOCKING_WAIT"]:
        monkeypatch.setenv(name, "1")
    assert settings.near_misses() == meant


def test_rank_0_logs_the_version():
    (line,) = logged(CCL_DEBUG="version")
    assert line.endswith(f"CCL VERSION ccl version {ccl.__version__}")


def test_info_logs_the_start_and_the_end_of_each_ranks_init(tmp_path):
    assert logged(CCL_DEBUG="INFO", CCL_DEBUG_FILE=str(tmp_path / "log.%p")) == []
    (path,) = tmp_path.iterdir()
    pattern = r"comm (\w{16}) rank (\d) nranks 2 device \2 name 'pair' - Init (START|COMPLETE)"
    hashes, *steps = zip(*re.findall(pattern, path.read_text()), strict=True)
    assert len(set(hashes)) == 1
    by_rank = sorted(zip(*steps, strict=True), key=lambda step: step[0])
    assert by_rank == [("0", "START"), ("0", "COMPLETE"), ("1", "START"), ("1", "COMPLETE")]


@pytest.mark.parametrize(("code", "aborts"), [(None, False), (0, False), (1, True), ("", True)])
def test_leaving_with_by_an_exit_aborts_unless_its_status_is_0(code, aborts):
    with pytest.raises(SystemExit), ccl.init() as comm:
        raise SystemExit(code)
    assert isinstance(comm.error, ccl.AbortedError) == aborts
