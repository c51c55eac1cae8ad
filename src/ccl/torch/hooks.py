"""Communication hooks for DistributedDataParallel."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket


def bfloat16_hook(
    group: dist.ProcessGroup | None, bucket: GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Average DDP's gradients as bfloat16, which halves the traffic of float32 ones.

    Pass this to `register_comm_hook`, with the process group, or None for the world. It stands in
    for torch's own `bf16_compress_hook`, which DDP refuses by its name where there is no NCCL.
    Sparse gradients travel as they are.

    Example:
        >>> model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        >>> model.register_comm_hook(None, ccl.torch.bfloat16_hook)
        >>> model(torch.full((2,), float(dist.get_rank()))).backward()
        >>> model.module.weight.grad
        tensor([[0.5000, 0.5000]])
    """
    gradients = bucket.buffer()
    if gradients.is_sparse:
        return average(group, gradients)
    compressed = average(group, gradients.to(torch.bfloat16))
    return compressed.then(lambda done: gradients.copy_(done.value()))


def average(
    group: dist.ProcessGroup | None, tensor: torch.Tensor
) -> torch.futures.Future[torch.Tensor]:
    """The future of the tensor, once it holds the ranks' mean."""
    work = dist.all_reduce(tensor, dist.ReduceOp.AVG, group, async_op=True)
    future: torch.futures.Future[torch.Tensor] = work.get_future().then(
        lambda done: done.value()[0]
    )
    return future
