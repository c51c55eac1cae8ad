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


def manual_seed(seed: int) -> None:
    """Seed the current device."""
    _reseed(runtime.device(), seed)


def manual_seed_all(seed: int) -> None:
    """Give every device the same seed."""
    runtime.start()
    for device in runtime.devices:
        _reseed(device, seed)


def seed() -> None:
    """Seed the current device unpredictably."""
    manual_seed(secrets.randbits(64))


def initial_seed() -> int:
    """The seed of the current device: until one is set, its physical number."""
    return runtime.device().seed


def get_rng_state_offset(device: DeviceLike = None) -> int:
    """How many draws the device has made since it was seeded."""
    return runtime.device(device).random_offset


def rand(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    name: str | None = None,
) -> Tensor:
    """Uniform numbers from 0 up to, but not including, 1."""
    return _draw("RandomUniform", _uniform, Tensor(shape, _float(dtype), name, device=device))


def randn(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    name: str | None = None,
) -> Tensor:
    """Numbers from the standard normal distribution."""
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
