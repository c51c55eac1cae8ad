"""Unusual arrays: any layout, any library, and inputs that lie in their outputs."""

import array
import ctypes
import itertools
import mmap

import numpy as np
import pytest

from support import layouts, ranks
from support.layouts import LAYOUTS
from support.oracle import COLLECTIVES, CUT, assert_same, check, expected, refused
from support.threads import as_ranks, on_threads


def inputs_of(comm, shape, dtype=np.float32):
    return [np.asarray(ranks.values(rank, shape, dtype)) for rank in range(comm.size)]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("shape", [(6, 5, 3), (3, 35_003)])
def test_elements_pair_up_by_index_and_gaps_stay_untouched(shape, transport):
    def compare(comm):
        inputs, laid = inputs_of(comm, shape), []

        def recorded(turn):  # Each rank has another layout.
            def lay(values):
                laid.append(LAYOUTS[(turn + comm.rank) % len(LAYOUTS)](values))
                return laid[-1]

            return lay

        for turn, name in itertools.product(range(len(LAYOUTS)), COLLECTIVES):
            lay_out = recorded(3 * turn + 1) if turn % 2 else None
            check(comm, name, inputs, "max", turn % 3, recorded(turn), lay_out)
            while laid:
                layouts.assert_gaps_untouched(laid.pop())
        for turn in range(len(LAYOUTS)):
            x, out = recorded(turn)(inputs[comm.rank]), recorded(turn + 5)(np.zeros_like(inputs[0]))
            comm.sendrecv(x, (comm.rank + 1) % 3, out, (comm.rank - 1) % 3)
            assert_same(out, inputs[comm.rank - 1])
            layouts.assert_gaps_untouched(out)

    on_threads(compare, 3, transport=transport)


@as_ranks(1, 3)
def test_zero_dimensional_empty_and_many_dimensional(comm):
    for shape in (), (0,), (0, 4), (3, 0), (3, *[1, 2] * 4):
        for name, lay in itertools.product(COLLECTIVES, [np.array, np.array, layouts.strided]):
            if shape or name not in CUT:
                check(comm, name, inputs_of(comm, shape), lay=lay)


