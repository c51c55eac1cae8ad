"""For each package that `CCL_REPLACE` can name, a folder that makes its import lead to ccl."""

import os
from collections.abc import Iterable
from types import ModuleType

_FOLDER = os.path.dirname(__file__)


def search_path(names: Iterable[str]) -> list[str]:
    """What belongs at the front of PYTHONPATH."""
    return list(filter(os.path.isdir, (os.path.join(_FOLDER, name) for name in sorted(names))))


def is_ours(module: ModuleType) -> bool:
    return str(getattr(module, "__file__", "")).startswith(_FOLDER + os.sep)
