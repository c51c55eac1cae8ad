"""What torch's npu device costs beside the CPU, whose kernels it runs.

    python benchmarks/torch_npu_step.py [--threads N]

The target is at most 1.25 times the CPU's time for a transformer layer's training step, with the
checker off. The devices are timed in alternate batches, and the median is shown. Set
CCL_NPU_CHECK=1 to time the checker.
"""

import argparse
from collections.abc import Callable

import torch
from batches import time_us
from torch import nn

import ccl.torch.npu

N_BATCHES = 31


def training_step(model: nn.Module, x: torch.Tensor) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss.item()

    return step


def transformer_layer(device: str, width: int, n_tokens: int) -> Callable[[], object]:
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0, batch_first=True)
    return training_step(layer.to(device), torch.randn(4, n_tokens, width, device=device))


def convolutions(device: str) -> Callable[[], object]:
    block = [
        each for _ in range(2) for each in (nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU())
    ]
    return training_step(
        nn.Sequential(*block).to(device), torch.randn(8, 64, 32, 32, device=device)
    )


def small_network(device: str) -> Callable[[], object]:
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8))
    return training_step(model.to(device), torch.randn(16, 32, device=device))


CASES = {
    "transformer layer, width 256": (lambda device: transformer_layer(device, 256, 128), 2),
    "transformer layer, width 768": (lambda device: transformer_layer(device, 768, 128), 1),
    "two convolutions": (convolutions, 2),
    "a small network": (small_network, 20),
    "negating 4 floats": (lambda device: torch.ones(4, device=device).neg, 1000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1)
    torch.set_num_threads(parser.parse_args().threads)
    print(f"{'':30} {'cpu us':>10} {'npu us':>10} {'ratio':>6}")
    with ccl.init() as alone:
        for name, (make, repeats) in CASES.items():
            cpu_us, npu_us = time_us(alone, [make("cpu"), make("npu")], N_BATCHES, repeats)
            print(f"{name:30} {cpu_us:10.1f} {npu_us:10.1f} {npu_us / cpu_us:6.2f}", flush=True)


if __name__ == "__main__":
    main()
