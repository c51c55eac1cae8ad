"""What a tiling function reads and writes, and the builder that makes one without a device."""

import math
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from ccl.config import checked_int
from ccl.errors import ArgumentError
from ccl.npu.arguments import parse_dtype, parse_shape
from ccl.npu.soc import SOCS, Soc, find_soc

FORMATS = ("ND", "NCHW", "NHWC", "NC1HWC0", "FRACTAL_NZ", "FRACTAL_Z")


class TilingError(ArgumentError):
    """A tiling function failed, or its result is refused."""


class TensorDescription(NamedTuple):
    """An input or output, as the program sees it (origin) and as the device holds it (storage).

    A tiling function finds these in its context, as the example of `ContextBuilder` shows.
    """

    dtype: np.dtype[Any]
    """The type of its elements."""
    origin_format: str
    """Its format in the program, such as `ND`."""
    storage_format: str
    """Its format on the device."""
    origin_shape: tuple[int, ...]
    """Its shape in the program."""
    storage_shape: tuple[int, ...]
    """Its shape on the device."""

    @property
    def n_elements(self) -> int:
        """How many elements the device holds."""
        return math.prod(self.storage_shape)


class TilingData:
    """Up to `capacity` bytes that a tiling function passes to the operator's kernel.

    Example:
        >>> data = npu.TilingData(capacity=8)
        >>> data.append(b"tile")
        >>> bytes(data)
        b'tile'
    """

    def __init__(self, capacity: int = 4096) -> None:
        self.capacity = checked_int(capacity, "TilingData: capacity", 0, sys.maxsize)
        self._content = b""

    def append(self, data: bytes) -> None:
        """Add bytes at the end. Raises TilingError past the capacity."""
        if (total := len(self._content) + len(data)) > self.capacity:
            raise TilingError(f"{total} bytes of tiling data exceed the capacity, {self.capacity}")
        self._content += data

    def __bytes__(self) -> bytes:
        return self._content


class Workspace:
    """Up to `capacity` sizes, in bytes, of the scratch buffers that a tiling function asks for.

    Example:
        >>> workspace = npu.Workspace(capacity=2)
        >>> workspace.append(1024)
        >>> list(workspace)
        [1024]
    """

    def __init__(self, capacity: int = 16) -> None:
        self.capacity = checked_int(capacity, "Workspace: capacity", 0, sys.maxsize)
        self._sizes: list[int] = []

    def append(self, nbytes: int) -> None:
        """Ask for one more buffer. Raises TilingError past the capacity."""
        if len(self._sizes) >= self.capacity:
            raise TilingError(f"more workspace sizes than the capacity, {self.capacity}")
        if operator.index(nbytes) < 0:
            raise TilingError(f"a workspace of {nbytes} bytes: expected 0 or more")
        self._sizes.append(operator.index(nbytes))

    def __iter__(self) -> Iterator[int]:
        return iter(self._sizes)


class TilingContext:
    """What a tiling function reads and writes. An operator or a `ContextBuilder` makes it.

    Attributes:
        inputs: A `TensorDescription` for each input tensor.
        outputs: A `TensorDescription` for each output tensor.
        instance_counts: How many tensors each declared input has.
        attributes: The call's attributes, by name.
        platform: The chip's figures, as a `Soc`.
        block_dim: The function sets this to the number of blocks.
        tiling_key: The function may set this, to name a variant of the kernel.
        tiling_data: A `TilingData`, to which the function appends bytes.
        workspace: A `Workspace`, to which the function appends sizes.

    Example:
        >>> def one_block(context):
        ...     tiling = npu.ElementwiseTiling(1024, [(0, context.outputs[0].n_elements)])
        ...     context.tiling_data.append(tiling.pack())
        ...     context.block_dim = 1
        ...     return npu.GRAPH_SUCCESS
    """

    __slots__ = (
        "attributes", "block_dim", "inputs", "instance_counts", "outputs", "platform",
        "tiling_data", "tiling_key", "workspace",
    )  # fmt: skip

    def __init__(self, builder: "ContextBuilder") -> None:
        n_inputs, n_outputs = builder._counts()
        self.instance_counts = builder._instances or (1,) * n_inputs
        self.inputs = _complete("input", builder._inputs, sum(self.instance_counts))
        self.outputs = _complete("output", builder._outputs, n_outputs)
        self.attributes = dict(builder._attributes)
        self.platform: Soc = find_soc(builder._soc_name, "add_platform_info: soc_name")
        self.tiling_data = builder._tiling_data or TilingData()
        self.workspace = builder._workspace or Workspace()
        self.block_dim = 0
        self.tiling_key = 0


class ContextHolder:
    """The owner of a context, which `ContextBuilder.build_tiling_context` gives."""

    def __init__(self, context: TilingContext) -> None:
        self._context = context

    def get_context(self) -> TilingContext:
        """Give the context, to pass to a tiling function."""
        return self._context


