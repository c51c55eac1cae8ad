"""A call on device tensors, checked and bound, with what it reads and writes."""

import copy
from typing import NamedTuple, cast

from ccl.comm.calls.operations import NOBODY, Arguments, operation
from ccl.comm.calls.work import Work
from ccl.comm.diagnosis.call import Call
from ccl.engine._engine import Engine, Operation
from ccl.errors import ArgumentError
from ccl.npu import external
from ccl.npu.tensors import Tensor


class Invocation(NamedTuple):
    """A call as the user made it."""

    communicator: object
    engine: Engine
    operation: Operation
    arguments: Arguments

    def prepare(self) -> Work:
        """Check it and bind its runs, as for any call. Nothing is sent."""
        return cast(Work, self.engine.prepare(self.communicator, self.operation, self.arguments))


class TensorCall:
    def __init__(self, invocation: Invocation, device: int) -> None:
        x, out = invocation.arguments.x, invocation.arguments.out
        for tensor in x, out:
            if isinstance(tensor, Tensor) and tensor.device != device:
                raise ArgumentError(
                    f"{external.describe(tensor)} is on device {tensor.device}, and the "
                    f"communicator on device {device}; make it with device=comm.device"
                )
        self.invocation, self.device, self.name = invocation, device, invocation.operation.name
        self.work = invocation.prepare()
        written = self.work._call.written
        self.reads = [x] if isinstance(x, Tensor) and self.work._runs else []
        self.writes = [written] if isinstance(written, Tensor) else []
        self.reduces = Call.of(self.work._call).op is not None

    def capture(self) -> None:
        """Fix what replays will use, and give the caller a work that has its result already."""
        invocation, run = self.invocation, self.work._call
        x, out, *_ = arguments = invocation.arguments
        if out is None and run.written is not x:
            out = run.written
        fixed = arguments._replace(
            x=x._array if isinstance(x, Tensor) else x,
            out=out._array if isinstance(out, Tensor) else out,
            counts=copy.deepcopy(arguments.counts),
            recv_counts=copy.deepcopy(arguments.recv_counts),
        )
        self.invocation, self._subject = invocation._replace(arguments=fixed), run.subject
        nothing = invocation._replace(operation=operation("send"), arguments=Arguments(peer=NOBODY))
        result, self.work = run.present(), nothing.prepare()
        self.work._result = result

    def replay(self) -> Work:
        """Fresh runs for a call that was captured."""
        work = self.invocation.prepare()
        for run in work._runs:
            run.subject = self._subject
        return work
