"""Gives `import mpi4py` the installed package, with the `MPI.py` beside this file ahead of its own.

Where none is installed, this is the package, with the little that programs ask of it.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import NoReturn

_FOLDER = os.path.dirname(__file__)
_IS_WANTED = "mpi4py" in os.environ.get("CCL_REPLACE", "").lower()

__version__ = "4.1.0"


class Rc:
    """Of these, only `initialize` can change what ccl does."""

    initialize, finalize, errors = True, None, "exception"
    threads, thread_level = True, "multiple"
    fast_reduce, recv_mprobe, irecv_bufsz = True, True, 32768

    def __call__(self, **options: object) -> None:
        vars(self).update(options)


rc = Rc()


def get_config() -> dict[str, str]:
    return {}


def get_include() -> NoReturn:
    from ccl.MPI.errors import refuse_handle

    refuse_handle()


class _Hint:
    """An import finder that comes last, and explains why a module of mpi4py is missing."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name.startswith("mpi4py."):
            hint = "ccl replaces only mpi4py.MPI; for the rest, pip install mpi4py"
            raise ModuleNotFoundError(f"No module named {name!r}: {hint}", name=name)


def _load_installed() -> None:
    others = [each for each in sys.path if os.path.abspath(each) != os.path.dirname(_FOLDER)]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        sys.modules[__name__] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        package.__path__.insert(0, _FOLDER)
        if _IS_WANTED:
            vars(package).update(get_include=get_include)
    elif not _IS_WANTED:
        raise ModuleNotFoundError(f"No module named {__name__!r}", name=__name__)
    else:
        sys.meta_path.append(_Hint)


_load_installed()
