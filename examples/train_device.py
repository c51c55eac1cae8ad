"""Data-parallel training on simulated devices, with gradients averaged on a second stream.

    ccl run -n 4 examples/train_device.py

The last layer's gradient is on its way while the first layer's is still being computed. Run it
with CCL_NPU_CHECK=1, and take out either wait_stream, to see the checker name the race.
"""

import numpy as np

import ccl
from ccl import npu

FEATURES, HIDDEN, BATCH = 16, 64, 256
STEPS, LEARNING_RATE = 100, 0.1


def train(comm: ccl.Communicator) -> list[float]:
    """Fits a two-layer network to a function of its inputs, and returns the losses."""
    npu.manual_seed(0)  # All ranks start from the same weights.
    w1 = npu.randn((FEATURES, HIDDEN)) * FEATURES**-0.5
    w2 = npu.randn((HIDDEN, 1)) * HIDDEN**-0.5
    teacher = npu.tensor(np.linspace(-1, 1, FEATURES).reshape(-1, 1), np.float32)
    npu.manual_seed(1 + comm.rank)  # Each rank draws its own batches.
    compute, network = npu.current_stream(), npu.Stream()

    def average_in_background(gradient: npu.Tensor, name: str) -> npu.Tensor:
        gradient.name = name
        network.wait_stream(compute)
        with npu.stream(network):
            comm.all_reduce(gradient, op="avg")  # Returns once it is queued.
        return gradient

    losses = []
    for step in range(STEPS):
        x = npu.randn((BATCH, FEATURES))
        hidden = (x @ w1).relu()
        error = hidden @ w2 - (x @ teacher).tanh()

        d_output = error * (2 / BATCH)
        d_w2 = average_in_background(hidden.T @ d_output, "d_w2")
        d_hidden = (d_output @ w2.T) * (hidden > 0)
        d_w1 = average_in_background(x.T @ d_hidden, "d_w1")

        compute.wait_stream(network)
        w1 -= LEARNING_RATE * d_w1
        w2 -= LEARNING_RATE * d_w2

        if step % 25 == 0 or step == STEPS - 1:
            losses.append(comm.all_reduce((error * error).mean().item(), op="avg"))
            if comm.rank == 0:
                print(f"step {step:3}  loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    with ccl.init() as comm:
        train(comm)
