"""Keeps `torch.compile` out of our Python, as it cannot look into Gloo's C++.

`torch.compiler.disable` would do, but it imports all of Dynamo, and adds a frame to every call.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_Class = TypeVar("_Class", bound=type)
_Function = TypeVar("_Function", bound=Callable[..., Any])

_SKIP = eval_frame._FrameAction.SKIP


def skip_frames(function: _Function) -> _Function:
    """Dynamo neither inlines the function, nor compiles it or what it calls."""
    vars(function)["_torchdynamo_disable"] = True
    eval_frame.set_code_exec_strategy(
        function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
    )
    return function


def never_compiled(cls: _Class) -> _Class:
    """The same for each method that the class itself defines."""
    for method in filter(inspect.isfunction, vars(cls).values()):
        skip_frames(method)
    return cls