class ContextBuilder:
    """Makes a `TilingContext` by hand, so that a tiling function can be tested with no device.

    The methods chain, and `build_tiling_context` checks the whole.

    Example:
        >>> holder = (
        ...     npu.ContextBuilder()
        ...     .node_io_num(1, 1)
        ...     .add_input_td(0, "float16", "ND", "ND", (2, 32))
        ...     .add_output_td(0, "float16", "ND", "ND", (2, 32))
        ...     .build_tiling_context()
        ... )
        >>> holder.get_context().outputs[0].n_elements
        64
    """

    def __init__(self) -> None:
        self._io_counts: tuple[int, ...] | None = None
        self._instances: tuple[int, ...] | None = None
        self._inputs: dict[int, TensorDescription] = {}
        self._outputs: dict[int, TensorDescription] = {}
        self._attributes: dict[str, object] = {}
        self._tiling_data: TilingData | None = None
        self._workspace: Workspace | None = None
        self._soc_name = SOCS[0].name

    def node_io_num(self, inputs: int, outputs: int) -> Self:
        """Say how many inputs and outputs the operator declares. Every context needs this."""
        self._io_counts = _parse_counts("node_io_num", (inputs, outputs))
        return self

    def ir_instance_num(self, counts: Sequence[int]) -> Self:
        """Say how many tensors each declared input has in this call. The default is one each."""
        self._instances = _parse_counts("ir_instance_num", counts)
        return self

    def add_input_td(
        self, index: int, dtype: DTypeLike, origin_format: str, storage_format: str, shape: Any
    ) -> Self:
        """Describe an input. `shape` is a pair (origin, storage), or one shape for both.

        The formats are `ND`, `NCHW`, `NHWC`, `NC1HWC0`, `FRACTAL_NZ` and `FRACTAL_Z`.
        """
        self._inputs[index] = _describe(dtype, origin_format, storage_format, shape)
        return self

    def add_output_td(
        self, index: int, dtype: DTypeLike, origin_format: str, storage_format: str, shape: Any
    ) -> Self:
        """Describe an output, as `add_input_td` does an input."""
        self._outputs[index] = _describe(dtype, origin_format, storage_format, shape)
        return self

    def add_attr(self, name: str, value: object) -> Self:
        """Give the call an attribute, which the function finds in `attributes`."""
        self._attributes[name] = value
        return self

    def tiling_data(self, buffer: TilingData) -> Self:
        """Choose where the function's data goes. The default has room for 4096 bytes."""
        if not isinstance(buffer, TilingData):
            raise ArgumentError(f"tiling_data({buffer!r}): expected a TilingData(capacity)")
        self._tiling_data = buffer
        return self

    def workspace(self, sizes: Workspace) -> Self:
        """Choose where the function's workspace sizes go. The default has room for 16."""
        if not isinstance(sizes, Workspace):
            raise ArgumentError(f"workspace({sizes!r}): expected a Workspace(capacity)")
        self._workspace = sizes
        return self

    def add_platform_info(self, soc_name: str) -> Self:
        """Choose the chip whose figures the function sees. The default is `Ascend910B1`."""
        self._soc_name = soc_name
        return self

    def build_tiling_context(self) -> ContextHolder:
        """Make the context.

        Raises:
            ArgumentError: An index is bad, a count or a description is missing, or the chip is
                unknown.
        """
        return ContextHolder(TilingContext(self))

    def _counts(self) -> tuple[int, ...]:
        if self._io_counts is None:
            raise ArgumentError("call node_io_num(inputs, outputs) before building the context")
        if self._instances is not None and len(self._instances) != self._io_counts[0]:
            raise ArgumentError(
                f"ir_instance_num({list(self._instances)}): expected a count for each of the "
                f"{self._io_counts[0]} inputs"
            )
        return self._io_counts


def _parse_counts(what: str, counts: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(counts, Sequence) or not all(type(n) is int and n >= 0 for n in counts):
        raise ArgumentError(f"{what}: {counts!r}: expected whole numbers, 0 or more")
    return tuple(counts)


def _describe(dtype: DTypeLike, origin: str, storage: str, shape: Any) -> TensorDescription:
    for name in (origin, storage):
        if str(name).upper() not in FORMATS:
            raise ArgumentError(f"format={name!r}: expected one of {', '.join(FORMATS)}")
    is_pair = isinstance(shape, Sequence) and len(shape) == 2 and isinstance(shape[0], Sequence)
    origin_shape, storage_shape = map(parse_shape, shape if is_pair else (shape, shape))
    return TensorDescription(
        parse_dtype(dtype), origin.upper(), storage.upper(), origin_shape, storage_shape
    )


def _complete(
    side: str, given: dict[int, TensorDescription], count: int
) -> tuple[TensorDescription, ...]:
    for index in given:
        if index not in range(count):
            raise ArgumentError(f"add_{side}_td: index={index!r}, but there are {count} {side}s")
    for index in range(count):
        if index not in given:
            raise ArgumentError(f"{side} {index} has no description: call add_{side}_td for it")
    return tuple(given[index] for index in range(count))
