from typing import final

@final
class Mapping:
    """The whole of a sealed memory file, mapped until this object and all views of it are gone."""

    def __new__(cls, fd: int, writable: bool) -> Mapping: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def blank(self) -> None:
        """Let go of the file but keep the addresses, as zeros: safe while a thread reads them."""

    def drop_pages(self, offset_bytes: int, nbytes: int, /) -> None:
        """Give whole pages of the file back to the system. They read as zeros afterwards."""

class Exporter:
    """A base class whose buffer is that of its method `tomemory()`."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

def memory_file(name: str, nbytes: int, /) -> int:
    """The descriptor of a new nameless file in memory, whose size cannot change."""

def pidfd_open(pid: int, /) -> int:
    """A descriptor that becomes readable when the process ends."""

def variables_with_prefix(prefix: str, /) -> list[bytes]:
    """Each as NAME=value. Through `os.environ` this would take longer than making a child."""
