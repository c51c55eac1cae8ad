"""How an elementwise operator is cut into blocks and tiles: asked of the registry, then checked."""

import functools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ccl.log import TRACE, logger
from ccl.npu.arguments import FLOAT32, Array
from ccl.npu.tiling import GRAPH_SUCCESS, OpTilingRegistry, TilingFunc, register_defaults
from ccl.npu.tiling_context import ContextBuilder, TilingContext, TilingData, TilingError, Workspace

Modes = tuple[str, bool, bool]
"""The name of the SoC, whether it saturates, and whether it is deterministic."""

UFUNCS: dict[str, np.ufunc] = {
    "Abs": np.absolute,
    "Add": np.add,
    "Div": np.true_divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Maximum": np.maximum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "NotEqual": np.not_equal,
    "Pow": np.power,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}

ALIGNMENT_BYTES = 32
_MAX_COMPILED = 4096
_PAIR = struct.Struct("<QQ")
_FORMAT_VERSION = 1


class ElementwiseTiling(NamedTuple):
    """The tiling data of the built-in elementwise operators.

    Those are `Abs`, `Add`, `Div`, `Equal`, `Exp`, `Greater`, `GreaterEqual`, `Maximum`, `Mul`,
    `Neg`, `NotEqual`, `Pow`, `Sqrt`, `Sub` and `Tanh`. Each calls its tiling function once for each
    element count and set of dtypes, with flat shapes. The function appends this, packed, to the
    context's `tiling_data`, and sets `block_dim` to the number of blocks. The operator raises
    `TilingError` for a tiling that misses or repeats an element, or whose tiles do not fit the
    chip's unified buffer.

    Example:
        >>> data = npu.ElementwiseTiling(tile_elements=16, blocks=[(0, 50), (50, 50)]).pack()
        >>> npu.ElementwiseTiling.unpack(data).verify(n_elements=101)
        Traceback (most recent call last):
        ccl.npu.tiling_context.TilingError: it misses element 100
    """

    tile_elements: int
    """How many elements a core works on at a time."""
    blocks: Sequence[tuple[int, int]]
    """For each core, the first element and the element count of its share."""

    def pack(self) -> bytes:
        """Give the bytes to append to a context's `tiling_data`."""
        pairs = [(_FORMAT_VERSION, self.tile_elements), *self.blocks]
        return b"".join(_PAIR.pack(*pair) for pair in pairs)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        """Read back what `pack` gave.

        Raises:
            TilingError: The bytes did not come from `pack`.
        """
        if not data or len(data) % _PAIR.size or _PAIR.unpack_from(data)[0] != _FORMAT_VERSION:
            raise TilingError(f"its {len(data)} bytes of data are not from ElementwiseTiling.pack")
        (_, tile_elements), *blocks = _PAIR.iter_unpack(data)
        return cls(tile_elements, blocks)

    def verify(self, n_elements: int) -> None:
        """Check that the tiles cover each of `n_elements` exactly once.

        Raises:
            TilingError: They miss or repeat an element, or reach past the end.
        """
        if self.tile_elements < 1:
            raise TilingError(f"its tiles have {self.tile_elements} elements")
        covered = 0
        for first, count in sorted(block for block in self.blocks if block[1]):
            if first + count > n_elements:
                raise TilingError(f"it reaches element {first + count - 1} of {n_elements}")
            if first < covered:
                raise TilingError(f"it repeats element {first}")
            if first > covered:
                break
            covered += count
        if covered < n_elements:
            raise TilingError(f"it misses element {covered}")


class Compiled(NamedTuple):
    """An operator for one element count and set of dtypes: a tiling that has been checked."""

    tiling: ElementwiseTiling
    workspace_bytes: int

    def tiles(self, inputs: list[Array], output: Array) -> Iterator[Sequence[Array]]:
        """The pieces of the inputs and the output, for one tile after another."""
        tile_elements, blocks = self.tiling
        if len(blocks) <= 1 and output.size <= tile_elements:
            yield (*inputs, output)
            return
        access: Any = [["readonly"]] * len(inputs) + [["writeonly"]]
        with np.nditer(
            [*inputs, output],
            ["external_loop", "buffered", "delay_bufalloc", "ranged", "zerosize_ok"],
            access,
            order="C",
            buffersize=tile_elements,
        ) as pieces:
            for first, count in blocks:
                if count:
                    pieces.iterrange = (first, first + count)  # type: ignore[misc]
                    yield from pieces


