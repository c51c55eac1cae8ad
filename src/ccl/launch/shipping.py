"""Pickling a function for a fresh process, and what it returns or raises for the way back.

cloudpickle sends closures and `__main__` by value. This adds modules that the other side could not
import, such as pytest's test modules; keeps file names and notebook cells for tracebacks; and has
a class that went by value come back as the caller's own.
"""

import contextlib
import functools
import importlib
import io
import linecache
import marshal
import pickle
import sys
import threading
import types
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import cloudpickle

_PYTEST_HELPERS = "_pytest.assertion.rewrite"
_CachedFunction: Any = type(functools.cache(len))
_registry_lock = threading.RLock()  # cloudpickle's list of by-value modules is global.

unpacking = False
"""True while a rank loads its function, and so imports the caller's modules."""


def pack_call(call: object) -> tuple[bytes, list[Any]]:
    """The pickle, and the classes and functions that went by value, for `unpack_reply`."""
    file = io.BytesIO()
    with _registry_lock, contextlib.ExitStack() as registrations:
        pickler = _CallPickler(file, registrations)
        pickler.dump(call)
        # The second pickle shares the objects of the first.
        pickler.dump((list(pickler.shipped), pickler.sources, pickler.modules_by_value()))
    return file.getvalue(), pickler.shipped


def unpack_call(data: bytes, shipped: list[Any]) -> Any:
    """In the rank: the inverse of `pack_call`. Fills `shipped`, for `pack_reply`."""
    global unpacking
    unpickler = pickle.Unpickler(io.BytesIO(data))
    unpacking = True
    call = unpickler.load()
    unpacking = False
    shipped[:], sources, modules = unpickler.load()
    linecache.cache.update(sources)
    for name in modules:
        _publish(name, [definition for definition in shipped if definition.__module__ == name])
    return call


def pack_reply(value: object, shipped: Sequence[Any]) -> bytes:
    """In the rank: pickle a result."""
    file = io.BytesIO()
    _ReplyPickler(file, shipped).dump(value)
    return file.getvalue()


def unpack_reply(data: bytes | memoryview, shipped: Sequence[Any]) -> Any:
    """The inverse of `pack_reply` and `pack_exception`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == (__name__, _shipped_definition.__name__):
                return shipped.__getitem__
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(data)).load()


def pack_exception(error: BaseException, shipped: Sequence[Any]) -> bytes:
    """In the rank: pickle an exception so that it arrives with its type and message.

    Many do not by themselves: their constructor takes other arguments than their `args`, or they
    hold something that cannot be pickled. Gives b"" if nothing helps.
    """

    def picklable(value: object) -> bool:
        with contextlib.suppress(Exception):
            return bool(pack_reply(value, shipped))
        return False

    with contextlib.suppress(Exception):
        data = pack_reply(error, shipped)
        if type(copy := unpack_reply(data, shipped)) is type(error) and str(copy) == str(error):
            return data
    with contextlib.suppress(Exception):
        args = error.args if picklable(error.args) else (str(error),)
        state = {name: value for name, value in vars(error).items() if picklable(value)}
        return pack_reply(_Call(_rebuild_exception, type(error), args, state), shipped)
    return b""


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, registrations: contextlib.ExitStack) -> None:
        super().__init__(file)
        self.shipped: list[Any] = []
        self.sources: dict[str, object] = {}
        self._registrations = registrations
        self._by_value = {"__main__": True}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):
            # Source that is in no file, such as a notebook's cell, has no modification time.
            if (entry := linecache.cache.get(obj.co_filename, ()))[1:2] == (None,):
                self.sources[obj.co_filename] = entry
            return marshal.loads, (marshal.dumps(obj),)  # cloudpickle would drop the file's name.
        if isinstance(obj, types.ModuleType):
            if obj.__name__ == _PYTEST_HELPERS:  # Slow to import, and only a failed assert uses it.
                return _LazyModule, (obj.__name__,)
            self._goes_by_value(obj.__name__)
        elif isinstance(obj, _CachedFunction) and self._goes_by_value(obj.__module__):
            return _rebuild_cached, (obj.__wrapped__, obj.cache_parameters())
        elif isinstance(obj, type | types.FunctionType):
            self._goes_by_value(obj.__module__)
            reduced = super().reducer_override(obj)
            if reduced is not NotImplemented and obj.__module__ != "builtins":
                self.shipped.append(obj)
            return reduced
        return super().reducer_override(obj)

    def modules_by_value(self) -> list[str]:
        return [name for name, by_value in self._by_value.items() if by_value]

    def _goes_by_value(self, name: str) -> bool:
        """Decide for a module, and tell cloudpickle."""
        if name not in self._by_value:
            module = sys.modules.get(name)
            self._by_value[name] = by_value = module is not None and _out_of_reach(module)
            if by_value and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)
        return self._by_value[name]


class _ReplyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, shipped: Sequence[Any]) -> None:
        super().__init__(file)
        self._index_by_id = {id(definition): index for index, definition in enumerate(shipped)}

    def reducer_override(self, obj: Any) -> Any:
        if (index := self._index_by_id.get(id(obj))) is not None:
            return _shipped_definition, (index,)
        return super().reducer_override(obj)


def _out_of_reach(module: types.ModuleType) -> bool:
    """Whether importing this module's name in a fresh process would fail, or give another one."""
    path = vars(module).get("__file__")
    if not isinstance(path, str) or not path.endswith(".py") or "-packages/" in path:
        return False
    if "@pytest_ar" in vars(module):  # An import would lose the rewritten asserts.
        return True
    top, dot, _ = module.__name__.partition(".")
    if top in sys.stdlib_module_names and path.startswith(sys.base_prefix):
        return False
    spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    return spec is None or (not dot and spec.origin != path)


def _publish(module_name: str, definitions: Sequence[Any]) -> None:
    """Put classes and functions where plain `pickle` looks, for the object collectives."""
    module = sys.modules.setdefault(module_name, types.ModuleType(module_name))
    # `pickle` imports the outermost package too.
    if (top := module_name.partition(".")[0]) not in sys.modules and not find_spec(top):
        sys.modules[top] = types.ModuleType(top)
    for definition in definitions:
        if definition.__qualname__.isidentifier():
            vars(module).setdefault(definition.__qualname__, definition)


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)

    def __reduce__(self) -> tuple[object, ...]:
        return _LazyModule, (self._name,)


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: object, *args: object) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


def _shipped_definition(index: int) -> None:
    """A name for `unpack_reply` to recognise, and to replace by a look-up."""


def _rebuild_cached(function: Any, parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _rebuild_exception(
    kind: type[BaseException], args: tuple[object, ...], state: dict[str, object]
) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error
