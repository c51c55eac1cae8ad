"""The PyTorch backend beside Gloo, through torch.distributed. Needs torch and transformers.

    python benchmarks/torch_backend.py [--ranks 2] [--rewrite] [--only cells overhead ...]

One job makes a group of each backend, and they take turns. A figure is the slowest rank's
mean in a batch, then the median of a round's batches, then the median of the rounds. The lead is
Gloo's time over ours. The status is 1 if a target is missed.
"""

import argparse
import copy
import functools
import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import ccl.torch
from ccl.torch.releases import HAS_PYTHON_BACKENDS

SIZES = {"8 B": 8, "1 KiB": 1 << 10, "64 KiB": 64 << 10}
SIZES |= {"1 MiB": 1 << 20, "16 MiB": 16 << 20, "128 MiB": 128 << 20}
DDP_WIDTHS, DDP_BATCH_ROWS = (256, 2048), 32
LEAST_MEAN_LEAD, LEAST_LEAD, MOST_OVERHEAD_S = 20, 3, 3e-6
N_BATCHES, BATCH_S, N_TOKENS = 5, 0.02, 8
PARTS = ["cells", "overhead", "new_group", "ddp", "generate"]
ALL_GATHER_SINGLE = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-bytes", type=int, default=max(SIZES.values()))
    parser.add_argument("--rewrite", action="store_true", help="write the input before each call")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    return parser.parse_args()


