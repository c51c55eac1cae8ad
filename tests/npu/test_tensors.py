import copy
import itertools
import logging
import operator
import pickle
import threading

import ml_dtypes
import numpy as np
import pytest

import ccl
from ccl import npu
from ccl.log import TRACE

rng = np.random.default_rng(0)


def same(tensor, expected):
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


def test_ids_grow_with_every_object_and_are_read_only():
    t = npu.Tensor((8, 32), np.float32, "t")
    made = [t, npu.Tensor(), t.view(-1), t.reshape(32, 8), t.clone(), t[0], t.T, t.data]
    made += [copy.copy(t), copy.deepcopy(t), npu.tensor(t)]
    ids = [tensor.id for tensor in made]
    assert ids == sorted(set(ids))
    with pytest.raises(AttributeError):
        t.id = 3
    t.name = "weights"
    view = t[:, :16]
    assert view.view_info == (t.id, "weights", (8, 16))
    assert f"tensor {view.id} (a view of tensor {t.id} 'weights')" in repr(view)


def test_threads_never_share_an_id():
    ids = []
    threads = [
        threading.Thread(target=lambda: ids.extend([npu.Tensor().id for _ in range(2000)]))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(ids)) == 8000


def test_generators_are_independent_and_can_be_set():
    for number, kind in enumerate(npu.IdKind):
        npu.id_generator(kind).set_id(100 * number)
    assert [npu.id_generator(kind).new_id() for kind in npu.IdKind] == [0, 100, 200, 300, 400]
    assert npu.empty(1).id == 401
    npu.reset_ids()
    assert [npu.id_generator(kind).new_id() for kind in npu.IdKind] == [0, 0, 201, 0, 0]
    with pytest.raises(ccl.ArgumentError):
        npu.id_generator(npu.IdKind.FUNCTION).set_id(-1)


def test_the_log_names_tensors(caplog):
    t = npu.ones(2, name="grads")
    with caplog.at_level(TRACE, logging.getLogger("ccl").name):
        t *= 2
    assert f"Mul on the default stream of device 0: tensor {t.id} 'grads'" in caplog.text


def test_factories():
    same(npu.zeros((2, 3)), np.zeros((2, 3), np.float32))
    same(npu.ones([2], np.int8), np.ones(2, np.int8))
    same(npu.full((), 7), np.array(7))
    same(npu.full(0, 0.5), np.zeros(0, np.float32))
    same(npu.tensor([[1, 2]], "bfloat16"), np.array([[1, 2]], ml_dtypes.bfloat16))
    same(npu.tensor(np.arange(3, dtype=">i4")), np.arange(3, dtype=np.int32))
    host = np.arange(3)
    t = npu.tensor(host, device=2, name="t")
    host[:] = t.numpy()[:] = 9
    restored = pickle.loads(pickle.dumps(t))
    assert (restored.tolist(), restored.device, restored.name) == ([0, 1, 2], 2, "t")


