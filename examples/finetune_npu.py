"""Fine-tunes distilgpt2 with FSDP2 on simulated NPUs, and checks the losses against the CPU's.

    pip install transformers
    ccl run -n 2 --replace torch_npu examples/finetune_npu.py

It is written as for Ascend's hardware, and names ccl nowhere. Dropout is on: a seed gives the
same draws on both devices. With CCL_NPU_CHECK=1, FSDP2's streams are checked as well.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
import torch_npu
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoTokenizer, GPT2LMHeadModel

MODEL = "distilbert/distilgpt2"
TEXTS = (
    "A ring passes each share of the gradients from one rank to the next, until all have the sum.",
    "A tree needs fewer steps than a ring, so it wins while the messages are still short ones.",
)


def finetune(device_type, n_steps):
    """The mean loss of the ranks at each step."""
    model = GPT2LMHeadModel.from_pretrained(MODEL).train()
    mesh = init_device_mesh(device_type, (dist.get_world_size(),))
    for part in (*model.transformer.h, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    text = TEXTS[dist.get_rank() % len(TEXTS)]
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    tokens = tokens.to(device_type)

    torch.manual_seed(dist.get_rank())
    losses = []
    for _ in range(n_steps):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        losses.append(loss.item())
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=4)
    n_steps = parser.parse_args().steps

    torch_npu.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,npu:hccl")
    on_npu = finetune("npu", n_steps)
    peak_mib = torch.npu.max_memory_allocated() >> 20
    on_cpu = finetune("cpu", n_steps)
    if dist.get_rank() == 0:
        for step, losses in enumerate(zip(on_npu, on_cpu, strict=True)):
            print("step {}: loss {:.7f} on npu, {:.7f} on cpu".format(step, *losses))
        print(f"a device held at most {peak_mib} MiB")
        print("the losses are equal" if on_npu == on_cpu else "the losses DIFFER")
    dist.destroy_process_group()
    sys.exit(on_npu != on_cpu)


if __name__ == "__main__":
    main()