def default_tiling(context: TilingContext) -> int:
    """Share whole tiles evenly among the vector cores, with room for double buffering."""
    n_elements, soc = context.outputs[0].n_elements, context.platform
    descriptions = (*context.inputs, *context.outputs)
    itemsize = max(description.dtype.itemsize for description in descriptions)
    tile_bytes = soc.unified_buffer_bytes // (2 * len(descriptions)) & -ALIGNMENT_BYTES
    tile_elements = tile_bytes // itemsize
    n_tiles = -(-n_elements // tile_elements)
    cores = max(1, min(soc.vector_cores, n_tiles))
    edges = [min(n_elements, n_tiles * core // cores * tile_elements) for core in range(cores + 1)]
    blocks = [(edges[core], edges[core + 1] - edges[core]) for core in range(cores)]
    context.block_dim = cores
    context.tiling_data.append(ElementwiseTiling(tile_elements, blocks).pack())
    # Saturation looks for overflow through a mask, of one byte for each element of a tile.
    context.workspace.append(tile_elements if context.attributes.get("saturation") else 0)
    return GRAPH_SUCCESS


def compiled(
    op_type: str, n_elements: int, dtypes: tuple[np.dtype[Any], ...], modes: Modes
) -> Compiled:
    """The operator for inputs and an output of those dtypes. Raises TilingError."""
    return _compile(op_type, n_elements, dtypes, *modes, OpTilingRegistry._revision)


def compile_all(sizes: Iterable[int], modes: Modes) -> None:
    """Compile every operator now, for float32 tensors with those element counts."""
    for n_elements in sizes:
        for op_type, ufunc in UFUNCS.items():
            dtypes = ufunc.resolve_dtypes((*[FLOAT32] * ufunc.nin, None))
            compiled(op_type, n_elements, dtypes, modes)


@functools.lru_cache(_MAX_COMPILED)
def _compile(
    op_type: str,
    n_elements: int,
    dtypes: tuple[np.dtype[Any], ...],
    soc_name: str,
    saturation: bool,
    deterministic: bool,
    _registry_revision: int,
) -> Compiled:
    register_defaults(UFUNCS, default_tiling)
    builder = ContextBuilder().node_io_num(len(dtypes) - 1, 1)
    for index, dtype in enumerate(dtypes[:-1]):
        builder.add_input_td(index, dtype, "ND", "ND", (n_elements,))
    context = (
        builder.add_output_td(0, dtypes[-1], "ND", "ND", (n_elements,))
        .add_attr("saturation", saturation)
        .add_attr("deterministic", deterministic)
        .tiling_data(TilingData(4096))
        .workspace(Workspace(16))
        .add_platform_info(soc_name)
        .build_tiling_context()
        .get_context()
    )
    try:
        result = _run_tiling(OpTilingRegistry().get_tiling_func(op_type), context)
    except TilingError as error:
        raise TilingError(
            f"the tiling of {op_type} for {n_elements} elements of {dtypes[-1]} is refused: {error}"
        ) from error.__cause__
    logger.log(TRACE, "compiled %s for %d elements: %s", op_type, n_elements, result)
    return result


def _run_tiling(function: TilingFunc | None, context: TilingContext) -> Compiled:
    if function is None:
        raise TilingError("its entry in the registry lacks tiling or tiling_parse")
    try:
        status = function(context)
    except Exception as error:
        raise TilingError(f"it raised {error!r}") from error
    if status != GRAPH_SUCCESS:
        raise TilingError(f"it returned {status!r}, not GRAPH_SUCCESS")
    tiling = ElementwiseTiling.unpack(bytes(context.tiling_data))
    if context.block_dim != len(tiling.blocks):
        raise TilingError(f"block_dim is {context.block_dim}, for {len(tiling.blocks)} blocks")
    n_elements = context.outputs[0].n_elements
    tiling.verify(n_elements)
    tile_elements = min(tiling.tile_elements, max(1, n_elements))
    needed = tile_elements * sum(d.dtype.itemsize for d in (*context.inputs, *context.outputs))
    if needed > (available := context.platform.unified_buffer_bytes):
        raise TilingError(f"a tile needs {needed} bytes, and the unified buffer has {available}")
    return Compiled(tiling._replace(tile_elements=tile_elements), sum(context.workspace))
