"""One tensor in torch and in `ccl.npu`, on the same memory and under the same checker."""

import torch

from ccl import npu
from ccl.comm.calls.torch_views import numpy_dtype
from ccl.errors import ArgumentError
from ccl.npu.arguments import parse_dtype
from ccl.torch.device.extension import native
from ccl.torch.device.operands import Layout


def is_on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def as_ccl(tensor: torch.Tensor) -> npu.Tensor:
    """Give a `ccl.npu.Tensor` on the memory of a torch tensor on `npu`, without a copy.

    `ccl.npu.from_dlpack` does the same. Pass the result to a communicator's own calls. It keeps the
    memory allocated. Autograd does not see what is written through it. If the torch tensor is
    resized, it moves to new memory, and the two no longer share.

    Raises:
        ArgumentError: The tensor is not on `npu`, is a subclass other than `Parameter`, is a lazily
            negated or conjugated view, or has had its storage freed.

    Example:
        >>> x = torch.zeros(2, device="npu")
        >>> ccl.torch.npu.as_ccl(x)[0] = 5
        >>> x.tolist()
        [5.0, 0.0]
    """
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if not (is_plain and is_on_device(tensor)):
        where = f" on {tensor.device}" if is_plain else ""
        raise ArgumentError(
            f"as_ccl: got a {type(tensor).__name__}{where}, expected a plain torch tensor on npu"
        )
    dtype = parse_dtype(numpy_dtype(tensor.dtype))
    if not tensor.numel():
        return npu.empty(tensor.shape, dtype, tensor.device.index)
    if tensor.is_conj() or tensor.is_neg():
        raise ArgumentError("as_ccl: got a lazy view; pass its resolve_conj().resolve_neg()")
    if not (fields := native.layout_of(tensor)):
        raise ArgumentError("as_ccl: the tensor's storage has been freed or shrunk")
    layout = Layout(*fields)
    storage = layout.storage._shared()
    return npu.Tensor.from_storage(storage, layout.shape, dtype, layout.strides, layout.offset)


def as_torch(tensor: npu.Tensor) -> torch.Tensor:
    """Give a torch tensor on `npu`, on the memory of a `ccl.npu.Tensor`, without a copy.

    The result keeps the memory allocated, and cannot grow.

    Raises:
        ArgumentError: Torch lacks the dtype, or a stride is negative.

    Example:
        >>> ccl.torch.npu.as_torch(ccl.npu.ones(2))
        tensor([1., 1.], device='npu:0')
    """
    if not isinstance(tensor, npu.Tensor):
        raise ArgumentError(f"as_torch: got a {type(tensor).__name__}, expected a ccl.npu.Tensor")
    dtype = getattr(torch, tensor.dtype.name, None)
    if not isinstance(dtype, torch.dtype) or min(tensor.stride(), default=0) < 0:
        raise ArgumentError(
            f"as_torch: torch cannot hold {tensor!r} with strides {tensor.stride()}; pass a "
            "contiguous() copy, of a dtype that torch has"
        )
    storage = native.wrap_storage(tensor.storage()._shared())
    result = torch.empty(0, dtype=dtype, device=storage.device)
    return result.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
