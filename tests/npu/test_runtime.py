import json
import logging
import math
import subprocess
import sys
import threading
import time

import ml_dtypes
import numpy as np
import pytest

import ccl
from ccl import npu
from ccl.npu import elementwise, external


@pytest.fixture
def config(monkeypatch, tmp_path):
    path = tmp_path / "npu.json"
    monkeypatch.setenv("CCL_NPU_CONFIG", str(path))
    return path


def steps(caplog):
    return [m.split(": ")[1] for m in caplog.messages if m.startswith("NPU init")]


def test_every_public_name_resolves_without_a_start():
    for name in npu.__all__:
        assert not isinstance(getattr(npu, name), type(npu))
    assert npu.is_available()
    assert npu.device_count() == 8
    assert not npu.is_current_stream_capturing()
    assert not npu.is_initialized()
    assert not hasattr(npu, "nothing")


@pytest.mark.parametrize(
    "trigger",
    [
        npu.init,
        npu.synchronize,
        npu.current_device,
        npu.mem_get_info,
        npu.memory_stats,
        npu.empty_cache,
        npu.seed,
        npu.get_rng_state_offset,
        npu.get_device_properties,
        npu.utilization,
        npu.ipc_collect,
        npu.Stream,
        lambda: npu.set_device(1),
        lambda: npu.device(1).__enter__(),
        lambda: npu.manual_seed(1),
        lambda: npu.zeros(1, device="npu"),
    ],
)
def test_triggers(trigger):
    trigger()
    assert npu.is_initialized()


