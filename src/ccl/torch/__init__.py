"""The PyTorch backend, `torch.distributed.init_process_group("ccl")`, and a few helpers for it.

.. rubric:: Registration

`import torch` finds the backend through the `torch.backends` entry point, and imports nothing of
the `ccl` package until a group is made or `CCL_REPLACE` is set. With
`TORCH_DEVICE_BACKEND_AUTOLOAD=0`, `import ccl.torch` registers it instead. If another package has
already registered the name "ccl", that package keeps it.

.. rubric:: What the tests cover

Collectives
    All of them, in their list, single and coalesced forms, and those on objects. Sizes may be
    uneven in `all_gather`, `reduce_scatter` and `all_to_all`.
Ops
    `SUM`, `AVG`, `PRODUCT`, `MIN`, `MAX`, `BAND`, `BOR`, `BXOR` and `PREMUL_SUM`. Sparse COO
    tensors take `SUM` and `AVG`.
Sends and receives
    Tags, any source, `batch_isend_irecv`, a rank to itself, and a buffer with room to spare.
Tensors
    Any strides, with elements paired by index. Ranks must agree on the dtype and the element
    count, but not on the shape.
Groups
    Subgroups, Gloo's groups beside ours, timeouts, abort, and init again after destroy.
DDP
    Unused parameters, static graphs, `join`, hooks, PowerSGD, sparse embeddings and `DataLoader`
    workers.
Sharding
    FSDP2, 2-D meshes, DTensor, tensor parallelism, pipelining, distributed checkpoints and
    compiled functional collectives.
`torch.compile`
    Round DDP, FSDP2, and functions that call collectives, sends and receives, with Inductor too.
Profiler
    An event for each call, such as `ccl:all_reduce`, which lasts until the call is seen to be over.

Of torch's own `distributed_test` cases that Gloo passes on CPUs, six fail with ccl in Gloo's place.
Five look for Gloo's wording of a barrier's timeout. The sixth expects DDP's log to name Gloo, and
DDP would then take our group for Gloo's C++ class. `tests/pytorch/test_replace.py` lists them.

.. rubric:: Releases of torch

ccl refuses a release before 2.8 when a group is made, and tries one that is newer than any it
knows. The backend's tests have passed on every release from 2.8 to 2.14, and `.ci/torch` runs them
on each. CI runs them on 2.13, and on the newest release that installs.

From 2.14, ccl is a backend inside torch's own group, as Gloo is. That release passes some methods
of groups and works, such as `Work.is_completed`, on to C++ backends only. Once a group uses ccl,
ccl wraps those methods so that they reach it too.

Before 2.14, a backend in Python has to stand for the whole group, and torch calls it past its
dispatcher. So these limits hold on the older releases only:

- Meta tensors, fake tensors and subclasses that wrap other tensors are errors.
- `CommDebugMode` counts functional collectives, and any other call under it is an error.
- `"cpu:ccl,cuda:nccl"` gives ccl alone, with a warning at the first collective. A CUDA tensor is
  then an error.
- `"cpu:gloo,cuda:nccl"` with `--replace gloo` is an error.
- Torch accepts `monitored_barrier` only with `--replace gloo`.

.. rubric:: Asynchronous calls and futures

A blocking collective runs in the caller's thread. With `async_op=True`, the outputs are ready once
that work, or any later collective of the group, has been waited for. A future's own `wait` ignores
Ctrl-C, and can only raise `RuntimeError`, which then holds the name and text of ccl's error.
`work.wait()` has neither fault.

A future's callbacks run on a thread of their own, in the inference and gradient modes of the call.
They may make collectives and wait for them. During backward, a collective first waits for the
callbacks of the group's earlier ones, so that a hook such as PowerSGD makes its calls in the same
order on every rank. The same holds outside backward, once a callback has made a collective.

Across hosts, DDP's buckets travel while backward goes on, and it ends when all have arrived. On one
host each is reduced at once, in the caller's thread, since that work needs the same cores.

.. rubric:: Limits

- `split_group`, `merge_remote_group` and `shrink_group` are refused. Use `new_group`.
- A group's own methods, such as `group.allreduce([a, b])`, take one tensor or list where Gloo takes
  one for each of several devices. Use the coalesced forms.
- Outputs may not share memory, either within one, as after `expand`, or with each other, as in
  `[tensor] * n`.
- A receive needs the sender's dtype, where Gloo compares only bytes.
- An `isend` that is too large to be buffered is timed from the call, and `destroy_process_group`
  waits for it, where Gloo drops it.
- Any member's death fails the whole group, even a message between two others.
- A NaN always wins in `MIN` and `MAX`, and `AVG` of integers wraps round as their sum does.
- A DDP model raises if it is used after its group was destroyed.
- `gather` and `scatter` need equal sizes, as in Gloo.
- In `all_to_all_single`, either every rank passes split sizes or none does.
- DDP's built-in C++ `FP16_COMPRESS` hook fails. Use `default_hooks.fp16_compress_hook`.
- From torch 2.12, `torch.compile` fails on the object collectives and on a group's own methods, as
  it does with Gloo. Call them in a function that has `torch.compiler.disable`.
- Pipelining fails on torch 2.9, as it does with Gloo: that release receives an int64 into a
  float32.
- Torch's flight recorder does not list ccl's calls. Use `CCL_TRACE`.

.. rubric:: Functions

The examples run on two ranks after `dist.init_process_group("ccl")`, and show what rank 0 prints.
They assume `import torch`, `import torch.distributed as dist` and `import ccl.torch`.
"""

import importlib
from typing import TYPE_CHECKING

from _ccl_autoload import register as _register

if TYPE_CHECKING:
    from ccl.torch.hooks import bfloat16_hook
    from ccl.torch.lookup import communicator
    from ccl.torch.memory import keep_gradients_on_device, to_device_memory

__all__ = ["bfloat16_hook", "communicator", "keep_gradients_on_device", "to_device_memory"]

_MODULE_BY_NAME = {
    "bfloat16_hook": "hooks",
    "communicator": "lookup",
    "keep_gradients_on_device": "memory",
    "to_device_memory": "memory",
}


def _resolve(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'ccl.torch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ccl.torch.{_MODULE_BY_NAME[name]}"), name)


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.
    __getattr__ = _resolve


def __dir__() -> list[str]:
    return __all__


try:
    importlib.import_module("torch")
except ModuleNotFoundError as error:
    if error.name == "torch":
        error.add_note("ccl.torch needs PyTorch: pip install torch")
    raise
_register()
