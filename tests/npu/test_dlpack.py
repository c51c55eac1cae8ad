import ml_dtypes
import pytest

import ccl
from ccl import npu

NUMBERS = [1.0, -2.0, 0.5, 12.0]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_pass_through_dlpack_both_ways(name):
    torch = pytest.importorskip("torch")
    theirs = torch.from_dlpack(npu.tensor(NUMBERS, getattr(ml_dtypes, name)))
    assert (theirs.dtype, theirs.float().tolist()) == (getattr(torch, name), NUMBERS)
    for ours in npu.from_dlpack(theirs), npu.tensor(theirs):
        assert (ours.dtype.name, ours.numpy().astype(float).tolist()) == (name, NUMBERS)


def test_a_lazily_negated_view_keeps_its_sign():
    negated = pytest.importorskip("torch").tensor([1 + 2j, 3 + 4j]).conj().imag
    for take in npu.from_dlpack, npu.tensor:
        with pytest.raises((ccl.ArgumentError, RuntimeError), match="resolve_neg"):
            take(negated)