def test_steps_run_once_and_in_order_however_many_threads_race(caplog):
    caplog.set_level(logging.INFO, "ccl")
    finished, seen = [], []
    npu.lazy_call(lambda: (time.sleep(0.05), finished.append(True)))
    threads = [
        threading.Thread(target=lambda: (npu.init(), seen.append(len(finished)))) for _ in range(6)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [1] * 6
    assert ", ".join(steps(caplog)) == (
        "config, dump, allocators, device, SoC, overflow mode, compile mode, determinism, "
        "operator timeout"
    )


def test_lazy_set_device_puts_steps_off_until_a_device_is_used(caplog):
    caplog.set_level(logging.INFO, "ccl")
    npu.set_option("lazy_set_device", True)
    npu.set_option("deterministic", True)
    npu.init()
    assert steps(caplog) == ["config", "dump", "allocators", "SoC", "compile mode"]
    assert not external.deterministic_default()
    npu.zeros(1)
    assert steps(caplog)[5:] == ["device", "overflow mode", "determinism", "operator timeout"]
    assert external.deterministic_default()


def test_queued_calls_run_in_order_and_may_reenter():
    seen = []
    npu.lazy_call(lambda: seen.append((npu.is_initialized(), (npu.ones(2) * 3).tolist())))
    npu.lazy_call(lambda: seen.append("second"))
    assert not seen
    npu.init()
    npu.lazy_call(lambda: seen.append("at once"))
    assert seen == [(False, [3, 3]), "second", "at once"]


def test_a_failed_queued_call_names_its_line_and_the_next_use_retries():
    seen = []
    npu.lazy_call(lambda: 1 / 0)
    line = sys._getframe().f_lineno - 1
    npu.lazy_call(lambda: seen.append(1))
    with pytest.raises(npu.DeferredCallError, match=f"test_runtime.py:{line} ") as caught:
        npu.init()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert (npu.is_initialized(), seen) == (False, [])
    npu.init()
    assert (npu.is_initialized(), seen) == (True, [1])


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("CCL_NPU_SOC", "Ascend910B", "'Ascend910B'.*Ascend910B1.*Ascend310P3"),
        ("CCL_NPU_MEMORY", "lots", "'lots'.*64K"),
        ("CCL_NPU_MEMORY", "0", "above 0"),
        ("CCL_NPU_COUNT", "-1", "-1.*0..1024"),
        ("CCL_NPU_COUNT", "0", "no device is visible"),
        ("CCL_NPU_CHECK", "maybe", "'maybe'"),
        ("CCL_NPU_CONFIG", "/no/such.json", "/no/such.json.*cannot read"),
    ],
)
def test_a_bad_variable_is_named_and_can_be_mended(monkeypatch, name, bad, message):
    monkeypatch.setenv(name, bad)
    with pytest.raises(ccl.ArgumentError, match=message):
        npu.init()
    assert not npu.is_initialized()
    monkeypatch.delenv(name)
    assert npu.ones(1).item() == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "line 1.*dump_path"),
        ("[]", "holds a list"),
        ("[" * 100_000, "JSON object"),
        (" " * 2_000_000, "limit"),
        ('{"determinstic": true}', "'determinstic'.*deterministic"),
        ('{"overflow_mode": "wrap"}', "'wrap'.*saturation"),
        ('{"op_timeout": -1}', "above 0"),
        ('{"compile_sizes": [0]}', "element counts"),
        ('{"dump_path": 3}', "folder"),
        ('{"dump_path": "/proc/nowhere"}', "cannot write"),
        ('{"version": 2}', "version=2"),
        ('{"op_timeout": 1, "OP_TIMEOUT": 2}', "'OP_TIMEOUT' is given twice"),
        ('{"compile_sizes": [1.5]}', "element counts"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_config_files(config, content, message):
    config.write_text(content)
    with pytest.raises(ccl.ArgumentError, match=message):
        npu.init()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_as_editors_save_it(config, encoding):
    options = {"version": 1, "Deterministic": True, "overflow_mode": "INF/NAN", "op_timeout": None}
    config.write_bytes(json.dumps(options, indent=1).replace("\n", "\r\n").encode(encoding))
    assert not external.deterministic_default()
    assert npu.get_option("op_timeout") == math.inf
    assert external.deterministic_default()


def test_set_option_overrides_the_file_and_acts_after_the_start(config):
    config.write_text('{"op_timeout": 5}')
    npu.set_option("op_timeout", "7s")
    assert npu.get_option("op_timeout") == 7
    npu.set_option("overflow_mode", "saturation")
    assert not npu.is_support_inf_nan()
    with pytest.raises(ccl.UsageError, match="before using a device"):
        npu.set_option("compile_mode", "eager")


@pytest.mark.parametrize(
    ("soc", "cube", "vector", "gib", "inf_nan"),
    [
        ("Ascend910B1", 24, 48, 64, True),
        ("910b2", 24, 48, 64, True),
        (" 910B3\r", 20, 40, 64, True),
        ("ascend910b4", 20, 40, 32, True),
        ("310P3", 8, 7, 48, False),
    ],
)
def test_soc_profiles(monkeypatch, soc, cube, vector, gib, inf_nan):
    monkeypatch.setenv("CCL_NPU_SOC", soc)
    properties = npu.get_device_properties(1)
    assert (properties.cube_core_num, properties.vector_core_num) == (cube, vector)
    assert npu.get_device_name().lower().endswith(soc.strip().lower())
    assert npu.mem_get_info() == (gib << 30, gib << 30)
    assert npu.is_support_inf_nan() == inf_nan
    assert properties.uuid != npu.get_device_properties(0).uuid


def test_a_chip_without_inf_nan_refuses_it(monkeypatch):
    monkeypatch.setenv("CCL_NPU_SOC", "310P3")
    npu.init()
    with pytest.raises(ccl.ArgumentError, match="Ascend310P3 lacks"):
        npu.set_option("overflow_mode", "inf_nan")
    assert npu.get_option("overflow_mode") == "auto"


@pytest.mark.parametrize(
    ("text", "physical"),
    [("", []), ("2,5", [2, 5]), ("1, 2,3", [1]), ("1,3,8", [1, 3]), ("3,1", [3]), ("4x,5", [4])],
)
def test_visible_devices(monkeypatch, text, physical):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", text)
    assert (npu.device_count(), npu.is_available()) == (len(physical), bool(physical))
    for index, number in enumerate(physical):
        npu.set_device(index)
        assert npu.initial_seed() == number


@pytest.mark.parametrize("bad", [8, -1, "npu:8", "cuda:0", 1.0, True])
def test_bad_devices(bad):
    with pytest.raises(ccl.ArgumentError, match=f"{bad!r}: expected 0..7"):
        npu.zeros(1, device=bad)


def test_the_current_device_belongs_to_the_thread():
    seen = []
    with npu.device("npu:3"):
        thread = threading.Thread(target=lambda: seen.append(npu.current_device()))
        thread.start()
        thread.join()
        seen.append(npu.zeros(1, device="npu").device)
    assert [*seen, npu.current_device()] == [0, 3, 0]


def test_a_ranks_device_becomes_the_default_until_the_start():
    assert external.device_for_rank(11) == 3
    assert not npu.is_initialized()
    assert npu.zeros(1).device == 3
    npu.set_device(5)
    assert external.device_for_rank(0) == 5


FORKS = """
import os, sys, threading
import ccl.npu as npu

def in_child(action):
    if os.fork() == 0:
        try:
            print(npu.is_initialized(), action(), flush=True)
        except RuntimeError as error:
            print(npu.is_initialized(), error, flush=True)
        os._exit(0)
    os.wait()

assert npu.is_available() and "numpy" not in sys.modules and threading.active_count() == 1
in_child(lambda: npu.ones(1).item())
t = npu.ones(1)
for action in (npu.init, t.numpy, lambda: t.add_(1), lambda: npu.empty(1)):
    in_child(action)
print(t.item())
"""


def test_fork_works_before_the_start_and_is_refused_after():
    output = subprocess.check_output([sys.executable, "-P", "-c", FORKS], text=True)
    before, *after, parent = output.splitlines()
    assert (before, parent, len(after)) == ("False 1.0", "1.0", 4)
    assert all(line.startswith("False cannot re-init") and "spawn" in line for line in after)


def test_dump_writes_inputs_and_outputs(tmp_path):
    npu.set_option("dump_path", tmp_path / "dump")
    a, b = npu.tensor([1.0, 2.0]), npu.tensor([10, 20], "bfloat16")
    a += b
    files = {p.name.split(".", 1)[1]: np.load(p).tolist() for p in tmp_path.glob("dump/*/*")}
    assert files == {
        f"Add.input0.tensor{a.id}.npy": [1, 2],
        f"Add.input1.tensor{b.id}.npy": [10, 20],
        f"Add.output0.tensor{a.id}.npy": [11, 22],
    }


@pytest.mark.parametrize("dtype", [np.float16, np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("repeats", [1, 30_000])
def test_saturation_clamps_and_sets_the_flag(dtype, repeats):
    largest = float(ml_dtypes.finfo(dtype).max)
    x = npu.tensor(np.tile([1, -1, 0, 6], repeats), dtype)
    y = npu.tensor(np.tile([0, 0, 0, 2], repeats), dtype)
    assert np.isinf((x / y).numpy()[0])
    npu.set_option("overflow_mode", "saturation")
    x + y
    assert not npu.get_npu_overflow_flag()
    assert (x / y).tolist() == [largest, -largest, 0, 3] * repeats
    assert npu.get_npu_overflow_flag()
    assert not npu.get_npu_overflow_flag(1)
    npu.clear_npu_overflow_flag()
    assert not npu.get_npu_overflow_flag()


def test_saturation_covers_every_kind_of_arithmetic():
    npu.set_option("overflow_mode", "saturation")
    x = npu.full(2, 60000, np.float16)
    assert (x + x - x).tolist() == [5504, 5504]
    assert x.sum().item() == (x @ x).item() == 65504
    assert npu.tensor([1e9]).astype(np.float16).item() == 65504
    assert npu.tensor([math.inf]).clone().item() == math.inf


@pytest.mark.parametrize(("mode", "made_on_use"), [("jit", 1), ("eager", 0)])
def test_compile_mode_decides_when_plans_are_made(mode, made_on_use):
    npu.set_option("compile_mode", mode)
    npu.set_option("compile_sizes", [64])
    x = npu.ones((2, 32))
    made_at_init = elementwise._compile.cache_info().misses
    assert bool(made_at_init) == (mode == "eager")
    x + x + x
    assert elementwise._compile.cache_info().misses - made_at_init == made_on_use


def test_random_numbers_follow_each_devices_seed():
    npu.manual_seed_all(7)
    first, second = npu.randn(1000).numpy(), npu.randn(1000).numpy()
    assert (npu.get_rng_state_offset(), npu.get_rng_state_offset(1)) == (2, 0)
    assert abs(first.mean()) < 0.2 < 0.9 < first.std()
    assert not np.array_equal(first, second)
    assert np.array_equal(npu.randn(1000, device=1).numpy(), first)
    npu.seed()
    assert not np.array_equal(npu.randn(1000).numpy(), first)
    uniform = npu.rand(20_000, np.float16).numpy()
    assert 0 <= uniform.min() < 0.01 < 0.99 < uniform.max() < 1


def test_utilization_tells_busy_from_idle():
    stream, started, gate = npu.Stream(), threading.Event(), threading.Event()
    assert npu.utilization() == 0
    stream.launch_host_func(lambda: (started.set(), gate.wait(30)))
    started.wait()
    npu.utilization()
    assert (npu.utilization(), npu.utilization(1)) == (100, 0)
    gate.set()


@pytest.mark.parametrize(
    ("content", "sizes"),
    [('{"version": "1", "compile_sizes": [16.0, " 32"]}', (16, 32)), ("\ufeff\r\n", (1, 2))],
)
def test_config_numbers_in_other_forms_and_a_blank_file(config, content, sizes):
    config.write_text(content, "utf-8")
    assert npu.get_option("compile_sizes")[:2] == sizes


def test_saturation_clamps_what_index_arrays_assign_and_nothing_else():
    npu.set_option("overflow_mode", "saturation")
    t = npu.tensor([0, np.inf], np.float16)
    t[[0]] = npu.full(1, 1e9)
    assert (t.tolist(), npu.get_npu_overflow_flag()) == ([65504, np.inf], True)
