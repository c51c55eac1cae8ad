"""What the environment and the config file say about the devices."""

import math
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ccl import settings
from ccl.errors import ArgumentError

MAX_DEVICES = 1024
CONFIG_VERSION = 1
_MAX_CONFIG_BYTES = 1 << 20
_POWERS_OF_TWO = tuple(1 << power for power in range(21))


class Options(NamedTuple):
    """The keys of the config file, with their defaults."""

    dump_path: str | None = None
    max_split_size: int | None = None
    lazy_set_device: bool = False
    overflow_mode: str = "auto"
    compile_mode: str = "jit"
    compile_sizes: tuple[int, ...] = _POWERS_OF_TWO
    deterministic: bool = False
    op_timeout: float = 547.0


def visible_devices() -> list[int]:
    """The physical number of each device that this process sees."""
    count = settings.parse_int(settings.read("CCL_NPU_COUNT") or "8", "CCL_NPU_COUNT")
    if not 0 <= count <= MAX_DEVICES:
        raise ArgumentError(f"CCL_NPU_COUNT={count}: expected 0..{MAX_DEVICES}")
    if "ASCEND_RT_VISIBLE_DEVICES" not in os.environ:
        return list(range(count))
    # As in CANN, the list ends at the first entry that is malformed, absent or out of order.
    visible: list[int] = []
    for entry in (settings.read("ASCEND_RT_VISIBLE_DEVICES") or "").split(","):
        digits = re.match("[0-9]{1,9}", entry)
        if not digits or not (visible[-1] if visible else -1) < int(digits[0]) < count:
            break
        visible.append(int(digits[0]))
        if digits[0] != entry:
            break
    return visible


def memory_override() -> int | None:
    """The capacity that CCL_NPU_MEMORY gives each device, in place of the chip's own."""
    text = settings.read("CCL_NPU_MEMORY")
    return None if text is None else _size(text, "CCL_NPU_MEMORY")


def read_config() -> dict[str, Any]:
    """The checked options in the file that CCL_NPU_CONFIG names, if it names one."""
    path = settings.read("CCL_NPU_CONFIG")
    if path is None:
        return {}
    import json

    source = f"CCL_NPU_CONFIG={path!r}"
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ArgumentError(
            f"{source}: cannot read it ({error.strerror}); name a JSON file, or unset it"
        ) from None
    if len(content) > _MAX_CONFIG_BYTES:
        raise ArgumentError(f"{source}: larger than the limit of {_MAX_CONFIG_BYTES} bytes")
    expected = f"expected a JSON object with any of the keys {', '.join(Options._fields)}"
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, -16 or -32, with any mark.
        document = json.loads(text if text.strip() else "{}", object_pairs_hook=_by_plain_keys)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{source}: {error}; {expected}") from None
    if not isinstance(document, dict):
        raise ArgumentError(f"{source}: holds a {type(document).__name__}; {expected}")
    if _whole(version := document.pop("version", CONFIG_VERSION)) != CONFIG_VERSION:
        raise ArgumentError(f"{source}: version={version!r}: expected {CONFIG_VERSION}")
    try:
        return {name: parse_option(name, value) for name, value in document.items()}
    except ArgumentError as error:
        raise ArgumentError(f"{source}: {error}") from None


def check_option_name(name: str) -> str:
    """`name`, if there is such an option."""
    if name not in Options._fields:
        raise ArgumentError(f"no option {name!r}: expected one of {', '.join(Options._fields)}")
    return name


def parse_option(name: str, value: object) -> Any:
    """The value in the form that `Options` holds."""
    return _PARSERS[check_option_name(name)](value, name)


def _by_plain_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    document: dict[str, object] = {}
    for key, value in pairs:
        if value not in [document.setdefault(key.strip().lower(), value)]:  # NaN != NaN.
            raise ValueError(f"the key {key!r} is given twice, with different values")
    return document


def _whole(value: object) -> int | None:
    """16 for 16, 16.0 or "16"; None for anything else."""
    match = re.fullmatch(r"([0-9]{1,18})(\.0*)?", str(value).strip())
    return int(match[1]) if match else None


def _path(value: object, what: str) -> str | None:
    if not isinstance(value, str | os.PathLike | None) or not settings.is_path(value or ""):
        raise ArgumentError(f"{what}={value!r}: expected the path of a folder, or null")
    return os.path.abspath(os.path.expanduser(value)) if value else None


def _size(value: object, what: str) -> int | None:
    if value is None:
        return None
    nbytes = settings.parse_size(str(value), what)
    if nbytes == 0:
        raise ArgumentError(f"{what}={value!r}: expected a size above 0, such as 64M or 2G")
    return nbytes


def _switch(value: object, what: str) -> bool:
    return settings.parse_bool(str(value), what)


def _seconds(value: object, what: str) -> float:
    return math.inf if value is None else settings.parse_seconds(str(value), what)


def _counts(value: object, what: str) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or not all(map(_whole, value)):
        raise ArgumentError(f"{what}={value!r}: expected a list of element counts above 0")
    return tuple(filter(None, map(_whole, value)))


def _one_of(*choices: str) -> Callable[[object, str], str]:
    def parse(value: object, what: str) -> str:
        choice = re.sub("[-/ ]", "_", str(value).strip().lower())
        if choice not in choices:
            raise ArgumentError(f"{what}={value!r}: expected one of {', '.join(choices)}")
        return choice

    return parse


_PARSERS: dict[str, Callable[[object, str], object]] = {
    "dump_path": _path,
    "max_split_size": _size,
    "lazy_set_device": _switch,
    "overflow_mode": _one_of("auto", "inf_nan", "saturation"),
    "compile_mode": _one_of("jit", "eager"),
    "compile_sizes": _counts,
    "deterministic": _switch,
    "op_timeout": _seconds,
}