def launch():
    # Unbound, as under torchrun: Gloo's threads would suffer from one core to a rank.
    command = [sys.executable, "-P", "-m", "ccl", "run", "-n", str(ARGS.ranks), "--bind=none"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.call([*command, *sys.argv], env=os.environ | variables)


def say(line=""):
    if dist.get_rank() == 0:
        print(line, flush=True)


def batch_s(call, n_calls):
    """The slowest rank's mean."""
    dist.barrier()
    began = time.perf_counter()
    for _ in range(n_calls):
        call()
    mean_s = torch.tensor((time.perf_counter() - began) / n_calls)
    dist.all_reduce(mean_s, dist.ReduceOp.MAX)
    return mean_s.item()


def compare(calls, n_batches=N_BATCHES):
    """Seconds for each of the calls, which take turns."""
    lengths = []
    for call in calls:
        batch_s(call, 2)
        lengths.append(max(1, int(BATCH_S / batch_s(call, 1))))
    rounds = [
        [
            statistics.median(batch_s(call, n_calls) for _ in range(n_batches))
            for call, n_calls in zip(calls, lengths, strict=True)
        ]
        for _ in range(ARGS.rounds)
    ]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def pattern(rank, n_elems):
    return (torch.arange(n_elems, dtype=torch.int32) % 1021 + rank).float()


def checked_cell(collective, nbytes, group):
    """A call that has been seen to give the right result, and its input."""
    rank, size, n_elems = group.rank(), group.size(), nbytes // 4
    if collective == "all_gather":
        n_elems = max(1, n_elems // size)
        x, result = pattern(rank, n_elems), torch.empty(n_elems * size)
        call = functools.partial(ALL_GATHER_SINGLE, result, x, group)
        expected = torch.cat([pattern(each, n_elems) for each in range(size)])
    elif collective == "all_reduce":
        x = result = pattern(rank, n_elems)
        call = functools.partial(dist.all_reduce, x, group=group)
        expected = sum(pattern(each, n_elems) for each in range(size))
    else:
        x = result = pattern(rank, n_elems)
        roots, expected = itertools.cycle(range(size)), pattern(0, n_elems)

        def call():
            dist.broadcast(x, next(roots), group)

    call()
    if not result.equal(expected):
        sys.exit(f"{group.name()} got {collective} of {nbytes} bytes wrong")
    return call, x.zero_()  # Repeated sums of anything else would overflow.


def time_cell(collective, nbytes, groups):
    cells = [checked_cell(collective, nbytes, group) for group in groups]
    if not ARGS.rewrite:
        return compare([call for call, _ in cells])
    both = [lambda call=call, x=x: (x.fill_(1), call()) for call, x in cells]
    *times, rewriting_s = compare([*both, lambda: cells[0][1].fill_(1)])
    return [each - rewriting_s for each in times]


def cells(groups):
    say(f"{'':11}{'result':>9}{'Gloo, us':>12}{'ccl, us':>12}{'lead':>8}")
    leads = []
    for collective in ("all_reduce", "broadcast", "all_gather"):
        for label, nbytes in SIZES.items():
            if nbytes <= ARGS.max_bytes:
                gloo_s, ccl_s = time_cell(collective, nbytes, groups)
                leads.append(gloo_s / ccl_s)
                times = f"{1e6 * gloo_s:12.1f}{1e6 * ccl_s:12.1f}"
                say(f"{collective:11}{label:>9}{times}{leads[-1]:8.1f}")
    mean = statistics.geometric_mean(leads)
    say(f"geometric mean of the leads: {mean:.1f} (target {LEAST_MEAN_LEAD})")
    say(f"lowest lead: {min(leads):.1f} (target {LEAST_LEAD})\n")
    return mean >= LEAST_MEAN_LEAD and min(leads) >= LEAST_LEAD


class FinishedWork(dist.Work):
    def wait(self, timeout=None):
        return True


class IdleBackend(torch._C._distributed_c10d.Backend if HAS_PYTHON_BACKENDS else dist.ProcessGroup):
    """Of the same kind as ours, and with the least that DDP could use."""

    def allreduce(self, tensors, opts):
        return FinishedWork()


def overhead(groups):
    dist.Backend.register_backend(
        "idle", lambda store, rank, size, timeout: IdleBackend(rank, size), devices=["cpu"]
    )
    x, both = torch.zeros(2), [dist.new_group(backend="idle"), groups[1]]
    idle_s, ccl_s = compare([functools.partial(dist.all_reduce, x, group=group) for group in both])
    say(
        f"all_reduce of 8 B: {1e6 * ccl_s:.2f} us, which is {1e6 * (ccl_s - idle_s):.2f} us more "
        f"than with a backend that does nothing (target {1e6 * MOST_OVERHEAD_S:g})"
    )
    return ccl_s - idle_s <= MOST_OVERHEAD_S


def new_group(groups):
    def cycle(backend):
        dist.all_reduce(torch.ones(2), group=(group := dist.new_group(backend=backend)))
        dist.destroy_process_group(group)

    gloo_s, ccl_s = compare([functools.partial(cycle, name) for name in ("gloo", "ccl")])
    say(f"new_group, one call and destroy: Gloo {1e3 * gloo_s:.2f} ms, ccl {1e3 * ccl_s:.2f} ms")
    return ccl_s <= gloo_s


def say_rates(label, times, per_call=1):
    gloo_s, ccl_s = times
    rates = f"Gloo {per_call / gloo_s:7.1f}   ccl {per_call / ccl_s:7.1f}"
    say(f"{label:48}{rates}   gain {gloo_s / ccl_s:.2f}")


def ddp_step(width, group, on_device=False):
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*layers), process_group=group, gradient_as_bucket_view=True
    )
    if on_device:
        ccl.torch.keep_gradients_on_device(model)
    optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(DDP_BATCH_ROWS, width)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def ddp(groups):
    for width in DDP_WIDTHS:
        steps = [ddp_step(width, group) for group in groups]
        gloo_s, ccl_s, device_s = compare([*steps, ddp_step(width, groups[1], True)], 3)
        say_rates(f"DDP steps/s, {4 * width * (width + 1) / 1e6:.1f}M parameters", (gloo_s, ccl_s))
        say_rates("  with our gradients in device memory", (gloo_s, device_s))


def generate(groups):
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    import generate_tensor_parallel as example

    whole, prompt = example.GPT2LMHeadModel.from_pretrained(example.MODEL).eval(), [464]
    models = [example.split(copy.deepcopy(whole), group) for group in groups]
    calls = [functools.partial(example.generate, model, prompt, N_TOKENS) for model in models]
    if any(call() != example.generate(whole, prompt, N_TOKENS) for call in calls):
        sys.exit("a split model gave other tokens than the whole one")
    say_rates("tokens/s, distilgpt2 split across the ranks", compare(calls, 3), N_TOKENS)


def measure():
    dist.init_process_group("ccl")
    groups = [dist.new_group(backend="gloo"), dist.new_group()]
    verdicts = [part(groups) for part in (cells, overhead, new_group) if part.__name__ in ARGS.only]
    for whole_job in (ddp, generate):
        if whole_job.__name__ in ARGS.only:
            whole_job(groups)
    dist.destroy_process_group()
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    ARGS = parse_arguments()
    sys.exit(measure() if "RANK" in os.environ else launch())
