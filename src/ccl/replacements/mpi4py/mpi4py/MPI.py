"""Makes `mpi4py.MPI` be `ccl.MPI`, if `CCL_REPLACE` asks for that.

Otherwise it warns that the ranks will not form one job, and loads mpi4py's own module.
"""

import importlib
import os
import sys

if "mpi4py" in os.environ.get("CCL_REPLACE", "").lower():
    from ccl import MPI, log

    log.logger.info("CCL_REPLACE: mpi4py uses ccl in place of MPI")
    sys.modules[__name__] = MPI
else:
    if os.environ.get("LOCAL_RANK") == "0":
        print(
            "ccl: this program imports mpi4py's MPI, and `ccl run` is not its launcher, so each "
            "rank is a job of its own. To run it as one job, pass --replace mpi4py before the "
            "script's name",
            file=sys.stderr,
        )
    sys.modules["mpi4py"].__path__.remove(os.path.dirname(__file__))
    del sys.modules[__name__]
    importlib.import_module(__name__)
