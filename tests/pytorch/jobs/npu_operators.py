"""Torch's OpInfo database on npu:1 against the CPU, outputs and gradients, bit for bit.

`npu_operators.py STEP SAMPLES` runs every STEP-th entry, on up to SAMPLES inputs each.
"""

import itertools
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import ccl.torch.npu  # noqa: F401

DEVICE = torch.device("npu:1")
UNINITIALISED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided"),
    *("new_empty", "new_empty_strided"),
}
INDICES_ON_CPU = {"tensor_split"}  # As on any accelerator.
_SPARSE, _GPU = "the device has no sparse tensors", "it is for GPUs alone, so the CPU has no result"
_VARIES = "the bits of gelsy vary from run to run, on the CPU too"
EXCEPTIONS = {
    "to_sparse": _SPARSE,
    "sparse.sampled_addmm": _SPARSE,
    "sparse.mm.reduce": _SPARSE,
    "linalg.lstsq": _VARIES,
    "linalg.lstsq.grad_oriented": _VARIES,
    "torch.ops.aten._flash_attention_forward": _GPU,
    "torch.ops.aten._efficient_attention_forward": _GPU,
    "nn.functional.batch_norm.without_cudnn": _GPU,
    **{op.full_name: _GPU for op in op_db if op.name.startswith("jiterator")},
}


def moved(op, sample, device):
    """A copy with the same strides, offsets and sharing, since some operators look at those."""
    storages = {}

    def move(value):
        if isinstance(value, torch.device | str) and str(value) == "cpu":
            return device
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout is not torch.strided:
            return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
        old = value.untyped_storage()
        if old._cdata not in storages:
            raw = torch.empty(0, dtype=torch.uint8).set_(old)
            storages[old._cdata] = raw.to(device, copy=True).untyped_storage()
        copy = torch.empty(0, dtype=value.dtype, device=device)
        copy.set_(storages[old._cdata], value.storage_offset(), value.shape, value.stride())
        return copy.requires_grad_(value.requires_grad)

    args = sample.args if op.name in INDICES_ON_CPU else tree_map(move, sample.args)
    return tree_map(move, sample.input), args, tree_map(move, sample.kwargs)


def outcome(op, sample, device):
    """The outputs, and the inputs' gradients."""
    first, args, named = arguments = moved(op, sample, device)
    torch.manual_seed(0)
    outputs = tree_leaves(op(first, *args, **named))
    inputs = [x for x in tree_leaves(arguments) if getattr(x, "requires_grad", False)]
    roots = [y for y in outputs if getattr(y, "requires_grad", False) and y.layout is torch.strided]
    if not (inputs and roots):
        return outputs
    torch.manual_seed(1)
    weights = [torch.randn(y.shape).to(y) for y in roots]
    return [*outputs, *torch.autograd.grad(roots, inputs, weights, allow_unused=True)]


def written(op, sample, device):
    """The results of its forms that write in place, and into an empty `out` that has to grow."""
    results = []
    with torch.no_grad():
        first, args, named = moved(op, sample, device)
        torch.manual_seed(0)
        if op.supports_out and isinstance(like := op(first, *args, **named), torch.Tensor):
            op(first, *args, **named, out=(out := like.new_empty(0)))
            results.append(out)
        if op.inplace_variant and not sample.broadcasts_input:
            op.inplace_variant(first, *args, **named)
            results.append(first)
    return results


def compare(op, n_samples):
    """How many samples the CPU could run. Raises if the device differs on one."""
    dtypes = sorted(op.supported_dtypes("cpu"), key=lambda each: (each != torch.float32, str(each)))
    if not dtypes:
        return 0
    has_grad = op.supports_autograd and dtypes[0] in op.supported_backward_dtypes("cpu")
    samples = list(itertools.islice(op.sample_inputs("cpu", dtypes[0], requires_grad=has_grad), 99))
    n_compared = 0
    chosen = samples[:: max(1, len(samples) // n_samples)][:n_samples]
    for sample, run in itertools.product(chosen, (outcome, written)):
        try:
            expected = run(op, sample, torch.device("cpu"))
        except Exception:
            continue
        for ours, cpus in zip(run(op, sample, DEVICE), expected, strict=True):
            if not isinstance(cpus, torch.Tensor):
                assert ours == cpus or (ours != ours and cpus != cpus), (ours, cpus)
            elif op.name in UNINITIALISED:
                assert (ours.shape, ours.stride()) == (cpus.shape, cpus.stride())
            else:
                torch.testing.assert_close(ours.cpu(), cpus, rtol=0, atol=0, equal_nan=True)
        n_compared += run is outcome
    return n_compared


def main(step, n_samples):
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "An output with one or more elements was resized")
    entries, different, n_equal, n_inputs = op_db[::step], {}, 0, 0
    for op in entries:
        try:
            n_inputs += (n_compared := compare(op, n_samples))
        except Exception as error:
            different[op.full_name] = (
                f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            )
        else:
            n_equal += bool(n_compared)
            if not n_compared:
                different[op.full_name] = "the CPU runs no sample"
    for name, reason in different.items():
        print(f"{name}: {EXCEPTIONS.get(name, f'UNEXPECTED {reason}')}")
    print(f"{n_equal} of {len(entries)} entries are equal, on {n_inputs} samples")
    assert set(different) <= set(EXCEPTIONS)
    assert step > 1 or n_equal >= 0.97 * len(entries)


main(*map(int, sys.argv[1:]))
