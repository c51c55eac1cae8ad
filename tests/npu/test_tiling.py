import logging
import subprocess
import sysconfig

import numpy as np
import pytest

import ccl
from ccl import npu
from ccl.npu import elementwise
from ccl.npu.soc import SOCS

LIBRARY = """
from ccl import npu

def tiling(context):
    context.block_dim, context.tiling_key = 8, context.platform.vector_cores
    context.tiling_data.append(bytes([context.inputs[1].n_elements]))
    context.workspace.append(16)
    return npu.GRAPH_SUCCESS

def register_tilings(path):
    tiling.loaded_from = [*getattr(tiling, "loaded_from", []), path]
    npu.OpTilingRegistry().register("AddCustom", tiling, tiling_parse=lambda context: 0)
    npu.OpTilingRegistry().register("Unparsed", tiling)
"""

EXTENSION = r"""
#include <Python.h>
static PyObject *hook(PyObject *module, PyObject *path) {
    PyObject *names = PyModule_GetDict(module);
    return PyRun_String("__import__('ccl').npu.OpTilingRegistry().register('Native', id, id)",
                        Py_eval_input, names, names);
}
static PyMethodDef methods[] = {{"register_tilings", hook, METH_O}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "liboptiling", NULL, -1, methods};
PyMODINIT_FUNC PyInit_liboptiling(void) { return PyModule_Create(&definition); }
"""


def reference_case():
    shape = ((2, 32), (2, 32))
    return (
        npu.ContextBuilder()
        .node_io_num(2, 1)
        .ir_instance_num([1, 1])
        .add_input_td(0, np.float32, "ND", "ND", shape)
        .add_input_td(1, np.float32, "ND", "ND", shape)
        .add_output_td(0, np.float32, "ND", "ND", shape)
    )


def replace_add(tiling):
    npu.OpTilingRegistry().register("Add", tiling, lambda context: npu.GRAPH_SUCCESS)


def fixed(tile_elements, blocks, block_dim=None, workspace=0):
    def tiling(context):
        context.block_dim = block_dim or len(blocks)
        context.tiling_data.append(npu.ElementwiseTiling(tile_elements, blocks).pack())
        context.workspace.append(workspace)
        return npu.GRAPH_SUCCESS

    return tiling


def test_load_look_up_and_call_with_no_device(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "ccl")
    (tmp_path / "tilings.py").write_text(LIBRARY, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.chdir(tmp_path)
    assert npu.OpTilingRegistry().get_tiling_func("AddCustom") is None
    assert "no table" in caplog.text
    assert npu.OpTilingRegistry().load_tiling_library("tilings.py")
    assert npu.OpTilingRegistry().load_tiling_library(tmp_path / "tilings.py")
    registry = npu.OpTilingRegistry()
    assert [registry.get_tiling_func(name) for name in ("addcustom", "Unparsed")] == [None, None]
    function = registry.get_tiling_func("AddCustom")
    assert function.loaded_from == [str(tmp_path.resolve() / "tilings.py")]
    data, sizes = npu.TilingData(4096), npu.Workspace(1)
    builder = reference_case().tiling_data(data).workspace(sizes).add_platform_info("Ascend910B3")
    context = builder.build_tiling_context().get_context()
    assert function(context) == npu.GRAPH_SUCCESS
    assert (context.block_dim, context.tiling_key, bytes(data), list(sizes)) == (8, 40, b"@", [16])
    assert not npu.is_initialized()
    with pytest.raises(npu.TilingError, match="capacity"):
        function(context)


def test_an_extension_module_loads(tmp_path):
    library, include = tmp_path / "liboptiling.so", sysconfig.get_path("include")
    command = ["gcc", "-shared", "-fPIC", f"-I{include}", "-o", library, "-xc", "-"]
    subprocess.run(command, input=EXTENSION, text=True, check=True)
    assert npu.OpTilingRegistry().load_tiling_library(library)
    assert npu.OpTilingRegistry().get_tiling_func("Native") is id


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (None, None, "no path"),
        ("a" * 4096, None, "too long"),
        ("absent.py", None, "does not resolve"),
        ("nul\0.py", None, "does not resolve"),
        ("junk.so", "not ELF", "cannot be opened"),
        ("notes.txt", "", "cannot be opened"),
        ("needy.py", "import no_such_dependency", "cannot be opened"),
        ("hookless.py", "", "no function register_tilings"),
        ("half.py", LIBRARY + "    1 / 0", "raised ZeroDivisionError"),
    ],
    ids=lambda value: ascii(value)[:16],
)
def test_each_failure_has_its_own_line(tmp_path, monkeypatch, caplog, name, content, message):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / name).write_text(content)
    assert npu.OpTilingRegistry().load_tiling_library(name) is False
    [line] = caplog.messages
    assert message in line
    assert npu.OpTilingRegistry().get_tiling_func("AddCustom") is None


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        (npu.ContextBuilder, "node_io_num"),
        (lambda: reference_case().node_io_num(2, 2), "output 1 has no description"),
        (lambda: reference_case().ir_instance_num([1]), "each of the 2 inputs"),
        (lambda: reference_case().ir_instance_num([1, 2]), "input 2 has no description"),
        (lambda: reference_case().add_input_td(2, int, "ND", "ND", 1), "index=2"),
        (lambda: reference_case().add_input_td(0, int, "XY", "ND", 1), "'XY'.*ND"),
        (lambda: reference_case().add_platform_info("H100"), "'H100'.*Ascend910B1"),
        (lambda: reference_case().ir_instance_num(2), "whole numbers"),
        (lambda: reference_case().tiling_data(npu.TilingData(-1)), "capacity=-1"),
        (lambda: reference_case().workspace(npu.Workspace("4")), "capacity='4'"),
    ],
)
def test_builder_misuse(builder, message):
    with pytest.raises(ccl.ArgumentError, match=message):
        builder().build_tiling_context()


