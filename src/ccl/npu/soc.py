"""The chips that can be simulated."""

from typing import NamedTuple

from ccl.errors import ArgumentError

_KIB, _MIB, _GIB = 1 << 10, 1 << 20, 1 << 30


class Soc(NamedTuple):
    """The figures of one kind of chip, which a tiling function finds in its context's `platform`.

    Example:
        >>> holder = npu.ContextBuilder().node_io_num(0, 0).build_tiling_context()
        >>> holder.get_context().platform
        Soc(name='Ascend910B1', cube_cores=24, vector_cores=48, unified_buffer_bytes=196608, ...)
    """

    name: str
    """Such as `Ascend910B1`."""
    cube_cores: int
    """How many cores multiply matrices."""
    vector_cores: int
    """How many cores run elementwise operators."""
    unified_buffer_bytes: int
    """The memory of one core, which must hold a tile of each of an operator's tensors."""
    memory_bytes: int
    """The capacity of a device."""
    l2_cache_bytes: int
    """The size of its cache, or 0 where none is published."""
    supports_inf_nan: bool
    """False if saturation is its only overflow mode."""


SOCS = (
    Soc("Ascend910B1", 24, 48, 192 * _KIB, 64 * _GIB, 192 * _MIB, True),
    Soc("Ascend910B2", 24, 48, 192 * _KIB, 64 * _GIB, 192 * _MIB, True),
    Soc("Ascend910B3", 20, 40, 192 * _KIB, 64 * _GIB, 192 * _MIB, True),
    Soc("Ascend910B4", 20, 40, 192 * _KIB, 32 * _GIB, 96 * _MIB, True),
    Soc("Ascend310P3", 8, 7, 256 * _KIB, 48 * _GIB, 0, False),
)


def find_soc(name: str, what: str) -> Soc:
    """The chip of that name, in any letter case, with or without 'Ascend'."""
    model = str(name).strip().lower().removeprefix("ascend").lstrip(" _-")
    for soc in SOCS:
        if soc.name.lower() == f"ascend{model}":
            return soc
    raise ArgumentError(f"{what}={name!r}: expected one of {', '.join(soc.name for soc in SOCS)}")
