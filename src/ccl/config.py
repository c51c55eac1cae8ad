"""The settings of one communicator."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable
from typing import Any

from ccl import settings
from ccl.errors import ArgumentError, plain, show
from ccl.log import logger
from ccl.tracebacks import entry_point

MAX_CHANNELS = 16

_PARSERS: dict[str, Callable[[str, str], object]] = {
    "blocking": settings.parse_bool,
    "timeout": settings.parse_seconds,
    "init_timeout": settings.parse_seconds,
    "transport": lambda text, _: text,
    "algorithm": lambda text, _: text,
    "min_channels": settings.parse_int,
    "max_channels": settings.parse_int,
    "split_share": settings.parse_bool,
    "deterministic": settings.parse_bool,
    "tuner": lambda text, _: text,
}
_reported_slips: set[str] = set()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a communicator. The variable `CCL_<FIELD>` overrides any field but `name`.

    Raises:
        ArgumentError: A field has a value that it cannot take.

    Example:
        >>> with comm.split(0, config=ccl.Config(timeout=30, name="eval")) as child:
        ...     child.config.name
        'eval'
    """

    blocking: bool = True
    """False: init returns at once, and the communicator becomes ready in the background."""
    timeout: float = 600.0
    """Seconds that a call may go without progress."""
    init_timeout: float = 300.0
    """Seconds that init may go without progress."""
    transport: str | None = None
    """'shm', 'tcp' or a plugin's name; None chooses per pair of ranks."""
    algorithm: str | None = None
    """Such as 'ring' or 'ring;all_reduce:tree'; None chooses per call."""
    min_channels: int | None = None
    """The fewest connections to a network peer over which a large message is striped."""
    max_channels: int | None = None
    """The most such connections."""
    split_share: bool = False
    """Whether children by `split` and `subgroup` share its abort flag, and so its failure."""
    deterministic: bool | None = None
    """Reduce in rank order. None: only if the NPU runtime has started with determinism on."""
    tuner: str | None = None
    """A tuner plugin's name, or the path of a tuning file."""
    name: str | None = None
    """A label for logs and errors."""

    @entry_point
    def __post_init__(self) -> None:
        def normalise(field: str, value: object) -> None:
            object.__setattr__(self, field, value)

        for field in ("blocking", "split_share", "deterministic"):
            value = getattr(self, field)
            if value is None and field == "deterministic":
                continue
            if getattr(value, "ndim", 0) or value not in (True, False):
                raise ArgumentError(f"Config: {field}={show(value)}, expected True or False")
            normalise(field, bool(value))
        for field in ("timeout", "init_timeout"):
            normalise(field, checked_seconds(getattr(self, field), f"Config: {field}"))
        if isinstance(self.tuner, os.PathLike):
            normalise("tuner", os.fspath(self.tuner))
        for field in ("transport", "algorithm", "tuner", "name"):
            if not isinstance(value := getattr(self, field), str | None):
                raise ArgumentError(f"Config: {field}={show(value)}, expected a string or None")
        for field in ("transport", "algorithm"):
            text = (getattr(self, field) or "").strip().lower()
            normalise(field, None if text in ("", "auto") else text)
        for field in ("min_channels", "max_channels"):
            if (value := getattr(self, field)) is not None:
                normalise(field, checked_int(value, f"Config: {field}", 1, MAX_CHANNELS))
        if (self.min_channels or 1) > (self.max_channels or MAX_CHANNELS):
            raise ArgumentError(
                f"Config: min_channels={self.min_channels} is above "
                f"max_channels={self.max_channels}; lower the one or raise the other"
            )


def checked_int(value: object, what: str, lowest: int, highest: int) -> int:
    """`value` as an int, if it is a whole number in the range."""
    whole = type(value) is int or (
        isinstance(value, numbers.Integral) and not isinstance(value, bool)
    )
    if not whole or not lowest <= (number := int(value)) <= highest:  # type: ignore[call-overload]
        raise ArgumentError(f"{what}={show(value)}, expected an integer in {lowest}..{highest}")
    return int(number)


def checked_seconds(value: object, what: str) -> float:
    """`value` as a time limit."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            seconds = float(value)
        except OverflowError:
            seconds = 0 if value < 0 else math.inf
        if seconds > 0:
            return seconds
    raise ArgumentError(f"{what}={show(value)}, expected seconds above 0, or math.inf for no limit")


def checked_timeout(value: object, what: str = "timeout") -> float | None:
    """A call's own time limit; None leaves it to the config."""
    return None if value is None else checked_seconds(value, what)


def resolve_config(config: Config | None) -> Config:
    """The settings that take effect: the environment beats `config`, which beats the defaults."""
    if not isinstance(config, Config | None):
        raise ArgumentError(f"config={show(config)}, expected a ccl.Config or None")
    for slip, meant in settings.near_misses().items():
        if slip not in _reported_slips:
            _reported_slips.add(slip)
            logger.warning(
                "%s is not a ccl setting and has no effect; did you mean %s?", slip, meant
            )
    overrides: dict[str, Any] = {}
    sources = []
    for field, parse in _PARSERS.items():
        variable = f"CCL_{field.upper()}"
        if (text := settings.read(variable)) is not None:
            overrides[field] = parse(text, variable)
            sources.append(f"{variable}={text}")
            logger.info("%s set by environment to %s", variable, plain(text))
    try:
        return dataclasses.replace(config or Config(), **overrides)
    except ArgumentError as error:
        raise ArgumentError(f"{error} (the environment has {' '.join(sources)})") from None
