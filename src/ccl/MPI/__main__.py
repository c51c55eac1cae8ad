"""`python -m ccl.MPI script.py`, or `-m module`: replaces mpi4py under any launcher."""

import os
import runpy
import sys

import ccl
from ccl import replacements

del sys.modules["ccl.MPI"], vars(ccl)["MPI"]  # The program's own import is what initializes.
del sys.argv[0]
if not sys.argv or sys.argv == ["-m"]:
    sys.exit("usage: python -m ccl.MPI (SCRIPT | -m MODULE) [ARGUMENT ...]")
os.environ["CCL_REPLACE"] = ",".join(filter(None, [os.environ.get("CCL_REPLACE"), "mpi4py"]))
sys.path[1:1] = replacements.search_path(["mpi4py"])
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
