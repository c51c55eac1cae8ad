"""Our own loops, on every bit pattern, against numpy and ml_dtypes."""

import platform
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ccl.engine._kernels import apply, kernel_set, own_loop
from support.cbuild import SANITIZERS, compile_and_run

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
C_SOURCES = [
    "tests/c/test_narrow.c",
    "src/ccl/engine/kernels_c/narrow_portable.c",
    "src/ccl/engine/kernels_c/narrow_avx2.c",
]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def dtype(request):
    return np.dtype(request.param)


def assert_same_bits(got, expected):
    """Zeros must agree in sign, but any NaN stands for any other."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    unsigned = f"u{got.itemsize}"
    (differing,) = np.nonzero(got.view(unsigned) != expected.view(unsigned))
    with np.errstate(invalid="ignore"):
        wrong = differing[~(np.isnan(got[differing]) & np.isnan(expected[differing]))][:5]
    assert not wrong.size, f"at {wrong}: got {got[wrong]}, expected {expected[wrong]}"


def check_both_loops(dtype, operation, *operands, expected):
    for portable in (False, True):
        got = np.empty_like(expected)
        apply(own_loop(dtype.name, operation, portable=portable), *operands, got)
        assert_same_bits(got, expected)


def every_pattern(dtype):
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


def pairs(dtype):
    """For float8, all. Otherwise each pattern with special, nearby and random partners."""
    patterns = every_pattern(dtype)
    if dtype.itemsize == 1:
        return np.repeat(patterns, 256), np.tile(patterns, 256)
    rng = np.random.default_rng(0)
    limits = ml_dtypes.finfo(dtype)
    specials = [0.0, -0.0, 0.5, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal]
    partners = [np.full_like(patterns, special) for special in specials]
    partners += [np.roll(patterns, shift) for shift in (0, 1, 129, 1025, 32768, 32769)]
    partners += [rng.permutation(patterns) for _ in range(4)]
    return np.tile(patterns, len(partners)), np.concatenate(partners)


@pytest.mark.parametrize("operation", UFUNCS)
def test_combining_matches_numpy(dtype, operation):
    first, second = pairs(dtype)
    check_both_loops(dtype, operation, first, second, expected=UFUNCS[operation](first, second))


def test_widening_is_exact(dtype):
    patterns = every_pattern(dtype)
    check_both_loops(dtype, "widen", patterns, expected=patterns.astype(np.float32))


def test_narrowing_rounds_as_numpy_does(dtype):
    # Every upper half, with lower halves on and beside the ties of every format.
    ties = [0, 0x1000, 0x2000, 0x3000, 0x4000, 0x8000, 0xF000]
    lower = np.array([(tie + step) & 0xFFFF for tie in ties for step in (-1, 0, 1)], np.uint32)
    values = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | lower).ravel().view(np.float32)
    check_both_loops(dtype, "narrow", values, expected=values.astype(dtype))


@pytest.mark.parametrize("nranks", [1, 3, 257, 100_003])
def test_bfloat16_divides_by_the_exact_count(nranks):
    patterns, divisor = every_pattern(BFLOAT16), np.float32(nranks)
    expected = (patterns.astype(np.float32) / divisor).astype(BFLOAT16)
    check_both_loops(BFLOAT16, "divide", patterns, divisor.tobytes(), expected=expected)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("overwritten", [0, 1])
def test_any_length_unaligned_and_in_place(dtype, portable, overwritten):
    rng = np.random.default_rng(1)
    for n_elems in range(100):
        memory = rng.integers(0, 256, (2, n_elems * dtype.itemsize + 65), np.uint8)
        operands = [row[1:-64].view(dtype) for row in memory]
        expected, margins = np.add(*operands), np.c_[memory[:, :1], memory[:, -64:]]
        apply(own_loop(dtype.name, "sum", portable=portable), *operands, operands[overwritten])
        assert_same_bits(operands[overwritten], expected)
        assert np.array_equal(np.c_[memory[:, :1], memory[:, -64:]], margins)


def test_apply_refuses_operands_that_do_not_fit():
    loop, three = own_loop("float16", "sum"), np.ones(3, np.float16)
    with pytest.raises(ValueError, match="differ in length"):
        apply(loop, three, three, three[:2])
    with pytest.raises(ValueError, match="contiguous"):
        apply(loop, three[::2], three[:2], three[:2])


def test_the_kernel_set_follows_the_cpu():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    has_avx2 = platform.machine() == "x86_64" and {"avx2", "f16c"} <= flags
    assert kernel_set() == ("avx2" if has_avx2 else "portable")


def test_without_python(tmp_path):
    printed = compile_and_run(C_SOURCES, tmp_path, flags=["-O1"])
    assert f"{kernel_set()}: 25 loops" in printed


@pytest.mark.slow
def test_under_sanitizers(tmp_path):
    assert f"{kernel_set()}: 25 loops" in compile_and_run(C_SOURCES, tmp_path, flags=SANITIZERS)


@pytest.mark.slow
def test_on_aarch64(tmp_path):
    assert compile_and_run(C_SOURCES, tmp_path, aarch64=True) == "portable: 25 loops\n"
