"""Random numbers. A device's state is a seed and an offset, which each draw advances by 1."""

import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ccl.errors import ArgumentError
from ccl.npu import jobs
from ccl.npu.arguments import Array, ShapeLike, is_extension_float, parse_dtype
from ccl.npu.hardware import Device
from ccl.npu.runtime import DeviceLike, runtime
from ccl.npu.tensors import Tensor
from ccl.npu.uses import Run
from ccl.tracebacks import entry_point


@entry_point
def manual_seed(seed: int) -> None:
    """Seed the random numbers of the current device.

    Example:
        >>> npu.manual_seed(1)
        >>> first = npu.rand(3).tolist()
        >>> npu.manual_seed(1)
        >>> npu.rand(3).tolist() == first
        True
    """
    _reseed(runtime.device(), seed)


@entry_point
def manual_seed_all(seed: int) -> None:
    """Give every device the same seed.

    Example:
        >>> npu.manual_seed_all(1)
        >>> npu.rand(3, device=0).tolist() == npu.rand(3, device=1).tolist()
        True
    """
    runtime.start()
    for device in runtime.devices:
        _reseed(device, seed)


def seed() -> None:
    """Seed the current device unpredictably.

    Example:
        >>> npu.seed()
    """
    manual_seed(secrets.randbits(64))


def initial_seed() -> int:
    """Give the seed of the current device. Until one is set, it is the device's physical number.

    Example:
        >>> npu.manual_seed(42)
        >>> npu.initial_seed()
        42
    """
    return runtime.device().seed


@entry_point
def get_rng_state_offset(device: DeviceLike = None) -> int:
    """Count the calls of `rand` and `randn` on the device since it was seeded.

    Example:
        >>> npu.manual_seed(0)
        >>> x = npu.randn(100)
        >>> npu.get_rng_state_offset()
        1
    """
    return runtime.device(device).random_offset


@entry_point
def rand(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    name: str | None = None,
) -> Tensor:
    """Make a tensor of uniform numbers from 0 up to, but not including, 1.

    The dtype is by default float32. The numbers follow from the seed and the order of the calls,
    not from the timing of streams. Each replay of a graph draws new ones.

    Raises:
        ArgumentError: The dtype is not a floating-point one.

    Example:
        >>> (npu.rand(3) < 1).tolist()
        [True, True, True]
    """
    return _draw("RandomUniform", _uniform, Tensor(shape, _float(dtype), name, device=device))


@entry_point
def randn(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    name: str | None = None,
) -> Tensor:
    """Make a tensor of numbers from the standard normal distribution, in the way of `rand`.

    Example:
        >>> npu.randn((2, 3), "float16").shape
        (2, 3)
    """
    return _draw("RandomNormal", _normal, Tensor(shape, _float(dtype), name, device=device))


def _reseed(device: Device, seed: int) -> None:
    if not isinstance(seed, int | np.integer):
        raise ArgumentError(f"seed={seed!r}: expected a whole number")
    with device.random_lock:
        device.seed, device.random_offset = int(seed) % (1 << 64), 0


def _float(dtype: DTypeLike | None) -> np.dtype[Any]:
    parsed = parse_dtype(dtype)
    if parsed.kind != "f" and not is_extension_float(parsed):
        raise ArgumentError(f"dtype={dtype!r}: expected a floating-point type")
    return parsed


def _uniform(generator: np.random.Generator, output: Array) -> None:
    output[...] = generator.random(output.shape)
    output[output == 1] = 0  # Rounding to a narrow type can reach 1.


def _normal(generator: np.random.Generator, output: Array) -> None:
    output[...] = generator.standard_normal(output.shape)


def _draw(op_type: str, fill: Callable[[np.random.Generator, Array], None], out: Tensor) -> Tensor:
    device, output = runtime.device(out.device), out._array

    def issue() -> Run:
        # Taken at issue: the numbers do not depend on streams' timing, and differ at each replay.
        with device.random_lock:
            state = np.random.SeedSequence(device.seed, spawn_key=[device.random_offset])
            device.random_offset += 1
        return lambda: fill(np.random.default_rng(state), output)

    jobs.launch(op_type, device.index, [], [out], issue)
    return out
