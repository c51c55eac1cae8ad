"""The `CCL_` environment variables, and readers for values as people type them."""

import math
import os
import re

from ccl.errors import ArgumentError

MAX_RANKS = 1 << 17

VARIABLES = frozenset(
    {
        # Overrides of the fields of Config.
        "CCL_ALGORITHM",
        "CCL_BLOCKING",
        "CCL_DETERMINISTIC",
        "CCL_INIT_TIMEOUT",
        "CCL_MAX_CHANNELS",
        "CCL_MIN_CHANNELS",
        "CCL_SPLIT_SHARE",
        "CCL_TIMEOUT",
        "CCL_TRANSPORT",
        "CCL_TUNER",
        # For the whole process.
        "CCL_ALONE",
        "CCL_CACHE_DIR",
        "CCL_COMM_ID",
        "CCL_DEBUG",
        "CCL_DEBUG_FILE",
        "CCL_EAGER_BYTES",
        "CCL_HOSTID",
        "CCL_REPLACE",
        "CCL_SOCKET_IFNAME",
        "CCL_TOKEN",
        "CCL_TRACE",
        # For the simulated devices.
        "CCL_NPU_CHECK",
        "CCL_NPU_CONFIG",
        "CCL_NPU_COUNT",
        "CCL_NPU_MEMORY",
        "CCL_NPU_SOC",
        # From `ccl run` to its ranks.
        "CCL_JOB_ID",
        "CCL_LAUNCHER_PID",
        # From a rank to its descendants.
        "CCL_RANK_HOLDER",
    }
)

REPLACEABLE = ("gloo", "mpi4py", "torch_npu")
"""What ccl can stand in for, in programs that were written for it."""

_OURS_BY_NCCL_NAME = {
    "ALGO": "ALGORITHM",
    "COMM_BLOCKING": "BLOCKING",
    "COMM_SPLIT_SHARE_RESOURCES": "SPLIT_SHARE",
    "MAX_CTAS": "MAX_CHANNELS",
    "MIN_CTAS": "MIN_CHANNELS",
    "NET": "TRANSPORT",
    "SHM_DISABLE": "TRANSPORT",
    "TUNER_PLUGIN": "TUNER",
}

_TRUTHS = dict.fromkeys(["1", "true", "yes", "on"], True)
_TRUTHS |= dict.fromkeys(["0", "false", "no", "off"], False)
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)


def read(name: str) -> str | None:
    """The variable without a byte-order mark or white space around it; None if unset or blank."""
    return os.environ.get(name, "").lstrip("\ufeff").strip() or None


def parse_bool(text: str, what: str) -> bool:
    """A switch. `what` names its source for the error."""
    try:
        return _TRUTHS[text.strip().lower()]
    except KeyError:
        raise ArgumentError(f"{what}={text!r}: expected 1 or 0 (or true, false, on, off)") from None


def parse_int(text: str, what: str) -> int:
    """A whole number."""
    try:
        return int(text)
    except ValueError:
        raise ArgumentError(f"{what}={text!r}: expected a whole number") from None


def parse_seconds(text: str, what: str) -> float:
    """A time above zero, with or without the unit 's'; 'inf' for no limit."""
    try:
        seconds = float(text.strip().lower().removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ArgumentError(f"{what}={text!r}: expected seconds above 0, or inf for no limit")
    return seconds


def parse_size(text: str, what: str) -> int:
    """A number of bytes, such as 512, 64K, 1.5MiB or 2 GB. Units are powers of 1024."""
    match = _SIZE.fullmatch(text.strip())
    if match is None or len(match[1]) > 20:
        raise ArgumentError(f"{what}={text!r}: expected a size such as 4096, 64K, 1.5M or 2G")
    return int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))


def parse_replaced(text: str, what: str) -> list[str]:
    """A comma list of names from REPLACEABLE."""
    names = dict.fromkeys(filter(None, (item.strip().lower() for item in text.split(","))))
    for name in names:
        if name not in REPLACEABLE:
            raise ArgumentError(
                f"{what}={text!r}: ccl cannot replace {name!r}; it knows {', '.join(REPLACEABLE)}"
            )
    return list(names)


def near_misses() -> dict[str, str]:
    """Variables in the environment that look like misspellings of ours, with the right name."""
    unknown = [n for n in os.environ if n.upper().startswith("CCL_") and n not in VARIABLES]
    return {name: f"CCL_{meant}" for name in unknown if (meant := _meant(name[4:].upper()))}


def _meant(suffix: str) -> str | None:
    """Not every unknown name is a misspelling: Intel's oneCCL has the same prefix."""
    import difflib

    ours = sorted(name[4:] for name in VARIABLES)
    close = difflib.get_close_matches(suffix, ours, n=1, cutoff=0.8)
    return _OURS_BY_NCCL_NAME.get(suffix) or next(iter(close), None)


def is_path(path: str | os.PathLike[str]) -> bool:
    """Whether the system could take it as one: a NUL or half a surrogate pair will not do."""
    try:
        return b"\0" not in os.fsencode(path)
    except UnicodeEncodeError:
        return False
