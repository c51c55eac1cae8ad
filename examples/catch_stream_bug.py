"""A data prefetcher with a common bug, which the checker catches with no hardware.

    CCL_NPU_CHECK=1 python examples/catch_stream_bug.py            # raises RaceError
    CCL_NPU_CHECK=1 python examples/catch_stream_bug.py --mended

The next batch is copied on a stream of its own while the model works on this one. Each batch is
allocated for that stream, so once it is dropped, the next copy may take its memory while the model
still reads it. On hardware that spoils a batch now and then, and raises nothing.
"""

import argparse

import torch
from torch import nn

import ccl.torch.npu  # noqa: F401


def prefetched(batches, is_mended):
    copying, computing = torch.npu.Stream(), torch.npu.current_stream()
    for batch in batches:
        with torch.npu.stream(copying):
            batch = batch.pin_memory().to("npu", non_blocking=True)
        computing.wait_stream(copying)
        if is_mended:
            batch.record_stream(computing)
        yield batch


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mended", action="store_true", help="call record_stream")
    is_mended = parser.parse_args().mended

    torch.manual_seed(0)
    model = nn.Linear(64, 1).npu()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in prefetched(torch.randn(50, 32, 64), is_mended):
        loss = (model(batch) - batch[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"final loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
