"""NCCL-style collective communication for Python, over shared memory and TCP.

Names resolve on first use, so that `ccl --help` imports almost nothing.
"""

import importlib

from ccl.inheritance import claim_rank as _claim_rank
from ccl.version import VERSION as __version__

TYPE_CHECKING = False  # Importing `typing` for this would double the time of `import ccl`.
if TYPE_CHECKING:
    from ccl import algorithms as algorithms
    from ccl import npu as npu
    from ccl import transports as transports
    from ccl.bootstrap.ids import get_unique_id
    from ccl.bootstrap.unique_id import UniqueId
    from ccl.comm.calls.envelopes import Envelope
    from ccl.comm.calls.group import group
    from ccl.comm.calls.operations import ANY, NOBODY, Peer
    from ccl.comm.calls.work import Work, wait_all, wait_any
    from ccl.comm.communicator import Communicator
    from ccl.comm.create import comm_init_all, comm_init_rank, init
    from ccl.comm.state import State
    from ccl.comm.window import Window
    from ccl.config import Config
    from ccl.engine.ops import Op, premul_sum
    from ccl.errors import (
        AbortedError,
        ArgumentError,
        Error,
        MismatchError,
        RankLostError,
        TransportError,
        UsageError,
        WaitTimeoutError,
    )
    from ccl.launch.spawn import spawn
    from ccl.shareable import empty, zeros

__all__ = [
    "ANY",
    "NOBODY",
    "AbortedError",
    "ArgumentError",
    "Communicator",
    "Config",
    "Envelope",
    "Error",
    "MismatchError",
    "Op",
    "Peer",
    "RankLostError",
    "State",
    "TransportError",
    "UniqueId",
    "UsageError",
    "WaitTimeoutError",
    "Window",
    "Work",
    "__version__",
    "comm_init_all",
    "comm_init_rank",
    "empty",
    "get_unique_id",
    "group",
    "init",
    "premul_sum",
    "spawn",
    "wait_all",
    "wait_any",
    "zeros",
]

_SUBPACKAGES = ("algorithms", "npu", "transports")
_NAMES_BY_MODULE = {
    "bootstrap.ids": ["get_unique_id"],
    "bootstrap.unique_id": ["UniqueId"],
    "comm.communicator": ["Communicator"],
    "comm.create": ["comm_init_all", "comm_init_rank", "init"],
    "comm.calls.group": ["group"],
    "comm.calls.operations": ["ANY", "NOBODY", "Peer"],
    "comm.state": ["State"],
    "comm.calls.work": ["Work", "wait_all", "wait_any"],
    "comm.calls.envelopes": ["Envelope"],
    "comm.window": ["Window"],
    "config": ["Config"],
    "engine.ops": ["Op", "premul_sum"],
    "errors": [name for name in __all__ if name.endswith("Error")],
    "launch.spawn": ["spawn"],
    "shareable": ["empty", "zeros"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
_HINTS = {
    "import that submodule first": "MPI testing torch",
    "write comm = ccl.init()": "COMM_WORLD init_process_group",
    "write ccl.ANY": "ANY_SOURCE ANY_TAG",
    "write ccl.NOBODY": "PROC_NULL",
    'name the op in a string, as in op="sum"': "ReduceOp SUM PROD MIN MAX",
    "write comm = ccl.init(), and then comm.rank or comm.size": "get_rank get_world_size",
    "it is a method of the communicator that ccl.init() gives": (
        "all_reduce reduce broadcast all_gather gather reduce_scatter scatter all_to_all barrier "
        "send recv"
    ),
}


def _resolve(name: str) -> object:
    if name not in _MODULE_BY_NAME and name not in _SUBPACKAGES:
        remedy = next((f"; {r}" for r, names in _HINTS.items() if name in names.split()), "")
        raise AttributeError(f"module 'ccl' has no attribute {name!r}{remedy}")
    module = importlib.import_module(f"ccl.{_MODULE_BY_NAME.get(name, name)}")
    value = globals()[name] = module if name in _SUBPACKAGES else getattr(module, name)
    return value


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.
    __getattr__ = _resolve


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]


_claim_rank()
