"""`MPI.pickle`, which a program may point at another serializer, such as dill."""

import pickle as standard
from collections.abc import Callable, Iterable
from typing import Any

from ccl.MPI.memory import buffer


class Pickle:
    def __init__(
        self,
        dumps: Callable[..., bytes] | None = None,
        loads: Callable[..., Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None:
        self._dumps, self._loads = dumps or standard.dumps, loads or standard.loads
        self._is_standard = (self._dumps, self._loads) == (standard.dumps, standard.loads)
        self.PROTOCOL = protocol
        self.THRESHOLD = threshold

    @property
    def PROTOCOL(self) -> int | None:
        return self._protocol

    @PROTOCOL.setter
    def PROTOCOL(self, protocol: int | None) -> None:
        is_default = protocol is None and self._dumps is standard.dumps
        self._protocol = standard.HIGHEST_PROTOCOL if is_default else protocol

    @property
    def THRESHOLD(self) -> int:
        """The bytes from which `dumps_oob` leaves an array out of the pickle."""
        return self._threshold_bytes

    @THRESHOLD.setter
    def THRESHOLD(self, nbytes: int | None) -> None:
        self._threshold_bytes = 256 << 10 if nbytes is None else nbytes

    def dumps(self, obj: object) -> bytes:
        return self._dumps(obj) if self._protocol is None else self._dumps(obj, self._protocol)

    def loads(self, data: Any) -> Any:
        return self._loads(data if self._is_standard else bytes(data))

    def dumps_oob(self, obj: object) -> tuple[bytes, list[buffer]]:
        buffers: list[buffer] = []

        def keep_inside(array: standard.PickleBuffer) -> bool:
            if not (is_short := array.raw().nbytes < self._threshold_bytes):
                buffers.append(buffer(array.raw()))
            return is_short

        if not self._is_standard:
            return self.dumps(obj), buffers
        return standard.dumps(obj, 5, buffer_callback=keep_inside), buffers

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        views = [memoryview(each) for each in buffers]
        return self._loads(data, buffers=views) if views else self.loads(data)


pickle = Pickle()


def object_in(data: Any) -> Any:
    """An empty message stands for None, and so does none at all."""
    return pickle.loads(data) if data is not None and len(data) else None


class _Serialized:
    """It arrives as the object that it stands for."""

    def __init__(self, obj: object) -> None:
        self._data = pickle.dumps(obj)

    def __reduce__(self) -> tuple[Any, ...]:
        return _loads, (self._data,)


def _loads(data: bytes) -> Any:
    return pickle.loads(data)


def for_engine(obj: object) -> object:
    """For a collective, where the engine does the pickling."""
    return obj if pickle._is_standard else _Serialized(obj)
