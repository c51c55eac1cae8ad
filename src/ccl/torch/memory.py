"""CPU tensors in the memory of a simulated device, which ranks on one host read in place."""

import functools

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel
from torch.utils.dlpack import from_dlpack

from ccl import npu
from ccl.errors import ArgumentError, UsageError
from ccl.segment import SPANS
from ccl.torch.hooks import average


def to_device_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a CPU tensor into device memory, which ranks on the same host read in place.

    The memory is that of the current device of `ccl.npu`. The result owns it, and is an ordinary
    CPU tensor outside autograd, but it cannot grow. A tensor that is there already is returned as
    it is.

    Raises:
        ArgumentError: The argument is not a dense CPU tensor.
        ccl.npu.OutOfMemoryError: The device has no room.

    Example:
        >>> x = ccl.torch.to_device_memory(torch.ones(2))
        >>> dist.all_reduce(x)
        >>> x
        tensor([2., 2.])
    """
    if not (isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.layout is torch.strided):
        raise ArgumentError(
            f"to_device_memory: got {_describe(tensor)}, expected a dense CPU tensor"
        )
    if _is_on_device(tensor) or not tensor.numel():
        return tensor
    strides = torch.empty_like(tensor, device="meta").stride()  # Its order, without its gaps.
    elements = _device_bytes(tensor.nbytes).view(tensor.dtype)
    return elements.as_strided(tensor.shape, strides).copy_(tensor.detach())


def keep_gradients_on_device(module: torch.nn.Module) -> None:
    """From now on, have backward leave the module's dense gradients in device memory.

    Ranks on the same host then read them in place, as with `to_device_memory`.

    For a `DistributedDataParallel`, this moves its buckets, and takes its one communication hook.
    In any other module, a gradient is copied to device memory when it is first made, and is then
    added to in place. So use `zero_grad(set_to_none=False)`, or each step costs that copy.

    Raises:
        UsageError: The module is a `DistributedDataParallel`, and torch is older than 2.12.

    Example:
        >>> layer = torch.nn.Linear(2, 1)
        >>> model = torch.nn.parallel.DistributedDataParallel(layer, gradient_as_bucket_view=True)
        >>> ccl.torch.keep_gradients_on_device(model)
        >>> model(torch.ones(2)).backward()
        >>> ccl.torch.to_device_memory(layer.weight.grad) is layer.weight.grad
        True
    """
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"keep_gradients_on_device: got {_describe(module)}, expected a Module")
    if isinstance(module, DistributedDataParallel):
        if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
            raise UsageError(
                f"keep_gradients_on_device: torch {torch.__version__} cannot move DDP's buckets; "
                "upgrade it, or leave this call out"
            )
        module.register_comm_hook(module.process_group, _average_on_device)
        return
    for parameter in module.parameters():
        if parameter.requires_grad:
            on_device = to_device_memory(torch.zeros_like(parameter))
            _move_gradient(on_device, parameter)
            hook = functools.partial(_move_gradient, on_device)
            parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]


def _move_gradient(on_device: torch.Tensor, parameter: torch.Tensor) -> None:
    gradient = parameter.grad
    if gradient is None or gradient is on_device or gradient.is_sparse or gradient.requires_grad:
        return
    if (gradient.dtype, gradient.shape) == (
        on_device.dtype,
        on_device.shape,
    ):  # Else the module was cast.
        parameter.grad = on_device.copy_(gradient)


def _average_on_device(
    group: dist.ProcessGroup, bucket: GradBucket
) -> torch.futures.Future[torch.Tensor]:
    gradients = bucket.buffer()
    if not gradients.is_sparse and gradients.numel() and not _is_on_device(gradients):
        # DDP makes its buckets itself, and again after the first step. Changing the memory under
        # the storage takes along the views that it holds.
        storage = gradients.untyped_storage()
        moved = _device_bytes(storage.nbytes()).untyped_storage()
        moved.copy_(storage)
        storage._swap_data_ptr_(moved)  # type: ignore[attr-defined]
    return average(group, gradients)


def _device_bytes(nbytes: int) -> torch.Tensor:
    return from_dlpack(npu.empty(nbytes, "uint8"))


def _is_on_device(tensor: torch.Tensor) -> bool:
    address = tensor.data_ptr()
    return any(start <= address < end for start, end, _ in SPANS)


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.layout} tensor on {value.device}"
    return f"a {type(value).__name__}"
