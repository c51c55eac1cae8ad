"""The chips that can be simulated."""

from typing import NamedTuple

from ccl.errors import ArgumentError

_KIB, _MIB, _GIB = 1 << 10, 1 << 20, 1 << 30


class Soc(NamedTuple):
    """The figures of one kind of chip. `l2_cache_bytes` is 0 where none is published."""

    name: str
    cube_cores: int
    vector_cores: int
    unified_buffer_bytes: int
    memory_bytes: int
    l2_cache_bytes: int
    supports_inf_nan: bool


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
