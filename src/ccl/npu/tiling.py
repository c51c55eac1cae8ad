"""The process's table of tiling functions, and the loading of libraries into it."""

import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import NamedTuple

from ccl import log
from ccl.errors import ArgumentError
from ccl.log import logger
from ccl.npu.tiling_context import TilingContext

GRAPH_SUCCESS = 0
GRAPH_FAILED = 0xFFFFFFFF
HOOK = "register_tilings"
PATH_MAX = 4096

TilingFunc = Callable[[TilingContext], int]


class _Entry(NamedTuple):
    tiling: TilingFunc | None
    tiling_parse: TilingFunc | None
    built_in: bool = False


_lock = threading.RLock()  # Re-entrant: a library's hook registers while it is being loaded.
_table: dict[str, _Entry] = {}
_loaded: set[str] = set()


class OpTilingRegistry:
    """A handle on the process's one table of tiling functions.

    A tiling function decides how an operator's work is cut up among the chip's cores. It takes a
    `TilingContext`, and returns `GRAPH_SUCCESS` or `GRAPH_FAILED`. The table needs no device, and
    does not start the runtime.

    Example:
        >>> def one_core(context):
        ...     context.block_dim = 1
        ...     return npu.GRAPH_SUCCESS
        >>> registry = npu.OpTilingRegistry()
        >>> registry.register("MyOp", one_core, lambda context: npu.GRAPH_SUCCESS)
        >>> registry.get_tiling_func("MyOp") is one_core
        True
    """

    _revision = 0  # Rises with each registration, so that operators are compiled anew.

    def register(
        self, op_type: str, tiling: TilingFunc | None = None, tiling_parse: TilingFunc | None = None
    ) -> None:
        """Enter an operator type, in place of any earlier entry. A look-up needs both functions."""
        if not all(function is None or callable(function) for function in (tiling, tiling_parse)):
            raise ArgumentError(f"register({op_type!r}): tiling and tiling_parse must be functions")
        entry = _Entry(tiling, tiling_parse)
        with _lock:
            earlier = _table.get(op_type, entry)
            if earlier != entry and not earlier.built_in:
                logger.warning("tiling: %s was already registered; the later entry wins", op_type)
            _table[op_type] = entry
            OpTilingRegistry._revision += 1

    def load_tiling_library(self, path: str | os.PathLike[str] | None) -> bool:
        """Import a Python or extension module, and call its `register_tilings(absolute_path)`.

        Loading a library again does nothing. This logs the reason and returns False for no path, a
        path that is too long, no such file, a module that does not import, a module without that
        function, or a function that raises.
        """
        log.configure()
        if not isinstance(path, str | bytes | os.PathLike) or not (name := os.fsdecode(path)):
            return _refuse(f"no path was given ({path!r})")
        if len(name.encode(errors="replace")) >= PATH_MAX:
            return _refuse(f"the path is too long: the limit is {PATH_MAX - 1} bytes")
        try:
            real_path = os.path.realpath(os.path.expanduser(name), strict=True)
        except (OSError, ValueError) as error:
            return _refuse(f"{name!r} does not resolve to a file ({error})")
        with _lock:
            return real_path in _loaded or _load(real_path)

    def get_tiling_func(self, op_type: str) -> TilingFunc | None:
        """Give an operator type's tiling function, or None if it is unknown or lacks a function."""
        if not _table:
            logger.debug("tiling: no table exists, as nothing has been loaded")
            return None
        entry = _table.get(op_type)
        if entry is None or entry.tiling is None or entry.tiling_parse is None:
            return None
        logger.debug("tiling: found the function of %s", op_type)
        return entry.tiling


def register_defaults(op_types: Iterable[str], tiling: TilingFunc) -> None:
    """Enter the built-in operators, but for those that a library has claimed."""
    with _lock:
        for op_type in op_types:
            _table.setdefault(op_type, _Entry(tiling, lambda _: GRAPH_SUCCESS, built_in=True))


def _load(path: str) -> bool:
    try:
        module = _import(path)
    except (Exception, SystemExit) as error:
        return _refuse(f"{path} cannot be opened as a Python or extension module ({error!r})")
    hook = getattr(module, HOOK, None)
    if not callable(hook):
        return _refuse(f"{path} has no function {HOOK}(path)")
    before = _table.copy()
    try:
        hook(path)
    except Exception as error:
        _table.clear()
        _table.update(before)
        OpTilingRegistry._revision += 1
        return _refuse(f"the hook of {path} raised {error!r}")
    _loaded.add(path)
    return True


def _import(path: str) -> ModuleType:
    # An extension's init function is found by the last part of this name.
    name = f"_ccl_tiling_library.{os.path.basename(path).partition('.')[0]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"expected one of {', '.join(importlib.machinery.all_suffixes())}")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # Dataclasses look there.
    try:
        spec.loader.exec_module(module)
    finally:
        sys.modules.pop(name, None)
    return module


def _refuse(reason: str) -> bool:
    logger.error("cannot load the tiling library: %s", reason)
    return False