@as_ranks(2)
def test_out_may_have_any_shape(comm):
    inputs = inputs_of(comm, (4, 6))
    for name, lay in itertools.product(COLLECTIVES, [np.array, layouts.fortran]):
        if name != "broadcast":
            wanted = expected(name, inputs, comm.rank)
            out = lay(np.zeros((3, 8 if wanted is None else wanted.size // 3), np.float32))
            result = getattr(comm, name)(inputs[comm.rank], out=out)
            assert result is (None if wanted is None else out)
            assert wanted is None or out.ravel().tolist() == wanted.ravel().tolist()


@pytest.mark.parametrize("n_columns", [4, 100_000])
def test_memory_mapped_and_read_only_inputs(n_columns, tmp_path):
    def compare(comm):
        paths = (tmp_path / f"{comm.rank}-{number}.npy" for number in itertools.count())

        def mapped(values, mode="r+"):
            np.save(path := next(paths), values)
            return np.load(path, mmap_mode=mode)

        def read_only(values):  # A write to this would end the process.
            return mapped(values, "r")

        inputs = inputs_of(comm, (2, n_columns))
        check(comm, "all_reduce", inputs, lay=mapped)
        for lay in read_only, lambda values: read_only(np.asfortranarray(values)):
            for name in COLLECTIVES:
                is_written = name == "broadcast" and comm.rank != 0
                check(comm, name, inputs, lay=mapped if is_written else lay, lay_out=np.array)

    on_threads(compare, 2)


@as_ranks(2)
def test_an_input_may_repeat_its_elements(comm):
    inputs = [np.broadcast_to(row, (4, 5)) for row in inputs_of(comm, 5)]
    for name in sorted(set(COLLECTIVES) - {"broadcast"}):
        check(comm, name, inputs, lay=lambda values: values, lay_out=layouts.contiguous)


@pytest.mark.parametrize("n_columns", [3, 70_001])
def test_x_may_lie_in_out(n_columns):
    def compare(comm):
        rank, inputs = comm.rank, inputs_of(comm, (3, n_columns))
        for lay in np.array, np.array, layouts.fortran, layouts.strided:
            for name in "all_reduce", "scan", "all_to_all":
                x, wanted = lay(inputs[rank]), expected(name, inputs, rank)
                assert_same(getattr(comm, name)(x, out=x), wanted, name)
                x = lay(inputs[rank])  # The same elements, in another order.
                assert_same(getattr(comm, name)(x, out=x[::-1, ::-1]), wanted, name)
            for call in comm.all_gather, lambda x, out: comm.gather(x, 1, out=out):
                out = lay(np.zeros((9, n_columns), np.float32))
                (mine := out[3 * rank : 3 * rank + 3])[:] = inputs[rank]
                if call(mine, out=out) is not None:
                    assert_same(out, np.concatenate(inputs))

    on_threads(compare, 3)


@as_ranks(2)
def test_interleaved_arrays_are_apart(comm):
    both, inputs = np.zeros((50, 2), np.float32), inputs_of(comm, 50)
    both[:, 0] = inputs[comm.rank]
    comm.all_reduce(both[:, 0], out=both[:, 1])
    assert_same(both, np.stack([inputs[comm.rank], sum(inputs)], axis=1))


class OnlyDlpack:
    def __init__(self, values):
        self._values = np.array(values)
        self.__dlpack__ = self._values.__dlpack__
        self.__dlpack_device__ = self._values.__dlpack_device__


@as_ranks(2)
def test_dlpack_objects(comm):
    for name, lay_out in itertools.product(COLLECTIVES, [None, OnlyDlpack]):
        check(comm, name, inputs_of(comm, (4, 3)), "sum", 1, OnlyDlpack, lay_out, np.from_dlpack)


@as_ranks(2)
def test_buffer_objects(comm):
    def as_array(values):
        return array.array("f", values.tobytes())

    def as_ctypes(values):
        return (ctypes.c_float * values.size)(*values)

    def as_mmap(values):
        (mapping := mmap.mmap(-1, values.size)).write(values.tobytes())
        return mapping

    floats, octets = inputs_of(comm, 6), inputs_of(comm, 6, np.uint8)
    for inputs, lay in [
        *itertools.product([floats], [as_array, as_ctypes, lambda v: layouts.strided(v).data]),
        *itertools.product([octets], [as_mmap, lambda values: bytearray(values.data)]),
    ]:
        for name, lay_out in itertools.product(COLLECTIVES, [None, lay]):
            check(
                comm, name, inputs, lay=lay, lay_out=lay_out, read=lambda b: np.array(memoryview(b))
            )
    assert comm.all_gather(b"ab" if comm.rank else b"", counts="auto") == b"ab"
    for x in b"ab", bytearray(2), array.array("d", [1]), memoryview(b"ab"):
        assert type(comm.all_gather(x)) is type(x)
        share = comm.scatter(comm.all_gather(x))  # Off the root, the kind has to travel.
        assert (type(share), share) == (type(x), x)


def test_torch_tensors():
    torch = pytest.importorskip("torch")

    def transposed(values):
        return torch.from_numpy(layouts.fortran(values))

    def compare(comm):
        inputs = inputs_of(comm, (4, 3))
        for name, lay in itertools.product(COLLECTIVES, [torch.tensor, transposed]):
            for lay_out in None, lay:
                result = check(comm, name, inputs, lay=lay, lay_out=lay_out)
                assert result is None or type(result) is torch.Tensor

        for dtype in torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2:
            x = torch.tensor([[1.0, 2.0], [0.5, comm.rank]]).to(dtype).T
            gathered = comm.all_gather(x)
            assert gathered.dtype == dtype
            assert gathered.float().tolist() == [[1, 0.5], [2, 0], [1, 0.5], [2, 1]]
            assert comm.all_reduce(x).float().tolist() == [[2, 1], [4, 1]]

        share = comm.scatter(torch.arange(4.0).bfloat16() if comm.rank else np.ones(1), root=1)
        assert (share.dtype, share.tolist()) == (torch.bfloat16, [[0, 1], [2, 3]][comm.rank])
        for dtype in torch.float32, torch.bfloat16, torch.complex64, torch.bool:
            gathered = comm.all_gather(torch.ones(0, 3, dtype=dtype))
            assert (gathered.dtype, gathered.shape) == (dtype, (0, 3))

        freed = comm.all_reduce(torch.ones(3))
        freed.untyped_storage().resize_(0)
        refused("freed", comm.all_reduce, freed)
        whole = torch.ones(4096)
        tail = whole[2048:]
        whole.untyped_storage().resize_(0)
        refused("freed", comm.all_reduce, tail)

        weight = torch.nn.Parameter(torch.full((3,), comm.rank + 1.0))
        assert comm.all_reduce(weight) is weight
        assert (weight.tolist(), weight.requires_grad) == ([3, 3, 3], True)
        assert comm.all_reduce((weight * weight).sum(), "avg").item() == 27

        conjugate = torch.tensor([1 + 2j]).conj()
        assert comm.all_gather(conjugate).tolist() == [1 - 2j] * 2
        refused("conjugate view", comm.all_reduce, conjugate)
        assert comm.all_gather(conjugate.imag).tolist() == [-2] * 2
        refused("resolve_neg", comm.all_reduce, conjugate.imag)
        refused("dense tensor on the CPU", comm.all_reduce, torch.eye(2).to_sparse())
        refused("dense tensor on the CPU", comm.all_reduce, torch.ones(2, device="meta"))

    on_threads(compare, 2)


@as_ranks(2)
def test_look_alike_calls_are_told_apart(comm):
    """Each call differs from the one before it in one respect, and both are in the cache."""
    square = inputs_of(comm, (4, 4))
    as_ints = [x.view(np.int32) for x in square]
    for _ in range(2):
        for name in COLLECTIVES:
            check(comm, name, square)
            check(comm, name, square, root=1)
            check(comm, name, square, op="max")
            check(comm, name, as_ints)
            check(comm, name, [x.reshape(2, 8) for x in square])
            check(comm, name, [x.reshape(16) for x in square])
            check(comm, name, [x.reshape(4, 4, 1) for x in square])
            for lay in layouts.fortran, layouts.swapped, layouts.unaligned:
                check(comm, name, square, lay=lay)
                check(comm, name, square, lay_out=lay)
            check(comm, name, square, lay_out=np.array)
        x = square[comm.rank]
        assert comm.all_gather(x) is not comm.all_gather(x)
        assert comm.all_gather(x, return_counts=True)[1] == [4, 4]
        assert len(comm.reduce_scatter(x, counts=[1, 3])) == 1 + 2 * comm.rank
        assert comm.scan(np.ones(1)).item() == comm.rank + 1
        assert comm.scan(np.ones(1), exclusive=True).item() == comm.rank


@as_ranks(2)
def test_a_good_call_lets_no_bad_one_through(comm):
    memory, frozen = np.ones(16), np.ones(4)
    frozen.flags.writeable = False
    x, out, peer = memory[:4], memory[8:12], 1 - comm.rank
    records = np.zeros(3, [("a", "i4"), ("b", "i4"), ("c", "i4")])
    some_fields = records[["a", "c"]]
    for _ in range(2):
        comm.all_reduce(x)
        refused("read-only", comm.all_reduce, frozen)
        refused("masked", comm.all_reduce, np.ma.ones(4))
        for timeout in 0, -1.0, float("nan"), True, "5":
            refused("timeout", comm.all_reduce, x, timeout=timeout)
        comm.all_reduce(x, out=out)
        comm.all_reduce(x, out=x)
        refused("only some", comm.all_reduce, x, out=memory[1:5])
        refused("read-only", comm.all_reduce, x, out=frozen)
        refused("dtype", comm.all_reduce, x, out=out.view(np.int64))
        refused("elements", comm.all_reduce, x, out=memory[8:13])
        comm.all_gather(memory[4 * comm.rank :][:4], out=memory[:8])
        refused("own part", comm.all_gather, memory[4 * peer :][:4], out=memory[:8])
        comm.broadcast(x, 1)
        for root in True, 1.0, None:
            refused("root", comm.broadcast, x, root)
        comm.sendrecv(x, peer, out, peer)
        refused("only some", comm.sendrecv, x, peer, memory[1:5], peer)
        refused("read-only", comm.sendrecv, x, peer, frozen, peer)
        for tag in -1, True, None, 1 << 63:
            refused("tag", comm.send, x, peer, tag=tag)
            refused("tag", comm.recv, out, peer, tag=tag)
        comm.all_gather(np.zeros(1, some_fields.dtype), out=np.zeros(2, some_fields.dtype))
        refused("fields", comm.all_gather, np.zeros(1, some_fields.dtype), out=some_fields[:2])


@as_ranks(2)
def test_many_shapes(comm):
    for length in [*range(600), *range(0, 600, 7)]:
        assert comm.all_reduce(np.arange(length) + comm.rank).sum() == length**2
