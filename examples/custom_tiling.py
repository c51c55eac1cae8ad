"""A tiling library that replaces the tiling of Add, and its test, which needs no device.

python examples/custom_tiling.py
"""

import numpy as np

from ccl import npu

TILE_BYTES = 4096


def even_tiling(context: npu.TilingContext) -> int:
    """Give every core an equal share, however small the tensor."""
    output = context.outputs[0]
    cores = max(1, min(context.platform.vector_cores, output.n_elements))
    edges = [output.n_elements * core // cores for core in range(cores + 1)]
    blocks = [(edges[core], edges[core + 1] - edges[core]) for core in range(cores)]
    context.block_dim = cores
    tile_elements = TILE_BYTES // output.dtype.itemsize
    context.tiling_data.append(npu.ElementwiseTiling(tile_elements, blocks).pack())
    return npu.GRAPH_SUCCESS


def register_tilings(path: str) -> None:
    """The hook that `load_tiling_library` calls."""
    npu.OpTilingRegistry().register("Add", even_tiling, lambda context: npu.GRAPH_SUCCESS)


def test_offline() -> None:
    shape = (2, 32)
    data = npu.TilingData(4096)
    context = (
        npu.ContextBuilder()
        .node_io_num(2, 1)
        .ir_instance_num([1, 1])
        .add_input_td(0, np.float32, "ND", "ND", shape)
        .add_input_td(1, np.float32, "ND", "ND", shape)
        .add_output_td(0, np.float32, "ND", "ND", shape)
        .tiling_data(data)
        .workspace(npu.Workspace(1))
        .add_platform_info("Ascend910B3")
        .build_tiling_context()
        .get_context()
    )
    registry = npu.OpTilingRegistry()
    assert registry.load_tiling_library(__file__)
    tiling = registry.get_tiling_func("Add")
    assert tiling is not None
    assert tiling(context) == npu.GRAPH_SUCCESS
    assert context.block_dim == 40
    npu.ElementwiseTiling.unpack(bytes(data)).verify(n_elements=64)


if __name__ == "__main__":
    test_offline()
    print(f"offline test passed; runtime started: {npu.is_initialized()}")
    x = npu.tensor(np.arange(100_000))
    print(f"on a device, with this tiling: sum of x + x = {(x + x).sum().item()}")
