"""Arrays of other libraries. Those that are not installed are skipped."""

import importlib.util

import numpy as np
import pytest

import ccl

NUMBERS = [1.0, -2.0, 0.5, 12.0]


@pytest.fixture
def comm():
    with ccl.init() as comm:
        yield comm


def test_a_read_only_input_is_pointed_to_out(comm):
    x = np.broadcast_to(np.array(NUMBERS), 4)
    with pytest.raises(ccl.ArgumentError, match=r"read-only.* out="):
        comm.all_reduce(x)
    assert comm.all_reduce(x, out=np.empty(4)).tolist() == NUMBERS


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_jax(name):
    def work(comm):
        import jax.numpy as jnp

        x = jnp.array(NUMBERS, name) * (comm.rank + 1)
        with pytest.raises(ccl.ArgumentError, match=r"read-only.* out="):
            comm.all_reduce(x)
        gathered, total = comm.all_gather(x), comm.all_reduce(x, "max", out=np.empty(4, name))
        assert isinstance(gathered, type(x)) and gathered.dtype == x.dtype
        return gathered.astype(float).ravel().tolist(), total.astype(float).tolist()

    need("jax")
    doubled = [2 * number for number in NUMBERS]
    assert ccl.spawn(work, 2) == [(NUMBERS + doubled, [2, -2, 1, 24])] * 2


@pytest.mark.parametrize(
    ("library", "kind"),
    [("pandas", "Series"), ("pandas", "DataFrame"), ("xarray", "DataArray")],
)
def test_labelled_arrays_are_refused_with_the_remedy(library, kind):
    def work(comm):
        with pytest.raises(ccl.ArgumentError) as caught:
            comm.all_reduce(getattr(importlib.import_module(library), kind)(NUMBERS))
        return str(caught.value)

    need(library)
    (text,) = ccl.spawn(work, 1)
    assert f"is a {library}.{kind}" in text and "np.array(x)" in text


def test_any_such_wrapper_is_refused_with_the_remedy(comm):
    class Table:
        def __array__(self, dtype=None, copy=None):
            return np.array(NUMBERS)

    with pytest.raises(ccl.ArgumentError, match=r"Table.* pass its values, as np.array\(x\)"):
        comm.all_reduce(Table())


def need(library):
    """Without importing it here, since its threads would upset the tests that fork."""
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
