"""Shows calls in torch's profiler as Gloo does: "gloo:all_reduce", with the inputs' shapes."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor

import torch
from torch._C._autograd import _record_function_with_args_enter
from torch.distributed import distributed_c10d

from _ccl_autoload import BACKEND_NAME
from ccl.torch.forms import tensors_in


def begin_event(
    group_name: str, call: str, args: Sequence[object], pool: Executor
) -> Callable[[], None]:
    """Gives the function that ends the event."""
    inputs = list(tensors_in(args[1:])) or list(tensors_in(args))  # Outputs come first.
    kind = "sparse_" if any(tensor.is_sparse for tensor in inputs) else ""
    call = call.removesuffix("_coalesced").removesuffix("_single")
    title = f"{_name_asked_for(group_name)}:{kind}{call}"
    record = _record_function_with_args_enter(title, *inputs)
    over: torch.futures.Future[None] = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, over)

    def end_event() -> None:
        # Events must nest unless they are asynchronous, which to the profiler means that they end
        # on another thread than they began.
        try:
            pool.submit(over.set_result, None).result()
        except RuntimeError:  # The group was destroyed, or the interpreter is exiting.
            over.set_result(None)

    return end_event


def _name_asked_for(group_name: str) -> str:
    world = distributed_c10d._world
    group = next((group for group, name in world.pg_names.items() if name == group_name), None)
    config = world.pg_backend_config[group] if group else ""
    return next((name for name in ("hccl", "gloo") if f"cpu:{name}" in config), BACKEND_NAME)
