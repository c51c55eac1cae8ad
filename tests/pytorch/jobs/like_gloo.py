"""Seeded random calls, each made on Gloo and on ccl, which must leave the same tensors.

`N_CALLS` and `SEED` in the environment give a longer or another series.
"""

import math
import os
import random
import warnings

import torch
import torch.distributed as dist
from harness import case, run_on_world, same, values
from torch.distributed import ReduceOp

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
OPS = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
IS_RECENT = torch.__version__ >= "2.13"
warnings.simplefilter("ignore", FutureWarning)


class Call:
    """One call's arguments, the same for each backend. Each method gives its outputs."""

    def __init__(self, seed, group):
        self.random = random.Random(seed)
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.dtype = self.random.choice(FLOATS + INTEGERS)
        self.op = self.random.choice(OPS + BITWISE * (self.dtype in INTEGERS))
        self.scattered_op = self.op if IS_RECENT else ReduceOp.SUM  # An older Gloo ignores it.
        self.root = dist.get_global_rank(group, self.random.randrange(self.size))
        self.shape = self.random.choice([(1,), (7,), (3, 5), (2, 3, 4), (3, 1, 2), (40_000,)])
        self.ending = self.random.choice(["blocking", "wait", "poll"])
        self.seed = seed * 1000 + 100 * RANK
        # Gloo goes by memory, and is wrong for some strides. So it has dense tensors.
        self.has_gaps = dist.get_backend(group) == "ccl" and (seed + RANK) % 3 == 0

    def tensor(self, *shape):
        """Small numbers, so that even a product of narrow floats is exact in any order."""
        self.seed += 1
        x = values(self.seed, *(shape or self.shape), dtype=self.dtype, high=6)
        x = x.new_zeros(*x.shape, 2)[..., 0].copy_(x) if self.has_gaps else x
        x.first_version = x._version
        return x

    def tensors(self):
        return [self.tensor() for _ in range(self.size)]

    def whole(self):
        return self.tensor(self.size * self.shape[0], *self.shape[1:])

    def make(self, function, *args, **named):
        work = function(*args, **named, group=self.group, async_op=self.ending != "blocking")
        # Some of Gloo's works never say that they are complete.
        while self.ending == "poll" and self.group.name() == "ccl" and not work.is_completed():
            os.sched_yield()
        if work and (self.ending == "wait" or self.group.name() == "gloo"):
            work.wait()

    def all_reduce(self):
        self.make(dist.all_reduce, x := self.tensor(), self.op)
        return [x]

    def all_reduce_coalesced(self):
        xs = [self.tensor(), self.tensor(3)]
        work = self.group.allreduce_coalesced(xs, options(dist.AllreduceCoalescedOptions, self.op))
        return work.wait() and xs

    def all_reduce_sparse(self):
        x = (self.tensor().float() - 3).relu().to_sparse(1)
        self.make(dist.all_reduce, x)
        return [x.to_dense()]

    def short_form(self):
        work = self.group.allreduce(x := self.tensor(), self.op)
        return work.wait() and [x, *work.result(), *work.get_future().wait()]

    def keywords(self):
        outs, x = self.tensors(), self.tensor()
        self.group.allreduce(tensor=x, op=self.op).wait()
        return self.group.allgather(input_tensor=x, output_tensors=outs).wait() and outs

    def reduce(self):
        self.make(dist.reduce, x := self.tensor(), self.root, self.op)
        return [x] if self.root == RANK else []  # Gloo leaves partial sums elsewhere.

    def broadcast(self):
        self.make(dist.broadcast, x := self.tensor(), self.root)
        return [x]

    def all_gather(self):
        self.make(dist.all_gather, outs := self.tensors(), x := self.tensor())
        return [*outs, x]

    def all_gather_single(self):
        self.make(dist.all_gather_single, out := self.whole(), x := self.tensor())
        return [out, x]

    def gather(self):
        outs = self.tensors() if self.root == RANK else []
        self.make(dist.gather, x := self.tensor(), outs or None, self.root)
        return [*outs, x]

    def scatter(self):
        xs = self.tensors() if self.root == RANK else []
        self.make(dist.scatter, out := self.tensor(), xs or None, self.root)
        return [out, *xs]

    def reduce_scatter(self):
        self.make(dist.reduce_scatter, out := self.tensor(), self.tensors(), self.scattered_op)
        return [out]

    def reduce_scatter_single(self):
        out, x = self.tensor(), self.whole()
        self.make(dist.reduce_scatter_single, out, x, self.scattered_op)
        return [out, x]

    def all_to_all_even(self):
        self.make(dist.all_to_all_single, out := self.whole(), x := self.whole())
        return [out, x]

    def all_to_all_lists(self):
        if not IS_RECENT:
            return []
        self.make(dist.all_to_all, outs := self.tensors(), self.tensors())
        return outs

    def all_to_all_uneven(self):
        rows = [[self.random.randrange(1, 4) for _ in range(self.size)] for _ in range(self.size)]
        sent, received = rows[self.rank], [each[self.rank] for each in rows]
        out, x = self.tensor(sum(received), 3), self.tensor(sum(sent), 3)
        self.make(dist.all_to_all_single, out, x, received, sent)
        return [out, x]

    def shift(self):
        after, before = (
            dist.get_global_rank(self.group, (self.rank + step) % self.size) for step in (1, -1)
        )
        tag, src = self.random.randrange(100), self.random.choice([before, None])
        send = dist.isend(self.tensor(), after, self.group, tag)
        out = self.tensor(math.prod(self.shape) + self.random.choice([0, 5]))
        sender = dist.recv(out, src, self.group, tag)
        send.wait()
        dist.barrier(self.group)  # Or a receive from any rank might meet the next call's send.
        return [out, torch.tensor(sender)]

    def objects(self):
        dist.all_gather_object(got := [None] * self.size, self.tensor().clone(), self.group)
        return got


def changed_for_autograd(tensors):
    return [x._version > getattr(x, "first_version", math.inf) for x in tensors]


def options(kind, op):
    (made := kind()).reduceOp = op
    return made


KINDS = list(vars(Call))
KINDS = KINDS[KINDS.index("all_reduce") : KINDS.index("objects") + 1]


@case
def random_calls():
    pairs = [
        [dist.new_group(ranks, backend=backend) for backend in ("gloo", "ccl")]
        for ranks in (range(SIZE), [0, SIZE - 1])
    ]
    series = random.Random(int(os.environ.get("SEED", "0")))
    for _ in range(int(os.environ.get("N_CALLS", "400"))):
        kind, seed, groups = series.choice(KINDS), series.getrandbits(30), series.choice(pairs)
        if dist.get_rank(groups[0]) >= 0:
            gloos, ours = (getattr(Call(seed, group), kind)() for group in groups)
            try:
                same(ours, gloos)
                if IS_RECENT and kind != "objects":
                    assert changed_for_autograd(ours) == changed_for_autograd(gloos)
            except AssertionError as error:
                error.add_note(f"in {kind} with seed {seed}")
                raise


run_on_world()