@pytest.mark.parametrize(
    "call",
    [
        lambda: npu.empty(-1),
        lambda: npu.empty((2, 1.5)),
        lambda: npu.empty("12"),
        lambda: npu.empty((0, 1 << 70)),
        lambda: npu.empty(1, "float33"),
        lambda: npu.empty(1, object),
        lambda: npu.tensor(["1"]),
        lambda: npu.tensor([[1], [1, 2]]),
        lambda: npu.tensor(None, float),
        lambda: npu.full(1, 300, np.uint8),
        lambda: npu.full(1, "1"),
        lambda: npu.rand(1, int),
        lambda: npu.ones(2) + npu.ones(3),
        lambda: npu.ones(2, np.int8) + 300,
        lambda: npu.ones(2, bool) - npu.ones(2, bool),
        lambda: npu.ones(2).add_(npu.ones((2, 2))),
        lambda: operator.iadd(npu.ones(2, int), 0.5),
        lambda: npu.ones((2, 3)) @ npu.ones((2, 3)),
        lambda: npu.ones(2).sum(1),
        lambda: npu.ones(2).copy_([1, 2, 3]),
        lambda: npu.ones(4).reshape(3),
        lambda: npu.ones((2, 3)).T.view(6),
        lambda: npu.ones(2).item(),
        lambda: npu.from_dlpack([1]),
        lambda: npu.Tensor.from_storage(npu.ones(2).storage(), 3, np.float32),
        lambda: setattr(npu.ones(2), "grad", npu.ones(3)),
        lambda: setattr(npu.ones(2), "_grad_fn", 3),
        lambda: npu.Tensor.from_storage(npu.ones(2), 2, np.float32),
        lambda: npu.Storage(4096, 8),
        lambda: npu.Storage(npu.ones(2).storage().data_ptr, 9),
        lambda: npu.Stream().record_event(npu.Stream()),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(ccl.ArgumentError):
        call()


def test_a_tensor_on_another_device_is_refused_by_name():
    here, there = npu.ones(2), npu.ones(2, device=1, name="far")
    with pytest.raises(ccl.ArgumentError, match=f"tensor {there.id} 'far' is on device 1"):
        here += there
    assert (here + there.to(0)).tolist() == [2, 2]


def test_views_share_storage_and_version():
    t = npu.tensor(np.arange(24, dtype=np.int16).reshape(4, 6))
    view = t[1:, ::2]
    assert view.storage() is t.storage()
    assert (view.stride(), view.storage_offset(), view.is_contiguous()) == ((6, 2), 6, False)
    assert view.data_ptr() == t.storage().data_ptr.address + 12
    clone = t.clone()
    view += 100
    assert (t.version, view.version, t[1, 2].item(), clone[1, 2].item()) == (1, 1, 108, 8)
    same(view.reshape(-1), t.numpy()[1:, ::2].reshape(-1))
    old_id, t.data = t.id, clone
    assert (t.id, t.data_ptr()) == (old_id, clone.data_ptr())


@pytest.mark.parametrize(
    "index",
    [1, (1, -1), np.s_[::-1, None, 1:3], np.s_[..., 2], [2, 0], np.s_[:, [True, False] * 2], []],
)
def test_indexing_follows_numpy(index):
    host = rng.random((3, 4))
    t = npu.tensor(host)
    same(t[index], np.asarray(host[index]))
    t[index] *= -1
    host[index] *= -1
    same(t, host)


def test_a_foreign_deleter_runs_once_after_the_last_view():
    host, deleted = np.arange(6, dtype=np.int32), []
    storage = npu.Storage(npu.DataPtr(host.ctypes.data, 0, deleted.append, host), host.nbytes)
    view = npu.Tensor.from_storage(storage, 2, np.int32, strides=[2], offset=1)[:]
    view *= 10
    assert host.tolist() == [0, 10, 2, 30, 4, 5]
    assert (storage.resizable, storage.received, storage.allocator) == (False, False, None)
    with pytest.raises(ccl.UsageError, match="cannot be resized"):
        storage.resize_(100)
    del storage
    assert not deleted
    del view
    assert [context is host for context in deleted] == [True]


def test_tensors_follow_a_resized_storage():
    t = npu.tensor(np.arange(10))
    view, address = t[::-3], t.data_ptr()
    t.storage().resize_(1 << 16)
    assert t.data_ptr() != address
    assert (t.storage().nbytes, npu.memory_allocated()) == (1 << 16, (1 << 16) + 512)
    view += 10
    assert t.tolist() == [10, 1, 2, 13, 4, 5, 16, 7, 8, 19]
    with pytest.raises(ccl.ArgumentError, match="at least the 80 bytes"):
        t.storage().resize_(8)


BINARY = [operator.add, operator.sub, operator.mul, operator.truediv, operator.gt, operator.le]


@pytest.mark.parametrize("dtype", [np.int32, np.float16, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5), (301, 211)])
def test_arithmetic_follows_numpy(dtype, shape):
    a, b = (np.asarray(rng.uniform(1, 50, shape)).astype(dtype) for _ in range(2))
    x, y = npu.tensor(a), npu.tensor(b)
    for op in BINARY:
        same(op(x, y), op(a, b))
        same(op(x.T, 3), op(a.T, 3))
        same(op(np.float32(2.5), y), op(np.float32(2.5), b))
        if a.size > 1:
            same(op(x[::-1, 1:], y[:, :1]), op(a[::-1, 1:], b[:, :1]))
    same(abs(-x), abs(-a))


def test_in_place_forms_keep_the_object_even_where_operands_overlap():
    host = rng.random(100_001)
    t = original = npu.tensor(host)
    for op in (operator.iadd, operator.isub, operator.imul, operator.itruediv):
        t, host = op(t, t[::-1]), op(op(host, host[::-1]), 3)
        t = op(t, 3)
    assert t is original
    same(t, host)
    narrow = npu.ones(100_001, np.float16)[::2]
    same(narrow.add_(t[::2]), (1 + host[::2]).astype(np.float16))


def test_unknown_operands_get_their_turn():
    class Other:
        def __radd__(self, tensor):
            return "reflected"

    t = npu.ones(2)
    assert t.__add__("x") is t.__rmul__(None) is t.__itruediv__([1]) is NotImplemented
    assert t + Other() == "reflected"
    for apply in (operator.add, operator.matmul, operator.lt, operator.eq):
        for operands in itertools.permutations([t, np.ones(2)]):
            with pytest.raises(TypeError, match=r"npu.tensor\(array\)"):
                apply(*operands)


@pytest.mark.parametrize(
    ("left", "right"), [((3, 4), (4, 5)), ((4,), (4,)), ((2, 3, 4), (4,)), ((4,), (2, 4, 3))]
)
def test_matmul(left, right):
    a, b = rng.integers(-9, 9, left), rng.integers(-9, 9, right).astype(np.float32)
    same(npu.tensor(a) @ npu.tensor(b), np.asarray(a @ b))


def test_functions_and_reductions():
    host = rng.standard_normal((5, 7))
    t = npu.tensor(host)
    same(t.relu().sqrt(), np.sqrt(np.maximum(host, 0)))
    np.testing.assert_allclose(t.tanh().exp() ** 2, np.exp(np.tanh(host)) ** 2)
    same(t.sum(), np.asarray(host.sum()))
    same(t.mean(-1, keepdims=True), host.mean(-1, keepdims=True))
    same((t > 0).sum(0), (host > 0).sum(0))


def test_an_exported_view_is_writable_and_keeps_its_block():
    t = npu.tensor(np.arange(12.0).reshape(3, 4))
    view = np.from_dlpack(t[::-1, 1])
    view[0] = -1
    assert t[2, 1].item() == -1
    del t
    npu.zeros(12, float)
    assert view.tolist() == [-1, 5, 1]
    del view
    assert npu.memory_allocated() == 0
    assert np.from_dlpack(npu.empty((0, 2))).shape == (0, 2)


def test_import_shares_memory_unless_it_is_read_only():
    host = np.arange(12).reshape(3, 4)
    npu.from_dlpack(host[::-1, 1::2], device=1).mul_(-1)
    assert host[0].tolist() == [0, -1, 2, -3]
    host.flags.writeable = False
    npu.from_dlpack(host).zero_()
    assert host.any()


def test_autograd_data_is_absent_until_the_program_sets_it():
    t, grad = npu.ones(2), npu.zeros(2)
    assert (t.grad, t.grad_fn, t.is_leaf, t.retains_grad) == (None, None, True, False)
    t._grad = grad
    assert t.grad is grad and not t.retains_grad
    t._grad_fn = print
    assert (t.grad_fn, t.is_leaf, t.retains_grad) == (print, False, True)
    assert t.data.is_leaf and t.data.grad is None
    t += 1
    assert t._version == 1 and t._cdata == t._cdata != grad._cdata
    for name in ("_cdata", "_version", "grad_fn", "is_leaf", "retains_grad"):
        with pytest.raises(AttributeError):
            setattr(t, name, None)


def test_equality_is_by_element_and_keys_are_by_identity():
    host = np.array([3, 0, 5, 0])
    t = npu.tensor(host)
    same(t != t[::-1] * 0, host != 0)
    t[t == 0] = 7
    assert t.tolist() == [3, 7, 5, 7]
    assert len({t, t, t.clone()}) == 2 and t not in (None, "t")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_are_summed_in_float32(dtype):
    host = rng.integers(0, 8, (5000, 2))
    t = npu.tensor(host, dtype)
    same(t.sum(0), host.sum(0).astype(dtype))
    same(t.mean(0), host.mean(0).astype(dtype))


def test_one_element_converts_and_formats_as_a_number():
    assert f"{npu.tensor([0.5, 0.25]).sum():.1f} {complex(npu.tensor(2j))}" == "0.8 2j"
