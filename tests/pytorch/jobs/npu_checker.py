"""What CCL_NPU_CHECK=1 reports of torch's streams, and what it leaves alone."""

import contextlib

import torch
from harness import case, network, race, run_cases, values

import ccl.torch.npu
from ccl import npu


def fresh():
    torch.npu.synchronize()
    torch.npu.empty_cache()
    return values(0, 64).npu(), torch.npu.Stream(), torch.npu.current_stream()


@case
def a_missing_wait_in_either_direction():
    x, side, main = fresh()
    x.add_(1)  # earlier 1
    with side, race(1, "wait_stream"):
        x.sum()  # later 1
    side.wait_stream(main)
    with side:
        y = x.relu()  # earlier 2
    with race(2, "wait_stream"):
        y.cpu()  # later 2
    main.wait_event(side.record_event())
    assert y.tolist() == (values(0, 64) + 1).tolist()


@case
def readers_and_other_elements_do_not_race():
    x, side, _ = fresh()
    x[::2].mul_(2)
    x[1::4].sum()
    with side:
        x[3::4].zero_()
        x[1::4].sum()


@case
def whatever_blocks_the_host_orders_later_work():
    for block in (
        lambda x: x[0].item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 5],
        lambda x: torch.npu.current_stream().synchronize(),
    ):
        x, side, _ = fresh()
        block(x.add_(1))
        with side:
            x.add_(1)
    for passes in (
        lambda x: x.to("cpu", non_blocking=True),
        lambda x: x[torch.zeros_like(x).long()],
        lambda x: (
            torch.ones_like(x).long().repeat_interleave(torch.ones_like(x).long(), output_size=64)
        ),
    ):
        x, side, _ = fresh()
        passes(x.add_(1))  # earlier 3
        with side, race(3, "wait_stream"):
            x.sum()  # later 3


@case
def a_missing_record_stream():
    for records in False, True:
        x, side, main = fresh()
        side.wait_stream(main)
        with side:
            x.sum()  # earlier 4
        if records:
            x.record_stream(side)
        del x
        with contextlib.nullcontext() if records else race(4, "record_stream"):
            torch.empty(64, device="npu")  # later 4


@case
def growing_a_tensor_reads_it():
    x, side, _ = fresh()
    with side:
        x.add_(1)  # earlier 7
    x.resize_(32)
    with race(7, "wait_stream"):
        x.resize_(1000)  # later 7


@case
def a_race_in_backward_cites_its_call():
    x, side, main = fresh()
    loss = (x * x.clone().requires_grad_()).sum()
    side.wait_stream(main)
    with side:
        x.data.add_(1)  # earlier 5
    with race(5, "in backward"):
        loss.backward()  # later 5


@case
def both_libraries_share_the_history():
    x, side, _ = fresh()
    ours = ccl.torch.npu.as_ccl(x)
    with side:
        ours += 1  # earlier 6
    with race(6, "Add"):
        x.sum()  # later 6
    npu.synchronize()
    x.sum()


@case
def backward_and_copies_between_devices_are_in_order():
    x, side, main = fresh()
    model, far = network().npu(1), torch.npu.Stream(1)
    for _ in range(3):
        side.wait_stream(main)
        with side, far:
            loss = model((x * 2).view(8, 8).to("npu:1")).to("npu:0").sum()
            loss.backward()
        main.wait_stream(side)
        x.add_(1)


run_cases()
