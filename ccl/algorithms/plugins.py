"""Finding other packages' algorithms and tuners, and naming them when they fail."""

import contextlib
from collections.abc import Iterator

from ccl.algorithms.definition import normal_name
from ccl.errors import ArgumentError


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turn whatever a plugin raises into an error that names it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise ArgumentError(
            f"{culprit} raised {type(error).__name__}: {error}; mend it, or do without it"
        ) from error


def installed(group: str) -> list[str]:
    """The names that installed packages offer. Slow: not for the path of a built-in name."""
    from importlib.metadata import entry_points

    return sorted({normal_name(entry.name) for entry in entry_points(group=group)})


def load(group: str, name: str) -> object | None:
    """What the entry point of that name refers to; None if there is none."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=group):
        if normal_name(entry.name) == name:
            with blaming(f"loading the {group} plugin {name!r} ({entry.value})"):
                loaded: object = entry.load()
            return loaded
    return None
