"""Communication hooks for DistributedDataParallel."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket


def bfloat16_hook(
    group: dist.ProcessGroup | None, bucket: GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Average gradients as bfloat16: `model.register_comm_hook(None, ccl.torch.bfloat16_hook)`.

    DDP refuses torch's own `bf16_compress_hook`, by its name, where there is no NCCL.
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
