"""Every name that the engine's bindings look up. None runs in a call on plain arrays, once its
dtype and op have been seen."""

from pickle import dump, loads

from ccl.comm.calls.checks import (
    check_writable,
    checked_addend,
    checked_counter_dtype,
    checked_counts,
    checked_limit,
    checked_peer,
    describe_dtype,
    is_auto,
    sharing_of,
)
from ccl.comm.calls.envelopes import Envelope, read_description, shaped
from ccl.comm.calls.hints import explain_misplaced, explain_signature
from ccl.comm.calls.kinds import as_kind, as_kind_of, load_torch_views
from ccl.comm.calls.objects import (
    PicklePieces,
    checked_pickle,
    describe_shares,
    list_objects,
    load_with_arrays,
    read_shares,
)
from ccl.comm.calls.operations import ANY, NOBODY, engine_behind
from ccl.comm.calls.refusals import (
    refuse,
    refuse_memory_order,
    refuse_operand,
    refuse_reentry,
    refuse_result,
    refuse_thread,
)
from ccl.comm.calls.work import Work
from ccl.config import checked_int, checked_timeout
from ccl.dlpack import from_dlpack
from ccl.engine.kernels import factor_bytes
from ccl.engine.ops import PremulSum
from ccl.errors import Error
from ccl.npu.external import empty_on
from ccl.tracebacks import tidy_error
