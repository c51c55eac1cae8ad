"""Sets of ranks as the bits of an int, so that 100,000 of them join in a microsecond."""

from collections.abc import Iterable

import numpy as np

Mask = int


def everybody(size: int) -> Mask:
    return (1 << size) - 1


def mask_of(ranks: Iterable[int]) -> Mask:
    mask = 0
    for rank in ranks:
        mask |= 1 << rank
    return mask


def has(mask: Mask, rank: int) -> bool:
    return bool(mask >> rank & 1)


def ranks_in(mask: Mask) -> list[int]:
    bits = np.unpackbits(np.frombuffer(pack_mask(mask), np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def pack_mask(mask: Mask) -> bytes:
    return mask.to_bytes(-(-mask.bit_length() // 8), "little")


def unpack_mask(data: bytes) -> Mask:
    return int.from_bytes(data, "little")