@pytest.mark.parametrize("soc", SOCS, ids=lambda soc: soc.name)
def test_the_default_tiling_covers_each_element_once(soc):
    for n in (0, 1, 8191, 8192, 8193, 48 * 8192 + 5, 1_000_003):
        builder = npu.ContextBuilder().node_io_num(0, 1).add_platform_info(soc.name)
        builder.add_output_td(0, np.float32, "ND", "ND", [n])
        context = builder.build_tiling_context().get_context()
        assert elementwise.default_tiling(context) == npu.GRAPH_SUCCESS
        tiling = npu.ElementwiseTiling.unpack(bytes(context.tiling_data))
        visits = np.zeros(n + 1, int)
        for first, count in tiling.blocks:
            visits[first : first + count] += 1
        assert (visits[:n] == 1).all() and not visits[n]
        assert context.block_dim <= soc.vector_cores


def test_operators_follow_a_replaced_tiling_and_ask_once_per_plan(monkeypatch):
    class Spy:
        resolve_dtypes = np.add.resolve_dtypes

        def __call__(self, a, b, out):
            tiles.append(a.tolist())
            np.add(a, b, out)

    calls, tiles = [], []
    x = npu.tensor(np.arange(10))
    x + x
    tiling = fixed(3, [(6, 4), (0, 0), (0, 6)], workspace=1 << 20)
    replace_add(lambda context: calls.append(context) or tiling(context))
    monkeypatch.setitem(elementwise.UFUNCS, "Add", Spy())
    free_before = npu.mem_get_info()[0]
    assert (x + x).tolist() == list(range(0, 20, 2))
    assert tiles == [[6, 7, 8], [9], [0, 1, 2], [3, 4, 5]]
    x + x
    assert len(calls) == 1
    assert free_before - npu.mem_get_info()[0] == 1 << 20
    npu.empty_cache()
    assert npu.mem_get_info()[0] == free_before


@pytest.mark.parametrize(
    ("tiling", "message"),
    [
        (fixed(8, [(0, 99_999)]), "misses element 99999"),
        (fixed(8, [(0, 10), (11, 99_989)]), "misses element 10"),
        (fixed(8, [(0, 11), (10, 99_989)]), "repeats element 10"),
        (fixed(8, [(0, 100_001)]), "reaches element 100000"),
        (fixed(0, [(0, 100_000)]), "0 elements"),
        (fixed(20_000, [(0, 100_000)]), "unified buffer"),
        (fixed(8, [(0, 100_000)], block_dim=2), "block_dim is 2"),
        (lambda context: npu.GRAPH_FAILED, "not GRAPH_SUCCESS"),
        (lambda context: npu.GRAPH_SUCCESS, "not from ElementwiseTiling"),
        (lambda context: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_bad_tiling_is_refused_before_anything_runs(tiling, message):
    replace_add(tiling)
    x = npu.zeros(100_000)
    with pytest.raises(npu.TilingError, match=f"Add for 100000 elements.*{message}"):
        x += 1
    assert not x.numpy().any()


def test_a_conflict_is_logged(caplog):
    npu.ones(1) + 1
    replace_add(len)
    assert not caplog.messages
    replace_add(id)
    assert "Add was already registered" in caplog.text


@pytest.mark.parametrize("path", ["\ud800.py", b"missing.py"], ids=["surrogate", "bytes"])
def test_loading_an_odd_path_does_not_raise(path, caplog):
    assert npu.OpTilingRegistry().load_tiling_library(path) is False
    assert "does not resolve" in caplog.text
