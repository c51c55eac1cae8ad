"""Importing this makes `npu` a device of torch, on the simulated devices of `ccl.npu`.

`torch.npu` then has the common names of `torch.cuda`. It shares its devices, lazy start, options,
allocator and checker with `ccl.npu`, and a thread has one current device and stream for both. The
dump and saturation mode cover torch's operators. Each library has its own random numbers.

.. rubric:: Loading

The import raises `ccl.UsageError` if the real `torch_npu` or another accelerator is in use, or
after the first backward pass. A CUDA build of torch will do if it sees no GPU.

The device's C++ is kept in `CCL_CACHE_DIR` under the release of torch, the version of Python and a
hash of its source. Ranks that start together build it once.

Once it is loaded, `npu` is `torch.accelerator`, for code on the CPU too. So `fully_shard` with no
mesh moves the model there, a `DataLoader` really pins memory, and a child that is forked after a
backward pass cannot run one.

.. rubric:: Agreement with the CPU

Of the 702 entries in torch 2.13's OpInfo database, 689 always have the CPU's bits, in outputs,
gradients, and the in-place and `out=` forms. Three need sparse tensors, eight are for GPUs alone,
and two use a LAPACK routine whose bits vary from run to run on the CPU too.
`tests/pytorch/jobs/npu_operators.py` lists them. CI runs a tenth of the database, and
`pytest -m slow` runs all of it.

- A seed gives the CPU's draws. Initialising a model on the CPU draws from the CPU's generator, so
  seed again after that to get the same dropout.
- LSTM, GRU and `SyncBatchNorm` agree with the CPU to rounding only. So do NAdam and RAdam, unless
  both devices are given one value for `foreach`.
- A DTensor's random numbers are not the CPU's, since each shard has its own, and neither are those
  that follow until the next seed.
- Autocast casts the operators that CUDA's does, not those of the CPU's. Unlike CUDA's, it refuses
  none.

.. rubric:: The checker

An operator of a backward pass cites the call of `backward`. As on hardware, `item()`, a blocking
copy to or from the host, and an operator whose result's shape depends on values all wait for the
current stream.

- `query()` of a stream or an event is nearly always true here, and then counts as a wait.
- The checker does not see the host read a `non_blocking` copy too early, or batch norm write its
  running statistics.
- It reports torch's PowerSGD hook, which has a real race that torch avoids on CUDA only.

.. rubric:: Limits

- There are no sparse, quantized or strided nested tensors, no graphs of torch's operators, no
  `DataParallel`, no `torch_npu.contrib`, and no passing of tensors through `multiprocessing`.
  Using one raises an error.
- `torch.compile` needs a backend other than Inductor, such as `backend="aot_eager"`.
- `torch.npu.set_compile_mode` and `torch.npu.config` are accepted, and change nothing.
- The profiler has no times for the device, and the old profiler prints errors if it is given
  `use_device="npu"`.
- Some operators, such as convolutions, compute in the host's memory first. So a result that is past
  the device's limit takes that much of the host's memory before it is refused.
- Torch sees at most 127 devices.

.. rubric:: Functions
"""

from ccl.torch.device.loading import load as _load

_load()

from ccl.torch.device.sharing import as_ccl, as_torch  # noqa: E402

__all__ = ["as_ccl", "as_torch"]
