"""mpi4py's `MPI` module, on ccl. Importing it joins the job. See docs/guides/mpi4py.md.

Its names are mpi4py's, and that project's manual says what they mean.
"""

import operator as _operator
import time as _time
from typing import Any as _Any

from ccl.MPI import datatypes as _datatypes
from ccl.MPI import environment as _environment
from ccl.MPI import errors as _errors
from ccl.MPI.comms import (
    COMM_NULL,
    COMM_SELF,
    COMM_WORLD,
    Cartcomm,
    Comm,
    Intercomm,
    Intracomm,
    Topocomm,
)
from ccl.MPI.constants import *
from ccl.MPI.datatypes import Datatype
from ccl.MPI.dims import Compute_dims
from ccl.MPI.environment import (
    Finalize,
    Get_library_version,
    Get_processor_name,
    Get_version,
    Init,
    Init_thread,
    Is_finalized,
    Is_initialized,
    Is_thread_main,
    Pcontrol,
    Query_thread,
    Wtick,
    _set_abort_status,
    get_vendor,
)
from ccl.MPI.errors import Get_error_class, Get_error_string
from ccl.MPI.groups import GROUP_EMPTY, GROUP_NULL, Group
from ccl.MPI.info import (
    ERRHANDLER_NULL,
    ERRORS_ABORT,
    ERRORS_ARE_FATAL,
    ERRORS_RETURN,
    INFO_ENV,
    INFO_NULL,
    Errhandler,
    Info,
)
from ccl.MPI.memory import (
    BOTTOM,
    BUFFER_AUTOMATIC,
    IN_PLACE,
    Alloc_mem,
    Free_mem,
    Get_address,
    buffer,
)
from ccl.MPI.messages import MESSAGE_NO_PROC, MESSAGE_NULL, Message
from ccl.MPI.ops import (
    BAND,
    BOR,
    BXOR,
    LAND,
    LOR,
    LXOR,
    MAX,
    MAXLOC,
    MIN,
    MINLOC,
    NO_OP,
    OP_NULL,
    PROD,
    REPLACE,
    SUM,
    Op,
)
from ccl.MPI.pickles import Pickle, pickle
from ccl.MPI.pkl5 import _comm_lock, _comm_lock_table, _commctx_inter, _commctx_intra
from ccl.MPI.requests import REQUEST_NULL, Prequest, Request
from ccl.MPI.status import Status
from ccl.MPI.windows import WIN_NULL, Win

Exception = _errors.MpiError
memory = buffer
Wtime = _time.perf_counter
Aint_add, Aint_diff = _operator.add, _operator.sub
Get_hw_resource_info = Info.Create
Attach_buffer, Detach_buffer = COMM_SELF.Attach_buffer, COMM_SELF.Detach_buffer
Flush_buffer, Iflush_buffer = COMM_SELF.Flush_buffer, COMM_SELF.Iflush_buffer

globals().update(_datatypes.TYPES_BY_NAME)

# Private names of mpi4py's, which its own modules and other packages use.
_typedict = _typedict_c = _typedict_f = _datatypes.TYPES_BY_CODE
_sizeof = _addressof = _handleof = _errors.refuse_handle


def _typecode(datatype: Datatype) -> str | None:
    return datatype.typechar or None


def _typealign(datatype: Datatype) -> int | None:
    return datatype._map.alignment if datatype.is_named else None


File = _errors.lacking_class("File", "parallel files")
Session = _errors.lacking_class("Session", "sessions")
Grequest = _errors.lacking_class("Grequest", "generalized requests")
Graphcomm = _errors.lacking_class("Graphcomm", "graph topologies")
Distgraphcomm = _errors.lacking_class("Distgraphcomm", "graph topologies")
Open_port = Close_port = _errors.lacking("connecting to other jobs (ports)")
Publish_name = Unpublish_name = Lookup_name = Open_port
Add_error_class = Add_error_code = _errors.lacking("error classes of the program's own")
Add_error_string = Remove_error_class = Remove_error_code = Remove_error_string = Add_error_class
Register_datarep = _errors.lacking("external data representations")
FILE_NULL = SESSION_NULL = None
BottomType = InPlaceType = BufferAutomaticType = type(BOTTOM)


def __getattr__(name: str) -> _Any:
    if name == "__pyx_capi__":  # As Cython's import of the C interface does.
        _errors.refuse_handle()
    raise _errors.AbsentNameError(f"ccl's MPI layer lacks MPI.{name}")


_environment.initialize_unless_declined()
